"""Setting up a variant's passes for the hardware that it is on."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvcomm.backends.hf.caches import BufferCache
from kvcomm.backends.hf.compiled import CompiledStep
from kvcomm.backends.hf.forward import Forward
from kvcomm.backends.hf.graphs import CudaCapture, Graphs
from kvcomm.backends.hf.linear import with_host_linears
from kvcomm.backends.hf.rotations import relative_error
from kvcomm.backends.hf.weights import is_offloaded
from kvcomm.cache.layout import KVLayout
from kvcomm.errors import first_line

_TOLERANCE = {torch.float32: 1e-3}
_HALF_TOLERANCE = 0.1


@dataclass(frozen=True)
class Tuning:
    packed_bytes: int = 0  # the most for a second copy of the weights, in the order that the CPU's kernels read them
    compile: bool = False

    def apply(self, model: Any, layout: KVLayout) -> tuple[Forward, Graphs | None]:
        model = with_host_linears(model, self.packed_bytes)
        forward = Forward(model, layout)
        if not self.compile:
            return forward, None
        try:
            if not (forward.batches and forward.attention.tiled) or len(layout.devices) > 1 or is_offloaded(model):
                raise RuntimeError("that needs movable KV, sdpa attention, and all weights on one device")
            if forward.device.type == "cuda":
                return forward, Graphs(forward, CudaCapture(forward.device))
            _compile_step(forward, model, layout)
        except Exception as error:  # the compiler has errors of its own, as when there is no C++ compiler
            forward.compiled = None
            warnings.warn(f"this model runs uncompiled: {first_line(error)}", stacklevel=1)
        return forward, None


def _compile_step(forward: Forward, model: Any, layout: KVLayout) -> None:
    """Now, so that no call waits for the compiler. It must give the logits of a plain step."""
    buffer, tokens = layout.allocate(8), np.arange(8)
    forward.in_buffer(BufferCache(buffer), tokens[:-1], tokens[:-1])
    wanted = forward.in_buffers([buffer], [7], [7])
    forward.compiled = CompiledStep(model)
    error = relative_error(forward.in_buffers([buffer], [7], [7]).diff(), wanted.diff())
    if error > _TOLERANCE.get(model.dtype, _HALF_TOLERANCE):
        raise RuntimeError("its compiled step gave other logits")
