"""Finding a model's KV layout by running it, so that no rotation is assumed from its name."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvcomm.errors import ModelError, first_line
from kvcomm.hf.caches import cache_argument
from kvcomm.hf.loading import context_length
from kvcomm.kv.layout import KVLayout, LayerKV, LayerLayout, TensorLayout
from kvcomm.kv.rope import Rotation

_TOKENS, _OFFSET = 16, 1000
# Relative error. A wrong rotation is off by 0.5 or more. The right one is off by about 1e-5 in fp32, and in bf16 by an
# amount that grows with depth: 0.05 at the last of 32 layers.
_FP32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.2


@torch.no_grad()
def probe_layout(model: Any) -> KVLayout:
    """Run the same tokens at two offsets, and pick for each tensor the rotation that maps one result to the other."""
    windows = _windows(model)
    tokens = min(_TOKENS, context_length(model.config) // 2)
    offset = min(_OFFSET, context_length(model.config) - tokens)
    near, far = _run(model, 0, tokens), _run(model, offset, tokens)
    rotations = _candidates(model)
    movable = True

    def describe(source: Tensor, target: Tensor) -> TensorLayout:
        nonlocal movable
        errors: dict[Rotation | None, float] = {None: _error(source, target)}
        for rotation in rotations:
            if 2 * len(rotation.inv_freq) <= source.shape[-1]:
                errors[rotation] = _error(rotation.shift(offset, source.device)(source), target)
        best = min(errors, key=errors.__getitem__)
        movable &= errors[best] < (_FP32_TOLERANCE if source.dtype == torch.float32 else _HALF_TOLERANCE)
        return TensorLayout(source.shape[1], source.shape[3], source.dtype, source.device, best)

    layers = tuple(
        LayerLayout(describe(source.keys, target.keys), describe(source.values, target.values), window)
        for source, target, window in zip(near, far, windows, strict=False)
    )
    # A model that ignores position_ids, as ALiBi models do, passes the comparison without proving anything.
    rotates = any(tensor.rotation for layer in layers for tensor in layer.tensors)
    return KVLayout(layers, movable and rotates)


def _windows(model: Any) -> list[int | None]:
    name = type(model).__name__
    if not callable(getattr(model, "can_generate", None)):
        raise ModelError(f"expected a hub id, a folder or a transformers model, got {name}")
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ModelError(f"{name} isn't a causal language model")
    layers = DynamicCache(config=model.config).layers
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not plain or set(kinds) - {"full_attention", "sliding_attention"}:
        raise ModelError(f"{name} has layers other than full or sliding attention, which kvcomm doesn't support")
    return [getattr(layer, "sliding_window", None) for layer in layers]


def _run(model: Any, start: int, tokens: int) -> list[LayerKV]:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    ids = torch.randint(vocabulary, (1, tokens), generator=torch.Generator().manual_seed(0))
    cache: Any = DynamicCache()
    try:
        model(
            input_ids=ids.to(model.device),
            position_ids=torch.arange(start, start + tokens, device=model.device)[None],
            use_cache=True,
            **{cache_argument(model): cache},
        )
    except Exception as error:
        raise ModelError(f"{type(model).__name__} failed on a trial prompt: {first_line(error)}") from error
    if not cache.layers:
        raise ModelError(f"{type(model).__name__} keeps no KV cache, so it isn't a causal language model for kvcomm")
    return [LayerKV(layer.keys, layer.values) for layer in cache.layers]


def _candidates(model: Any) -> list[Rotation]:
    """From the live buffers: after `.to(bfloat16)`, the frequencies in the config are no longer the model's."""
    frequencies = {
        tuple(buffer.tolist())
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and "original" not in name and buffer.dim() == 1 and not buffer.is_meta
    }
    return [
        Rotation(torch.tensor(values, dtype=torch.float32), interleaved)
        for values in sorted(frequencies)
        for interleaved in (False, True)
    ]


def _error(found: Tensor, wanted: Tensor) -> float:
    """The median token's, because rounding may send a few tokens to another expert."""
    norms = [torch.linalg.vector_norm(tensor, dim=(1, 3)) for tensor in (found.float() - wanted, wanted.float())]
    return float((norms[0] / norms[1].clamp_min(1e-20)).median())
