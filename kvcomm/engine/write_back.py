"""Writing to the store after a request commits, on a thread that gives way to first tokens."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from loguru import logger

from kvcomm.cache.segment import Segment
from kvcomm.engine.openmp import disband_team
from kvcomm.engine.request import Request
from kvcomm.errors import first_line

_PAUSE = 0.05  # seconds after a commit before writing begins: a team's next call comes sooner
_POLL = 0.005
_PATIENCE = 5.0  # seconds, after which a write no longer gives way
_ROUTINE = 30.0  # seconds between runs of the routine
LONGEST_SILENCE = 60.0  # of a disk that hangs, for one who waits for writes; a server has its own timeout


@dataclass(eq=False)
class Write:
    run: Callable[[Callable[[], None]], object]  # it calls its argument before each piece of work
    segments: frozenset[Segment] = frozenset()  # that it keeps alive
    owner: Request | None = None  # until that commits
    since: float = field(default_factory=monotonic)
    done: threading.Event = field(default_factory=threading.Event)


class WriteBackQueue:
    """Waiting writes keep at most `limit` bytes of segments alive, most of which the engine's memory holds anyway."""

    def __init__(self, limit: int, routine: Callable[[], None]) -> None:
        self.limit, self._routine = limit, routine
        self.urgent: Callable[[], bool] = lambda: False  # whether a call is waiting for its first token
        self._writes: deque[Write] = deque()
        self._changed = threading.Condition()
        self._flushing, self._stopped, self._progress = 0, False, monotonic()
        self._thread = threading.Thread(target=self._work, name="kvcomm-writer", daemon=True)
        self._thread.start()

    def add(self, write: Write) -> None:
        with self._changed:
            if write.owner and write.owner._finished:
                return
            self._writes.append(write)
            while self._bytes() > self.limit:  # abandoned requests are the oldest
                self._writes.remove(next(each for each in self._writes if each.segments))
            self._changed.notify_all()

    def finish(self, request: Request, commit: bool) -> None:
        with self._changed:
            for write in [write for write in self._writes if write.owner is request]:
                write.owner, write.since = None, monotonic()
                if not commit:
                    self._writes.remove(write)
            self._changed.notify_all()

    def flush(self, routine: bool = True) -> None:
        """Wait for the committed writes, and then for the routine."""
        if threading.current_thread() is self._thread:
            return
        last = Write(lambda _: self._routine() if routine else None)
        with self._changed:
            self._flushing, self._progress = self._flushing + 1, monotonic()
            self.add(last)
        try:
            while (
                self._thread.is_alive() and not last.done.wait(0.1) and monotonic() - self._progress < LONGEST_SILENCE
            ):
                pass
        finally:
            with self._changed:
                self._flushing -= 1

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._writes.clear()
            self._changed.notify_all()

    def _bytes(self) -> int:
        return sum(segment.nbytes for segment in frozenset().union(*(write.segments for write in self._writes)))

    def _work(self) -> None:
        due = monotonic() + _ROUTINE
        while not self._stopped:
            if monotonic() >= due:
                self._run(Write(lambda _: self._routine()))
                due = monotonic() + _ROUTINE
            self._run(self._take(due - monotonic()))

    def _take(self, timeout: float) -> Write | None:
        def first() -> Write | None:
            return next((write for write in self._writes if write.owner is None), None)

        with self._changed:
            self._changed.wait_for(lambda: first() or self._stopped, timeout)
            if write := first():
                self._writes.remove(write)
            return write

    def _run(self, write: Write | None) -> None:
        if write is None:
            return
        try:
            self._give_way(write)
            write.run(lambda: self._give_way(write))
        except Exception as error:  # it costs later calls time, and no more
            logger.warning("could not write to the store: {}", first_line(error))
        disband_team()  # merging learned state runs torch
        write.done.set()

    def _give_way(self, write: Write) -> None:
        with self._changed:
            while not (self._flushing or self._stopped):
                waited = monotonic() - write.since
                if waited > _PATIENCE or (waited > _PAUSE and not self.urgent()) or 2 * self._bytes() > self.limit:
                    break
                self._changed.wait(_POLL if waited < _PAUSE else _PAUSE)
            self._progress = monotonic()
