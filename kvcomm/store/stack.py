"""A store's tiers, used as one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from weakref import WeakValueDictionary

from torch import Tensor

from kvcomm.store.queue import Write, WriteBackQueue
from kvcomm.store.tier import Keys, Targets, Tier, TierStats

_MOST_WAITING = 256 << 20  # bytes of background writes; a caller with more waits for them
_TASK_BYTES = 1 << 14


class TierStack:
    """A store's tiers, fastest first, used as one. All but the first are written in the background."""

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self.tiers, self.writes = tiers, WriteBackQueue(_MOST_WAITING, lossless=True)
        self._unwritten = WeakValueDictionary[str, Write]()  # each key's latest

    def by_name(self) -> dict[str, Tier]:
        """A second of one kind is `disk2`, and so on."""
        named, counts = {}, Counter[str]()
        for tier in self.tiers:
            counts[kind := tier.backend.kind] += 1
            named[f"{kind}{counts[kind]}" if counts[kind] > 1 else kind] = tier
        return named

    def keys(self, prefix: str = "") -> list[str]:
        return sorted({key for tier in self.tiers for key in tier.keys(prefix)})

    def clear(self) -> None:
        self.writes.flush()
        for tier in self.tiers:
            tier.clear()

    def verify(self) -> list[str]:
        self.writes.flush()
        return sorted({key for tier in self.tiers for key in tier.verify()})

    def stats(self) -> list[TierStats]:
        return [{**tier.stats(), "name": name} for name, tier in self.by_name().items()]

    def close(self) -> None:
        self.writes.flush()
        for tier in self.tiers:
            tier.close()

    def get(self, keys: Keys, targets: Targets = None, promote: bool = False) -> list[Tensor | None]:
        values: list[Tensor | None] = [None] * len(keys)
        for depth, tier in enumerate(self.tiers):
            missing = [at for at, value in enumerate(values) if value is None]
            if depth == 1 and missing:
                self._await(keys[at] for at in missing)
            read = tier.get([keys[at] for at in missing], targets and [targets[at] for at in missing])
            for at, value in zip(missing, read, strict=True):
                values[at] = value
            if promote and depth and (found := {keys[at]: each for at in missing if (each := values[at]) is not None}):
                self._copy_later(partial(_fill, self.tiers[:depth]), list(found), list(found.values()))
        return values

    def read(self, keys: Keys, targets: Targets, prefix_keys: Keys) -> list[Tensor | None]:
        """As `get`, and it counts as a use."""
        values = self.get(keys, targets, promote=True)
        self.touch([*prefix_keys, *compress(keys, (value is not None for value in values))])
        return values

    def put(self, keys: Keys, values: Sequence[Tensor], prefix_keys: Keys) -> list[bool]:
        first, *others = self.tiers
        self.touch(prefix_keys)
        taken = written = first.set(keys, values)
        if not all(written):
            self.writes.flush()  # the caller is owed the truth about the others, and earlier writes must land first
            taken = _replace(others, written, keys, values)
            _outdate_refused(first, keys, written, taken)
        elif others:
            self._copy_later(partial(_replace, others, written), keys, values)
        self.touch([*prefix_keys, *compress(keys, taken)])
        return taken

    def has(self, keys: Keys) -> list[bool]:
        found = self.tiers[0].has(keys)
        for tier in self.tiers[1:]:
            self._await(missing := [key for key, there in zip(keys, found, strict=True) if not there])
            later = iter(tier.has(missing))
            found = [there or next(later) for there in found]
        return found

    def touch(self, keys: Keys) -> None:
        self.tiers[0].touch(keys)
        for tier in self.tiers[1:] if keys else ():
            self.writes.add(partial(tier.touch, keys), {object(): _TASK_BYTES})

    def delete(self, keys: Keys) -> list[bool]:
        self.writes.flush()
        deleted = _any(tier.delete(keys) for tier in self.tiers)
        for tier in self.tiers if len(self.tiers) > 1 else ():  # or a tier that was out would bring them back
            tier.outdate([] if tier.available else keys)
        return deleted

    def pin(self, keys: Keys, pinned: bool) -> list[bool]:
        self.writes.flush()
        return _any(tier.pin(keys, pinned) for tier in self.tiers)

    def _await(self, keys: Iterable[str]) -> None:
        """The first tier may have evicted a value that the others haven't got yet."""
        for write in filter(None, map(self._unwritten.get, keys)):
            write.done.wait()

    def _copy_later(self, write: Callable[[Keys, list[Tensor]], object], keys: Keys, values: Sequence[Tensor]) -> None:
        copies = [value.detach().to("cpu", copy=True) for value in values]
        nbytes = _TASK_BYTES + sum(value.nbytes for value in copies)
        self._unwritten.update(dict.fromkeys(keys, self.writes.add(partial(write, keys, copies), {object(): nbytes})))


def _replace(tiers: Sequence[Tier], taken: list[bool], keys: Keys, values: Sequence[Tensor]) -> list[bool]:
    """Write to each of `tiers`. Returns which values any tier has, with those that an earlier one has `taken`."""
    results = [tier.set(keys, values) for tier in tiers]
    taken = _any([taken, *results])
    for tier, written in zip(tiers, results, strict=True):
        _outdate_refused(tier, keys, written, taken)
    return taken


def _outdate_refused(tier: Tier, keys: Keys, written: list[bool], taken: list[bool]) -> None:
    """Once any tier has `taken` a value, one that refuses it mustn't go on serving the one before."""
    tier.outdate([key for key, here, anywhere in zip(keys, written, taken, strict=True) if anywhere and not here])


def _fill(tiers: Sequence[Tier], keys: Keys, values: Sequence[Tensor]) -> None:
    """A key that was written meanwhile has a newer value."""
    for tier in tiers:
        absent = [not there for there in tier.has(keys)]
        tier.set(list(compress(keys, absent)), list(compress(values, absent)))


def _any(results: Iterable[list[bool]]) -> list[bool]:
    return list(map(any, zip(*results, strict=True)))
