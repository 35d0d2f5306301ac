"""Measuring without drafts or lookahead, whatever the engine's settings are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from kvcomm import LLMChat
from kvcomm.chat import inputs_of


@contextmanager
def without(llm: LLMChat, part: Literal["drafts", "lookahead"]) -> Iterator[None]:
    """With lookahead, a policy would get less to do, by an amount that depends on timing."""
    engine = inputs_of(llm).engine
    config, engine.config = engine.config, engine.config.model_copy(update={part: False})
    try:
        yield
    finally:
        engine.config = config
