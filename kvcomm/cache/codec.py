"""KV as bytes, for stores and for hand-overs.

A *record* holds tensors of [tokens, ...], interleaved: for each token, its row of each tensor in turn. A store makes
one record of a layer's keys and values, and a hand-over makes one of each. It is a uint8 tensor of [bytes] on the host.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from kvcomm.cache.layout import KV, copy_quietly, uninitialised

TensorSpec = tuple[torch.dtype, Sequence[int]]  # a dtype and a shape


def allocate(nbytes: int) -> Tensor:
    return uninitialised(nbytes, torch.device("cpu"), torch.uint8)


def by_token(kv: KV, layer: int, start: int, length: int) -> list[Tensor]:
    """Views of a layer's keys and values, each [tokens, kv_heads, size]."""
    return [tensor[0].transpose(0, 1) for tensor in kv.read(layer, start, length)]


def encode(tensors: Sequence[Tensor], record: Tensor) -> None:
    """Fill `record` from tensors of any strides, on any device."""
    for view, tensor in zip(views(record, [(each.dtype, each.shape) for each in tensors]), tensors, strict=True):
        copy_quietly(view, tensor)


def decode(record: Tensor, targets: Sequence[Tensor]) -> None:
    for view, target in zip(views(record, [(each.dtype, each.shape) for each in targets]), targets, strict=True):
        copy_quietly(target, view)


def views(record: Tensor, specs: Sequence[TensorSpec]) -> list[Tensor]:
    """The tensors in a record, without a copy."""
    edges, found = list(accumulate((prod(shape[1:]) * dtype.itemsize for dtype, shape in specs), initial=0)), []
    for (dtype, shape), start in zip(specs, edges, strict=False):
        rows = record.view(dtype).view(shape[0], edges[-1] // dtype.itemsize)
        found.append(rows.narrow(1, start // dtype.itemsize, prod(shape[1:])).view(*shape))
    return found
