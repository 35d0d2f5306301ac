"""What a policy is given, and what it returns. `kvcomm.policies` exports the public names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from kvcomm.cache.assemble import KVView, LinearCorrection
from kvcomm.cache.segment import Match, TokenProvenance, positions_of
from kvcomm.errors import ConfigError
from kvcomm.prompt.tokens import Part
from kvcomm.prompt.tokens import Tokens as Tokens  # NumPy's array of int64
from kvcomm.reuse.capture import AttentionCapture
from kvcomm.reuse.costs import Costs
from kvcomm.reuse.state import AnyState, Packed, Route, State, Update
from kvcomm.reuse.workspace import PrefillWorkspace, Reuse

__all__ = [
    "Audit",
    "Context",
    "Costs",
    "Decoded",
    "Finding",
    "KVView",
    "LinearCorrection",
    "Match",
    "Packed",
    "Plan",
    "Policy",
    "Reuse",
    "Route",
    "State",
    "TokenProvenance",
    "Update",
    "positions_of",
]


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """One call, what is stored of its prompt, and the means to look closer. Only the engine makes one."""

    tokens: Tokens  # the prompt's ids, as a NumPy array
    agent: str  # who is calling
    exact_tokens: int  # the length of the stored exact prefix
    matches: tuple[Match, ...]  # stored KV for later tokens, in order; never for the last token
    _workspace: PrefillWorkspace = field(repr=False)

    @property
    def texts(self) -> list[Match]:
        """The matches without a template's literals, which cost little to compute and much to reuse."""
        return [match for match in self.matches if match.kind != "literal"]

    @property
    def parts(self) -> tuple[Part, ...]:
        """The prompt as its template divides it. Each part has `start`, `end`, `kind` and `slot`."""
        return self._workspace.prompt.parts

    @property
    def devices(self) -> list[torch.device]:
        """Where each layer's KV is."""
        return [layer.keys.device for layer in self._workspace.layout.layers]

    @property
    def costs(self) -> Costs:
        """What a pass, reuse and a probe take on this engine's device, for weighing one plan against another."""
        return self._workspace.costs

    def route(self, match: Match) -> Route:
        """A match's route. Its slot is `conversation` for a match of that kind."""
        return self._workspace.lineages.route(match, self.agent, self._workspace.salt)

    def state(self, kind: type[AnyState], route: Route) -> AnyState:
        """What is committed for `route` under this call's salt, or `kind()` if nothing is."""
        return self._workspace.learned.get(kind, route._replace(salt=self._workspace.salt))

    def base_kv(self, match: Match) -> KVView:
        """The KV that a match's text had where it was computed."""
        return self._workspace.base_kv(match)

    def assemble(self, reuse: Iterable[Reuse]) -> None:
        """Run the corrections of `reuse` now. A probe or a plan with the same `Reuse` then gets it for nothing."""
        self._workspace.assemble(reuse)

    def skipped(self, reuse: Iterable[Reuse], positions: Tokens) -> Tokens:
        """The positions that the model won't run over, if a plan with `reuse` computes all but `positions`.

        These are `positions`, except on a hybrid. It also runs over the first tokens of each moved text, and over some
        before each computed token.
        """
        return self._workspace.skipped(reuse, positions)

    def content_at(self, positions: Tokens) -> list[Tensor]:
        """For each layer, an fp32 copy of `KVView.content` at positions that were assembled: [kv_heads, tokens, size].

        After a probe, it is what that computed.
        """
        return self._workspace.content_at(positions)

    def probe_kv(self, reuse: Iterable[Reuse], positions: Tokens, layer: int) -> KVView:
        """Compute the prompt's `positions` over the exact prefix and `reuse`, up to and with `layer`.

        Returns a copy of the prompt's KV in those layers. The positions must ascend, and together with `reuse` they
        must cover every token from the exact prefix to the last of them. What a probe computed stays in the call's
        buffer wherever the plan has the same `Reuse`.

        Other calls go on while a probe waits for its pass, so hold no lock across one. If the call is cancelled, the
        probe raises `GreenletExit`.
        """
        return self._workspace.probe(reuse, positions, layer, None)

    def probe_attention(
        self,
        reuse: Iterable[Reuse],
        positions: Tokens,
        layers: Collection[int],
        queries: int,
        sees: Callable[[int], Tokens] | None = None,
    ) -> Tensor:
        """As `probe_kv`, for the mean attention that the last `queries` of `positions` pay in `layers`.

        Returns [layers, kv_heads, tokens]. `sees` gives for a layer the ascending positions that its output may draw
        on; without it, all.
        """
        if not 1 <= queries <= len(positions):
            raise ConfigError(f"a probe's queries must be from 1 to its {len(positions)} positions, got {queries!r}")
        capture = AttentionCapture(layers, positions[len(positions) - queries :], sees)
        self._workspace.probe(reuse, positions, max(layers), capture)
        return capture.result()


@dataclass(frozen=True, eq=False)
class Finding:
    """What an audit measured, along the first tokens of the reply."""

    kl: float  # the mean KL from the dense model, in nats
    top_token: float  # the share of those tokens at which the likeliest was the dense model's
    served: bool  # False: the call was exact, and the audit judged its `trial`
    attention: Tensor  # what the reply pays each token of the prompt under the dense model, [tokens]


@dataclass(frozen=True, eq=False, kw_only=True)
class Audit:
    """Asks that a call be compared with the dense model, after its request commits.

    An audit computes the prompt densely from its longest exact prefix on, and measures the KL along the reply that was
    given. A `prefill` has no reply, so its audit decodes the dense model's. If the call reused KV, the exact KV is then
    stored for later calls, unless `kv_bits` is set.

    Audits run while the engine has no call, and a new call interrupts one within a layer. On a busy engine they take a
    few rows of each pass, and no result waits for them.

    An audit is left out if `audit_share` doesn't cover its time, or if two already wait on the same routes. A waiting
    audit holds its call's KV, so `memory` must have room for a prompt twice over, or the audit is lost and counts in
    `stats()["dropped"]`. Several that wait may together hold a quarter of `memory`.
    """

    routes: Iterable[Route]  # whose figures in `stats()` it counts in
    learn: Callable[[KVView, Finding], Iterable[Update[Any]]] | None = None  # it is given the prompt's true KV
    is_due: Callable[[], bool] | None = None  # asked at its turn, as others may have run since; False skips it
    trial: "Callable[[Context], Plan] | None" = None  # a plan to judge in place of the one that was served

    def __post_init__(self) -> None:
        object.__setattr__(self, "routes", frozenset(self.routes))


@dataclass(frozen=True)
class Decoded:
    """How a greedy reply went.

    A token's *margin* is its logit's lead over the next best, in nats, after any penalties. It is infinite where a
    grammar leaves no choice. Margins are measured on a reply's first 16 tokens that had a choice.
    """

    short: bool  # it had no more such tokens than that
    finished: bool  # by an end token or a stop string, and not by a limit
    least_margin: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Which tokens come from storage. All others are computed.

    `min_margin` guards a greedy reply against near ties; 1 nat is a cautious value. If a margin, as `Decoded` defines
    it, is less, all that was reused is computed before that token is chosen. The reply is the dense model's from there
    on, and its earlier tokens stay. The call's KV and its report are then exact, it isn't audited, and it counts in
    `stats()["tied_calls"]`. `min_margin` and `after_reply` have no effect inside vLLM or across a hand-over, where the
    engine that plans doesn't decode.

    An error in `learn`, `after_reply` or an update's `apply` fails no call. It is logged, and counts in
    `stats()["dropped"]`. After an error in one of the first two, that call's KV isn't kept either.
    """

    exact_tokens: int | None = None  # how much of the exact prefix to take; all of it by default
    reuse: Sequence[Reuse] = ()  # one for each match to take
    recompute: Sequence[int] = ()  # positions to compute although `reuse` covers them
    keep_probed: bool = False  # what the last probe took through every layer isn't computed again
    reason: str = "the policy chose to compute it"  # reported for stored text that isn't taken
    reasons: Mapping[Match, str] = field(default_factory=dict)  # the same, for single matches
    updates: Sequence[Update[Any]] = ()  # staged if the call succeeds, and applied when its request commits
    learn: Callable[[KVView], Iterable[Update[Any]]] | None = None  # more of them, from the prompt's KV if exact
    audit: Audit | None = None  # asks that this call be compared with the dense model
    min_margin: float = 0
    after_reply: Callable[[Decoded], Iterable[Update[Any]] | None] | None = None  # more updates, if it was greedy

    def __post_init__(self) -> None:
        for name in ("reuse", "updates"):  # they are read more than once, so no generator will do
            object.__setattr__(self, name, tuple(getattr(self, name)))


class Policy(ABC):
    """Decides which tokens are reused, with what correction, and which are computed.

    A subclass implements `plan`, which returns a `Plan` for a call's `Context`. kvcomm's own policies use only the
    public interface, so their source has an example of each part.

    `plan` runs on the engine's thread, for one call at a time. A frozen dataclass can keep nothing of a call, so only
    such a policy is asked for another plan while one waits for a probe. An audit's `trial` may run then under any
    policy.

    A package can register a policy's class under the entry point group `kvcomm.policies`. The command, sweeps, the
    server and `policy=` then take the entry point's name, and the class's arguments are its settings, as in
    `--policy NAME:tokens=8`. It can't take the name of one of kvcomm's own.
    """

    moves_kv: ClassVar[bool] = True
    """False promises that plans take only the exact prefix, so that the policy suits any model."""

    reads_store: ClassVar[bool] = True
    """False says that plans take nothing, so that no call waits for a store."""

    looks_ahead: ClassVar[bool] = False
    """True lets the engine compute its calls' prompts ahead. How much of one is exact then depends on timing."""

    @property
    def name(self) -> str:
        """What reports call it: its class's name in lower case."""
        return type(self).__name__.lower()

    def requires_exact_kv(self) -> bool:
        """Whether its replies must be the stock model's. By default that is so unless it moves KV.

        If true, its calls refuse an approximate hand-over, and their exact KV is never compressed.
        """
        return not self.moves_kv

    @abstractmethod
    def plan(self, context: Context) -> Plan: ...


def budget_of(policy: Policy) -> float | None:
    """The KL that a policy keeps to, if it has such a setting."""
    budget = getattr(policy, "max_kl", None)
    return float(budget) if isinstance(budget, Real) else None
