"""kvcomm's own method: correct by regression, and recompute as much as the fidelity budget requires."""

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from numbers import Real

from kvcomm.cache.segment import SegmentMatch, TokenProvenance
from kvcomm.errors import ConfigError
from kvcomm.policies.base import AuditOrder, Context, Plan, Policy
from kvcomm.policies.repair import repair
from kvcomm.reuse.estimator import exposure
from kvcomm.reuse.knowledge import CountCall, RouteState, pooled_route
from kvcomm.reuse.observation import Route
from kvcomm.reuse.traffic import sketch

_LEAST_TOKENS, _LEAST_SHARE = 32, 0.04
# Of the stored tokens. Below it, an exact call costs little more, and its KV serves as a prefix later.
_LEAST_SPARED = 0.2
_TRIAL_SHARE = 0.5
# The tokens that reuse must spare to repay its assembly. A GPU takes about as long for any pass of a few hundred.
_WORTH_REUSING = {"cuda": 256}
_WORTH_REUSING_ELSEWHERE = 24


@dataclass(frozen=True)
class Learned(Policy):
    """Takes the cheapest plan whose expected KL from the dense model is within `max_kl`, in nats per reply token.

    Audits after some of the replies measure that KL, and teach each route's regression. `max_kl=0` is exact.
    """

    max_kl: float = 0.02

    def __post_init__(self) -> None:
        if isinstance(self.max_kl, bool) or not isinstance(self.max_kl, Real) or not 0 <= self.max_kl < inf:
            raise ConfigError(f"max_kl must be a finite number from 0 up, got {self.max_kl!r:.60}")

    def plan(self, context: Context) -> Plan:
        routes: dict[Route, list[SegmentMatch]] = defaultdict(list)
        for text in context._texts:
            routes[context._route(text)].append(text)
        worth = _WORTH_REUSING.get(context._layout.layers[0].keys.device.type, _WORTH_REUSING_ELSEWHERE)
        stored = sum(map(len, context._texts))
        if stored - _least(stored) < worth:
            return Plan(reason="so little is stored that reusing it wouldn't save time")

        calls = _count(context, routes)
        states = {call.route: call.applied_to(context._known.state(call.route)) for call in calls}
        # An audit can't tell which of a call's routes caused its KL, so the riskiest that is reused decides.
        # It may be cheaper to compute that one's texts whole, as for a short reply on a new route beside a document.
        riskiest = sorted(routes, key=lambda route: -states[route].ledger.rate)
        options = (
            _Option({text: states[route] for route in riskiest[at:] for text in routes[route]})
            for at in range(len(routes))
        )
        option = max((each.within(self.max_kl) for each in options), key=lambda each: each.spared)
        reuses = option.spared >= max(worth, _LEAST_SPARED * stored)
        if not reuses:
            option = _Option({text: states[route] for route in routes for text in routes[route]})
            option = replace(option, count=min(option.within(self.max_kl).count, round(_TRIAL_SHARE * stored)))

        audit = AuditOrder(
            matches={text: context._route(text) for text in context._texts},
            pools=frozenset(states.keys() - routes.keys()),
            exposure=option.exposure(option.count),
            tight=reuses and option.count > _least(option.tokens),
            # By the prompt, so that audits can't fall in step with traffic that comes in a cycle.
            haste=0.75 + zlib.crc32(context.tokens.tobytes()) / 2**33,
            trial=None if reuses else partial(_trial, count=option.count),
        )
        plan = (
            repair(context, option.states, option.count)
            if reuses
            else Plan(reason=f"no reuse is expected to keep KL within {self.max_kl}")
        )
        return replace(plan, _updates=calls, _audit=audit if audit.is_due(states.values()) else None)


@dataclass(frozen=True)
class _Option:
    """The texts to reuse, each with its route's state, and how many of their tokens to recompute."""

    states: Mapping[SegmentMatch, RouteState]
    count: int = 0

    @cached_property
    def tokens(self) -> int:
        return sum(map(len, self.states))

    @cached_property
    def repaired(self) -> int:
        return sum(int((text.provenance == TokenProvenance.REPAIRED).sum()) for text in self.states)

    @property
    def spared(self) -> int:
        return self.tokens - self.count

    def exposure(self, count: int) -> float:
        observations = sum(len(text) * state.observations for text, state in self.states.items()) / self.tokens
        return exposure(count / self.tokens, observations, self.repaired / self.tokens)

    def within(self, max_kl: float) -> "_Option":
        """With the lowest count that is expected to keep to `max_kl`."""
        rate = max(state.ledger.rate for state in self.states.values())
        count = bisect_left(
            range(self.tokens), True, _least(self.tokens), key=lambda count: rate * self.exposure(count) < max_kl
        )
        return replace(self, count=count)


def _count(context: Context, routes: Mapping[Route, list[SegmentMatch]]) -> list[CountCall]:
    """The call on each of its routes, and in the pools of those that have no audit yet."""
    opening, known = context.tokens[: context._parts[0].end], context._known
    calls: dict[Route, CountCall] = {}
    for route, texts in routes.items():
        calls[route] = call = CountCall(route, sketch(context._layout, texts, opening))
        if not known.state(route).ledger.tally.audits:
            pool = pooled_route(texts[0])
            pooled = calls.setdefault(pool, replace(call, route=pool))
            calls[route] = replace(call, pool=pooled.applied_to(known.state(pool)).ledger)
    return list(calls.values())


def _trial(context: Context, count: int) -> Plan:
    """It looks its routes up anew, so that a waiting audit keeps no outdated regression alive."""
    return repair(context, {text: context._known.state(context._route(text)) for text in context._texts}, count)


def _least(tokens: int) -> int:
    """What even the cheapest plan recomputes. The few tokens that matter most hold a large part of the error."""
    return min(_LEAST_TOKENS, round(_LEAST_SHARE * tokens))
