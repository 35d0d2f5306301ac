"""Share KV cache between LLM agents, behind different system prompts.

The names in `__all__`, here and in `kvcomm.policies`, `kvcomm.store` and `kvcomm.transfer`, are public.
Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loguru import logger as _logger

from kvcomm.config import KVCommConfig
from kvcomm.errors import (
    Cancelled,
    ConfigError,
    ContextLengthExceeded,
    InvalidRequest,
    KVCommError,
    ModelError,
    Unavailable,
)
from kvcomm.prompt.template import Template

if TYPE_CHECKING:
    from kvcomm.chat import LLMChat
    from kvcomm.shared_engine import KVCOMMEngine

__all__ = [
    "Cancelled",
    "ConfigError",
    "ContextLengthExceeded",
    "InvalidRequest",
    "KVCOMMEngine",
    "KVCommConfig",
    "KVCommError",
    "LLMChat",
    "ModelError",
    "Template",
    "Unavailable",
]

_logger.disable("kvcomm")

# These import torch, which takes seconds. A mistake in a config file should be reported before that.
_LAZY = {"LLMChat": "kvcomm.chat", "KVCOMMEngine": "kvcomm.shared_engine"}
_PACKAGES = ("policies", "store", "transfer")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name in _PACKAGES:
        return import_module(f"kvcomm.{name}")
    raise AttributeError(f"module 'kvcomm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
