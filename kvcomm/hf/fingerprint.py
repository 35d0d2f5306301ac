"""Telling one model from another by what it computes, whatever its name."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from kvcomm.kv.layout import KVLayout


def fingerprint(model: Any, layout: KVLayout) -> str:
    """A hash of every weight, the dtype, the rotations and the windows. Of an offloaded weight, only the shape."""
    digest = hashlib.sha256()
    # Without their names, which a release of transformers or a wrapper may change.
    for each in sorted(map(tensor_digest, model.parameters())):
        digest.update(each)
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
