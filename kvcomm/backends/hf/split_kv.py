"""Causal attention for some of the positions on a CPU, without a mask of all queries by all keys.

The keys are taken a stretch at a time, each with all the queries that come after its start. Only queries inside a
stretch need a mask, and the stretches' results are merged by their softmax totals.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcomm.prompt.tokens import Tokens

_STRETCH = 512  # keys: the kernel's own block
_FEW = 128  # queries after a stretch, up to which masking them too costs less than a call of their own

# The kernel behind `scaled_dot_product_attention`, which doesn't return the totals.
_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class NeedsMask(Exception):
    """The model reads its mask itself, or its attention is more than a softmax."""


class _Stair(NamedTuple):
    rows: slice
    keys: slice
    mask: Tensor | None


class SplitKVAttention:
    """For one pass. The model is given `placeholder` as its mask."""

    def __init__(self, positions: Tokens, dtype: torch.dtype) -> None:
        self._positions, self._start, self._end = positions, int(positions[0]), int(positions[-1]) + 1
        self.placeholder = torch.zeros((), dtype=dtype).expand(1, 1, len(positions), self._end)
        self.layers = 0  # that it has served
        self._stairs: dict[int, list[_Stair]] = {}  # by the query heads of a KV head

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        """Returns [1, queries, heads, size]."""
        _, heads, queries, size = query.shape
        if mask is not self.placeholder or queries != len(self._positions) or value.shape[-1] != size:
            raise NeedsMask
        self.layers += 1
        if self._start and queries == self._end - self._start:
            return self._after_prefix(query, key, value, scale)
        # A KV head's query heads are stacked as rows, so that its keys are read once for all of them.
        group = heads // key.shape[1]
        stacked = query.unflatten(1, (-1, group)).transpose(2, 3).flatten(2, 3)
        if group not in self._stairs:
            self._stairs[group] = list(self._plan(group))
        output, totals = torch.zeros(stacked.shape), torch.full(stacked.shape[:3], -torch.inf)
        for rows, keys, hidden in self._stairs[group]:
            part = _attend(stacked[:, :, rows], key[:, :, keys], value[:, :, keys], attn_mask=hidden, scale=scale)
            _merge(output[:, :, rows], totals[:, :, rows], *part)
        return torch.unflatten(output, 2, (-1, group)).transpose(1, 2).flatten(2, 3).to(query.dtype).contiguous()

    def _after_prefix(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All positions from the first on: every query sees all of the prefix, and the rest is plainly causal."""
        prefix, rest = slice(self._start), slice(self._start, self._end)
        output, totals = _attend(query, key[:, :, rest], value[:, :, rest], is_causal=True, scale=scale)
        stacked = query.reshape(1, key.shape[1], -1, query.shape[3])
        part, part_totals = _attend(stacked, key[:, :, prefix], value[:, :, prefix], scale=scale)
        merged: Tensor = output.float()
        _merge(merged, totals, part.reshape(merged.shape), part_totals.reshape(totals.shape))
        return merged.transpose(1, 2).to(query.dtype).contiguous()

    def _plan(self, group: int) -> Iterator[_Stair]:
        positions, dtype = np.repeat(self._positions, group), self.placeholder.dtype
        head = max(1, self._start // _STRETCH) * _STRETCH  # as much as no query is inside of
        for start, end in pairwise([0, *range(head, self._end, _STRETCH), self._end]):
            first, after = np.searchsorted(positions, [start, end - 1]).tolist()
            if first < after:
                after = len(positions) if len(positions) - after <= _FEW * group else after
                hidden = torch.from_numpy(np.arange(start, end) > positions[first:after, None])
                mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
                yield _Stair(slice(first, after), slice(start, end), mask)
            if after < len(positions):
                yield _Stair(slice(after, None), slice(start, end), None)


def _merge(output: Tensor, totals: Tensor, part: Tensor, part_totals: Tensor) -> None:
    """Add the attention over more keys. Totals are the logarithms of each row's softmax denominator."""
    output.addcmul_(part.float().sub_(output), (part_totals - totals).sigmoid_()[..., None])
    torch.logaddexp(totals, part_totals, out=totals)
