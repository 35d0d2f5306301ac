"""A prompt as tokens, divided into the parts that are matched separately."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.int64]  # [tokens]

PartKind = Literal[
    "plain",  # text without a template
    "slot",  # a placeholder's value
    "opening",  # a template's text before its first placeholder
    "literal",  # a template's text after a placeholder: the KVCOMM paper's "prefix"
    "closing",  # what the chat template adds after the last message, and at least the last token
]


class Part(NamedTuple):
    start: int
    end: int
    kind: PartKind
    slot: str | None = None  # a slot's own name; for a literal, that of the slot before it


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Tokens
    parts: tuple[Part, ...]  # in order, covering every token
    agent: str
    text: str = ""  # as the chat template rendered it
    offsets: Sequence[tuple[int, int]] = ()  # each token's characters in it
    said: str | None = ""  # the start of the assistant's message, which the reply continues; None: it is no chat

    def text_of(self, start: int, end: int) -> str:
        """That of tokens [start, end). A character of several tokens goes with the last, so texts join to the whole."""
        edges = (self.offsets[at][0] if at < len(self.offsets) else None for at in (start, end))
        return self.text[slice(*edges)]


def common_length(left: Tokens, right: Tokens) -> int:
    """How many leading tokens are the same."""
    length = min(len(left), len(right))
    different = np.flatnonzero(left[:length] != right[:length])
    return int(different[0]) if len(different) else length


def shared_length(left: str, right: str) -> int:
    """How many leading characters are the same."""
    return len(commonprefix([left, right]))  # noqa: RUF071 (characters are what is meant)
