"""The one tensor layout: for each layer, keys and values of [1, kv_heads, tokens, size], as in transformers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol

import numpy as np
import psutil
import torch
from torch import Tensor

from kvcomm.cache.devices import upload
from kvcomm.cache.rope import Rotation

_TENSOR_OVERHEAD = 512  # bytes of bookkeeping that torch and Python keep for a view
_PAGE = 4096


class LayerKV(NamedTuple):
    keys: Tensor
    values: Tensor


class KVHandle(Protocol):
    """KV that is read a layer at a time, wherever it is kept."""

    def read(self, layer: int, start: int, length: int) -> LayerKV:
        """The tokens [start, start + length) of a layer, on that layer's device. The caller must not write to them."""


@dataclass(frozen=True, eq=False)
class KV:
    """KV in the model's own memory."""

    layers: Sequence[LayerKV]
    stack: Tensor | None = None  # the same memory as [layers, 2, kv_heads, tokens, size], if all tensors are alike

    @classmethod
    def of_stack(cls, stack: Tensor) -> "KV":
        return cls(list(map(LayerKV, stack[:, 0].split(1), stack[:, 1].split(1))), stack)

    def read(self, layer: int, start: int, length: int) -> LayerKV:
        keys, values = self.layers[layer]
        return LayerKV(keys.narrow(2, start, length), values.narrow(2, start, length))

    def touch(self) -> "KV":
        """Have the host map all of its memory now, on one thread. The first touch costs more than a copy does."""
        for tensor in (tensor for layer in self.layers for tensor in layer if tensor.is_cpu):
            tensor.view(torch.uint8).numpy().reshape(-1)[::_PAGE] = 0
        return self

    def clear(self) -> None:
        for tensor in [each for layer in self.layers for each in layer] if self.stack is None else [self.stack]:
            tensor.zero_()

    def view(self, start: int, length: int) -> "KV":
        if self.stack is not None:
            return KV.of_stack(self.stack.narrow(3, start, length))
        return KV([self.read(layer, start, length) for layer in range(len(self.layers))])


def is_stacked(handle: KVHandle) -> bool:
    return isinstance(handle, KV) and handle.stack is not None


def read_layers(handle: KVHandle, layers: range, start: int, length: int) -> LayerKV:
    """As `read`, with `layers` along the first dimension. Several need KV that `is_stacked`."""
    if isinstance(handle, KV) and handle.stack is not None:
        return LayerKV(*handle.stack[layers.start : layers.stop].narrow(3, start, length).unbind(1))
    (layer,) = layers
    return handle.read(layer, start, length)


@dataclass(frozen=True)
class TensorLayout:
    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device
    rotation: Rotation | None  # None: it doesn't depend on position


@dataclass(frozen=True)
class LayerLayout:
    keys: TensorLayout
    values: TensorLayout  # rotates under latent attention, which keeps the rotary part there
    window: int | None  # how many tokens a query sees, itself included

    @property
    def tensors(self) -> tuple[TensorLayout, TensorLayout]:
        return self.keys, self.values

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor.heads * tensor.size * tensor.dtype.itemsize for tensor in self.tensors)


@dataclass(frozen=True)
class KVLayout:
    layers: tuple[LayerLayout, ...]
    movable: bool  # whether the rotations account for all that position does to the KV

    @cached_property
    def _tensors(self) -> list[TensorLayout]:
        return [tensor for layer in self.layers for tensor in layer.tensors]

    @cached_property
    def bytes_per_token(self) -> int:
        return sum(layer.bytes_per_token for layer in self.layers)

    @cached_property
    def turns_alike(self) -> bool:
        """Whether one rotation serves the keys of all layers, and one the values."""
        return len({layer.tensors for layer in self.layers}) == 1

    @property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self._tensors}

    def nbytes(self, tokens: int) -> int:
        """What `allocate(tokens)` costs."""
        return tokens * self.bytes_per_token + len(self._tensors) * _TENSOR_OVERHEAD

    def allocate(self, tokens: int) -> KV:
        """Room for `tokens` tokens, not initialised, in one allocation for each device and dtype."""
        if len({replace(tensor, rotation=None) for tensor in set(self._tensors)}) == 1:
            first = self._tensors[0]
            shape = (len(self.layers), 2, first.heads, tokens, first.size)
            return KV.of_stack(uninitialised(prod(shape), first.device, first.dtype).view(shape))
        sizes = defaultdict(list)
        for tensor in self._tensors:
            sizes[tensor.device, tensor.dtype].append(tensor.heads * tokens * tensor.size)
        pieces = {
            (device, dtype): iter(uninitialised(sum(counts), device, dtype).split(counts))
            for (device, dtype), counts in sizes.items()
        }

        def take(tensor: TensorLayout) -> Tensor:
            piece: Tensor = next(pieces[tensor.device, tensor.dtype])
            return piece.view(1, tensor.heads, tokens, tensor.size)

        return KV([LayerKV(take(layer.keys), take(layer.values)) for layer in self.layers])

    def copy(self, source: KVHandle, start: int, length: int, room: int = 0) -> KV:
        """A copy of some tokens that keeps nothing else of `source` alive, in a buffer of at least `room`."""
        copied = self.allocate(max(length, room))
        depth = len(self.layers)
        for layers in groups(range(depth), depth if is_stacked(source) and is_stacked(copied) else 1):
            pairs = zip(read_layers(copied, layers, 0, length), read_layers(source, layers, start, length), strict=True)
            for target, tensor in pairs:
                target.copy_(tensor)
        return copied


def groups(layers: range, size: int) -> list[range]:
    return [layers[at : at + size] for at in range(0, len(layers), size)]


def uninitialised(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """On the host it comes from NumPy, which asks for huge pages. Touching small ones costs more than assembly does."""
    if device.type != "cpu" or not count:
        return torch.empty(count, device=device, dtype=dtype)
    return torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype)


def copy_quietly(target: Tensor, source: Tensor) -> None:
    """On the host, through NumPy. Torch would start a second team of threads, which slows the pass beside it."""
    if all(each.is_cpu and each.numel() and each.stride(-1) == 1 for each in (target, source)):
        np.copyto(target.view(torch.uint8).numpy(), source.view(torch.uint8).numpy())
    elif source.is_cpu and target.is_cuda:
        upload(target, source)
    else:
        target.copy_(source)


def free_memory(devices: Iterable[torch.device]) -> int:
    """The bytes that are free on `devices`. Any but a CUDA device is taken to share the host's memory."""
    cuda = [device for device in devices if device.type == "cuda"]
    return sum(torch.cuda.mem_get_info(device)[0] for device in cuda) if cuda else psutil.virtual_memory().available
