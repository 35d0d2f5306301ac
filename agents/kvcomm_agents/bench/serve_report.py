"""The serving benchmark's figures."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import isnan
from typing import Any

import numpy as np

from kvcomm_agents.bench.clients import Call, Run
from kvcomm_agents.terminal import milliseconds, show_table


def figures(run: Run) -> dict[str, Any]:
    done = [call for call in run.calls if call.outcome == "200" and call.arrivals]
    prompt = sum(call.usage.get("prompt_tokens", 0) for call in done)
    cached = sum((call.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for call in done)
    ttfts = {id(call): call.arrivals[0] - call.started for call in done}
    kl = run.metrics.get("kvcomm_audited_kl")
    return {
        "outcomes": dict(Counter(call.outcome for call in run.calls)),
        "seconds": run.seconds,
        "ttft": _percentiles(list(ttfts.values())),
        "ttft_sum": sum(ttfts.values()),
        "http_ttft": _percentiles([ttfts[id(call)] - call.engine_ttft for call in done if call.engine_ttft]),
        "request_seconds": _percentiles(run.request_seconds),
        "requests_per_minute": 60 * len(run.request_seconds) / run.seconds,
        "tokens_per_second": sum(map(_tokens, done)) / run.seconds,
        "decode_tokens_per_second": _decode_rate(run.calls),
        "cached_share": cached / prompt if prompt else None,
        "audited_kl": None if kl is None or isnan(kl) else kl,
        "calls_left": run.metrics.get("kvcomm_queue_calls"),
        "requests_left": run.metrics.get("kvcomm_open_requests"),
        "memory_bytes": run.memory or None,
    }


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)} if values else None


def _tokens(call: Call) -> int:
    return int(call.usage.get("completion_tokens") or len(call.arrivals))


def _decode_rate(calls: Sequence[Call]) -> float | None:
    """Over the time in which some call is decoding and none awaits its first token."""
    events: list[tuple[float, int, int, float]] = []  # when; changes to waiting and to decoding calls; tokens
    for call in calls:
        first, *later = call.arrivals or [call.ended]
        events += [(call.started, 1, 0, 0), (first, -1, 1, 0), (max([first, *later]), 0, -1, 0)]
        events += [(time, 0, 0, (_tokens(call) - 1) / len(later)) for time in later]
    waiting = decoding = 0
    seconds = tokens = before = 0.0
    for time, more_waiting, more_decoding, arrived in sorted(
        events, key=lambda event: (event[0], -event[3], -event[2])
    ):
        if decoding and not waiting:
            seconds, tokens = seconds + time - before, tokens + arrived
        waiting, decoding, before = waiting + more_waiting, decoding + more_decoding, time
    return tokens / seconds if seconds else None


def _spread(percentiles: dict[str, float]) -> str:
    return " / ".join(map(milliseconds, percentiles.values()))


_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "outcomes": ("calls", lambda found: ", ".join(f"{name}: {count}" for name, count in sorted(found.items()))),
    "ttft": ("first token, p50 / p90 / p99", _spread),
    "http_ttft": ("of that, outside the engine", _spread),
    "ttft_sum": ("first tokens, summed", "{:,.1f} s".format),
    "request_seconds": ("a team's request, p50 / p90 / p99", _spread),
    "requests_per_minute": ("requests a minute", "{:,.2f}".format),
    "tokens_per_second": ("reply tokens a second", "{:,.1f}".format),
    "decode_tokens_per_second": ("the same, while no call prefills", "{:,.1f}".format),
    "cached_share": ("prompt tokens cached", "{:.1%}".format),
    "audited_kl": ("audited KL, since the server's start", "{:.4f}".format),
    "calls_left": ("calls left in the engine", "{:.0f}".format),
    "requests_left": ("requests left open", "{:.0f}".format),
    "memory_bytes": (
        "server's memory, each quarter",
        lambda sizes: ", ".join(f"{each / 1e6:,.0f}" for each in sizes) + " MB",
    ),
}


def show_figures(row: dict[str, Any]) -> None:
    lines = ([label, text(row[name])] for name, (label, text) in _LINES.items() if row[name] is not None)
    show_table(f"{row['server']}, {row['teams']} at once, {row['seconds']:,.0f} s", ["figure", "value"], lines)
