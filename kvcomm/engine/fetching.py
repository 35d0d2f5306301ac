"""Reading from the store what a prompt could use and the engine's memory lacks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kvcomm.cache.arriving import Arriving, Lost
from kvcomm.cache.index import MIN_RUN, Fetched, IndexEntry, Matches
from kvcomm.cache.layout import KV, KVLayout, LayerKV, uninitialised
from kvcomm.cache.segment import Segment
from kvcomm.engine.staging import segment_bytes
from kvcomm.errand import Errand
from kvcomm.prompt.index import Hit
from kvcomm.prompt.tokens import Prompt, Tokens
from kvcomm.store.base import KVStore
from kvcomm.store.blocks import Block, layer_views, unpack
from kvcomm.store.keys import Space
from kvcomm.store.passages import Passage, marked, runs_of, whole
from kvcomm.store.prefixes import BRANCH_TOKENS, Chain
from kvcomm.store.tier import Tier
from kvcomm.store.tiers import tiers_of

_READ_THROUGH = 4096  # bytes between two spans, up to which one read is cheaper than two

Start = Callable[[Callable[[Errand], object]], Errand]


class _Incoming(Arriving):
    """Some positions of a passage."""

    def __init__(
        self, layout: KVLayout, tier: Tier, passage: Passage, positions: range, errand: Errand, start: Start
    ) -> None:
        self._layout, self.tier, self._positions, self._errand, self._start = layout, tier, positions, errand, start
        self.blocks = [block for block in passage.blocks if block.overlaps(positions.start, positions.stop)]
        self._kv = layout.allocate(len(positions))
        self._filled = Counter[int]()  # tokens, by layer
        self.lost = False

    @property
    def complete(self) -> bool:
        return all(map(self.has, range(len(self._layout.layers))))

    def has(self, layer: int) -> bool:
        return self._filled[layer] == len(self._positions)

    def fill(self, block: Block, value: torch.Tensor | None) -> None:
        if unpack(self._layout, block, value, self._kv, self._positions):
            tokens = min(block.end, self._positions.stop) - max(block.start, self._positions.start)
            self._filled.update(dict.fromkeys(block.layers(self._layout), tokens))
        else:
            self.lost = True

    def read(self, layer: int, start: int, length: int) -> LayerKV:
        if not self.has(layer):
            self._errand.wait(lambda: self.has(layer) or self.lost)
            if not self.has(layer):
                raise Lost
        return self._kv.read(layer, start, length)

    def sample(self, layer: int, start: int, length: int, wanted: Tokens) -> LayerKV:
        layout, first = self._layout.layers[layer], self._positions.start + start
        rows, done = np.zeros((length, size := layout.bytes_per_token), np.uint8), []

        def read(errand: Errand) -> None:
            for block in self.blocks:
                if layer in block.layers(self._layout):
                    positions = wanted[(block.start <= wanted + first) & (wanted + first < block.end)] + first
                    spans = _merged(positions, _READ_THROUGH // size)
                    origin = block.offsets(self._layout)[layer - block.first_layer] - block.start * size
                    ranges = [range(origin + span.start * size, origin + span.stop * size) for span in spans]
                    if (found := self.tier._spans(block.key, ranges) if spans else []) is None:
                        return
                    for span, data in zip(spans, found, strict=True):
                        rows[span.start - first : span.stop - first] = np.frombuffer(data, np.uint8).reshape(-1, size)
                    errand.step()
            done.append(True)

        self._start(read).wait()
        if not done:
            return self.read(layer, start, length)
        return LayerKV(*(view.to(layout.keys.device) for view in layer_views(layout, torch.from_numpy(rows))))


@dataclass(eq=False)
class Fetch:
    """One prompt's reads. What they find is as if the engine had it, for this call; see `Memory.match`."""

    store: KVStore
    space: Space
    layout: KVLayout
    prompt: Prompt
    salt: str
    known: Matches
    start: Start
    room: int | None  # of the call's buffer, if it is for a call
    _buffer: KV | None = None
    _listings: list[IndexEntry] = field(default_factory=list)
    _planned: bool = False

    def run(self, passages: bool, streamed: bool = False) -> Fetched:
        """If `streamed`, passages are returned while they are still arriving."""

        def work(errand: Errand) -> None:
            exact = self._read_prefix(errand)
            incoming = list(self._find_passages(exact, errand)) if passages else []
            self._planned = True
            errand.step()
            self._read_passages(incoming, errand)

        self.start(work).wait(lambda: streamed and self._planned)
        listings = [each for each in list(self._listings) if (streamed and self._planned) or is_complete(each.segment)]
        return Fetched(listings, self._buffer if listings and listings[0].exact else None)

    def _read_prefix(self, errand: Errand) -> int:
        """Returns the length of the exact prefix with what was read."""
        known, tokens = self.known.exact_tokens, self.prompt.tokens
        if len(tokens) - known <= BRANCH_TOKENS:
            return known
        blocks, end = Chain(self.space, tokens).stored(self.store, known)
        if (end := min(end, len(tokens) - 1)) - known < BRANCH_TOKENS:
            return known
        blocks = [block for block in blocks if block.overlaps(known, end)]
        if self.room:
            self._buffer = self.layout.allocate(self.room)
        positions = range(known, end)
        kv = self._buffer.view(known, len(positions)) if self._buffer else self.layout.allocate(len(positions))
        # It reads on past a fault, so that every damaged chunk is found now, and written anew after this call.
        values = self._values(self.store, blocks, errand)
        if lost := [block.start for block, value in values if not unpack(self.layout, block, value, kv, positions)]:
            if (end := lost[0]) <= known:
                return known
            kv = kv.view(0, end - known) if self._buffer else self.layout.copy(kv, 0, end - known)
        nbytes = segment_bytes(self.layout, end - known)
        segment = Segment(tokens[known:end].copy(), known, kv, nbytes, self.salt, "(store)", "prompt")
        self._listings.append(IndexEntry(segment, tokens, exact=True, movable=False))
        return end

    def _find_passages(self, exact: int, errand: Errand) -> Iterator[_Incoming]:
        tokens = self.prompt.tokens
        within = [
            range(max(part.start, exact), part.end) for part in self.prompt.parts if part.kind in ("plain", "slot")
        ]
        wanted = np.zeros(len(tokens), dtype=bool)
        for span in within:
            wanted[span.start : span.stop] = True
        for match in self.known.others:
            wanted[match.start : match.end] = False
        for tier in tiers_of(self.store).values():
            if wanted.sum() < MIN_RUN:
                return
            hits: dict[Passage, list[Hit[Passage]]] = {}
            for hit in runs_of(whole(tier, marked(tier, self.space, tokens, wanted)), tokens, within):
                if wanted[hit.start : hit.end].sum() >= MIN_RUN:
                    wanted[hit.start : hit.end] = False
                    hits.setdefault(hit.item, []).append(hit)
            errand.step()
            for passage, its_hits in hits.items():
                yield self._expect(tier, passage, its_hits, errand)

    def _expect(self, tier: Tier, passage: Passage, hits: list[Hit[Passage]], errand: Errand) -> _Incoming:
        first, last = min(hit.offset for hit in hits), max(hit.offset + len(hit) for hit in hits)
        if 2 * (last - first) >= len(passage.tokens):  # so that the next prompt with this text finds it in one piece
            first, last = 0, len(passage.tokens)
        positions = range(passage.start + first, passage.start + last)
        incoming = _Incoming(self.layout, tier, passage, positions, errand, self.start)
        salience = tier._get([passage.salience])[0] if passage.salience else None
        salience = None if salience is None else salience[:, first:last].clone()
        nbytes = segment_bytes(self.layout, len(positions)) + (0 if salience is None else salience.nbytes)
        tokens = passage.tokens[first:last].copy()
        segment = Segment(
            tokens,
            positions.start,
            incoming,
            nbytes,
            self.salt,
            passage.producer,
            passage.origin,
            salience,
            source=passage.key,
        )
        self._listings.append(IndexEntry(segment, tokens))
        return incoming

    def _read_passages(self, incoming: Sequence[_Incoming], errand: Errand) -> None:
        """The first layers of all come before the later ones of any."""
        for layer in sorted({block.first_layer for each in incoming for block in each.blocks}):
            for each in incoming:
                blocks = [block for block in each.blocks if block.first_layer == layer]
                for block, value in self._values(each.tier, blocks, errand):
                    each.fill(block, value)

    def _values(
        self, store: KVStore, blocks: list[Block], errand: Errand
    ) -> Iterator[tuple[Block, torch.Tensor | None]]:
        """Each is read over the one before it, so that its memory has been touched and is still in the cache."""
        sizes = [block.offsets(self.layout)[-1] for block in blocks]
        scratch = uninitialised(max(sizes, default=0), torch.device("cpu"), torch.uint8)
        for block, size in zip(blocks, sizes, strict=True):
            yield block, store._get([block.key], [scratch[:size]])[0]
            errand.step()


def is_complete(segment: Segment) -> bool:
    return not isinstance(segment.kv, _Incoming) or segment.kv.complete


def _merged(positions: Tokens, gap: int) -> list[range]:
    """Ascending positions as spans, which run on over gaps of up to `gap`."""
    pieces = np.split(positions, np.flatnonzero(np.diff(positions) > gap + 1) + 1)
    return [range(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece)]
