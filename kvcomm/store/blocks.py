"""KV as stored values. A block is some layers of some tokens: by layer, then by token, keys and values."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomm.cache.layout import KV, KVLayout, LayerKV, LayerLayout, copy_quietly, uninitialised
from kvcomm.cache.segment import SegmentMatch

_SLAB_TOKENS, _SLAB_BYTES = 1024, 2 << 20


class Block(NamedTuple):
    key: str
    start: int  # the positions that its keys are rotated for
    end: int
    first_layer: int = 0
    end_layer: int | None = None  # None: all from the first

    def layers(self, layout: KVLayout) -> range:
        return range(len(layout.layers))[self.first_layer : self.end_layer]

    def offsets(self, layout: KVLayout) -> list[int]:
        """The byte at which each of its layers starts, and then its size."""
        sizes = (layout.layers[layer].bytes_per_token * (self.end - self.start) for layer in self.layers(layout))
        return list(accumulate(sizes, initial=0))

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


def slabs(layout: KVLayout, name: str, start: int, end: int) -> list[Block]:
    """Blocks of many tokens and few layers, so that a pass can begin before its later layers are read."""
    depth = len(layout.layers)
    step = max(1, _SLAB_BYTES * depth // (min(end - start, _SLAB_TOKENS) * layout.bytes_per_token))
    return [
        Block(f"slab/{name}-{layer}-{at}", at, min(at + _SLAB_TOKENS, end), layer, min(layer + step, depth))
        for layer in range(0, depth, step)
        for at in range(start, end, _SLAB_TOKENS)
    ]


def pack(layout: KVLayout, block: Block, sources: Iterable[SegmentMatch]) -> Tensor:
    """The block's bytes, from `sources`, which cover its positions between them."""
    value = uninitialised(block.offsets(layout)[-1], torch.device("cpu"), torch.uint8)
    needed = [source for source in sources if block.overlaps(source.start, source.end)]
    for layer, views in _views(layout, block, value):
        for source in needed:
            start, end = max(source.start, block.start), min(source.end, block.end)
            kv = source.segment.kv.read(layer, source.offset + start - source.start, end - start)
            for view, tensor in zip(views, kv, strict=True):
                copy_quietly(view.narrow(2, start - block.start, end - start), tensor)
    return value


def unpack(layout: KVLayout, block: Block, value: Tensor | None, target: KV, positions: range) -> bool:
    """Copy to `target`, which is for `positions`, what the block has of them. False: `value` isn't that block."""
    if value is None or value.dtype != torch.uint8 or value.shape != (block.offsets(layout)[-1],):
        return False
    start, end = max(positions.start, block.start), min(positions.stop, block.end)
    for layer, views in _views(layout, block, value):
        for view, tensor in zip(views, target.read(layer, start - positions.start, end - start), strict=True):
            copy_quietly(tensor, view.narrow(2, start - block.start, end - start))
    return True


def layer_views(layer: LayerLayout, rows: Tensor) -> LayerKV:
    """Bytes of [tokens, row] as keys and values."""
    parts = rows.split(_widths(layer), 1)
    views = (
        part.view(tensor.dtype).unflatten(1, (tensor.heads, tensor.size)).transpose(0, 1)[None]
        for part, tensor in zip(parts, layer.tensors, strict=True)
    )
    return LayerKV(*views)


def _widths(layer: LayerLayout) -> list[int]:
    """The bytes of a token's keys, and of its values."""
    return [tensor.heads * tensor.size * tensor.dtype.itemsize for tensor in layer.tensors]


def _views(layout: KVLayout, block: Block, value: Tensor) -> Iterator[tuple[int, LayerKV]]:
    offsets = block.offsets(layout)
    for layer, start, end in zip(block.layers(layout), offsets, offsets[1:], strict=False):
        yield layer, layer_views(layout.layers[layer], value[start:end].view(block.end - block.start, -1))
