"""What a benchmark ran on."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from kvcomm import LLMChat


def machine(llm: LLMChat) -> dict[str, Any]:
    device = llm.model.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device}",
        "dtype": str(llm.model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("kvcomm", "torch", "transformers")},
    }
