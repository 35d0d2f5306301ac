"""What a benchmark ran on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from kvcomm import LLMChat


def machine(llm: LLMChat) -> dict[str, Any]:
    device = llm.model.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "dtype": str(llm.model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "versions": {
            **{name: version(name) for name in ("kvcomm", "torch", "transformers")},
            "python": platform.python_version(),
        },
    }


def _processor() -> str:
    """On Linux, `platform` doesn't know its name."""
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
