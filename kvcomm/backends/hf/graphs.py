"""Short passes as CUDA graphs. Launching a pass's kernels one by one takes longer than a GPU takes to run them.

A graph replays fixed shapes at fixed addresses. So it runs in the pool's kept buffer, of which each sequence has a
part. Its rows are padded by repeats of the last, and all go over the same round number of keys. The mask hides those
of other sequences and those that aren't written yet, so one graph serves any batch of that size.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kvcomm.backends.base import BatchItem, logit_rows
from kvcomm.cache.devices import send
from kvcomm.cache.layout import KV
from kvcomm.cache.pool import whole_steps
from kvcomm.errors import first_line

_QUERIES = (1, 16, 32, 64, 96, 128, 192, 256)  # longer passes keep a GPU busy by themselves
_ATEN = torch.ops.aten
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]
FixedPass = Callable[[KV, Tensor, int, int], Tensor]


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
        self._passes: WeakKeyDictionary[KV, dict[tuple[int, ...], tuple[Tensor, Replay]]] = WeakKeyDictionary()
        self._works = True

    @torch.inference_mode()
    def run(self, items: Sequence[BatchItem], fixed_pass: FixedPass) -> list[Tensor] | None:
        """Each item's logits, or None if no graph suits them."""
        leases, height = [item.kv.lease for item in items if item.kv.lease], sum(map(len, items))
        queries = next((count for count in _QUERIES if count >= height), None)
        wanted = logit_rows(items)
        if not (self._works and queries and wanted) or len(leases) < len(items):
            return None
        starts = np.repeat([lease.start for lease in leases], list(map(len, items)))
        rows = np.stack([*np.concatenate([(item.tokens, item.positions) for item in items], axis=1), starts])
        inputs = send(torch.from_numpy(np.pad(rows, ((0, 0), (0, queries - height)), mode="edge")), self._device)
        keys, keep = whole_steps(int((rows[1] + starts).max()) + 1), 1 if wanted == [height - 1] else queries
        buffer, size = leases[0].kept.buffer, (queries, keys, keep)
        if size not in (passes := self._passes.setdefault(buffer, {})):
            if not (replay := self._captured(partial(fixed_pass, buffer, inputs, keys, keep))):
                return None
            passes[size] = inputs, replay
        fixed, replay = passes[size]
        fixed.copy_(inputs)
        logits = replay() if keep == 1 else replay()[send(torch.tensor(wanted), self._device)]
        if logits.isnan().any():  # one sequence's reach all others through the mask; a plain pass writes the rows again
            leases[0].clear_gaps()
            return None
        return list(logits.split([item.logits for item in items]))

    def _captured(self, run: Replay) -> Replay | None:
        try:
            with torch.inference_mode(False), torch.no_grad(), _NoHostReads():  # type: ignore[no-untyped-call]
                run()  # first, because a capture that fails half-way leaves the process's CUDA state broken
            return self._capture(run)
        except RuntimeError as error:
            self._works = False
            warnings.warn(f"this model runs without CUDA graphs: {first_line(error)}", stacklevel=1)
            return None
