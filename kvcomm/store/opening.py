"""Opening a store from its location."""

from collections.abc import Sequence
from os import PathLike

from kvcomm.locations import DEFAULT_TIMEOUT, Location, read_locations
from kvcomm.store.base import KVStore, TieredStore
from kvcomm.store.disk import DiskStore
from kvcomm.store.memory import MemoryStore
from kvcomm.store.redis import RedisStore

Where = str | PathLike[str] | Sequence[str | PathLike[str]]


def open_store(where: Where = "memory", timeout: float = DEFAULT_TIMEOUT) -> KVStore:
    """`where` is "memory", a folder or a Redis URL, each optionally followed by " cap=20GB". A list makes tiers."""
    tiers = [_open(location, timeout) for location in read_locations(where)]
    return tiers[0] if len(tiers) == 1 else TieredStore(tiers)


def _open(location: Location, timeout: float) -> KVStore:
    if location.kind == "memory":
        return MemoryStore(location.cap)
    if location.kind == "redis":
        return RedisStore(location.place, location.cap, timeout, location.namespace or "kvcomm")
    return DiskStore(location.place, location.cap, timeout)
