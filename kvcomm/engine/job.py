"""Work that is put off until after a reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable
from typing import TypeVar

from kvcomm.backends.hf.executor import Interrupted
from kvcomm.cache.segment import Segment

_Result = TypeVar("_Result")
Chunks = Generator[None, None, _Result]
"""Work that yields wherever a call may come first."""


class Job(ABC):
    """It is staged in a request like anything else, and joins the backlog when that commits."""

    nbytes: int  # of its own
    segments: frozenset[Segment]  # that it keeps alive; it is charged for each that is no longer stored
    subject: Hashable  # few jobs on one subject are worth waiting at once

    @abstractmethod
    def run(self) -> Chunks[None]:
        """Do the work, and commit it."""


def chunk(forward: Callable[[], _Result]) -> Chunks[_Result]:
    """Run one pass, and run it again later each time that it gives way to a call."""
    while True:
        try:
            result = forward()
            break
        except Interrupted:
            pass
        yield
    yield
    return result
