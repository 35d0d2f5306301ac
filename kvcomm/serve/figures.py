"""An engine's figures as metrics, by their names after `kvcomm_`. kvcomm's server and vLLM's both show them."""

from math import nan
from typing import Any, cast

from kvcomm.engine.engine import Engine
from kvcomm.engine.stats import stats_of
from kvcomm.serve.state import ServerState

COUNTERS = {
    "audits": "Dense passes that checked a call.",
    "audit_seconds": "Spent on audits and learning.",
    "unaudited_tokens": "Reused without a budget, or before a route's reuse was first audited.",
    "tied_calls": "Calls that reused at first, and were computed again at a near tie.",
    "ahead_calls": "Calls that took tokens from lookahead.",
    "ahead_tokens": "Of prompts, computed by lookahead.",
    "ahead_seconds": "Spent on lookahead, used or not.",
    "drafted_tokens": "Guessed, and checked in a pass.",
    "accepted_tokens": "Drafted tokens that were right.",
    "evictions": "From the engine's memory.",
    "compressions": "Segments that were compressed to make room.",
    "failed_saves": "Of the state file.",
}
GAUGES = {
    "audited_calls": "How many audits of calls that reused are in the window.",
    "audited_kl": "Their mean KL.",
    "audited_max_kl": "Their highest KL.",
    "audited_top_token": "Their share of same top tokens.",
    "audited_budget": "The mean of their calls' budgets.",
    "audited_over_budget": "How many found a KL above their call's budget.",
    "overhead_bytes": "Of `memory`, left for the rest of the process.",
    "saved_seconds": "Against prefix caching, less all that reuse cost.",
    "unaudited_share": "Of all reused tokens.",
    "open_requests": "Requests that haven't committed.",
}


def figures(engine: Engine, state: ServerState) -> dict[str, float]:
    """Those of `COUNTERS` and `GAUGES`."""
    stats = cast(dict[str, Any], stats_of(engine))
    totals = state.totals(stats)
    found = {
        **stats,
        **{f"audited_{name}": value for name, value in stats["recent_audits"].items()},
        "failed_saves": state.failed_saves,
        "overhead_bytes": engine.cache.budget.overhead,
        "saved_seconds": totals["saved_seconds"],
        "unaudited_share": totals["unaudited_tokens"] / max(1, totals["reused_tokens"]),
    }
    return {name: nan if found[name] is None else found[name] for name in (*COUNTERS, *GAUGES)}
