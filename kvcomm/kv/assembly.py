"""Writing stored KV into a call's buffer, corrected and rotated on the way."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomm.kv.arriving import Arriving
from kvcomm.kv.layout import KV, KVHandle, KVLayout, LayerKV, TensorLayout
from kvcomm.kv.rope import Rotation, Turn
from kvcomm.kv.segment import Match
from kvcomm.prompt.tokens import Tokens

Correction = Callable[[int, Tensor, Tensor], object]
"""Called with a layer's index, keys and values, which it changes in place. They are un-rotated fp32 copies."""


@dataclass(frozen=True)
class Reuse:
    """Take a match's KV from storage, through `correction` if there is one."""

    match: Match
    correction: Correction | None = None


class Mover:
    """Takes `length` tokens from one position to another. None stands for no position: un-rotated."""

    def __init__(self, source: int | None, target: int | None, length: int) -> None:
        self._source, self._target, self._length = source, target, length
        self._turns: dict[tuple[Rotation, torch.device], Turn] = {}

    def __call__(self, layout: TensorLayout, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """The result goes into `out`, or into a new fp32 tensor."""
        if layout.rotation is None or self._source == self._target:
            return tensor.to(torch.float32, copy=True) if out is None else out.copy_(tensor)
        key = (layout.rotation, layout.device)
        if key not in self._turns:
            angles = self._angles(layout.rotation, self._target) - self._angles(layout.rotation, self._source)
            self._turns[key] = layout.rotation.turn(angles, layout.device)
        return self._turns[key](tensor, out)

    def _angles(self, rotation: Rotation, start: int | None) -> Tensor:
        return torch.zeros(()) if start is None else rotation.angles(start, self._length)


class Unrotated:
    """Some tokens of stored KV, read a layer at a time as fp32 copies that don't depend on position."""

    def __init__(self, layout: KVLayout, source: KVHandle, offset: int, position: int, length: int) -> None:
        self._layout, self._source, self._offset, self._length = layout, source, offset, length
        self._mover = Mover(position, None, length)

    @classmethod
    def base(cls, layout: KVLayout, match: Match) -> "Unrotated":
        segment = match._segment
        return cls(layout, segment.kv, match._offset, segment.start + match._offset, len(match))

    def __getitem__(self, layer: int) -> LayerKV:
        stored = self._source.read(layer, self._offset, self._length)
        return LayerKV(*map(self._mover, self._layout.layers[layer].tensors, stored))


class Placement:
    """Writes a match's KV where the match stands in the prompt, a layer at a time."""

    def __init__(self, layout: KVLayout, buffer: KV, reuse: Reuse) -> None:
        self._layout, self._buffer, self._reuse = layout, buffer, reuse
        match = reuse.match
        self._base = Unrotated.base(layout, match)
        self._mover = Mover(None if reuse.correction else match._segment.start + match._offset, match.start, len(match))
        self._written: set[int] = set()

    @property
    def waits(self) -> bool:
        """Whether its KV is still arriving."""
        kv = self._reuse.match._segment.kv
        return isinstance(kv, Arriving) and not kv.has(len(self._layout.layers) - 1)

    def write_all(self) -> None:
        for layer in range(len(self._layout.layers)):
            self.write(layer)

    def write(self, layer: int, glance: Tokens | None = None) -> None:
        """A probe that will only `glance` at some positions needn't wait for the layer's turn."""
        if layer in self._written:
            return
        match, correction, source = self._reuse.match, self._reuse.correction, self._reuse.match._segment.kv
        if glance is not None and not correction and isinstance(source, Arriving) and not source.has(layer):
            wanted = glance[(match.start <= glance) & (glance < match.end)] - match.start
            self._put(layer, source.sample(layer, match._offset, len(match), wanted))
            return
        kv = self._base[layer] if correction else source.read(layer, match._offset, len(match))
        if correction:
            correction(layer, *kv)
        self._put(layer, kv)
        self._written.add(layer)

    def _put(self, layer: int, kv: LayerKV) -> None:
        target = self._buffer.read(layer, self._reuse.match.start, len(self._reuse.match))
        for layout, tensor, out in zip(self._layout.layers[layer].tensors, kv, target, strict=True):
            self._mover(layout, tensor, out)
