"""One tier: a medium that holds bytes, and all that is the same for every medium."""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import ClassVar, TypeVar

from loguru import logger
from torch import Tensor

from kvcomm.errors import Unavailable, first_line
from kvcomm.store.base import Keys, KVStore, TierStats
from kvcomm.store.encoding import Blob, Damaged, Readable, decode, encode

_RETRY = 0.25  # seconds between tries to reach a medium that is out
_MOST_OUTDATED = 100_000

_Result = TypeVar("_Result")


class Medium(ABC):
    """Bytes by key, under a cap, with the least recently used evicted first. A write is whole or absent."""

    kind: ClassVar[str]
    faults: tuple[type[Exception], ...] = ()  # what its methods raise when the world fails them
    outages: tuple[type[Exception], ...] = ()  # those after which it isn't asked until `usage` answers
    location: str  # without any password

    @abstractmethod
    def open(self, keys: Keys) -> Iterable[Readable | None]: ...
    @abstractmethod
    def write(self, blobs: Mapping[str, Blob]) -> list[bool]:
        """False where eviction can't make room. No blob is evicted for a later one of the same call."""

    @abstractmethod
    def has(self, keys: Keys) -> list[bool]: ...
    @abstractmethod
    def touch(self, keys: Keys) -> None:
        """The last becomes the most recent."""

    @abstractmethod
    def delete(self, keys: Keys) -> list[bool]: ...
    @abstractmethod
    def pinned(self, keys: Keys) -> list[bool]: ...
    @abstractmethod
    def pin(self, keys: Keys, pinned: bool) -> None: ...
    @abstractmethod
    def keys(self, prefix: str) -> Iterable[str]: ...
    @abstractmethod
    def clear(self) -> None: ...
    @abstractmethod
    def usage(self) -> tuple[int, int]:
        """The bytes held, and the cap."""

    def close(self) -> None:  # noqa: B027 (most have nothing to close)
        pass


class Tier(KVStore):
    def __init__(self, medium: Medium) -> None:
        self._medium = medium
        self._faults, self._last_fault = 0, ""
        self._out = threading.Lock()  # held for as long as the medium is out
        self._outdated: deque[str] = deque(maxlen=_MOST_OUTDATED)  # to be deleted before it is used again
        self._closed = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._medium.location!r})"

    def keys(self, prefix: str = "") -> list[str]:
        return self._attempt(lambda: sorted(self._medium.keys(prefix)), [])

    def clear(self) -> None:
        self._surely(self._medium.clear)

    def verify(self) -> list[str]:
        def damaged() -> list[str]:
            found = []
            for key in sorted(self._medium.keys("")):
                (file,) = self._medium.open([key])
                if file is not None and self._decode(key, file, None) is None:
                    found.append(key)
            return found

        return self._surely(damaged)

    def stats(self) -> list[TierStats]:
        usage = self._attempt(self._medium.usage, None)
        held, cap = usage or (0, 0)
        name, location = self._medium.kind, self._medium.location
        return [
            TierStats(name=name, location=location, available=bool(usage), bytes=held, cap=cap, faults=self._faults)
        ]

    def close(self) -> None:
        self._closed = True
        self._medium.close()

    def _get(self, keys: Keys, targets: Sequence[Tensor | None] | None = None) -> list[Tensor | None]:
        def read() -> list[Tensor | None]:
            files = zip(keys, self._medium.open(keys), targets or [None] * len(keys), strict=True)
            return [
                None if file is None else self._attempt(partial(self._decode, key, file, into), None)
                for key, file, into in files
            ]

        return self._attempt(read, [None] * len(keys)) if keys else []

    def _set(self, keys: Keys, values: Sequence[Tensor]) -> list[bool]:
        def write(_: Keys) -> list[bool]:
            blobs = {key: encode(key, value) for key, value in zip(keys, values, strict=True)}
            written = dict(zip(blobs, self._medium.write(blobs), strict=True))
            return [written[key] for key in keys]

        return self._each(write, keys)

    def _has(self, keys: Keys) -> list[bool]:
        return self._each(self._medium.has, keys)

    def _touch(self, keys: Keys) -> None:
        if keys:
            self._attempt(partial(self._medium.touch, keys[::-1]), None)

    def _delete(self, keys: Keys) -> list[bool]:
        return self._each(self._medium.delete, keys)

    def _outdate(self, keys: Keys) -> None:
        """Delete keys: now, or else as soon as the medium is back."""
        self._delete(keys)
        if self._out.locked():
            self._outdated.extend(keys)

    def _pinned(self, keys: Keys) -> list[bool]:
        return self._each(self._medium.pinned, keys)

    def _pin(self, keys: Keys, pinned: bool) -> list[bool]:
        def change(_: Keys) -> list[bool]:
            states = zip(self._medium.pinned(keys), self._medium.has(keys), strict=True)
            changed = [(there and not was) if pinned else was for was, there in states]
            self._medium.pin([key for key, change in zip(keys, changed, strict=True) if change], pinned)
            return changed

        return self._each(change, keys)

    def _surely(self, action: Callable[[], _Result]) -> _Result:
        """For one who asked about the store itself, and must not take a fault for an empty answer."""
        if self._out.locked():
            raise self._unavailable()
        try:
            result = action()
        except self._medium.faults as error:
            self._count(error)
            raise self._unavailable() from None
        if self._out.locked():
            raise self._unavailable()
        return result

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"the store at {self._medium.location} can't be used: {self._last_fault}")

    def _decode(self, key: str, file: Readable, target: Tensor | None) -> Tensor | None:
        try:
            with closing(file):
                return decode(key, file, target)
        except Damaged as error:
            self._count(error)
            self._delete([key])  # so that it is written anew
            return None

    def _each(self, action: Callable[[Keys], list[bool]], keys: Keys) -> list[bool]:
        return self._attempt(partial(action, keys), [False] * len(keys)) if keys else []

    def _attempt(self, action: Callable[[], _Result], missed: _Result) -> _Result:
        if self._out.locked():
            return missed
        try:
            return action()
        except self._medium.faults as error:
            self._count(error)
            return missed

    def _count(self, error: Exception) -> None:
        self._faults, self._last_fault = self._faults + 1, first_line(error)
        logger.warning("a fault in the store at {}: {}", self._medium.location, self._last_fault)
        if isinstance(error, self._medium.outages) and self._out.acquire(blocking=False):
            with suppress(RuntimeError):  # the interpreter is shutting down
                threading.Thread(target=_await, args=[weakref.ref(self)], name="kvcomm-retry", daemon=True).start()


def _await(reference: "weakref.ref[Tier]") -> None:
    """Try a medium that is out from a thread of its own, so that no caller waits for it a second time."""
    while (tier := reference()) and not tier._closed:
        with suppress(*tier._medium.faults):
            tier._medium.usage()
            while tier._outdated:
                tier._medium.delete([tier._outdated[0]])
                tier._outdated.popleft()
            logger.info("the store at {} is back", tier._medium.location)
            tier._out.release()
            return
        del tier
        time.sleep(_RETRY)
