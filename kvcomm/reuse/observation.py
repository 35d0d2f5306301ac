"""Anchors: observations of how a segment's KV changed on a route."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomm.cache.assemble import Unrotated
from kvcomm.cache.layout import KV, KVHandle, KVLayout
from kvcomm.cache.segment import SegmentMatch


class Route(NamedTuple):
    """Who computed a segment, who reads it now, and in which slot."""

    producer: str
    reader: str
    slot: str
    salt: str


@dataclass(frozen=True, eq=False)
class Signature:
    """A run's base values, which anchors are compared by."""

    source: tuple[int, int]  # the segment's serial, and the run's offset in it
    values: Tensor  # [tokens, every layer's values], so that the first tokens are one block of memory
    energy: list[float]  # the squared norm of the first 1, 2, ... tokens

    @classmethod
    def of(cls, layout: KVLayout, match: SegmentMatch) -> "Signature":
        device = layout.layers[0].values.device
        rows = []
        for index, layer in enumerate(layout.layers):
            keys, values = match.segment.kv.read(index, match.offset, len(match))
            # Under latent attention the values hold the rotary part, and the keys hold the content.
            rows.append((keys if layer.values.rotation else values)[0].transpose(0, 1).to(device))
        alike = len({row.shape for row in rows}) == 1
        values = torch.cat(rows if alike else [row.flatten(1) for row in rows], dim=1).flatten(1)
        return cls.from_values(cls.source_of(match), values)

    @classmethod
    def from_values(cls, source: tuple[int, int], values: Tensor) -> "Signature":
        norms = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32).cpu().double()
        return cls(source, values, norms.square().cumsum(0).tolist())

    @staticmethod
    def source_of(match: SegmentMatch) -> tuple[int, int]:
        return match.segment.serial, match.offset

    def __len__(self) -> int:
        return len(self.values)

    def distances(self, others: list["Signature"]) -> Tensor:
        """The L2 distance to as many first tokens of each of `others`, [others] in fp64, reading each once."""
        own = self.values.flatten().float()
        products = torch.stack([own @ other.values[: len(self)].flatten().float() for other in others])
        energy = torch.tensor([other.energy[len(self) - 1] for other in others], dtype=torch.float64)
        return (energy + self.energy[-1] - 2 * products.cpu().double()).clamp_min(0).sqrt()


@dataclass(eq=False)
class Observation:
    """One anchor. All of its KV is un-rotated."""

    _signature: Signature = field(repr=False)
    _change: KV = field(repr=False)  # true minus base
    # The literal that followed. Its true KV is kept, not a difference: weights sum to 1, so the blend is the same,
    # and it stays right when the literal's base is evicted and computed anew.
    _literal_tokens: bytes = field(repr=False)
    _literal: KV | None = field(repr=False)
    nbytes: int
    uses: int = 0

    @classmethod
    def _of(
        cls, layout: KVLayout, signature: Signature, change: KV, literal_tokens: bytes, literal: KV | None
    ) -> "Observation":
        following = layout.nbytes(literal.layers[0].keys.shape[2] if literal else 0)
        nbytes = signature.values.nbytes + 32 * len(signature) + layout.nbytes(len(signature)) + following
        return cls(signature, change, literal_tokens, literal, nbytes)

    def __len__(self) -> int:
        return len(self._signature)


def observe(layout: KVLayout, truth: KVHandle, run: SegmentMatch, literal: range, literal_tokens: bytes) -> Observation:
    """Compare a run's base KV with `truth`, the exact KV of the whole prompt. `literal` may be empty."""
    signature = Signature.of(layout, run)
    change = _unrotated_copy(layout, truth, range(run.start, run.end), minus=Unrotated.base(layout, run))
    following = _unrotated_copy(layout, truth, literal) if literal else None
    return Observation._of(layout, signature, change, literal_tokens, following)


def _unrotated_copy(layout: KVLayout, truth: KVHandle, span: range, minus: Unrotated | None = None) -> KV:
    true = Unrotated(layout, truth, span.start, span.start, len(span))
    copied = layout.allocate(len(span))
    for index, layer in enumerate(copied.layers):
        kv = true[index]
        if minus:
            for tensor, base in zip(kv, minus[index], strict=True):
                tensor.sub_(base)
        for target, tensor in zip(layer, kv, strict=True):
            target.copy_(tensor)
    return copied
