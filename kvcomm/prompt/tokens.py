"""A prompt as tokens, divided into the parts that are matched separately."""

from dataclasses import dataclass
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


def common_length(left: Tokens, right: Tokens) -> int:
    """How many leading tokens are the same."""
    length = min(len(left), len(right))
    different = np.flatnonzero(left[:length] != right[:length])
    return int(different[0]) if len(different) else length
