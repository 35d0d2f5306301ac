"""Stored KV, and the places in a prompt where it could serve."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any, Literal

import numpy as np
from torch import Tensor

from kvcomm.cache.layout import KVHandle
from kvcomm.prompt.tokens import Tokens

MatchKind = Literal[
    "prefix",  # the same tokens after the same tokens, computed exactly
    "run",  # the same tokens in another context
    "literal",  # a template's text after a placeholder, from an earlier call of the same agent
    "conversation",  # the agent's own earlier prompt and reply, computed with reuse
]


class TokenProvenance(IntEnum):
    """How a token of a conversation came by its KV."""

    OWN = 0  # it was new there, and computed
    MOVED = 1  # from another context
    REPAIRED = 2  # it could have been moved, and was computed


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens with the KV that it had where it was computed. It never changes."""

    tokens: Tokens
    start: int  # the position of its first token there, which its keys are rotated for
    kv: KVHandle
    nbytes: int
    salt: str
    producer: str
    origin: Literal["prompt", "reply"]
    salience: Tensor | None = None  # if it was preloaded: the most attention that each token got, [layers, tokens]
    snapshot: Any = None  # in place of `kv`, for a model with a cache of its own: that cache after all the tokens
    fates: Tokens | None = None  # if it is a conversation: each token's `TokenProvenance`
    source: str | None = None  # if it was read from a store: its passage's key there
    serial: int = field(default_factory=count().__next__)  # lower is older


@dataclass(frozen=True, eq=False)
class SegmentMatch:
    """The prompt's tokens [start, end) have stored KV."""

    start: int
    end: int
    kind: MatchKind
    slot: str  # the placeholder that it is in or after; without one, "prompt" or "reply": where the KV came from
    segment: Segment = field(repr=False)
    offset: int = field(repr=False)  # the index in the segment of the token at `start`

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def producer(self) -> str:
        """The agent that computed the KV."""
        return self.segment.producer

    @property
    def provenance(self) -> Tokens:
        """Each token's `TokenProvenance`, if it is reused here."""
        fates = self.segment.fates
        return (
            np.full(len(self), TokenProvenance.MOVED) if fates is None else fates[self.offset : self.offset + len(self)]
        )


def all_of(segment: Segment) -> SegmentMatch:
    """Where it was computed."""
    return SegmentMatch(segment.start, segment.start + len(segment.tokens), "prefix", segment.origin, segment, 0)


def positions_of(matches: Iterable[SegmentMatch]) -> Tokens:
    return np.concatenate([np.arange(0), *(np.arange(match.start, match.end) for match in matches)])
