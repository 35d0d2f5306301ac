"""Refusing a question that can't fit, before the weights are loaded."""

from collections.abc import Iterable
from typing import Any

from kvcomm.backends.hf.configs import context_length
from kvcomm.backends.hf.loading import ModelSource
from kvcomm.errors import named_in_errors
from kvcomm.prompt.codec import ChatCodec
from kvcomm_agents.teams.team import Team


def check_lengths(source: ModelSource, team: Team, questions: Iterable[tuple[str, str]]) -> Any:
    """Each question comes after what to call it in an error. Returns the tokenizer."""
    length, tokenizer = context_length(source.config()), source.tokenizer()
    codec = ChatCodec(tokenizer, length)
    readers = [agent for agent in team.cast(1) if "user_question" in agent.template.placeholders]
    for where, question in questions:
        with named_in_errors(where):
            for agent in readers:
                codec.encode_chat(agent.template.fill(**team.opening_values(question)))
    return tokenizer
