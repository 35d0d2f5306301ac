"""The `anchor` policy's state: observations of how texts' KV changed on a route."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Self

import torch
from torch import Tensor

from kvcomm.reuse.interface import KVView, Packed, State

Layers = tuple[Tensor, ...]  # layer 0's keys, its values, layer 1's keys...: each [1, kv_heads, tokens, size]

_TENSOR_OVERHEAD = 512  # bytes
_loaded_sources = count(-1, -1)  # no stored text has such a source, so none passes for a loaded anchor's own


@dataclass(frozen=True, eq=False)
class Signature:
    """A run's base values, which anchors are compared by."""

    values: Tensor  # [tokens, every layer's values], so that the first tokens are one block of memory

    @classmethod
    def of(cls, base: KVView) -> "Signature":
        device = base.content(0).device
        rows = [base.content(layer)[0].transpose(0, 1).to(device) for layer in range(base.layers)]
        alike = len({row.shape for row in rows}) == 1
        return cls(torch.cat(rows if alike else [row.flatten(1) for row in rows], dim=1).flatten(1))

    @cached_property
    def energy(self) -> list[float]:
        """The squared norm of the first 1, 2, ... tokens."""
        norms = torch.linalg.vector_norm(self.values, dim=1, dtype=torch.float32).cpu().double()
        return list(norms.square().cumsum(0).tolist())

    def distances(self, others: list["Signature"]) -> Tensor:
        """The L2 distance to as many first tokens of each of `others`, [others] in fp64, reading each once."""
        own, length = self.values.flatten().float(), len(self.values)
        products = torch.stack([own @ other.values[:length].flatten().float() for other in others])
        energy = torch.tensor([other.energy[length - 1] for other in others], dtype=torch.float64)
        return (energy + self.energy[-1] - 2 * products.cpu().double()).clamp_min(0).sqrt()


@dataclass(frozen=True, eq=False)
class Observation:
    """One anchor. All of its KV is un-rotated."""

    source: tuple[int, int]  # that of the match that it was made from
    signature: Signature
    change: Layers  # true minus base
    # The literal that followed. Its true KV is kept, not a difference: weights sum to 1, so the blend is the same,
    # and it stays right when the literal's base is evicted and computed anew.
    literal_tokens: bytes
    literal: Layers
    uses: int = 0

    @classmethod
    def of(cls, source: tuple[int, int], base: KVView, true: KVView, literal_tokens: bytes, literal: KVView) -> Self:
        """From a run's base and true KV, and the true KV of the literal after it, which may be empty."""
        anchor = cls(source, Signature.of(base), _copy(true, base), literal_tokens, _copy(literal) if literal else ())
        _ = anchor.signature.energy  # now, so that no later call's first token waits for it
        return anchor

    def __len__(self) -> int:
        return len(self.signature.values)

    @cached_property
    def nbytes(self) -> int:
        tensors = (self.signature.values, *self.change, *self.literal)
        return sum(tensor.nbytes + _TENSOR_OVERHEAD for tensor in tensors) + 32 * len(self)


def _copy(true: KVView, minus: KVView | None = None) -> Layers:
    copies: list[Tensor] = []
    for layer in range(true.layers):
        kv = true.layer(layer) if minus is None else map(Tensor.sub_, true.layer(layer), minus.layer(layer))
        copies += (tensor.to(true.content(layer).dtype).contiguous() for tensor in kv)
    return tuple(copies)


@dataclass(frozen=True, eq=False)
class AnchorPool(State):
    """A route's anchors, oldest first."""

    kind = "anchor"

    anchors: tuple[Observation, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(anchor.nbytes for anchor in self.anchors)

    def with_anchor(self, anchor: Observation, max_anchors: int, window: int) -> Self:
        """A full route first drops the least used of its `window` oldest anchors."""
        kept = list(self.anchors)
        while len(kept) >= max_anchors:
            kept.remove(min(kept[:window], key=lambda each: each.uses))
        return type(self)((*kept, anchor))

    def after_use(self, source: tuple[int, int]) -> Self:
        """The anchor is named by its source, so that a waiting update never keeps an evicted one alive."""
        return type(self)(tuple(replace(each, uses=each.uses + (each.source == source)) for each in self.anchors))

    def shrink(self) -> Self | None:
        """Without the shortest anchor, which is eligible least often."""
        shortest = min(self.anchors, key=len, default=None)
        return type(self)(kept) if (kept := tuple(each for each in self.anchors if each is not shortest)) else None

    def merge(self, other: Self, related: bool) -> Self:
        held = [anchor.signature.energy for anchor in self.anchors]
        return type(self)((*self.anchors, *(each for each in other.anchors if each.signature.energy not in held)))

    def pack(self) -> Packed:
        tensors = {
            f"anchor.{number}.{part}.{at}": tensor
            for number, each in enumerate(self.anchors)
            for part, held in (
                ("signature", [each.signature.values]),
                ("change", each.change),
                ("literal", each.literal),
            )
            for at, tensor in enumerate(held)
        }
        anchors = [{"uses": anchor.uses, "literal": anchor.literal_tokens.hex()} for anchor in self.anchors]
        return Packed({"anchors": anchors}, tensors)

    @classmethod
    def unpack(cls, packed: Packed, devices: Sequence[torch.device]) -> Self:
        def layers(name: str) -> Layers:
            found = (packed.tensors.get(f"{name}.{at}") for at in range(2 * len(devices)))
            return tuple(each.to(devices[at // 2]) for at, each in enumerate(found) if each is not None)

        return cls(
            tuple(
                Observation(
                    (next(_loaded_sources), 0),
                    Signature(layers(f"anchor.{number}.signature")[0]),
                    layers(f"anchor.{number}.change"),
                    bytes.fromhex(each["literal"]),
                    layers(f"anchor.{number}.literal"),
                    each["uses"],
                )
                for number, each in enumerate(packed.fields["anchors"])
            )
        )
