"""The replay benchmark's figures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvcomm_agents.bench.replay import Replayed
from kvcomm_agents.estimates import Mean
from kvcomm_agents.terminal import show, show_table

_SUMMED = ("ttft", "deferred", "prompt_tokens", "exact_tokens", "reused_tokens", "computed_tokens")
_AVERAGED = ("kl", "same_top_token")


@dataclass(frozen=True)
class PolicyFigures:
    policy: str
    turns: int
    speedup: float  # of the summed time to first token, over prefix
    ttft: float
    deferred: float
    prompt_tokens: int
    exact_tokens: int
    reused_tokens: int
    computed_tokens: int
    kl: float | None
    same_top_token: float | None


class Totals:
    def __init__(self) -> None:
        self._means: defaultdict[str, defaultdict[str, Mean]] = defaultdict(lambda: defaultdict(Mean))

    def add(self, turn: Replayed) -> None:
        for name in (*_SUMMED, *_AVERAGED):
            if (value := getattr(turn, name)) is not None:
                self._means[turn.policy][name].add(value)

    def figures(self, policies: Iterable[str]) -> list[PolicyFigures]:
        return [self._of(policy) for policy in policies if policy in self._means]

    def _of(self, policy: str) -> PolicyFigures:
        means = self._means[policy]
        ttft, deferred, *tokens = (means[name].total for name in _SUMMED)
        prompt, exact, reused, computed = map(int, tokens)
        kl, top_token = (means[name].value if name in means else None for name in _AVERAGED)
        speedup = self._means["prefix"]["ttft"].total / ttft
        turns = means["ttft"].count
        return PolicyFigures(policy, turns, speedup, ttft, deferred, prompt, exact, reused, computed, kl, top_token)


def show_figures(figures: Sequence[PolicyFigures]) -> None:
    def row(each: PolicyFigures) -> list[str]:
        shares = (f"{tokens / each.prompt_tokens:.0%}" for tokens in (each.reused_tokens, each.computed_tokens))
        fidelity = ["", ""] if each.kl is None else [f"{each.kl:.4f}", f"{each.same_top_token:.1%}"]
        return [each.policy, f"{each.ttft:.1f}", f"{each.speedup:.2f}", f"{each.deferred:.1f}", *shares, *fidelity]

    columns = ["first tokens, s", "times faster", "put off, s", "reused", "computed", "mean KL", "same top token"]
    show_table("", ["policy", *columns], map(row, figures))
    show(f"Times are summed over {figures[0].turns} turns. Put off is storing KV and audits, after each reply.")
