"""What a policy is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from kvcomm.anchors.observation import Observation, Route
from kvcomm.anchors.pool import Update
from kvcomm.kv.assembly import Reuse
from kvcomm.kv.layout import KVHandle, KVLayout
from kvcomm.kv.segment import Match
from kvcomm.prompt.tokens import Part, Tokens


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """One call, and what is stored of its prompt."""

    tokens: Tokens
    agent: str
    exact_tokens: int  # the length of the stored exact prefix
    matches: tuple[Match, ...]  # stored KV for later tokens, in order; never for the last token

    _parts: tuple[Part, ...] = field(repr=False)
    _salt: str = field(repr=False)
    _layout: KVLayout = field(repr=False)
    _anchors: Callable[[Route], tuple[Observation, ...]] = field(repr=False)

    def _route(self, match: Match) -> Route:
        return Route(match.producer, self.agent, match.slot, self._salt)


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Which tokens come from storage. All others are computed, in one pass."""

    exact_tokens: int | None = None  # how much of the exact prefix to take; all of it by default
    reuse: Sequence[Reuse] = ()
    recompute: Sequence[int] = ()  # positions to compute although `reuse` covers them
    reason: str = "the policy chose to compute it"  # reported for stored text that isn't taken
    reasons: Mapping[Match, str] = field(default_factory=dict)  # the same, for single matches

    _updates: Sequence[Update] = ()  # staged if the call succeeds
    _learn: Callable[[KVHandle], Iterable[Update]] | None = None  # given the prompt's KV, if all of it is exact

    def __post_init__(self) -> None:
        object.__setattr__(self, "reuse", tuple(self.reuse))  # it is read more than once, so no generator will do


class Policy(ABC):
    """Decides which tokens are reused, with what correction, and which are computed.

    `plan` runs on the engine's worker, for one call at a time.
    """

    moves_kv: ClassVar[bool] = True
    """False promises that plans take only the exact prefix, so that the policy suits any model."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def plan(self, context: Context) -> Plan: ...
