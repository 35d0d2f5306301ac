"""An engine's side of its store: what it reads before a call, and what it writes after a commit."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from kvcomm.backends.hf.fingerprint import fingerprint, model_id
from kvcomm.backends.hf.variants import Variants, is_portable
from kvcomm.cache.index import Fetched, IndexEntry
from kvcomm.cache.layout import KVLayout
from kvcomm.cache.segment import Segment, SegmentMatch
from kvcomm.config import KVCommConfig
from kvcomm.engine.call import Call
from kvcomm.engine.fetching import Fetch
from kvcomm.engine.learning import Learning
from kvcomm.engine.memory import Memory
from kvcomm.engine.openmp import disband_team
from kvcomm.engine.request import Request
from kvcomm.engine.scope import salt_and_variant
from kvcomm.engine.shards import Shards
from kvcomm.policies.dense import Dense
from kvcomm.prompt.tokens import Prompt, Tokens
from kvcomm.store.base import KVStore, stack_of
from kvcomm.store.keys import KeySpace
from kvcomm.store.models import Registration
from kvcomm.store.opening import open_store
from kvcomm.store.passages import complete, passage_key, read_passages
from kvcomm.store.prefixes import Chain
from kvcomm.store.queue import Write, WriteBackQueue
from kvcomm.store.watchdog import Heartbeat, Watchdog
from kvcomm.store.writing import Writer

_LEAST_QUEUE = 1 << 30  # bytes; so that an engine with little memory of its own can still fill a store
_WRITE_DELAY = 0.05  # seconds after a commit before writing begins: a team's next call comes sooner
_LONGEST_SILENCE = 60.0  # of a disk that hangs, for one who waits for writes; a server has its own timeout


class Storage:
    """An engine's use of its store. After a call, all that it used is written to every tier that lacks it."""

    def __init__(self, config: KVCommConfig, variants: Variants, memory: Memory, learning: Learning) -> None:
        self._variants, self._memory, self._learning, self._timeout = variants, memory, learning, config.store_timeout
        self._owned = not isinstance(config.store, KVStore)
        self.stack = stack_of(open_store(config.store, self._timeout) if self._owned else config.store)
        self._watchdog = Watchdog("the store")  # while it is stalled, no call waits for the store
        self.identify()
        self.writes = WriteBackQueue(
            max(memory.limit, _LEAST_QUEUE),
            delay=_WRITE_DELAY,
            timeout=_LONGEST_SILENCE,
            routine=self._routine,
            after_write=disband_team,  # merging learned state runs torch
        )
        self._held = WeakKeyDictionary[Request, list[Write]]()
        memory.on_finish = self._finish

    def identify(self) -> None:
        """Take the model as it is now, register it, and add what others have learned for it."""
        model, layout = self._variants.model, self._variants.findings.layout
        weights = fingerprint(model, layout)
        self.registration = Registration.of(self._variants.name, model_id(model, weights), layout)
        self._shards = Shards(
            self.stack, self._learning, self.registration.id, weights, layout, self._memory.limit // 2
        )
        self._watchdog.run(self._join, _LONGEST_SILENCE)

    def space(self, scope: str) -> KeySpace | None:
        """None for a variant that means something else in another process."""
        salt, variant = salt_and_variant(scope)
        return KeySpace(self.registration.id, salt, variant, 1, self.registration.mla) if is_portable(variant) else None

    def fetch(self, call: Call[Any]) -> Fetched:
        order = call.order
        if isinstance(order.policy, Dense):
            return Fetched()
        fetch = self._fetch(order.prompt, order.salt, order.variant.layout, order.request, call.room)
        return fetch.run(order.policy.moves_kv) if fetch else Fetched()

    def load(self, prompt: Prompt, scope: str, layout: KVLayout) -> int:
        """Into the engine's memory. Returns how many segments that made."""
        fetch = self._fetch(prompt, scope, layout, None, None)
        return sum(map(self._memory.adopt, fetch.run(layout.movable).listings)) if fetch else 0

    def has_document(self, scope: str, tokens: Tokens) -> bool:
        """Whether this text was preloaded, by any process."""
        found: list[object] = []
        if (space := self.space(scope)) and not self._watchdog.stalled:
            key, tiers = passage_key(space, tokens, preloaded=True), self.stack.tiers
            self._watch(
                lambda _: found.extend(each for tier in tiers for each in complete(tier, read_passages(tier, [key])))
            )
        return bool(found)

    def stage(
        self,
        request: Request,
        scope: str,
        layout: KVLayout,
        exact: Tokens,
        sources: Sequence[SegmentMatch],
        passages: Iterable[IndexEntry],
    ) -> None:
        """When `request` commits, write the sequence `exact`, whose KV `sources` have, and `passages`."""
        if not (space := self.space(scope)):
            return
        texts = {
            each.segment: each.exact and each.segment.start + len(each.segment.tokens) <= len(exact)
            for each in passages
        }
        segments = frozenset(texts).union(source.segment for source in sources)
        write = partial(self._write, Chain(space, exact.copy()), layout, sources, texts)
        held = self.writes.add(write, {segment: segment.nbytes for segment in segments}, held=True)
        self._held.setdefault(request, []).append(held)
        if request._finished:
            held.discard()

    def stage_document(self, request: Request, layout: KVLayout, document: Segment) -> None:
        self.stage(request, document.salt, layout, document.tokens[:0], [], [IndexEntry(document, document.tokens)])

    def forget(self, segments: Iterable[Segment]) -> None:
        """For stored KV that has proved faulty."""
        keys = [segment.source for segment in segments if segment.source]
        self.writes.add(partial(self.stack.delete, keys))

    def close(self) -> None:
        self.writes.flush()
        self.writes.stop()
        if self._owned:
            self.stack.close()

    def _finish(self, request: Request, commit: bool) -> None:
        for write in self._held.pop(request, []):
            (write.commit if commit else write.discard)()

    def _fetch(
        self, prompt: Prompt, scope: str, layout: KVLayout, request: Request | str | None, room: int | None
    ) -> Fetch | None:
        if not (space := self.space(scope)) or self._watchdog.stalled:
            return None
        known = self._memory.match(prompt, scope, request)
        return Fetch(self.stack, space, layout, prompt, scope, known, self._watch, room)

    def _write(
        self, chain: Chain, layout: KVLayout, sources: Sequence[SegmentMatch], passages: dict[Segment, bool]
    ) -> None:
        self._register()
        for tier in self.stack.tiers:
            writer = Writer(tier, chain.space, layout, self.writes.give_way)
            writer.write_prefix(chain, sources)
            for segment, in_chain in passages.items():
                writer.write_passage(segment, chain if in_chain else None)
            # Last, so that they are evicted last: a prefix needs its beginning, and what was learned cost most.
            tier.touch([*self._shards.keys, *(block.key for block in chain.blocks)])

    def _join(self, _: Heartbeat) -> None:
        self._register()
        self._shards.read()

    def _routine(self) -> None:
        shards = self._shards
        shards.read()
        shards.write()

    def _register(self) -> None:
        for tier in self.stack.tiers:
            self.registration.write(tier)

    def _watch(self, work: Callable[[Heartbeat], object]) -> None:
        self._watchdog.run(work, self._timeout)
