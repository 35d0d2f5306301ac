"""One decoding step for several sequences, each in its own buffer.

The model runs once, on a batch of single tokens, so its weights are read once. Only attention goes row by row.
No buffer is padded or copied, so a sequence joins and leaves for nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from kvcomm.cache.layout import KV, KVLayout, LayerKV

AttendOne = Callable[[Tensor, Tensor, Tensor], Tensor]  # attention for one row


class Unbatchable(Exception):
    """The model works on its KV or its mask between the cache and attention, where it would see only the new tokens."""


class _RowsLayer(DynamicLayer):
    def __init__(self, index: int, rows: "Rows") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._index, self._written, self._length = index, rows.written, max(rows.positions)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._written[id(key_states)] = self._index, LayerKV(key_states, value_states)
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self._length


class Rows:
    """Row i's token is at `positions[i]` of `buffers[i]`."""

    def __init__(self, layout: KVLayout, buffers: Sequence[KV], positions: Sequence[int]) -> None:
        self._layout, self._buffers, self.positions = layout, buffers, positions
        self.written: dict[int, tuple[int, LayerKV]] = {}  # what the cache gave back, by the identity of its keys
        self.attended: set[int] = set()

    def cache(self) -> Cache:
        return Cache(layers=[_RowsLayer(index, self) for index in range(len(self._layout.layers))])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, one: AttendOne) -> Tensor:
        """Returns [rows, 1, heads, size]."""
        layer, new = self.written.get(id(key), (0, None))
        if new is None or new.values is not value or mask is None or mask.numel() != len(self.positions):
            raise Unbatchable
        return self.attend_in(layer, query, key, value, one)

    def attend_in(self, layer: int, query: Tensor, key: Tensor, value: Tensor, one: AttendOne) -> Tensor:
        self.attended.add(layer)
        window, outputs = self._layout.layers[layer].window, []
        for buffer, at, *row in zip(
            self._buffers, self.positions, *(each.split(1) for each in (query, key, value)), strict=True
        ):
            start = max(0, at + 1 - window) if window else 0
            keys, values = buffer.read(layer, start, at + 1 - start)
            keys.narrow(2, at - start, 1).copy_(row[1])
            values.narrow(2, at - start, 1).copy_(row[2])
            outputs.append(one(row[0], keys, values))
        return torch.cat(outputs)


def attend_one(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """A KV head's query heads stand in for a run of queries, so that it is read once for all of them."""
    _, heads, _, size = query.shape
    grouped = query.reshape(1, keys.shape[1], -1, size)
    return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(1, 1, heads, -1)
