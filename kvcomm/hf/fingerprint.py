"""Telling one model from another by what it computes, whatever its name."""

import hashlib
import re
from typing import Any

import torch
from torch import Tensor

from kvcomm.kv.layout import KVLayout


def fingerprint(model: Any, layout: KVLayout) -> str:
    """A hash of every weight, the dtype, the rotations and the windows. Of an offloaded weight, only the shape."""
    digest = hashlib.sha256()
    # Of a name, only the layer's number: a release of transformers or a wrapper may change the rest.
    weights = ((re.findall(r"\.\d+\.", name), tensor_digest(weight)) for name, weight in model.named_parameters())
    found = (getattr(module, "attention_scaling", 1) for module in model.modules())  # as YaRN has
    scales = {f"{scale:.4f}" for scale in found if isinstance(scale, int | float)}
    digest.update(repr((sorted(weights), sorted(scales))).encode())
    for layer in layout.layers:
        digest.update(repr(layer.window).encode())
        for rotation in (tensor.rotation for tensor in layer.tensors):
            # Rounded, because the frequencies are computed, and their last bit depends on the processor.
            turns = rotation and (rotation.interleaved, [f"{each:.2e}" for each in rotation.inv_freq.tolist()])
            digest.update(repr(turns).encode())
    return digest.hexdigest()


def tensor_digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if not tensor.is_meta:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
