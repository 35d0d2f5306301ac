"""Cutting a finished call's buffer into the segments that are worth keeping."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from kvcomm.backends.hf.caches import Snapshot
from kvcomm.cache.index import IndexEntry, Matches
from kvcomm.cache.layout import KV, KVLayout
from kvcomm.cache.segment import Segment, TokenProvenance
from kvcomm.prompt.index import INDEX_BYTES_PER_TOKEN, SHORTEST_RUN
from kvcomm.prompt.tokens import Prompt, Tokens


@dataclass(frozen=True, eq=False)
class Finished:
    """A call after its last token."""

    prompt: Prompt
    salt: str
    matches: Matches
    sequence: Tokens  # the prompt, and as much of the reply as has KV
    buffer: KV
    first_approximate: int | None
    fates: Tokens | None = None  # if it replied, and so may be continued: each token's `TokenProvenance`
    handed: bool = False  # another engine prefilled it, and knows what was new in the prompt

    def is_new(self, start: int) -> bool:
        """Whether the text from `start` to the next cut had no stored KV."""
        if self.handed:
            return start >= len(self.prompt.tokens)
        return not any(match.start <= start < match.end for match in self.matches.others)


def segment_bytes(layout: KVLayout, tokens: int) -> int:
    """A segment's KV, and its entries in the indexes."""
    return layout.nbytes(tokens) + tokens * INDEX_BYTES_PER_TOKEN


def fates_of(length: int, matches: Matches, computed: Tokens) -> Tokens:
    """For a sequence of `length` tokens, in whose prompt the positions `computed` were."""
    fates = np.full(length, TokenProvenance.OWN)
    for match in matches.others:
        fates[match.start : match.end] = match.provenance
    fates[computed[fates[computed] == TokenProvenance.MOVED]] = TokenProvenance.REPAIRED
    return fates


def snapshots(prompt: Prompt, salt: str, taken: Mapping[int, Snapshot]) -> Iterator[IndexEntry]:
    """The shortest comes last, and so is evicted last: more prompts begin with it."""
    for length in sorted(taken, reverse=True):
        tokens, snapshot = prompt.tokens[:length].copy(), taken[length]
        nbytes = snapshot.nbytes + tokens.nbytes
        yield IndexEntry(Segment(tokens, 0, KV([]), nbytes, salt, prompt.agent, "prompt", snapshot=snapshot), tokens)


def cut(layout: KVLayout, call: Finished, stored: int, admits: Callable[[int], bool]) -> Iterator[IndexEntry]:
    """Copy out what is new after the `stored` tokens of exact prefix, one segment at a time, least valuable first.

    Exact KV is all kept, for later prefixes. Of approximate KV, text that was stored already isn't stored again,
    except in the agent's one conversation. A segment is copied only if the budget `admits` its bytes.
    """
    length, prompt_length = len(call.sequence), len(call.prompt.tokens)
    exact_end = length if call.first_approximate is None else call.first_approximate

    def segment(start: int, end: int, fates: Tokens | None = None) -> Iterator[Segment]:
        nbytes = segment_bytes(layout, end - start) + call.sequence.nbytes * (1 if fates is None else 2)
        if admits(nbytes):
            kv = layout.copy(call.buffer, start, end - start)
            tokens, agent = call.sequence[start:end], call.prompt.agent
            origin: Literal["prompt", "reply"] = "reply" if start >= prompt_length else "prompt"
            yield Segment(tokens, start, kv, nbytes, call.salt, agent, origin, fates=fates)

    if call.fates is not None and exact_end < length:
        for kept in segment(exact_end, length, call.fates[exact_end:]):
            yield IndexEntry(kept, call.sequence, prompt_length=prompt_length)

    # Cutting at the matches' edges makes a copy of a text no longer than its base, so the base keeps being chosen.
    edges = {stored, exact_end, prompt_length, length}
    edges.update(part.start for part in call.prompt.parts)
    edges.update(edge for match in call.matches.others for edge in (match.start, match.end))
    literals = {(part.start, part.end): part.slot for part in call.prompt.parts if part.kind == "literal"}

    # Later tokens first: without its beginning, the rest of a prefix can't be reached.
    pieces = list(pairwise(sorted(edge for edge in edges if stored <= edge <= length)))[::-1]
    for start, end in sorted(pieces, key=lambda piece: call.is_new(piece[0])):
        exact, slot = end <= exact_end, literals.get((start, end))
        if exact or (call.is_new(start) and (slot or end - start >= SHORTEST_RUN)):
            yield from (IndexEntry(kept, call.sequence, exact, slot) for kept in segment(start, end))
