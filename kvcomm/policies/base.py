"""What a policy is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from kvcomm.backends.hf.draft import PrefillWorkspace
from kvcomm.cache.assemble import Reuse
from kvcomm.cache.layout import KVHandle, KVLayout
from kvcomm.cache.segment import SegmentMatch, positions_of
from kvcomm.prompt.tokens import Part, Tokens
from kvcomm.reuse.knowledge import Recall, RouteState, Update
from kvcomm.reuse.observation import Route


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """One call, and what is stored of its prompt."""

    tokens: Tokens
    agent: str
    exact_tokens: int  # the length of the stored exact prefix
    matches: tuple[SegmentMatch, ...]  # stored KV for later tokens, in order; never for the last token

    _parts: tuple[Part, ...] = field(repr=False)
    _salt: str = field(repr=False)
    _known: Recall = field(repr=False)
    _draft: PrefillWorkspace = field(repr=False)

    @property
    def _layout(self) -> KVLayout:
        return self._draft.layout

    @property
    def _texts(self) -> list[SegmentMatch]:
        """The matches without a template's literals, which cost little to compute and much to reuse."""
        return [match for match in self.matches if match.kind != "literal"]

    def _route(self, match: SegmentMatch) -> Route:
        return Route(match.producer, self.agent, match.kind if match.kind == "conversation" else match.slot, self._salt)

    def _uncovered(self, matches: Iterable[SegmentMatch]) -> Tokens:
        """The positions that are in neither `matches` nor the exact prefix."""
        return np.setdiff1d(np.arange(self.exact_tokens, len(self.tokens)), positions_of(matches), assume_unique=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class AuditOrder:
    """Asks that a call be compared with the dense model after its reply, and learned from."""

    matches: Mapping[SegmentMatch, Route]
    pools: frozenset[Route]  # those that the call's routes borrow their rates from
    exposure: float  # that of the plan that is judged; see `KLEstimator`
    tight: bool
    haste: float
    trial: "Callable[[Context], Plan] | None" = None  # for an exact call: the plan to judge in its place

    def is_due(self, states: Iterable[RouteState]) -> bool:
        return any(state.ledger.is_due(self.tight, self.haste) for state in states)


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Which tokens come from storage. All others are computed, in one pass."""

    exact_tokens: int | None = None  # how much of the exact prefix to take; all of it by default
    reuse: Sequence[Reuse] = ()
    recompute: Sequence[int] = ()  # positions to compute although `reuse` covers them
    reason: str = "the policy chose to compute it"  # reported for stored text that isn't taken
    reasons: Mapping[SegmentMatch, str] = field(default_factory=dict)  # the same, for single matches

    _updates: Sequence[Update] = ()  # staged if the call succeeds
    _learn: Callable[[KVHandle], Iterable[Update]] | None = None  # given the prompt's KV, if all of it is exact
    _audit: AuditOrder | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reuse", tuple(self.reuse))  # it is read more than once, so no generator will do


class Policy(ABC):
    """Decides which tokens are reused, with what correction, and which are computed.

    `plan` runs on the engine's worker, for one call at a time.
    """

    moves_kv: ClassVar[bool] = True
    """False promises that plans take only the exact prefix, so that the policy suits any model."""

    _streams: ClassVar[bool] = False  # its plans read KV only through passes, so they may start while a store loads it

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def plan(self, context: Context) -> Plan: ...
