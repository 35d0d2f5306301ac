"""Attention for a pass whose queries are only some of the positions.

Given a mask, stock attention copies every KV head once per query head and scores all queries against all keys.
The copies cost more than the rest of a short pass, and the scores double the attention of a long one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from kvcomm.backends.hf.batch import Rows, Unbatchable, attend_one
from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.backends.hf.compiled import attend_in_buffer
from kvcomm.backends.hf.split_kv import NeedsMask, SplitKVAttention
from kvcomm.cache.layout import KVLayout
from kvcomm.prompt.tokens import Tokens
from kvcomm.steps import step

_SDPA, _EAGER = "kvcomm_sdpa", "kvcomm_eager"
_TILE = 256  # queries; each tile skips the keys after its last query
_EXTRAS = ("softcap", "position_bias", "s_aux")  # what some families add to attention, and only stock code handles


class PartialAttention:
    """Makes a model's attention causal over scattered queries."""

    def __init__(self, model: Any, layout: KVLayout) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._layout = layout
        self.readable = bool(
            getattr(model, "_supports_attention_backend", False)
        )  # whether a `AttentionCapture` finds anything
        self._needs_mask = any(device.type != "cpu" for device in layout.devices)
        self._window = min((layer.window for layer in layout.layers if layer.window), default=inf)

    @property
    def tiled(self) -> bool:
        """Whether `run` is faster than the model's own handling of a cached prefix."""
        return self.readable and self._config._attn_implementation != "eager"

    def run(
        self, forward: Callable[..., Tensor], positions: Tokens, position_ids: Tensor, watch: AttentionCapture | None
    ) -> Tensor:
        """Call `forward` with the extra arguments of a pass over `positions`, which ascend."""
        length = int(positions[-1]) + 1
        if self.tiled and not (self._needs_mask or watch or self._window < length):
            stairs = SplitKVAttention(positions, self._layout.layers[0].keys.dtype)
            with suppress(NeedsMask), self._selected():
                logits = forward(attention_mask=stairs.placeholder, kvcomm_tiles=stairs)
                if stairs.layers >= len(self._layout.layers):
                    return logits
            self._needs_mask = True  # and running the pass again repairs what it wrote
        return self.run_masked(forward, positions, position_ids, watch)

    def run_masked(
        self,
        forward: Callable[..., Tensor],
        bounds: Tokens,
        position_ids: Tensor,
        watch: AttentionCapture | None = None,
    ) -> Tensor:
        """Each query's position is at most its bound. Only the device reads `position_ids`."""
        masks = self._masks(position_ids[0], int(bounds[-1]) + 1)
        if not (self.tiled or (watch and self.readable)):
            return forward(attention_mask=masks)
        with self._selected():
            return forward(attention_mask=masks, kvcomm_tiles=_Tiles(bounds), kvcomm_watch=watch)

    @contextmanager
    def for_rows(self, rows: Rows, device: torch.device) -> Iterator[dict[str, Any]]:
        """Yield the extra arguments of a batched step. Its mask only keeps the model from making one."""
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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """Returns [1, queries, heads, size]. No KV head is copied for its group of query heads."""
        query = query[0].unflatten(0, (key.shape[1], -1))
        key, value = (tensor.transpose(0, 1).expand(*query.shape[:2], -1, -1) for tensor in (key, value))
        outputs = []
        for start in range(0, len(self.positions), _TILE):
            rows, seen = slice(start, start + _TILE), int(self.positions[: start + _TILE][-1]) + 1
            attended = scaled_dot_product_attention(
                query[:, :, rows], key[:, :, :seen], value[:, :, :seen], mask[:, :, rows, :seen], scale=scale
            )
            outputs.append(attended.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2).contiguous()[None]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    kvcomm_tiles: _Tiles | SplitKVAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Another thread that runs the model meanwhile gets stock attention."""
    tiles = kvcomm_tiles
    if isinstance(tiles, SplitKVAttention):
        if _has_extras(options):
            raise NeedsMask
        with step("attention"):
            return tiles.attend(query, key, value, attention_mask, options.get("scaling")), None
    # Layers that keep no KV may drop the queries whose logits aren't wanted.
    if tiles is None or len(tiles.positions) != query.shape[2] or attention_mask is None or _has_extras(options):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return tiles.attend(query, key, value, attention_mask, options.get("scaling")), None


def _eager(module: Any, *tensors: Any, **options: Any) -> Any:
    """Each family has its own."""
    return inspect.getmodule(module).eager_attention_forward(module, *tensors, **options)  # type: ignore[union-attr]


def _dispatching(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a probe's or a batched step's attention to the object that came with the pass."""

    def dispatch(
        module: Any,
        *tensors: Any,
        kvcomm_watch: AttentionCapture | None = None,
        kvcomm_rows: Rows | None = None,
        **options: Any,
    ) -> Any:
        if options.pop("kvcomm_compiled", False):
            if _has_extras(options):
                raise Unbatchable
            return attend_in_buffer(*tensors[:3], options.get("scaling")), None
        if not (special := kvcomm_watch or kvcomm_rows):
            return attend(module, *tensors, **options)
        mask = tensors[3] if len(tensors) > 3 else options.pop("attention_mask")
        query, key, value = tensors[:3]
        if isinstance(special, AttentionCapture):  # a probe only ranks tokens, so it can do without the extras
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
