"""Requests: one task's trip through a team, as a transaction."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from kvcomm.cache.segment import Segment
from kvcomm.engine.job import Job
from kvcomm.errors import InvalidRequest
from kvcomm.reuse.knowledge import Update


class Request:
    """Its calls see each other's segments at once. Other requests see them, and what it learned, once it commits.

    As a context manager it commits on exit, and is discarded if the block raises.
    """

    def __init__(self, uid: str, finish: Callable[["Request", bool], None]) -> None:
        self.uid = uid
        self._finish = finish
        self._finished = False
        self._staged: dict[Segment | Update | Job, None] = {}  # in order; guarded by the lock of the engine's memory

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._finish(self, kind is None)

    def __repr__(self) -> str:
        return f"Request({self.uid!r})"


def check_uid(uid: object) -> str:
    if not isinstance(uid, str) or not uid:
        raise InvalidRequest(f"a request's uid must be a string that isn't empty, got {uid!r:.60}")
    return uid
