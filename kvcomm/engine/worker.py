"""The one thread that runs an engine's forward passes."""

import os
import threading
from collections import Counter, deque
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from kvcomm.backends.hf.executor import Executor
from kvcomm.cache.layout import free_memory
from kvcomm.engine.backlog import Backlog
from kvcomm.engine.call import Call
from kvcomm.engine.memory import Memory
from kvcomm.engine.openmp import disband_team
from kvcomm.engine.request import Request
from kvcomm.engine.running import Running
from kvcomm.engine.storage import Storage
from kvcomm.errors import Cancelled, InvalidRequest

_PAUSE = 0.05  # seconds without a call, before work that was put off begins: a team's next call comes sooner
_NOMINAL_BYTES = 1 << 16  # a token, where recurrent state is all there is: such calls can't all run at once either


class Worker:
    """Takes turns: prefill one waiting call, then decode one token for every running call, as one batch.

    Calls wait while the buffers of those that are running fill half of the memory that was free at the start.
    The backlog runs while there is no call, or, if it is overdue, after a call's last token.
    """

    def __init__(self, executor: Executor, memory: Memory, storage: Storage | None) -> None:
        self._executor, self._memory, self._storage = executor, memory, storage
        self._waiting: deque[tuple[Call[Any], Request]] = deque()
        self.backlog = Backlog(executor, memory)
        self._running: list[Running] = []
        self._running_tokens = 0  # of their buffers
        found = executor.findings
        self._most_tokens = free_memory(found.devices) // 2 // (found.bytes_per_token or _NOMINAL_BYTES)
        self._process = os.getpid()
        self._changed = memory.changed  # guards the waiting calls, and the four below
        self._unfinished = self._draining = 0
        self._totals: Counter[str] = Counter()
        self.stopped = False
        self._admitted: Call[Any] | None = None
        self._thread = threading.Thread(target=self._work, name="kvcomm-worker", daemon=True)
        self._thread.start()

    def submit(self, call: Call[Any], request: Request) -> None:
        disband_team()
        with self._changed:
            self.check_usable()
            self._unfinished += 1
            self._waiting.append((call, request))
            self._changed.notify_all()

    def owes_first_token(self) -> bool:
        return bool(self._waiting) or bool((call := self._admitted) and not call.ttft)

    def check_usable(self) -> None:
        if self.stopped:
            raise InvalidRequest("the engine is closed")
        if os.getpid() != self._process:
            raise InvalidRequest("an engine's worker doesn't survive a fork; start processes with the spawn method")
        if threading.current_thread() is self._thread:
            raise InvalidRequest("a policy or hook can't call or wait for the engine that is running it")

    def has_room(self) -> bool:
        """For one more call to fill a buffer from a store or a hand-over while it waits."""
        with self._changed:
            held = sum(call.room for call, _ in self._waiting if call.fetched.listings or call.received)
        return held + self._running_tokens < self._most_tokens

    def load(self) -> tuple[int, int]:
        """How many calls are waiting, and how many have started."""
        with self._changed:
            return len(self._waiting), self._unfinished - len(self._waiting)

    def drain(self, timeout: float | None = None) -> None:
        disband_team()
        with self._changed:
            if not self.stopped:
                self.check_usable()
            self._draining += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._unfinished and (self.stopped or not self.backlog), timeout)
            finally:
                self._draining -= 1

    def totals(self) -> Counter[str]:
        with self._changed:
            return self._totals.copy()

    def reset_totals(self) -> None:
        with self._changed:
            self._totals.clear()
            self.backlog.seconds = 0

    def stop(self) -> None:
        """Cancel every call, and wait for the pass under way."""
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        with torch.no_grad():
            while not (self.stopped and not self._unfinished):
                self._drop_cancelled()
                self._running_tokens = sum(running.sequence.room for running in self._running)
                room = self._running_tokens < self._most_tokens
                if not self._unfinished:
                    self._rest()
                elif self._waiting and (room or not self._running):
                    self._admitted = self._waiting[0][0]
                    self._admit()
                    self._admitted = None
                self._decode()
        self.backlog.abandon()

    def _rest(self) -> None:
        """Work off the backlog until there is a call."""

        def wanted() -> bool:
            return bool(self._unfinished) or self.stopped

        disband_team()
        with self._changed:
            self._changed.wait_for(lambda: wanted() or self.backlog)
            self._changed.wait_for(lambda: wanted() or self._draining, _PAUSE)
        while self.backlog and not wanted():
            self.backlog.step(gives_way=wanted)
        with self._changed:
            self._changed.notify_all()

    def _catch_up(self, most: float) -> float:
        """Give an overdue backlog one chunk, and more for up to `most` seconds while no other call is kept waiting.

        Returns the seconds.
        """
        overdue, before = self.backlog.let_pass(), self.backlog.seconds
        while overdue:
            self.backlog.step(gives_way=lambda: self.stopped)
            in_time = self.backlog.seconds - before < most
            overdue = in_time and bool(self.backlog) and self._unfinished == 1 and not self.stopped
        return self.backlog.seconds - before

    def _drop_cancelled(self) -> None:
        """Calls that are kept waiting may hold what was read for them."""
        with self._changed:
            for waiting in [waiting for waiting in self._waiting if waiting[0].future.cancelled()]:
                self._waiting.remove(waiting)
                self._end(waiting[0])

    def _admit(self) -> None:
        with self._changed:
            waiting = self._waiting.popleft()
        if not self._is_wanted(waiting[0]):
            return
        for other in self._running:
            other.share_with(waiting[1])
        try:
            with self._executor.giving_way(waiting[0].future.cancelled):
                running = Running(*waiting, self._executor, self._memory, self._storage)
        except BaseException as error:
            self._end(waiting[0], error)
        else:
            self._advance(running, running.first_logits)

    def _decode(self) -> None:
        batch = [running for running in self._running if self._is_wanted(running.call)]
        self._running = []
        outcomes = self._executor.step([each.sequence for each in batch], [each.next_token for each in batch])
        for running, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                self._end(running.call, outcome)
            else:
                self._advance(running, outcome)

    def _advance(self, running: Running, logits: Tensor) -> None:
        call = running.call
        try:
            if call.advance(self._executor, running.sequence, logits):
                self._running.append(running)
                return
            # From here on the call can't be cancelled, so a cancelled one has staged nothing.
            if call.future.set_running_or_notify_cancel():
                result = running.finish()
                self._count(running)
                if seconds := self._catch_up(result.elapsed if call.brisk else inf):
                    result = replace(result, deferred=result.deferred + seconds)
                call.future.set_result(result)
        except BaseException as error:
            call.fail(error)
        self._end(call)

    def _is_wanted(self, call: Call[Any]) -> bool:
        """End the call if it was cancelled or the engine closed."""
        if not self.stopped and not call.future.cancelled():
            return True
        self._end(call, Cancelled("the engine was closed during the call"))
        return False

    def _count(self, running: Running) -> None:
        report = running.report
        with self._changed:
            self._totals.update(
                calls=1,
                reusing_calls=int(report.reused_tokens > 0),
                exact_tokens=report.exact_tokens,
                reused_tokens=report.reused_tokens,
                computed_tokens=report.computed_tokens,
            )

    def _end(self, call: Call[Any], error: BaseException | None = None) -> None:
        if error:
            call.fail(error)
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()
