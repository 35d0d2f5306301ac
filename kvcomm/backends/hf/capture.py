"""Attention that can be read: for a probe, which wants to know where its queries look and needs no logits."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from kvcomm.prompt.tokens import Tokens

_TILE = 128  # queries, whose scores are in memory at once


class Probed(Exception):
    """Ends a pass once a probe has what it came for."""


@dataclass(frozen=True, eq=False)
class AttentionCapture:
    """What one pass of a probe reads, and then what it found."""

    layers: Collection[int]  # those that are read; the pass ends with the last
    queries: int  # how many of the pass's last positions are read
    sees: Callable[[int], Tokens] | None = (
        None  # the ascending positions that a layer's output may draw on; all by default
    )
    peak: bool = False  # take the most attention that a key gets from any query and head, not the mean
    paid: dict[int, Tensor] = field(default_factory=dict)  # by layer: [KV heads, positions]
    _order: Iterator[int] = field(default_factory=count)  # a model that loops has more layers of KV than modules

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """The next layer's attention. Returns [1, queries, heads, size]."""
        layer = next(self._order)
        # The query heads of a KV head are stacked, so that no key is copied for them.
        grouped = query[0].unflatten(0, (key.shape[1], -1)) * (scale or query.shape[-1] ** -0.5)
        read = grouped.shape[2] - self.queries
        if self.sees and layer in self.layers:
            for weights in _weights(grouped[:, :, read:], key, mask[0, 0, read:], None):
                self._record(layer, weights)
        seen = self.sees(layer) if self.sees else None
        values, outputs = _take(value[0], seen, 1), []
        for rows in (slice(read), slice(read, None)):
            for weights in _weights(grouped[:, :, rows], key, mask[0, 0, rows], seen):
                if not self.sees and layer in self.layers and rows.stop is None:
                    self._record(layer, weights)
                outputs.append((weights.flatten(1, 2).to(values.dtype) @ values).unflatten(1, weights.shape[1:3]))
        if layer == max(self.layers):
            raise Probed
        return torch.cat(outputs, 2).flatten(0, 1).transpose(0, 1).contiguous()[None]

    def _record(self, layer: int, weights: Tensor) -> None:
        paid = weights.amax((1, 2)) if self.peak else weights.mean(1).sum(1) / self.queries
        if layer in self.paid:
            paid = torch.maximum(self.paid[layer], paid) if self.peak else self.paid[layer] + paid
        self.paid[layer] = paid


def _weights(grouped: Tensor, key: Tensor, mask: Tensor, seen: Tokens | None) -> Iterator[Tensor]:
    """For each tile of queries: [KV heads, query heads of each, queries, keys seen], in fp32."""
    if not grouped.shape[2]:
        return
    keys, mask = _take(key[0], seen, 1), _take(mask.to(key.device), seen, 1)
    for tile, hidden in zip(grouped.split(_TILE, 2), mask.split(_TILE), strict=True):
        yield (tile.flatten(1, 2) @ keys.mT).unflatten(1, tile.shape[1:3]).float().add_(hidden).softmax(-1)


def _take(tensor: Tensor, positions: Tokens | None, dim: int) -> Tensor:
    if positions is None or len(positions) == tensor.shape[dim]:
        return tensor
    return tensor.index_select(dim, torch.from_numpy(positions).to(tensor.device))
