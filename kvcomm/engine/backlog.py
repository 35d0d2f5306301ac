"""Running the work that was put off."""

from collections.abc import Callable
from time import perf_counter

from loguru import logger

from kvcomm.backends.hf.executor import Executor
from kvcomm.engine.job import Chunks
from kvcomm.engine.memory import Memory

# A caller that never pauses leaves no idle time. So a backlog that this many calls have passed is overdue.
_PATIENCE = 4


class Backlog:
    """Takes the memory's jobs one at a time, a chunk at a time. Only the worker changes it."""

    def __init__(self, executor: Executor, memory: Memory) -> None:
        self._executor, self._memory = executor, memory
        self._job: Chunks[None] | None = None
        self._busy = False
        self._passed_by = 0
        self.seconds = 0.0

    def __bool__(self) -> bool:
        # In this order, because `step` sets one before it clears the other.
        return self._memory.has_jobs() or self._busy

    def let_pass(self) -> bool:
        """Count a finished call. Returns whether the backlog is overdue."""
        self._passed_by = self._passed_by + 1 if self else 0
        return self._passed_by > _PATIENCE

    def step(self, gives_way: Callable[[], bool]) -> None:
        """Run one chunk, which ends early once `gives_way()`. A job that fails harms no call."""
        started, self._busy = perf_counter(), True
        try:
            if self._job is None and (job := self._memory.take_job()):
                self._job = job.run()
            if self._job:
                with self._executor.giving_way(gives_way):
                    next(self._job)
        except BaseException as error:
            self._job = None
            if not isinstance(error, StopIteration):
                self._memory.count_fault()
                logger.exception("an audit failed")
        self.seconds += perf_counter() - started
        self._busy = self._job is not None
        if not self:
            self._passed_by = 0

    def abandon(self) -> None:
        self._job, self._busy = None, False
