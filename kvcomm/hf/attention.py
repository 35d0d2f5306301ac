"""Attention for a pass whose queries are only some of the positions.

Given a mask, stock attention copies every KV head once per query head and scores all queries against all keys.
The copies cost more than the rest of a short pass, and the scores double the attention of a long one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from kvcomm.hf.batch import Rows, Unbatchable, attend_one
from kvcomm.hf.watching import Watch
from kvcomm.kv.layout import KVLayout
from kvcomm.prompt.tokens import Tokens

_SDPA, _EAGER = "kvcomm_sdpa", "kvcomm_eager"
_TILE = 256  # queries; each tile skips the keys after its last query
_SPARSE_ROWS = 128  # of a tile of far-apart queries, with all their heads
_EXTRAS = ("softcap", "position_bias", "s_aux")  # what some families add to attention, and only stock code handles


class PartialAttention:
    """Makes a model's attention causal over scattered queries."""

    def __init__(self, model: Any, layout: KVLayout) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._layout = layout
        self.readable = bool(getattr(model, "_supports_attention_backend", False))  # whether a `Watch` finds anything

    @property
    def tiled(self) -> bool:
        """Whether `for_pass` is faster than the model's own handling of a cached prefix."""
        return self.readable and self._config._attn_implementation != "eager"

    @contextmanager
    def for_pass(self, positions: Tokens, position_ids: Tensor, watch: Watch | None = None) -> Iterator[dict[str, Any]]:
        """Yield the extra arguments of one forward pass over `positions`, which ascend."""
        arguments: dict[str, Any] = {"attention_mask": self._masks(position_ids[0], int(positions[-1]) + 1)}
        if not (self.tiled or (watch and self.readable)):
            yield arguments
            return
        with self._selected():
            yield {**arguments, "kvcomm_tiles": _Tiles(positions), "kvcomm_watch": watch}

    @contextmanager
    def for_rows(self, rows: Rows, device: torch.device) -> Iterator[dict[str, Any]]:
        """The same for a batched step. Its mask only keeps the model from making one."""
        mask = torch.zeros(len(rows.positions), 1, 1, 1, dtype=self._layout.layers[0].keys.dtype, device=device)
        with self._selected():
            yield {"attention_mask": mask, "kvcomm_rows": rows}

    @contextmanager
    def _selected(self) -> Iterator[None]:
        stock = self._config._attn_implementation
        self._config._attn_implementation = _SDPA if self.tiled else _EAGER
        try:
            yield
        finally:
            self._config._attn_implementation = stock

    def _masks(self, queries: Tensor, length: int) -> Tensor | dict[str, Tensor]:
        """Additive masks of [1, 1, queries, length]. Eager attention would silently misread boolean ones."""
        dtype = self._layout.layers[0].keys.dtype
        keys = torch.arange(length, device=queries.device)
        windows = [layer.window if layer.window and layer.window < length else None for layer in self._layout.layers]
        masks = {}
        for window in set(windows):
            hidden = keys > queries[:, None]
            if window:
                hidden |= keys <= queries[:, None] - window
            masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)[
                None, None
            ]
        if len(masks) == 1:
            return masks[windows[0]]
        return {kind: masks[window] for kind, window in zip(self._config.layer_types, windows, strict=False)}


class _Tiles:
    """One pass's queries, in tiles that each stop at their own last key."""

    def __init__(self, positions: Tokens) -> None:
        self.positions = positions
        self._sparse = positions[-1] - positions[0] > 2 * len(positions)
        self._stacked_masks: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """Returns [1, queries, heads, size]. No KV head is copied for its group of query heads."""
        _, heads, queries, _ = query.shape
        kv_heads, group = key.shape[1], heads // key.shape[1]
        # On a CPU, far-apart queries gain from short tiles. Stacking a group's heads as rows keeps those efficient.
        short = self._sparse and query.is_cpu
        stack, step = (group, max(1, _SPARSE_ROWS // group)) if short else (1, _TILE)
        query = query[0].unflatten(0, (kv_heads, -1, stack)).transpose(2, 3).flatten(2, 3)
        key, value = (tensor.transpose(0, 1).expand(*query.shape[:2], -1, -1) for tensor in (key, value))
        mask = self._stacked(mask, stack)
        output = query.new_empty(queries, *query.shape[:2], stack, value.shape[-1])
        for start in range(0, queries, step):
            rows, seen = slice(start * stack, (start + step) * stack), int(self.positions[: start + step][-1]) + 1
            attended = scaled_dot_product_attention(
                query[:, :, rows], key[:, :, :seen], value[:, :, :seen], mask[:, :, rows, :seen], scale=scale
            )
            output[start : start + step] = attended.unflatten(2, (-1, stack)).permute(2, 0, 1, 3, 4)
        return output.view(1, queries, heads, -1)

    def _stacked(self, mask: Tensor, stack: int) -> Tensor:
        if stack == 1:
            return mask
        if (id(mask), stack) not in self._stacked_masks:  # the mask is kept too, so that its id stays its own
            self._stacked_masks[id(mask), stack] = mask, mask.repeat_interleave(stack, 2)
        return self._stacked_masks[id(mask), stack][1]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    kvcomm_tiles: _Tiles | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Another thread that runs the model meanwhile gets stock attention."""
    # Layers that keep no KV may drop the queries whose logits aren't wanted.
    tiles = kvcomm_tiles if kvcomm_tiles and len(kvcomm_tiles.positions) == query.shape[2] else None
    if tiles is None or attention_mask is None or _has_extras(options):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return tiles.attend(query, key, value, attention_mask, options.get("scaling")), None


def _eager(module: Any, *tensors: Any, **options: Any) -> Any:
    """Each family has its own."""
    return inspect.getmodule(module).eager_attention_forward(module, *tensors, **options)  # type: ignore[union-attr]


def _dispatching(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a probe's or a batched step's attention to the object that came with the pass."""

    def dispatch(
        module: Any, *tensors: Any, kvcomm_watch: Watch | None = None, kvcomm_rows: Rows | None = None, **options: Any
    ) -> Any:
        if not (special := kvcomm_watch or kvcomm_rows):
            return attend(module, *tensors, **options)
        mask = tensors[3] if len(tensors) > 3 else options.pop("attention_mask")
        query, key, value = tensors[:3]
        if isinstance(special, Watch):  # a probe only ranks tokens, so it can do without the extras
            return special.attend(query, key, value, mask, options.get("scaling")), None
        if options.get("position_bias") is not None:
            raise Unbatchable
        if attend is _attend and not _has_extras(options):
            return special.attend(query, key, value, mask, partial(attend_one, scale=options.get("scaling"))), None
        return special.attend(query, key, value, mask, lambda *row: attend(module, *row, None, **options)[0]), None

    return dispatch


def _has_extras(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _EXTRAS)


for _name, _function, _mask in ((_SDPA, _attend, sdpa_mask), (_EAGER, _eager, eager_mask)):
    AttentionInterface.register(_name, _dispatching(_function))
    AttentionMaskInterface.register(_name, _mask)
