"""The two things that cache control needs of transformers. It imports this only once it is given text or messages."""

from typing import Any

from kvcomm.backends.hf.loading import ModelSource
from kvcomm.backends.hf.tools import tool_schemas

__all__ = ["load_tokenizer", "tool_schemas"]


def load_tokenizer(name: str) -> Any:
    return ModelSource.of(name).tokenizer()
