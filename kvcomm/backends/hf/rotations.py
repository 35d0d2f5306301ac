"""Finding how each tensor of a model's KV moves with position, from the same tokens at two offsets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvcomm.cache.layout import KVLayout, LayerKV, LayerLayout, TensorLayout
from kvcomm.cache.rope import Rotation


def fit_layout(
    model: Any, near: Sequence[LayerKV], far: Sequence[LayerKV], offset: int, windows: Sequence[int | None]
) -> tuple[KVLayout, float]:
    """Pick for each tensor the rotation, or none, that best maps `near` to `far`. Returns the worst error too."""
    rotations, worst = _candidates(model), 0.0

    def describe(source: Tensor, target: Tensor) -> TensorLayout:
        nonlocal worst
        errors: dict[Rotation | None, float] = {None: _token_error(source, target)}
        for rotation in rotations:
            if 2 * len(rotation.inv_freq) <= source.shape[-1]:
                errors[rotation] = _token_error(rotation.shift(offset, source.device)(source), target)
        best = min(errors, key=errors.__getitem__)
        worst = max(worst, errors[best])
        return TensorLayout(source.shape[1], source.shape[3], source.dtype, source.device, best)

    layers = tuple(
        LayerLayout(describe(source.keys, target.keys), describe(source.values, target.values), window)
        for source, target, window in zip(near, far, windows, strict=True)
    )
    return KVLayout(layers, movable=False), worst


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """Of the median row, because rounding may send a few tokens to another expert. Infinite, if it is no number."""
    errors = (found.float() - wanted).norm(dim=1) / wanted.float().norm(dim=1).clamp_min(1e-20)
    return float(errors.median().nan_to_num(torch.inf, torch.inf))


def is_frequency(buffer_name: str) -> bool:
    return buffer_name.endswith("inv_freq")


def _token_error(found: Tensor, wanted: Tensor) -> float:
    return relative_error(*(tensor[0].transpose(0, 1).flatten(1) for tensor in (found, wanted)))


def _candidates(model: Any) -> list[Rotation]:
    """From the live buffers: after `.to(bfloat16)`, the frequencies in the config are no longer the model's."""
    frequencies = {
        tuple(buffer.tolist())
        for name, buffer in model.named_buffers()
        if is_frequency(name) and "original" not in name and buffer.dim() == 1 and not buffer.is_meta
    }
    return [
        Rotation(direction * torch.tensor(values, dtype=torch.float32), interleaved)
        for values in sorted(frequencies)
        for direction in (1, -1)
        for interleaved in (False, True)
    ]
