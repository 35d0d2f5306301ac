"""Writing stored KV into a call's buffer, corrected and rotated on the way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from kvcomm.cache.arriving import Arriving
from kvcomm.cache.devices import send
from kvcomm.cache.layout import KV, KVHandle, KVLayout, LayerKV, TensorLayout, groups, is_stacked, read_layers
from kvcomm.cache.rope import Rotation, Turn
from kvcomm.cache.segment import SegmentMatch
from kvcomm.prompt.tokens import Tokens
from kvcomm.steps import step

# Of the layers that go through assembly together. A CPU wants them to stay in its cache, and a GPU wants few launches.
_NUMBERS_ON_HOST, _NUMBERS_ON_DEVICE = 1 << 18, 1 << 25

Correction = Callable[[int, Tensor, Tensor], object]
"""Called with a layer's index, keys and values, which it changes in place. They are un-rotated fp32 copies."""


class Additive(ABC):
    """A correction that is computed from the KV itself, for several layers at once and without copies of its own."""

    features: Tensor  # [tokens, features]
    strength: float

    @abstractmethod
    def change(self, layers: range, side: int, inputs: Tensor) -> Tensor:
        """What to add `strength` times to the keys (side 0) or the values (1): [layers, kv_heads, tokens, size].

        `inputs` are those, un-rotated, with `features` beside them. Layer 0 is never corrected.
        """


@dataclass(frozen=True)
class Reuse:
    """Take a match's KV from storage, through `correction` if there is one."""

    match: SegmentMatch
    correction: Correction | Additive | None = None


class Mover:
    """Takes `length` tokens from one position to another. None stands for no position: un-rotated."""

    def __init__(self, source: int | None, target: int | None, length: int) -> None:
        self._source, self._target, self._length = source, target, length
        self._turns: dict[tuple[Rotation, torch.device], Turn] = {}

    def __call__(self, layout: TensorLayout, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """The result goes into `out`, or into a new fp32 tensor."""
        if layout.rotation is None or self._source == self._target:
            with step("copy"):
                return tensor.to(torch.float32, copy=True) if out is None else out.copy_(tensor)
        with step("rotate"):
            if (key := (layout.rotation, layout.device)) not in self._turns:
                self._turns[key] = self._turn(*key)
            return self._turns[key](tensor, out)

    def _turn(self, rotation: Rotation, device: torch.device) -> Turn:
        angles = (
            sign * rotation.angles(start, self._length, device)
            for sign, start in ((1, self._target), (-1, self._source))
            if start is not None
        )
        return rotation.turn(reduce(torch.add, angles), device)


class Unrotated:
    """Some tokens of stored KV, read a layer at a time as fp32 copies that don't depend on position."""

    def __init__(self, layout: KVLayout, source: KVHandle, offset: int, position: int, length: int) -> None:
        self._layout, self._source, self._offset, self._length = layout, source, offset, length
        self._mover = Mover(position, None, length)

    @classmethod
    def base(cls, layout: KVLayout, match: SegmentMatch) -> "Unrotated":
        segment = match.segment
        return cls(layout, segment.kv, match.offset, segment.start + match.offset, len(match))

    def __getitem__(self, layer: int) -> LayerKV:
        stored = self._source.read(layer, self._offset, self._length)
        return LayerKV(*map(self._mover, self._layout.layers[layer].tensors, stored))


class Placement:
    """Writes a match's KV where the match stands in the prompt. Each number is read from memory and written once."""

    def __init__(self, layout: KVLayout, buffer: KV, reuse: Reuse) -> None:
        self._layout, self._buffer, self._match, self._correction = layout, buffer, reuse.match, reuse.correction
        self._source, length = reuse.match.segment.kv, len(reuse.match)
        stored_at = reuse.match.segment.start + reuse.match.offset
        self._stays = not reuse.correction and stored_at == reuse.match.start
        self._move = Mover(stored_at, reuse.match.start, length)
        self._unrotate, self._rotate = Mover(stored_at, None, length), Mover(None, reuse.match.start, length)
        self._inputs: dict[tuple[torch.Size, torch.device], Tensor] = {}
        self._written: set[int] = set()

    @property
    def waits(self) -> bool:
        """Whether its KV is still arriving."""
        return isinstance(self._source, Arriving) and not self._source.has(len(self._layout.layers) - 1)

    def write_all(self) -> None:
        for layers in (range(1), *groups(range(1, len(self._layout.layers)), self._together())):
            self._write(layers)

    def write(self, layer: int, glance: Tokens | None = None) -> None:
        """A probe that will only `glance` at some positions needn't wait for the layer's turn."""
        if layer in self._written:
            return
        match, source, layers = self._match, self._source, range(layer, layer + 1)
        if glance is not None and not self._correction and isinstance(source, Arriving) and not source.has(layer):
            wanted = glance[(match.start <= glance) & (glance < match.end)] - match.start
            self._put(layers, self._move, source.sample(layer, match.offset, len(match), wanted))
        else:
            self._write(layers)
            self._written.add(layer)

    def _together(self) -> int:
        """How many layers."""
        if not (is_stacked(self._source) and self._layout.turns_alike) or callable(self._correction):
            return 1
        keys = self._layout.layers[0].keys
        most = _NUMBERS_ON_HOST if keys.device.type == "cpu" and not self._stays else _NUMBERS_ON_DEVICE
        return 2 * max(1, most // (2 * keys.heads * len(self._match) * keys.size))  # even, for the threads' sake

    def _write(self, layers: range) -> None:
        correction = self._correction
        stored = read_layers(self._source, layers, self._match.offset, len(self._match))
        if isinstance(correction, Additive) and layers.start > 0:
            self._add(layers, correction, stored)
        elif callable(correction):
            copied = LayerKV(*map(self._unrotate, self._layout.layers[layers.start].tensors, stored))
            with step("correct"):
                correction(layers.start, *copied)
            self._put(layers, self._rotate, copied)
        else:
            self._put(layers, self._move, stored)

    def _add(self, layers: range, correction: Additive, stored: LayerKV) -> None:
        for side, (layout, tensor, out) in enumerate(self._sides(layers, stored)):
            if (key := (tensor.shape, tensor.device)) not in self._inputs:
                features = send(correction.features, tensor.device)
                self._inputs[key] = features.new_empty(*tensor.shape[:-1], layout.size + features.shape[1])
                self._inputs[key][..., layout.size :] = features
            base = self._unrotate(layout, tensor, self._inputs[key][..., : layout.size])
            with step("correct"):
                change = correction.change(layers, side, self._inputs[key])
                torch.add(base, change, alpha=correction.strength, out=change if layout.rotation else out)
            if layout.rotation:
                self._rotate(layout, change, out)

    def _put(self, layers: range, mover: Mover, kv: LayerKV) -> None:
        for layout, tensor, out in self._sides(layers, kv):
            mover(layout, tensor, out)

    def _sides(self, layers: range, kv: LayerKV) -> Iterator[tuple[TensorLayout, Tensor, Tensor]]:
        """The keys and then the values, each with its layout and its place in the buffer."""
        target = read_layers(self._buffer, layers, self._match.start, len(self._match))
        return zip(self._layout.layers[layers.start].tensors, kv, target, strict=True)
