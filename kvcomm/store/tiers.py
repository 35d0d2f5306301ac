"""Several stores as one."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress

from torch import Tensor

from kvcomm.errors import ConfigError
from kvcomm.store.base import Keys, KVStore, TierStats
from kvcomm.store.tier import Tier

_MOST_WAITING = 256 << 20  # bytes of background writes; a caller with more waits for them
_TASK_BYTES = 1 << 14


class TieredStore(KVStore):
    """Stores from fastest to slowest, each under its own cap.

    A write goes to the first at once, and to the others in the background. What is read from a later one is promoted:
    copied to those before it, also in the background.
    """

    def __init__(self, tiers: Iterable[KVStore]) -> None:
        given = list(tiers) if isinstance(tiers, Iterable) else []
        if not given or not all(isinstance(each, KVStore) for each in given):
            raise ConfigError("a TieredStore takes a list of one store or more")
        self._tiers = [tier for each in given for tier in tiers_of(each).values()]
        self._background = ThreadPoolExecutor(1, "kvcomm-tiers")
        self._waiting, self._changed = 0, threading.Condition()
        self._unwritten = Counter[str]()

    def __repr__(self) -> str:
        return f"TieredStore({self._tiers})"

    def keys(self, prefix: str = "") -> list[str]:
        return sorted({key for tier in self._tiers for key in tier.keys(prefix)})

    def clear(self) -> None:
        self.flush()
        for tier in self._tiers:
            tier.clear()

    def verify(self) -> list[str]:
        self.flush()
        return sorted({key for tier in self._tiers for key in tier.verify()})

    def stats(self) -> list[TierStats]:
        return [{**tier.stats()[0], "name": name} for name, tier in tiers_of(self).items()]

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting)

    def close(self) -> None:
        self._background.shutdown()
        for tier in self._tiers:
            tier.close()

    def _get(
        self, keys: Keys, targets: Sequence[Tensor | None] | None = None, promote: bool = False
    ) -> list[Tensor | None]:
        values: list[Tensor | None] = [None] * len(keys)
        for depth, tier in enumerate(self._tiers):
            missing = [at for at, value in enumerate(values) if value is None]
            if depth == 1 and missing:
                self._await(keys[at] for at in missing)
            read = tier._get([keys[at] for at in missing], targets and [targets[at] for at in missing])
            for at, value in zip(missing, read, strict=True):
                values[at] = value
            if promote and depth and (found := {keys[at]: each for at in missing if (each := values[at]) is not None}):
                self._copy_later(partial(_fill, self._tiers[:depth]), list(found), list(found.values()))
        return values

    def _read(self, keys: Keys, targets: Sequence[Tensor | None], prefix_keys: Keys) -> list[Tensor | None]:
        values = self._get(keys, targets, promote=True)
        self._touch([*prefix_keys, *keys])
        return values

    def _set(self, keys: Keys, values: Sequence[Tensor]) -> list[bool]:
        first, *others = self._tiers
        written = first._set(keys, values)
        if all(written):
            self._copy_later(partial(_replace, others, written), keys, values)
            return written
        self.flush()  # the caller is owed the truth about the others, and earlier writes must land first
        taken = _replace(others, written, keys, values)
        _outdate_refused(first, keys, written, taken)
        return taken

    def _has(self, keys: Keys) -> list[bool]:
        found = self._tiers[0]._has(keys)
        self._await(key for key, there in zip(keys, found, strict=True) if not there)
        for tier in self._tiers[1:]:
            later = iter(tier._has([key for key, there in zip(keys, found, strict=True) if not there]))
            found = [there or next(later) for there in found]
        return found

    def _touch(self, keys: Keys) -> None:
        if keys:
            self._tiers[0]._touch(keys)
            for tier in self._tiers[1:]:
                self._later(partial(tier._touch, keys), _TASK_BYTES)

    def _delete(self, keys: Keys) -> list[bool]:
        self.flush()
        deleted = _any(tier._delete(keys) for tier in self._tiers)
        for tier in self._tiers:
            tier._outdate(keys if tier._out.locked() else [])
        return deleted

    def _pin(self, keys: Keys, pinned: bool) -> list[bool]:
        self.flush()
        return _any(tier._pin(keys, pinned) for tier in self._tiers)

    def _await(self, keys: Iterable[str]) -> None:
        """The first tier may have evicted a value that the others haven't got yet."""
        wanted = set(keys)
        with self._changed:
            self._changed.wait_for(lambda: wanted.isdisjoint(self._unwritten))

    def _copy_later(self, write: Callable[[Keys, list[Tensor]], object], keys: Keys, values: Sequence[Tensor]) -> None:
        copies = [value.detach().to("cpu", copy=True) for value in values]
        self._later(partial(write, keys, copies), _TASK_BYTES + sum(value.nbytes for value in copies), keys)

    def _later(self, task: Callable[[], object], nbytes: int, keys: Keys = ()) -> None:
        def run() -> None:
            try:
                task()
            finally:
                with self._changed:
                    self._waiting -= nbytes
                    self._unwritten -= Counter(keys)
                    self._changed.notify_all()

        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self._waiting + nbytes <= _MOST_WAITING)
            self._waiting += nbytes
            self._unwritten.update(keys)
        with suppress(RuntimeError):  # the store is closed, or the interpreter is shutting down
            self._background.submit(run)
            return
        run()


def tiers_of(store: KVStore) -> dict[str, Tier]:
    """By name, fastest first. A second of one kind is `disk2`, and so on."""
    named, counts = {}, Counter[str]()
    for tier in store._tiers if isinstance(store, TieredStore) else [store]:
        if not isinstance(tier, Tier):
            raise ConfigError(f"expected one of kvcomm's stores, got {type(tier).__name__}")
        counts[kind := tier._medium.kind] += 1
        named[f"{kind}{counts[kind]}" if counts[kind] > 1 else kind] = tier
    return named


def _replace(tiers: Sequence[Tier], taken: list[bool], keys: Keys, values: Sequence[Tensor]) -> list[bool]:
    """Write to each of `tiers`. Returns which values any tier has, with those that an earlier one has `taken`."""
    results = [tier._set(keys, values) for tier in tiers]
    taken = _any([taken, *results])
    for tier, written in zip(tiers, results, strict=True):
        _outdate_refused(tier, keys, written, taken)
    return taken


def _outdate_refused(tier: Tier, keys: Keys, written: list[bool], taken: list[bool]) -> None:
    """Once any tier has `taken` a value, one that refuses it mustn't go on serving the one before."""
    tier._outdate([key for key, here, anywhere in zip(keys, written, taken, strict=True) if anywhere and not here])


def _fill(tiers: Sequence[Tier], keys: Keys, values: Sequence[Tensor]) -> None:
    """A key that was written meanwhile has a newer value."""
    for tier in tiers:
        absent = [not there for there in tier._has(keys)]
        tier._set(list(compress(keys, absent)), list(compress(values, absent)))


def _any(results: Iterable[list[bool]]) -> list[bool]:
    return list(map(any, zip(*results, strict=True)))
