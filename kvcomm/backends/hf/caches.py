"""Between our KV and the caches of transformers."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from kvcomm.cache.layout import KV, KVLayout, LayerKV, TensorLayout
from kvcomm.errors import InvalidRequest, ModelError

__all__ = ["BufferCache", "DynamicCache", "Snapshot", "move_cache", "to_dynamic_cache"]


@dataclass
class _Cursor:
    """Where the pass under way writes."""

    start: int = 0
    end: int = 0
    scattered: Tensor | None = None  # [queries], unless they are all of [start, end)
    prepare: Callable[[int], None] | None = None
    written: Callable[[int], None] = lambda layer: None
    claimed_length: int | None = None  # what the model is told in place of `start`


class _BufferLayer(DynamicLayer):
    def __init__(self, index: int, buffer: LayerKV, cursor: _Cursor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._index, self._buffer, self._cursor = index, buffer, cursor
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._cursor.prepare:
            self._cursor.prepare(self._index)
        kv = self._write(self._buffer.keys, key_states), self._write(self._buffer.values, value_states)
        self._cursor.written(self._index)
        return kv

    def _write(self, buffer: Tensor, states: Tensor) -> Tensor:
        cursor = self._cursor
        if cursor.scattered is None:
            buffer.narrow(2, cursor.start, cursor.end - cursor.start).copy_(states)
        else:
            buffer.index_copy_(2, cursor.scattered.to(buffer.device), states)
        return buffer.narrow(2, 0, cursor.end)

    def get_seq_length(self) -> int:
        return self._cursor.claimed_length or self._cursor.start


class BufferCache(Cache):
    """Lets the stock model write into a preallocated buffer, at any positions, and attend to it in place."""

    def __init__(self, buffer: KV, claimed_length: int | None = None) -> None:
        self._cursor = _Cursor(claimed_length=claimed_length)
        super().__init__(layers=[_BufferLayer(*layer, self._cursor) for layer in enumerate(buffer.layers)])

    def move_to(self, buffer: KV) -> None:
        self.layers = [_BufferLayer(*layer, self._cursor) for layer in enumerate(buffer.layers)]

    def aim(self, start: int, end: int, scattered: Tensor | None) -> None:
        """The next pass writes [start, end), or only the `scattered` positions in it, and sees [0, end)."""
        self._cursor.start, self._cursor.end, self._cursor.scattered = start, end, scattered

    def prepare(self, prepare: Callable[[int], None] | None) -> None:
        """From now on, call `prepare` with each layer before that is written or read."""
        self._cursor.prepare = prepare

    def tell(self, written: Callable[[int], None]) -> None:
        """From now on, call `written` with each layer that has its KV. It may raise to end the pass."""
        self._cursor.written = written


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of a cache of any kind."""

    _cache: Any
    nbytes: int
    devices: frozenset[torch.device]

    @classmethod
    def of(cls, cache: Any) -> "Snapshot":
        copies: dict[int, Any] = {}
        copied = copy.deepcopy(cache, copies)
        tensors = [each for each in copies.values() if isinstance(each, Tensor)]
        nbytes = sum(tensor.untyped_storage().nbytes() + 1024 for tensor in tensors)
        return cls(copied, nbytes, frozenset(tensor.device for tensor in tensors))

    def restore(self) -> Any:
        return copy.deepcopy(self._cache)


def to_dynamic_cache(layers: Iterable[LayerKV]) -> DynamicCache:
    """A copy that the stock model accepts."""
    return DynamicCache(layers)


@torch.no_grad()
def move_cache(layout_for: Callable[[int], KVLayout], cache: DynamicCache, offset: int, drop_num: int) -> DynamicCache:
    """A new cache without the first `drop_num` tokens, and with the rest moved by `offset` positions."""
    layers = _layers_of(layout_for(0), cache)
    length = layers[0].keys.shape[2]
    if not (layout := layout_for(length)).movable:
        raise ModelError(f"no rotation moves this model's keys in a cache of {length:,} tokens")
    if not isinstance(offset, Integral):
        raise InvalidRequest(f"offset must be a whole number, got {offset!r}")
    if not isinstance(drop_num, Integral) or not 0 <= drop_num <= length:
        raise InvalidRequest(f"drop_num must be a whole number from 0 to the cache's {length} tokens, got {drop_num!r}")

    def move(tensor_layout: TensorLayout, tensor: Tensor) -> Tensor:
        kept = tensor[:, :, drop_num:]
        if tensor_layout.rotation is None:
            return kept
        return tensor_layout.rotation.shift(int(offset), kept.device)(kept, torch.empty_like(kept))

    return to_dynamic_cache(
        LayerKV(*map(move, layer.tensors, kv)) for layer, kv in zip(layout.layers, layers, strict=True)
    )


def _layers_of(layout: KVLayout, cache: Any) -> list[LayerKV]:
    if not isinstance(cache, DynamicCache):
        raise InvalidRequest(f"expected a DynamicCache, got {type(cache).__name__}")
    held: list[Any] = cache.layers
    if all(getattr(layer, "keys", None) is None for layer in held[len(layout.layers) :]):
        held = held[: len(layout.layers)]  # the others read these layers' KV
    if not held or any(layer.keys is None or layer.keys.dim() != 4 for layer in held):
        raise InvalidRequest("the cache is empty")
    layers = [LayerKV(layer.keys, layer.values) for layer in held]
    shapes = [(tensor.shape[1], tensor.shape[3]) for layer in layers for tensor in layer]
    if shapes != [(tensor.heads, tensor.size) for layer in layout.layers for tensor in layer.tensors]:
        raise InvalidRequest("the cache is another model's: its layers or heads differ")
    if any(layer.keys.shape[2] != cache.get_seq_length(index) for index, layer in enumerate(layers)):
        raise InvalidRequest("the cache has dropped tokens outside a sliding window; fill a plain DynamicCache()")
    return layers
