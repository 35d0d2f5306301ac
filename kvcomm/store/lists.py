"""Short lists in a store, which lead from a few tokens to what holds them.

A change reads a list and writes it back. Two writers may lose an item between them, which costs a hit and no more.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from kvcomm.store.encoding import as_bytes, as_tensor
from kvcomm.store.stack import TierStack
from kvcomm.store.tier import Keys, Tier

_NEWEST_KEPT = 7  # beside the oldest, which is a text's base
_MOST_PINNED = 64


class Entry(NamedTuple):
    """An item, and the key of its list."""

    key: str
    item: bytes  # as long as every other item of its list


def read_lists(store: Tier | TierStack, keys: Keys) -> list[list[bytes]]:
    return [[] if value is None else list(map(as_bytes, value)) for value in store.get(keys)]


def add_entries(store: Tier, entries: Iterable[Entry]) -> None:
    def added(key: str, held: list[bytes], items: list[bytes]) -> list[bytes]:
        oldest, *others = listed = list(dict.fromkeys([*held, *items]))
        if len(others) > _NEWEST_KEPT and store.pinned([key])[0]:  # any of its items may be what was pinned
            return listed[:_MOST_PINNED]
        return [oldest, *others[-_NEWEST_KEPT:]]

    _edit(store, entries, added)


def remove_entries(store: Tier, entries: Iterable[Entry]) -> None:
    _edit(store, entries, lambda _, held, items: [item for item in held if item not in items])


def _edit(store: Tier, entries: Iterable[Entry], edit: Callable[[str, list[bytes], list[bytes]], list[bytes]]) -> None:
    items = defaultdict(list)
    for entry in entries:
        items[entry.key].append(entry.item)
    pairs = zip(items, read_lists(store, list(items)), strict=True)
    changed = {key: edited for key, held in pairs if (edited := edit(key, held, items[key])) != held}
    kept = {key: torch.stack(list(map(as_tensor, edited))) for key, edited in changed.items() if edited}
    store.set(list(kept), list(kept.values()))
    store.delete([key for key in changed if key not in kept])
