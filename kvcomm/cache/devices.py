"""Getting tensors to a device without making the host wait for it."""

from functools import cache

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to CUDA first waits for all that is queued there. One from pinned memory just joins the queue."""
    if tensor.is_cpu and device.type == "cuda":
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


def upload(target: Tensor, source: Tensor) -> None:
    """Copy from the host to CUDA. The bytes cross on a stream of their own, beside any pass that is under way."""
    main, side = torch.cuda.current_stream(target.device), _side_stream(target.device)
    with torch.cuda.stream(side):
        arrived = send(source, target.device)
    main.wait_stream(side)
    arrived.record_stream(main)
    target.copy_(arrived)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
