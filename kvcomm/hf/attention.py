"""Attention for a pass whose queries are only some of the positions.

Given a mask, stock attention copies every KV head once per query head and scores all queries against all keys.
The copies cost more than the rest of a short pass, and the scores double the attention of a long one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from kvcomm.hf.watching import Watch
from kvcomm.kv.layout import KVLayout
from kvcomm.prompt.tokens import Tokens

_SDPA, _EAGER = "kvcomm_sdpa", "kvcomm_eager"
_TILE = 256  # queries; each tile skips the keys after its last query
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
        stock = self._config._attn_implementation
        self._config._attn_implementation = _SDPA if self.tiled else _EAGER
        try:
            yield {**arguments, "kvcomm_positions": positions, "kvcomm_watch": watch}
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


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    kvcomm_positions: Tokens | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Returns [1, queries, heads, size]. Another thread that runs the model meanwhile gets stock attention."""
    if kvcomm_positions is None or attention_mask is None or any(options.get(name) is not None for name in _EXTRAS):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    _, heads, queries, _ = query.shape
    groups = (key.shape[1], heads // key.shape[1])
    # KV heads become the batch, and each is broadcast over its query heads without a copy.
    query = query[0].unflatten(0, groups)
    key, value = (tensor.transpose(0, 1).expand(*groups, -1, -1) for tensor in (key, value))
    output = query.new_empty(1, queries, heads, value.shape[-1])
    for start in range(0, queries, _TILE):
        tile = slice(start, start + _TILE)
        seen = int(kvcomm_positions[tile][-1]) + 1
        attended = scaled_dot_product_attention(
            query[:, :, tile],
            key[:, :, :seen],
            value[:, :, :seen],
            attn_mask=attention_mask[:, :, tile, :seen],
            scale=options.get("scaling"),
        )
        output[0, tile].unflatten(1, groups).copy_(attended.permute(2, 0, 1, 3))
    return output, None


def _eager(module: Any, *tensors: Any, **options: Any) -> Any:
    """Each family has its own."""
    return inspect.getmodule(module).eager_attention_forward(module, *tensors, **options)  # type: ignore[union-attr]


def _watchable(attend: Callable[..., Any]) -> Callable[..., Any]:
    def either(module: Any, *tensors: Any, kvcomm_watch: Watch | None = None, **options: Any) -> Any:
        if kvcomm_watch is None:
            return attend(module, *tensors, **options)
        # A probe only ranks tokens, so it can do without the extras.
        mask = tensors[3] if len(tensors) > 3 else options["attention_mask"]
        query, key, value = tensors[:3]
        return kvcomm_watch.attend(module.layer_idx, query, key, value, mask, options.get("scaling")), None

    return either


for _name, _function, _mask in ((_SDPA, _attend, sdpa_mask), (_EAGER, _eager, eager_mask)):
    AttentionInterface.register(_name, _watchable(_function))
    AttentionMaskInterface.register(_name, _mask)
