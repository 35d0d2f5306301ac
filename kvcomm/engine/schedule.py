"""From a policy's plan to what the executor does, and the report of it."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvcomm.cache.assemble import Reuse
from kvcomm.cache.index import Matches
from kvcomm.errors import ConfigError
from kvcomm.outputs import Report, Span, SpanKind
from kvcomm.policies.base import Plan, Policy
from kvcomm.prompt.tokens import PartKind, Prompt, Tokens

_UNMATCHED: dict[PartKind, str] = {
    "plain": "no stored run matches it",
    "slot": "no stored run matches it",
    "opening": "a template's opening is taken only as an exact prefix",
    "literal": "this agent has no stored copy of this text",
    "closing": "the end of a prompt is always computed",
}


class _Label(NamedTuple):
    kind: SpanKind
    slot: str | None = None
    producer: str | None = None
    reason: str | None = None


@dataclass(frozen=True, eq=False)
class PrefillPlan:
    stored: list[Reuse]  # the exact prefix, then the plan's matches
    computed: Tokens  # positions, ascending
    report: Report

    @property
    def first_approximate(self) -> int | None:
        """The KV from this position on isn't exact."""
        return next((span.start for span in self.report.spans if span.kind == "reused"), None)


def schedule(prompt: Prompt, matches: Matches, policy: Policy, plan: Plan) -> PrefillPlan:
    exact = _checked_exact_tokens(matches, policy, plan)
    labels: dict[_Label, int] = {}
    painted = np.empty(len(prompt.tokens), dtype=np.int64)

    def paint(where: slice | Tokens, label: _Label) -> None:
        painted[where] = labels.setdefault(label, len(labels))

    # Each step paints over those before it.
    for part in prompt.parts:
        paint(slice(part.start, part.end), _Label("computed", part.slot, reason=_UNMATCHED[part.kind]))
    paint(slice(matches.exact_tokens), _Label("computed", reason=plan.reason))
    taken = {reuse.match for reuse in plan.reuse}
    recompute = _checked_positions(prompt, policy, plan)
    for match in matches.others:
        if match in taken:
            paint(slice(match.start, match.end), _Label("reused", match.slot, match.producer))
            inside = recompute[(match.start <= recompute) & (recompute < match.end)]
            paint(inside, _Label("computed", match.slot, match.producer, "the policy chose to recompute it"))
        else:
            reason = plan.reasons.get(match, plan.reason)
            paint(slice(match.start, match.end), _Label("computed", match.slot, match.producer, reason))
    paint(slice(exact), _Label("exact"))

    listed = list(labels)
    edges = [0, *(np.flatnonzero(np.diff(painted)) + 1).tolist(), len(painted)]
    spans = tuple(
        Span(start, end, text=prompt.text_of(start, end), **listed[painted[start]]._asdict())
        for start, end in pairwise(edges)
    )
    computed = np.flatnonzero(np.array([label.kind == "computed" for label in listed])[painted])
    reused = len(painted) - exact - len(computed)
    prefix = [match if match.end <= exact else replace(match, end=exact) for match in matches.prefix]
    return PrefillPlan(
        stored=[*(Reuse(match) for match in prefix if match.start < exact), *plan.reuse],
        computed=computed,
        report=Report(prompt.agent, policy.name, len(painted), exact, reused, len(computed), spans),
    )


def _checked_exact_tokens(matches: Matches, policy: Policy, plan: Plan) -> int:
    """Refuse a plan that would read memory that nothing wrote."""
    if not isinstance(plan, Plan):
        raise ConfigError(f"the {policy.name} policy returned {type(plan).__name__}, not a Plan")
    offered = set(matches.others)
    for reuse in plan.reuse:
        if not isinstance(reuse, Reuse) or reuse.match not in offered:
            raise ConfigError(f"the {policy.name} policy may only list Reuse(match), once for each of context.matches")
        offered.remove(reuse.match)
    if plan.reuse and not policy.moves_kv:
        raise ConfigError(f"the {policy.name} policy reuses a match, though its moves_kv is False")
    exact = matches.exact_tokens if plan.exact_tokens is None else plan.exact_tokens
    if exact not in range(matches.exact_tokens + 1):
        raise ConfigError(f"the {policy.name} policy asks for {exact!r} exact tokens of {matches.exact_tokens} stored")
    if exact < matches.exact_tokens and matches.prefix[0].segment.snapshot:
        return 0  # a snapshot can't be cut
    return int(exact)


def _checked_positions(prompt: Prompt, policy: Policy, plan: Plan) -> Tokens:
    positions = np.asarray(plan.recompute)
    if positions.size and not (
        positions.dtype.kind in "iu" and positions.min() >= 0 and positions.max() < len(prompt.tokens)
    ):
        raise ConfigError(f"the {policy.name} policy must recompute whole positions below {len(prompt.tokens)}")
    return positions.astype(np.int64).ravel()
