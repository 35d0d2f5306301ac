"""The learned policy's plan: correct stored texts, and recompute the tokens with the highest risk."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import exp, log
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from kvcomm.policies.learned.answers import Answers
from kvcomm.policies.learned.regression import place_features
from kvcomm.policies.learned.risk import TAIL, Risks, guessed_risks, probed_risks
from kvcomm.policies.learned.state import RouteState, pooled_route
from kvcomm.reuse.interface import Context, LinearCorrection, Match, Plan, Reuse, Route

_LEAST_TOKENS, _LEAST_SHARE = 32, 0.04
_LEAST_SPARED = 0.2  # of the stored tokens; below it an exact call costs little more, and serves as a prefix later
_PROBE_SHARE = 1 / 3  # of the tokens among which it chooses: the most that a probe may cost
_GUESS_ERROR = 2  # times: by so much, what a probe finds often differs from a guess
_QUESTION = 48  # tokens at the prompt's end, at most, that are computed again after a probe
_BORROWED = 0.7  # of the change that other routes predict; all of it overshoots where they differ from this one


@dataclass(frozen=True, eq=False)
class Repair:
    """One way to serve a call's stored texts: it recomputes the `count` tokens with the highest expected KL."""

    context: Context
    rates: Mapping[Match, float]  # KL for a unit of risk
    most_share: float  # of their tokens that it recomputes, whatever the rates say
    risks: Risks
    reuse: tuple[Reuse, ...] = ()  # once they are assembled
    probed: bool = False
    count: int = 0
    answers: Answers = field(default_factory=Answers)  # the reader's, if near ties are to be computed again

    @classmethod
    def guessed(cls, context: Context, rates: Mapping[Match, float], most_share: float = 1) -> "Repair":
        return cls(context, rates, most_share, _guess(context, rates, ()))

    def within(self, kl: float) -> "Repair":
        """With the lowest count that is expected to keep to `kl`. In a last pass, a few tokens are always worth it."""
        count = min(self._needed(kl), round(self.most_share * len(self._order)))
        return replace(self, count=max(count, self._least) if count or not self.probed else 0)

    def may_pay(self, kl: float) -> bool:
        """Whether it is worth looking closer than a guess does."""
        costs, rest = self.context.costs, len(self.context.tokens) - self.context.exact_tokens
        probes = self._is_worth_a_probe(kl)
        likely = self.within(kl * _GUESS_ERROR if probes else kl)
        spared = len(self._order) - likely.count
        overhead = costs.reuse + probes * (costs.probe + TAIL) + likely.tie_cost
        return self._is_enough(spared) and costs.of_pass(rest) - costs.of_pass(rest - spared) > overhead

    def assessed(self, kl: float) -> "Repair":
        """Assembled, and probed if that costs little."""
        context = self.context
        reuse = tuple(Reuse(text, _correction(context, text)) for text in self.rates)
        if self._is_worth_a_probe(kl):
            return replace(self, risks=probed_risks(context, reuse), reuse=reuse, probed=True).within(kl)
        context.assemble(reuse)
        return replace(self, risks=_guess(context, self.rates, reuse), reuse=reuse).within(kl)

    @property
    def spares_enough(self) -> bool:
        skipped = self.context.skipped(self.reuse, self.risks.positions[self._order[self.count :].numpy()])
        return self._is_enough(len(skipped) - self.tie_cost)

    @property
    def risk(self) -> float:
        """What is left of it."""
        return float(self.risks.values[self._order[self.count :]].sum())

    def main_routes(self) -> list[Route]:
        """Those with at least half of an even share of the KL that is left. An audit says little of the others."""
        left, shares = self._expected.index_fill(0, self._order[: self.count], 0), dict[Route, float]()
        for text, part in zip(self.rates, left.split(list(map(len, self.rates))), strict=True):
            route = self.context.route(text)
            shares[route] = shares.get(route, 0) + float(part.sum())
        return [route for route, share in shares.items() if 2 * len(shares) * share >= sum(shares.values())]

    def plan(self) -> Plan:
        chosen, again = self.risks.positions[self._order[: self.count].numpy()], self.risks.computed
        if keeps := self.probed and self.context.costs.keeps_probed:  # the question must see what is repaired
            first = len(self.context.tokens) - _QUESTION
            unbroken = again - np.arange(len(again)) == again[-1] - len(again) + 1
            again = again[unbroken & (again >= first) & bool(self.count)]
        return Plan(
            reuse=self.reuse,
            recompute=np.union1d(chosen, again).tolist(),
            keep_probed=keeps,
            reason="a template's own text costs little to compute, and much to reuse",
            min_margin=self.answers.min_margin(self._expected_kl),
        )

    @cached_property
    def _expected(self) -> Tensor:
        return self.risks.values * torch.cat([torch.full([len(text)], rate) for text, rate in self.rates.items()])

    @cached_property
    def _order(self) -> Tensor:
        """Of the tokens that could be spared, from the highest expected KL."""
        order = self._expected.argsort(descending=True, stable=True)
        return order[torch.from_numpy(~np.isin(self.risks.positions, self.risks.computed))[order]]

    @property
    def _expected_kl(self) -> float:
        return float(self._expected[self._order[self.count :]].sum())

    @property
    def tie_cost(self) -> float:
        """What near ties add on average, in tokens."""
        rest = len(self.context.tokens) - min(text.start for text in self.rates)
        return self.answers.tie_chance(self._expected_kl) * self.context.costs.of_pass(rest)

    @property
    def _least(self) -> int:
        return min(_LEAST_TOKENS, round(_LEAST_SHARE * sum(len(text) for text in self.rates if text.kind == "run")))

    def _needed(self, kl: float) -> int:
        return int((self._expected[self._order].double().flip(0).cumsum(0) >= kl).sum())

    def _is_enough(self, spared: float) -> bool:
        return spared >= _LEAST_SPARED * len(self.risks.positions)

    def _is_worth_a_probe(self, kl: float) -> bool:
        """Not if the budget would hold even were the guess far too low."""
        costs = self.context.costs
        if not costs.keeps_probed:
            return costs.probe + len(self.risks.computed) <= _PROBE_SHARE * self.within(kl).count
        cheap = costs.probe + TAIL <= _PROBE_SHARE * len(self.risks.positions)
        return cheap and self._needed(kl / _GUESS_ERROR) > 0


def guess_factor(context: Context) -> float:
    """By how much probes have found calls like this one riskier than was guessed."""
    logs = []
    for text in context.texts:
        own, pool = (context.state(RouteState, each) for each in (context.route(text), pooled_route(text)))
        logs.append(log(own.probed_ratio or pool.probed_ratio or 1))
    return exp(fmean(logs, list(map(len, context.texts))))


def _guess(context: Context, texts: Iterable[Match], reuse: Sequence[Reuse]) -> Risks:
    regressions = {text: context.state(RouteState, context.route(text)).regression for text in texts}
    risks = guessed_risks(context, regressions, reuse)
    return replace(risks, values=risks.values * guess_factor(context))


def _correction(context: Context, text: Match) -> LinearCorrection | None:
    if text.kind == "conversation":  # it was corrected when it came in
        return None
    own = context.state(RouteState, context.route(text)).regression
    regression = own or context.state(RouteState, pooled_route(text)).regression
    strength = 1 if own else _BORROWED
    return LinearCorrection(regression.weights, place_features(len(text)), strength) if regression else None
