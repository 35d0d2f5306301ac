"""Where a call's time goes. Nothing is recorded except inside `recording`, which is for one call at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import inf
from time import perf_counter
from typing import Literal

Step = Literal[
    "tokenise",  # with the chat template
    "fetch",  # from a store
    "match",
    "plan",  # with choosing the tokens to recompute
    "copy",
    "rotate",
    "correct",
    "probe",
    "linear",  # layers of the pass, where kvcomm's kernels run them
    "attention",  # the same
    "pass",  # the rest of it
    "other",  # checks, the hand-over to the worker, and choosing the token
]


class Record:
    """A step's time leaves out that of the steps inside it, so that all add up to the whole."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = settle
        self._open: list[Step] = ["other"]
        self._changes: list[tuple[float, Step]] = []
        self.first_token = inf  # when it came

    def enter(self, name: Step) -> None:
        self._open.append(name)
        self._note()

    def leave(self) -> None:
        self._open.pop()
        self._note()

    def seconds(self, ttft: float) -> dict[Step, float]:
        """The time to the first token of the call that was recorded, by step."""
        totals: dict[Step, float] = defaultdict(float)
        for (since, name), (until, _) in pairwise(self._changes):
            if name != "other" and since < self.first_token:
                totals[name] += min(until, self.first_token) - since
        return {**totals, "other": ttft - sum(totals.values())}

    def _note(self) -> None:
        self._settle()
        self._changes.append((perf_counter(), self._open[-1]))


_record: Record | None = None


@contextmanager
def recording(settle: Callable[[], None] = lambda: None) -> Iterator[Record]:
    """`settle` waits for a device, so that a step is charged for the work that it queued there."""
    global _record
    _record = Record(settle)
    try:
        yield _record
    finally:
        _record = None


def note_first_token() -> None:
    if _record:
        _record.first_token = min(_record.first_token, perf_counter())


@contextmanager
def step(name: Step) -> Iterator[None]:
    if (record := _record) is None:
        yield
        return
    record.enter(name)
    try:
        yield
    finally:
        record.leave()
