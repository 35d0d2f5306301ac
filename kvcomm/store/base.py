"""The storage interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import compress, takewhile
from typing import Self, TypedDict
from urllib.parse import quote

import torch
from torch import Tensor

from kvcomm.errors import InvalidRequest
from kvcomm.store.encoding import DTYPES
from kvcomm.store.pool import PagePool

_LONGEST_KEY = 240  # characters once it is percent-encoded, so that it makes a file's name
_MOST_DIMENSIONS = 32

Keys = Sequence[str]


class TierStats(TypedDict):
    name: str
    location: str
    available: bool
    bytes: int
    cap: int
    faults: int


class KVStore(ABC):
    """Tensors by key. Safe for any thread.

    A fault is a miss: what is lost, damaged or out of reach reads as None, and a write that fails returns False.
    `prefix_keys` are the keys that come before a batch in its sequence. They are then evicted after it, as the batch's
    own first keys are after its last, because a prefix is of no use without its beginning.
    """

    _pool: PagePool | None = None

    def get(self, key: str) -> Tensor | None:
        """A tensor on the CPU that is the caller's own."""
        return self.batch_get([key])[0]

    def set(self, key: str, value: Tensor) -> bool:
        """Store a copy, in place of any earlier one."""
        return self.batch_set([key], [value])[0]

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_get(self, keys: Keys, prefix_keys: Keys = ()) -> list[Tensor | None]:
        keys = _checked_keys(keys)
        return self._read(keys, [None] * len(keys), _checked_keys(prefix_keys))

    def batch_set(self, keys: Keys, values: Iterable[Tensor], prefix_keys: Keys = ()) -> list[bool]:
        keys, prefix_keys = _checked_keys(keys), _checked_keys(prefix_keys)
        values = _checked_values(keys, values)
        self._touch(prefix_keys)
        written = self._set(keys, values)
        self._touch([*prefix_keys, *compress(keys, written)])
        return written

    def batch_exists(self, keys: Keys, prefix_keys: Keys = ()) -> int:
        """How many keys exist in a row, from the first."""
        keys = _checked_keys(keys)
        self._touch(_checked_keys(prefix_keys))
        return sum(takewhile(bool, self._has(keys)))

    def register_pool(self, pool: PagePool) -> None:
        if not isinstance(pool, PagePool):
            raise InvalidRequest(f"expected a PagePool, got {type(pool).__name__}")
        self._pool = pool

    def batch_get_pages(self, keys: Keys, pages: Iterable[int], prefix_keys: Keys = ()) -> list[bool]:
        """Read each key into a page of the pool. Where the result is False, the page may hold anything."""
        keys = _checked_keys(keys)
        found = self._read(keys, self._pages(keys, pages), _checked_keys(prefix_keys))
        return [value is not None for value in found]

    def batch_set_pages(self, keys: Keys, pages: Iterable[int], prefix_keys: Keys = ()) -> list[bool]:
        """Store pages of the pool. They may be used again as soon as this returns."""
        return self.batch_set(keys, self._pages(_checked_keys(keys), pages), prefix_keys)

    def delete(self, keys: Keys) -> int:
        """Remove keys, pinned or not. Returns how many were there."""
        self._pin(keys := _checked_keys(keys), False)
        return sum(self._delete(keys))

    def pin(self, keys: Keys) -> int:
        """Keep those that exist from eviction, for every process. Returns how many weren't pinned yet."""
        return sum(self._pin(_checked_keys(keys), True))

    def unpin(self, keys: Keys) -> int:
        return sum(self._pin(_checked_keys(keys), False))

    @abstractmethod
    def keys(self, prefix: str = "") -> list[str]:
        """Those that start with `prefix`, sorted."""

    @abstractmethod
    def clear(self) -> None:
        """Remove every key, pinned or not, and nothing that kvcomm didn't write."""

    @abstractmethod
    def verify(self) -> list[str]:
        """Read every value, and remove the damaged. Returns their keys."""

    @abstractmethod
    def stats(self) -> list[TierStats]:
        """One for each tier, fastest first."""

    def flush(self) -> None:  # noqa: B027 (a single tier has no background writes)
        """Wait for background writes."""

    @abstractmethod
    def close(self) -> None:
        """Finish background writes, and let go of connections. What is stored stays."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _get(self, keys: Keys, targets: Sequence[Tensor | None] | None = None) -> list[Tensor | None]:
        """Read, each value into its target if it has one. It counts as no use."""

    @abstractmethod
    def _set(self, keys: Keys, values: Sequence[Tensor]) -> list[bool]: ...

    @abstractmethod
    def _has(self, keys: Keys) -> list[bool]: ...

    @abstractmethod
    def _touch(self, keys: Keys) -> None:
        """Count keys as just used. The first becomes the most recent."""

    @abstractmethod
    def _delete(self, keys: Keys) -> list[bool]:
        """A pin stays, for when the key is written again."""

    @abstractmethod
    def _pin(self, keys: Keys, pinned: bool) -> list[bool]:
        """Returns which were changed."""

    def _read(self, keys: Keys, targets: Sequence[Tensor | None], prefix_keys: Keys) -> list[Tensor | None]:
        values = self._get(keys, targets)
        self._touch([*prefix_keys, *(key for key, value in zip(keys, values, strict=True) if value is not None)])
        return values

    def _pages(self, keys: Keys, pages: Iterable[int]) -> list[Tensor]:
        if self._pool is None:
            raise InvalidRequest("the store has no pool; call register_pool first")
        views = [self._pool.page(page) for page in (pages.tolist() if isinstance(pages, Tensor) else pages)]
        if len(views) != len(keys):
            raise InvalidRequest(f"there are {len(keys)} keys and {len(views)} pages")
        return views


def escaped(key: str) -> str:
    return quote(key, safe="")


def _checked_keys(keys: object) -> list[str]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable | None):
        raise InvalidRequest(f"expected a list of keys, got {type(keys).__name__}")
    listed = list(keys or ())
    for key in listed:
        if not isinstance(key, str) or not key or not key.isprintable():
            raise InvalidRequest(f"a key must be printable text that isn't empty, got {key!r:.60}")
        if len(key) > _LONGEST_KEY // 12 and len(escaped(key)) > _LONGEST_KEY:
            raise InvalidRequest(f"a key may have {_LONGEST_KEY} characters once percent-encoded, got {key!r:.60}")
    return listed


def _checked_values(keys: Keys, values: Iterable[object]) -> list[Tensor]:
    tensors = []
    for value in values:
        if not isinstance(value, Tensor):
            raise InvalidRequest(f"a value must be a tensor, not {type(value).__name__}")
        if (
            value.dtype not in DTYPES
            or value.layout != torch.strided
            or value.is_meta
            or value.dim() > _MOST_DIMENSIONS
        ):
            raise InvalidRequest(f"can't store a {value.layout} tensor of {value.dtype} on {value.device}")
        tensors.append(value)
    if len(tensors) != len(keys):
        raise InvalidRequest(f"there are {len(keys)} keys and {len(tensors)} values")
    return tensors
