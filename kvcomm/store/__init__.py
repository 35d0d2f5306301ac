"""Keeping KV beyond one process. docs/store.md describes these names and the stored format."""

from kvcomm.store.base import KVStore, TieredStore
from kvcomm.store.control import CacheControl
from kvcomm.store.disk import DiskStore
from kvcomm.store.keys import CHUNK_TOKENS, resolve_keys
from kvcomm.store.memory import MemoryStore
from kvcomm.store.opening import open_store
from kvcomm.store.pool import PagePool
from kvcomm.store.redis import RedisStore
from kvcomm.store.tier import TierStats

__all__ = [
    "CHUNK_TOKENS",
    "CacheControl",
    "DiskStore",
    "KVStore",
    "MemoryStore",
    "PagePool",
    "RedisStore",
    "TierStats",
    "TieredStore",
    "open_store",
    "resolve_keys",
]
