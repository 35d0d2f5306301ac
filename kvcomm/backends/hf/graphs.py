"""Short passes as CUDA graphs. Launching a pass's kernels one by one takes longer than a GPU takes to run them.

A graph replays fixed shapes at fixed addresses. So it runs in the pool's kept buffer, with its queries padded by
repeats of the last, and over a round number of keys, of which the mask hides those that aren't written yet.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kvcomm.backends.base import BatchItem
from kvcomm.cache.devices import send
from kvcomm.cache.layout import KV
from kvcomm.cache.pool import CAPACITY_STEP
from kvcomm.errors import first_line

_QUERIES = (1, 16, 32, 64, 96, 128, 192, 256)  # longer passes keep a GPU busy by themselves
_ATEN = torch.ops.aten
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]


class _NoHostReads(TorchDispatchMode):
    """Refuses a pass that needs a tensor's values on the host, as to choose its experts. It is for one thread."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = not _HOST_READS.isdisjoint(func.tags)
        if func.overloadpacket in (_ATEN.index, _ATEN.index_put, _ATEN.index_put_):
            reads = any(index is not None and index.dtype is torch.bool for index in args[1])
        elif func is _ATEN.copy_.default:
            reads = args[0].device.type != args[1].device.type
        elif func is _ATEN._to_copy.default:
            reads = ((kwargs or {}).get("device") or args[0].device).type != args[0].device.type
        if reads:
            raise RuntimeError(f"its pass waits for the device, in {func}")
        return func(*args, **kwargs or {})


class CudaCapture:
    """Captures CUDA graphs. They share scratch memory, so the result of one is copied before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: WeakKeyDictionary[Any, None] = WeakKeyDictionary()

    def __call__(self, run: Replay) -> Replay:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        pool = next((each.pool() for each in self._graphs), None)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            run()  # libraries set themselves up on their first call, which can't be captured
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                logits = run()
        main.wait_stream(self._stream)
        self._graphs[graph] = None

        def replay() -> Tensor:
            graph.replay()
            return logits.clone()

        return replay


def capture_for(device: torch.device) -> Capture | None:
    """None on a device that has no graphs."""
    return CudaCapture(device) if device.type == "cuda" else None


class Graphs:
    """The graphs of one variant. Each is captured when it is first needed, and lasts as long as its buffer."""

    def __init__(self, device: torch.device, capture: Capture) -> None:
        self._device, self._capture = device, capture
        self._passes: WeakKeyDictionary[KV, dict[tuple[int, int], tuple[Tensor, Replay]]] = WeakKeyDictionary()
        self._works = True

    @torch.inference_mode()
    def run(self, item: BatchItem, fixed_pass: Callable[[KV, Tensor, int], Tensor]) -> Tensor | None:
        """The item's logits, or None if no graph suits it. All that its buffer holds must be numbers."""
        kv, tokens, positions = item.kv, item.tokens, item.positions
        queries = next((count for count in _QUERIES if count >= len(tokens)), None)
        if queries is None or not (self._works and kv.lease and item.logits == 1):
            return None
        keys = min(kv.capacity, (int(positions[-1]) // CAPACITY_STEP + 1) * CAPACITY_STEP)
        padded = np.pad(np.stack([tokens, positions]), ((0, 0), (0, queries - len(tokens))), mode="edge")
        inputs, passes = send(torch.from_numpy(padded), self._device), self._passes.setdefault(kv.buffer, {})
        if (queries, keys) not in passes:
            try:
                run = partial(fixed_pass, kv.buffer, inputs, keys)
                with torch.inference_mode(False), torch.no_grad(), _NoHostReads():  # type: ignore[no-untyped-call]
                    run()  # first, because a capture that fails half-way leaves the process's CUDA state broken
                passes[queries, keys] = inputs, self._capture(run)
            except RuntimeError as error:
                self._works = False
                warnings.warn(f"this model runs without CUDA graphs: {first_line(error)}", stacklevel=1)
                return None
        fixed, replay = passes[queries, keys]
        fixed.copy_(inputs)
        return replay()
