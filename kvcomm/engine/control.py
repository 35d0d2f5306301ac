"""Cache control for a chat: its engine's own memory, and then the tiers of its store."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from kvcomm.backends.hf.variants import Variants
from kvcomm.cache.segment import Segment, SegmentMatch
from kvcomm.engine.memory import Memory
from kvcomm.engine.scope import scope
from kvcomm.engine.storage import Storage
from kvcomm.prompt.codec import ChatCodec
from kvcomm.prompt.tokens import Part, Prompt
from kvcomm.store.control import CacheControl, Content, ContentOptions
from kvcomm.store.keys import KeySpace
from kvcomm.store.models import Registration, choose
from kvcomm.store.prefixes import Chain
from kvcomm.store.stack import TierStack
from kvcomm.store.tier import TierStats
from kvcomm.store.tier_control import Held, TierControl

_ENGINE = "engine"


class EngineControl(CacheControl):
    """A chat's `cache`. Without `model`, content is this engine's, under the adapters that are active."""

    def __init__(
        self,
        variants: Variants,
        memory: Memory,
        storage: Storage | None,
        codec: ChatCodec,
        check_usable: Callable[[], None],
    ) -> None:
        self._variants, self._memory, self._storage, self._check_usable = variants, memory, storage, check_usable
        self._stack, self._owned = storage.stack if storage else TierStack([]), False
        self._own_codec, self._codec, self._codecs = codec, None, {}

    def stats(self) -> list[TierStats]:
        usage = self._memory.usage()
        own = TierStats(
            name=_ENGINE,
            location=_ENGINE,
            available=True,
            bytes=usage["bytes"],
            cap=usage["memory"],
            faults=usage["dropped"],
        )
        return [own, *super().stats()]

    @property
    def _own(self) -> Registration:
        return self._storage.registration if self._storage else Registration(name=self._variants.name, id=_ENGINE)

    def _tiers(self) -> Mapping[str, TierControl]:
        return {_ENGINE: _EngineTierControl(self._memory, self._is_own), **self._store_tiers()}

    def _is_own(self, space: KeySpace) -> bool:
        return (space.model, space.world_size) == (self._own.id, 1)

    def _model(self, model: str | None, world_size: int) -> Registration:
        if model in (None, self._own.name) and world_size == 1:
            return self._own
        return choose({self._own, *self._registered()}, self._own.id if model is None else model, world_size)

    def _codec_of(self, model: Registration) -> ChatCodec:
        return self._own_codec if model.id == self._own.id else super()._codec_of(model)

    def _resolve(self, content: Content, options: ContentOptions, space: KeySpace) -> Chain:
        chain = super()._resolve(content, options, space)
        if not self._is_own(chain.space):
            return chain
        return Chain(replace(chain.space, variant=self._variants.select(None, len(chain.tokens)).tag), chain.tokens)

    def _settle(self) -> None:
        self._check_usable()
        if self._storage:
            self._storage.writes.flush()
        super()._settle()

    def _load(self, chain: Chain) -> int:
        if not self._storage:
            return 0
        if not self._is_own(chain.space):
            return super()._load(chain)
        layout = self._variants.layout_for(len(chain.tokens))
        # A prompt's last token is never taken from storage, so this one has a token more.
        tokens = np.append(chain.tokens, 0)
        prompt, salt = Prompt(tokens, (Part(0, len(tokens) - 1, "plain"),), ""), _scope_of(chain)
        return self._storage.load(prompt, salt, layout)


class _EngineTierControl(TierControl):
    def __init__(self, memory: Memory, is_own: Callable[[KeySpace], bool]) -> None:
        self._memory, self._is_own = memory, is_own

    def held(self, content: Chain) -> Held:
        prefix, runs = self._find(content)
        pinned = bool(prefix or runs) and self._memory.pinned.issuperset(match.segment for match in (*prefix, *runs))
        return Held(prefix[-1].end if prefix else 0, sum(map(len, runs)), pinned)

    def pin(self, content: Chain, pinned: bool) -> int:
        return self._memory.pin(self._segments(content), pinned)

    def evict(self, content: Chain, force: bool) -> int:
        removed = 0
        while count := self._memory.remove(self._segments(content) - (frozenset() if force else self._memory.pinned)):
            removed += count  # one copy of a text may have hidden another
        if self._is_own(content.space):
            removed += self._memory.remove(self._memory.conversations_with(content.tokens, _scope_of(content)))
        return removed

    def clear(self) -> None:
        self._memory.clear()

    def _find(self, content: Chain) -> tuple[tuple[SegmentMatch, ...], tuple[SegmentMatch, ...]]:
        """Its prefix, and the runs in it."""
        return self._memory.find(content.tokens, _scope_of(content)) if self._is_own(content.space) else ((), ())

    def _segments(self, content: Chain) -> set[Segment]:
        return {match.segment for matches in self._find(content) for match in matches}


def _scope_of(content: Chain) -> str:
    return scope(content.space.salt, content.space.variant)
