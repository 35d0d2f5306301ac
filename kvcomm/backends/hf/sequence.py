"""One call's KV: in a buffer of ours or, for a model that needs it, in the model's own cache."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvcomm.backends.hf.caches import BufferCache, Snapshot, to_dynamic_cache
from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.backends.hf.variants import Variant
from kvcomm.cache.assemble import Placement, Reuse
from kvcomm.cache.layout import KV, KVLayout
from kvcomm.cache.pool import Allocation
from kvcomm.cache.segment import SegmentMatch
from kvcomm.prompt.tokens import Tokens

_WORTH_A_SNAPSHOT = 16  # tokens since the last
_LEAST_GROWTH = 512  # tokens


class Sequence:
    """The buffer's first `length` tokens are filled. It grows if a reply outgrows its `room`."""

    def __init__(self, variant: Variant, room: int, buffer: KV | None = None) -> None:
        self.variant = variant
        self.buffer: KV = buffer or self.layout.allocate(room)
        self.loan: Allocation | None = None  # if its buffer is the engine's spare one
        self.ends_early = False  # its next pass is a probe's
        self.length = 0
        self.cache = BufferCache(self.buffer)
        self.snapshots: dict[int, Snapshot] = {}  # by length; a buffer needs none, because it can be cut anywhere
        self._tokens = np.zeros(room, dtype=np.int64)
        self._placed: dict[SegmentMatch, Reuse] = {}
        self._awaited: dict[SegmentMatch, Placement] = {}  # each layer of these is assembled when a pass reaches it

    @classmethod
    def borrowing(cls, variant: Variant, loan: Allocation) -> "Sequence":
        sequence = cls(variant, loan.room, loan.buffer)
        sequence.loan = loan
        if variant.graphs:  # they read past the last token, where a NaN would spread even through the mask
            loan.buffer.clear()
        return sequence

    @property
    def layout(self) -> KVLayout:
        return self.variant.layout

    @property
    def room(self) -> int:
        return len(self._tokens)

    def append(self, token: int) -> int:
        """Take a token whose KV a batched step will write. Returns its position."""
        self._make_room(self.length + 1)
        self._tokens[self.length] = token
        return self.length

    def place(self, stored: Iterable[Reuse]) -> None:
        """Assemble stored KV. What a probe had placed isn't assembled twice."""
        new = {reuse.match: reuse for reuse in stored if self._placed.get(reuse.match) != reuse}
        for match, reuse in new.items():
            if (placement := Placement(self.layout, self.buffer, reuse)).waits:
                self._awaited[match] = placement
            else:
                self._awaited.pop(match, None)
                placement.write_all()
        self._placed.update(new)

    def prefill(self, tokens: Tokens, stored: Iterable[Reuse], computed: Tokens, edges: Iterable[int]) -> Tensor:
        """Compute the positions `computed` of a prompt. At `edges`, later prompts are likely to part from it."""
        self._tokens[: len(tokens)] = tokens
        logits = self._fill(stored, computed, edges)[-1]
        self._placed, self._awaited = {}, {}  # which lets go of their segments
        self.cache.prepare(None)
        return logits

    def run(self, tokens: Tokens, positions: Tokens, keep: int = 1, watch: AttentionCapture | None = None) -> Tensor:
        """Compute `tokens` at the ascending `positions`. Returns the logits after the last `keep`."""
        self._make_room(end := int(positions[-1]) + 1)
        self._tokens[positions] = tokens
        if end > self.variant.longest and self.variant.beyond:
            # Every token now turns at other frequencies, so none of the KV so far holds.
            self.variant, tokens, positions = self.variant.beyond, self._tokens[:end], np.arange(end)
        logits = self._pass(tokens, positions, keep, watch)
        self.length = end
        return logits

    def export(self) -> Any:
        """A cache of the filled tokens that the stock model accepts. Nothing else has a part in it."""
        return to_dynamic_cache(self.buffer.read(layer, 0, self.length) for layer in range(len(self.buffer.layers)))

    def head(self, length: int, room: int) -> "Sequence":
        """A copy of the first `length` tokens, in a buffer of its own."""
        copied = Sequence(self.variant, room, self.layout.copy(self.buffer, 0, length, room))
        copied._tokens[:length], copied.length = self._tokens[:length], length
        return copied

    def _make_room(self, length: int) -> None:
        if length > self.room:
            room = max(length, self.room + max(_LEAST_GROWTH, self.room // 4))
            self.buffer, self.loan = self.layout.copy(self.buffer, 0, self.length, room), None
            self._tokens = np.pad(self._tokens, (0, room - self.room))
            self.cache.move_to(self.buffer)

    def _fill(self, stored: Iterable[Reuse], computed: Tokens, edges: Iterable[int]) -> Tensor:
        self.place(stored)
        return self.run(self._tokens[computed], computed)

    def _pass(self, tokens: Tokens, positions: Tokens, keep: int, watch: AttentionCapture | None) -> Tensor:
        logits = None
        if self._awaited:
            self.cache.prepare(partial(_assemble_layer, list(self._awaited.values()), watch, int(positions[-1]) + 1))
        elif self.variant.graphs and self.loan and keep == 1 and not (watch or self.ends_early):
            logits = self.variant.graphs.run(self.loan, tokens, positions)
        return self.variant.forward.in_buffer(self.cache, tokens, positions, keep, watch) if logits is None else logits


def _assemble_layer(awaited: list[Placement], watch: AttentionCapture | None, length: int, layer: int) -> None:
    glance = None
    if watch and watch.sees:
        glance = np.arange(length) if layer in watch.layers else watch.sees(layer)
    for placement in awaited:
        placement.write(layer, glance)


class OwnCacheSequence(Sequence):
    """Recurrent state can't be cut or moved. So a prefix is reused only whole, from a snapshot taken at its end."""

    def __init__(self, variant: Variant, room: int, resumes: bool) -> None:
        super().__init__(variant, room)
        self._resumes = resumes
        self._own: Any = None
        self._own_length = 0

    def export(self) -> Any:
        return self._own

    def _fill(self, stored: Iterable[Reuse], computed: Tokens, edges: Iterable[int]) -> Tensor:
        for reuse in stored:
            self._own, self._own_length = reuse.match.segment.snapshot.restore(), reuse.match.end
        end = int(computed[-1]) + 1
        for edge in sorted(edges) if self._resumes else ():
            if self._own_length + _WORTH_A_SNAPSHOT <= edge < end:
                self._run_to(edge)
                self.snapshots[edge] = Snapshot.of(self._own)
        return self._run_to(end)

    def _run_to(self, end: int) -> Tensor:
        return self.run(self._tokens[self._own_length : end], np.arange(self._own_length, end))

    def _pass(self, tokens: Tokens, positions: Tokens, keep: int, watch: AttentionCapture | None) -> Tensor:
        end = int(positions[-1]) + 1
        if positions[0] != self._own_length or (len(tokens) > 1 and not self._resumes):
            self._own, tokens, positions = None, self._tokens[:end], np.arange(end)
        logits, self._own = self.variant.forward.on_cache(self._own, tokens, positions, keep)
        self._own_length = end
        return logits
