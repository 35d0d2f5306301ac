"""The attention function that kvcomm registers with transformers, and selects for the length of a pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

Stock = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""The model's own attention, from queries of [1, heads, rows, size], keys, values and mask: [1, rows, heads, size]."""

Attend = Callable[[Stock, Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]], Tensor]
"""What a pass brings in place of that. It is given the model's own, then the same arguments, then their options."""

_SDPA, _EAGER = "kvcomm_sdpa", "kvcomm_eager"


@contextmanager
def own_attention(config: Any) -> Iterator[None]:
    """Meanwhile, the model calls the `kvcomm_attend` of a pass. Another thread that runs it gets stock attention."""
    stock = config._attn_implementation
    config._attn_implementation = _EAGER if stock == "eager" else _SDPA
    try:
        yield
    finally:
        config._attn_implementation = stock


def causal_mask(
    queries: Tensor, keys: range, window: int | None, dtype: torch.dtype, starts: Tensor | None = None
) -> Tensor:
    """An additive mask of [1, 1, queries, keys], from positions. Eager attention would misread a boolean one.

    With `starts`, each query's sequence begins at that key.
    """
    positions = torch.arange(keys.start, keys.stop, device=queries.device)
    if starts is not None:
        positions = positions - starts[:, None]
    hidden = (positions > queries[:, None]) | (positions < 0)
    if window:
        hidden |= positions <= queries[:, None] - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)[None, None]


def _dispatch(eager: bool, module: Any, *tensors: Any, kvcomm_attend: Attend | None = None, **options: Any) -> Any:
    # Each family has its own eager attention, and only that knows gpt-oss's attention sinks.
    eager = eager or options.get("s_aux") is not None
    attend: Any = (
        getattr(inspect.getmodule(module), "eager_attention_forward", None) if eager else sdpa_attention_forward
    )
    if not kvcomm_attend:
        return attend(module, *tensors, **options)
    query, key, value, mask = tensors if len(tensors) > 3 else (*tensors, options.pop("attention_mask"))

    def stock(*arguments: Tensor | None) -> Tensor:
        output: Tensor = attend(module, *arguments, **options)[0]
        return output

    return kvcomm_attend(stock, query, key, value, mask, {**options, "eager": eager}), None


for _name, _mask in ((_SDPA, sdpa_mask), (_EAGER, eager_mask)):
    AttentionInterface.register(_name, partial(_dispatch, _name == _EAGER))
    AttentionMaskInterface.register(_name, _mask)
