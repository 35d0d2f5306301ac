"""kvcomm's own method: correct by regression, and recompute as much as the fidelity budget requires."""

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from numbers import Real

from kvcomm.errors import ConfigError
from kvcomm.policies.learned.attention_prior import observe_attention
from kvcomm.policies.learned.estimator import KLEstimator, residual_error
from kvcomm.policies.learned.regression import FADING, Moments
from kvcomm.policies.learned.repair import repair
from kvcomm.policies.learned.state import RouteState, pooled_route
from kvcomm.policies.learned.traffic import sketch
from kvcomm.reuse.interface import Audit, Context, Finding, KVView, Match, Plan, Policy, Route, TokenProvenance, Update

_LEAST_TOKENS, _LEAST_SHARE = 32, 0.04
# Of the stored tokens. Below it, an exact call costs little more, and its KV serves as a prefix later.
_LEAST_SPARED = 0.2
_TRIAL_SHARE = 0.5
# The tokens that reuse must spare to repay its assembly. A GPU takes about as long for any pass of a few hundred.
_WORTH_REUSING = {"cuda": 256}
_WORTH_REUSING_ELSEWHERE = 24

_Routes = Mapping[Route, list[Match]]


@dataclass(frozen=True)
class Learned(Policy):
    """Takes the cheapest plan whose expected KL from the dense model is within `max_kl`, in nats per reply token.

    Audits after some of the replies measure that KL, and teach each route's regression. `max_kl=0` is exact.
    """

    looks_ahead = True

    max_kl: float = 0.02

    def __post_init__(self) -> None:
        if isinstance(self.max_kl, bool) or not isinstance(self.max_kl, Real) or not 0 <= self.max_kl < inf:
            raise ConfigError(f"max_kl must be a finite number from 0 up, got {self.max_kl!r:.60}")

    def requires_exact_kv(self) -> bool:
        return self.max_kl == 0

    def plan(self, context: Context) -> Plan:
        routes: dict[Route, list[Match]] = defaultdict(list)
        for text in context.texts:
            routes[context.route(text)].append(text)
        worth = _WORTH_REUSING.get(context.devices[0].type, _WORTH_REUSING_ELSEWHERE)
        stored = sum(map(len, context.texts))
        if stored - _least(stored) < worth:
            return Plan(reason="so little is stored that reusing it wouldn't save time")

        counts = _count_call(context, routes)
        states = {each.route: each.apply(context.state(RouteState, each.route)) for each in counts}
        # An audit can't tell which of a call's routes caused its KL, so the riskiest that is reused decides.
        # It may be cheaper to compute that one's texts whole, as for a short reply on a new route beside a document.
        riskiest = sorted(routes, key=lambda route: -states[route].estimator.rate)
        options = (
            _Option({text: states[route] for route in riskiest[at:] for text in routes[route]})
            for at in range(len(routes))
        )
        option = max((each.within(self.max_kl) for each in options), key=lambda each: each.spared)
        if reuses := option.spared >= max(worth, _LEAST_SPARED * stored):
            plan = repair(context, option.states, option.count)
        else:
            plan = Plan(reason=f"no reuse is expected to keep KL within {self.max_kl}")
            option = _Option({text: states[route] for route in routes for text in routes[route]})
            option = replace(option, count=min(option.within(self.max_kl).count, round(_TRIAL_SHARE * stored)))

        tight = reuses and option.count > _least(option.tokens)
        # By the prompt, so that audits can't fall in step with traffic that comes in a cycle.
        haste = 0.75 + zlib.crc32(context.tokens.tobytes()) / 2**33
        if not any(state.estimator.is_due(tight, haste) for state in states.values()):
            return replace(plan, updates=counts)
        audited = list(states)  # and not the states, so that a waiting audit keeps no outdated regression alive
        audit = Audit(
            routes=list(routes),
            learn=partial(_learn, context, routes, audited, option.residual(option.count)),
            is_due=lambda: any(context.state(RouteState, each).estimator.is_due(tight, haste) for each in audited),
            trial=None if reuses else partial(_trial, count=option.count),
        )
        return replace(plan, updates=counts, audit=audit)


@dataclass(frozen=True)
class _Option:
    """The texts to reuse, each with its route's state, and how many of their tokens to recompute."""

    states: Mapping[Match, RouteState]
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

    def residual(self, count: int) -> float:
        observations = sum(len(text) * state.observations for text, state in self.states.items()) / self.tokens
        return residual_error(count / self.tokens, observations, self.repaired / self.tokens)

    def within(self, max_kl: float) -> "_Option":
        """With the lowest count that is expected to keep to `max_kl`."""
        rate = max(state.estimator.rate for state in self.states.values())
        count = bisect_left(
            range(self.tokens), True, _least(self.tokens), key=lambda count: rate * self.residual(count) < max_kl
        )
        return replace(self, count=count)


def _count_call(context: Context, routes: _Routes) -> list[Update[RouteState]]:
    """Updates that count the call on each of its routes, and in the pools of those that have no audit yet."""
    opening, counts = context.tokens[: context.parts[0].end], dict[Route, Update[RouteState]]()
    for route, texts in routes.items():
        seen, lent = sketch([context.base_kv(text) for text in texts], opening), KLEstimator()
        count = partial(Update, RouteState, nbytes=1024 + seen.nbytes, worth_saving=False)
        if not context.state(RouteState, route).estimator.audits:
            pool = pooled_route(texts[0])
            counts.setdefault(pool, count(pool, partial(RouteState.after_call, sketch=seen, pool=lent)))
            lent = counts[pool].apply(context.state(RouteState, pool)).estimator
        counts[route] = count(route, partial(RouteState.after_call, sketch=seen, pool=lent))
    return list(counts.values())


def _trial(context: Context, count: int) -> Plan:
    return repair(context, {text: context.state(RouteState, context.route(text)) for text in context.texts}, count)


def _learn(
    context: Context, routes: _Routes, audited: list[Route], residual: float, truth: KVView, finding: Finding
) -> Iterator[Update[RouteState]]:
    """Enter an audit's KL on the `audited` routes and pools, and add the true KV to their regressions."""
    for route in audited:
        entered = partial(RouteState.after_audit, kl=finding.kl, residual=residual, pooled=route not in routes)
        yield Update(RouteState, route, entered)
    attention, pooled = observe_attention(context.texts, finding.attention), dict[Route, Moments]()
    for route, texts in routes.items():
        if runs := [text for text in texts if text.kind == "run"]:
            pairs = [(context.base_kv(run), truth.narrow(run.start, run.end)) for run in runs]
            if (moments := Moments.observe(pairs, [attention[run] for run in runs])).finite:
                yield Update(RouteState, route, partial(RouteState.with_moments, moments=moments, kept=FADING))
                pool = pooled_route(runs[0])
                pooled[pool] = replace(pooled[pool].plus(moments), observations=1) if pool in pooled else moments
    for pool, moments in pooled.items():
        yield Update(RouteState, pool, partial(RouteState.with_moments, moments=moments, kept=FADING))


def _least(tokens: int) -> int:
    """What even the cheapest plan recomputes. The few tokens that matter most hold a large part of the error."""
    return min(_LEAST_TOKENS, round(_LEAST_SHARE * tokens))
