"""Tools, as a chat template takes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from kvcomm.errors import InvalidRequest, first_line


def tool_schemas(tools: Sequence[Any] | None) -> list[Any] | None:
    """Describe functions as transformers would, but early enough that a docstring is treated as the caller's text."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or not all(callable(tool) or isinstance(tool, Mapping) for tool in tools):
        raise InvalidRequest("tools must be a list of JSON schemas or functions")
    try:
        return [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:  # its errors have no common base
        raise InvalidRequest(f"one of the tools can't be described: {first_line(error)}") from error
