"""The quality benchmark's figures, with their intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvcomm_agents.bench.quality import Scored
from kvcomm_agents.estimates import Estimate
from kvcomm_agents.terminal import show, show_table

_RESAMPLES = 1000

_Columns = dict[str, npt.NDArray[np.float64]]


class _Figure(NamedTuple):
    title: str
    form: str
    of: Callable[[_Columns], float]


def _share(part: str, whole: str) -> Callable[[_Columns], float]:
    return lambda calls: float(calls[part].sum() / calls[whole].sum())


_FIGURES = {
    "kl": _Figure("mean KL", ".4f", lambda calls: float(calls["kl"].mean())),
    "kl_p95": _Figure("95th percentile", ".4f", lambda calls: float(np.percentile(calls["kl"], 95))),
    "same_top_token": _Figure("same top token", ".1%", lambda calls: float(calls["same_top_token"].mean())),
    "same_reply": _Figure("same reply", ".0%", lambda calls: float(calls["same_reply"].mean())),
    "computed_share": _Figure("prompt computed", ".1%", _share("computed_tokens", "prompt_tokens")),
    "warm_reused_share": _Figure("reused once warm", ".1%", _share("reused_tokens", "reusable_tokens")),
    "ttft": _Figure("first token, s", ".3f", lambda calls: float(np.median(calls["ttft"]))),
}


@dataclass(frozen=True)
class Summary:
    policy: str
    calls: int
    figures: dict[str, Estimate]


def summarise(calls: Sequence[Scored]) -> list[Summary]:
    """Over the calls that had text to reuse. Warm is the later half of the cases."""
    summaries = []
    for policy in dict.fromkeys(call.policy for call in calls):
        if own := [call for call in calls if call.policy == policy and call.reusable_tokens]:
            warm = [call for call in own if call.case > own[-1].case // 2]
            figures = {name: _estimate(warm if "warm" in name else own, each.of) for name, each in _FIGURES.items()}
            summaries.append(Summary(policy, len(own), figures))
    return summaries


def _estimate(calls: list[Scored], figure: Callable[[_Columns], float]) -> Estimate:
    """A percentile bootstrap over cases, because the calls of one case aren't independent."""
    numeric = [name for name, value in vars(calls[0]).items() if not isinstance(value, str)]
    columns = {name: np.array([getattr(call, name) for call in calls], dtype=np.float64) for name in numeric}
    cases = [np.flatnonzero(columns["case"] == case) for case in np.unique(columns["case"])]
    draws = np.random.default_rng(0).integers(len(cases), size=(_RESAMPLES, len(cases)))
    picks = (np.concatenate([cases[case] for case in draw]) for draw in draws)
    resampled = [figure({name: column[pick] for name, column in columns.items()}) for pick in picks]
    return Estimate(figure(columns), *np.percentile(resampled, [2.5, 97.5]).tolist())


def show_summaries(summaries: Sequence[Summary]) -> None:
    names = list(_FIGURES)
    for title, shown in (("Against the stock model", names[:4]), ("Cost", names[4:])):
        rows = [
            [each.policy, *(each.figures[name].shown(_FIGURES[name].form, "\n") for name in shown)]
            for each in summaries
        ]
        show_table(title, ["policy", *(_FIGURES[name].title for name in shown)], rows)
    show("Over the calls that had text to reuse, with 95% intervals. Times are medians.")
    show("Reused once warm: of the tokens with stored KV, in the later half of the cases.")
