"""The speed benchmark's figures, as tables or JSON Lines."""

import resource
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import fmean, median, median_low
from typing import Any

import torch

from kvcomm import LLMChat
from kvcomm_agents.bench.machine import machine
from kvcomm_agents.bench.speed import FLOOR_TOKENS, Measurements, Sample
from kvcomm_agents.terminal import milliseconds, show, show_json, show_table


@dataclass(frozen=True)
class Row:
    """Medians over the requests, for one agent or for "all" summed."""

    method: str
    agent: str
    ttft: float
    speedup: float  # over stock
    deferred: float
    exact_tokens: int
    reused_tokens: int
    computed_tokens: int
    calls: int
    reusing_calls: int
    ttft_samples: list[float]
    kl: float | None  # the mean over the calls that were scored


_TABLES: dict[str, Callable[[Row], str]] = {
    "Time to first token": lambda row: milliseconds(row.ttft),
    "Times faster than stock": lambda row: f"{row.speedup:.2f}",
    "Tokens computed": lambda row: f"{row.computed_tokens:,}",
    "Mean KL from the stock model": lambda row: "" if row.kl is None else f"{row.kl:.4f}",
}


def rows_of(found: Measurements) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for method, by_agent in found.samples.items():  # stock comes first
        for agent, group in [
            *((agent, [samples]) for agent, samples in by_agent.items()),
            ("all", [*by_agent.values()]),
        ]:
            ttfts = _per_request(group, "ttft")
            ttft = median(ttfts)
            scores = [sample.score.kl for samples in group for sample in samples if sample.score]
            rows[method, agent] = Row(
                method,
                agent,
                ttft,
                speedup=rows["stock", agent].ttft / ttft if method != "stock" else 1.0,
                deferred=median(_per_request(group, "deferred")),
                exact_tokens=median_low(_per_request(group, "exact_tokens")),
                reused_tokens=median_low(_per_request(group, "reused_tokens")),
                computed_tokens=median_low(_per_request(group, "computed_tokens")),
                calls=sum(map(len, group)),
                reusing_calls=sum(sample.reused_tokens > 0 for samples in group for sample in samples),
                ttft_samples=ttfts,
                kl=fmean(scores) if scores else None,
            )
    return list(rows.values())


def _per_request(group: list[list[Sample]], figure: str) -> list[Any]:
    return [sum(getattr(sample, figure) for sample in request) for request in zip(*group, strict=True)]


def summary_of(found: Measurements, llm: LLMChat) -> dict[str, Any]:
    cuda = llm.model.device.type == "cuda"
    stock = sum(sample.ttft for samples in found.samples["stock"].values() for sample in samples)
    return {
        "seed_requests": found.seed_requests,
        "audit_seconds": found.audit_seconds,
        "audit_share_of_stock": {name: seconds / stock for name, seconds in found.audit_seconds.items()},
        "decode_seconds_per_token": {name: median(times) for name, times in found.seconds_per_token.items()},
        "peak_engine_bytes": found.peak_engine_bytes,
        "peak_process_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
        "peak_cuda_bytes": sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
        if cuda
        else None,
        **machine(llm),
    }


def report(found: Measurements, llm: LLMChat, settings: dict[str, Any], as_json: bool) -> None:
    rows, summary = rows_of(found), {**settings, **summary_of(found, llm)}
    if as_json:
        for row in rows:
            show_json({"kind": "ttft", **asdict(row)})
        show_json({"kind": "summary", **summary})
        return
    methods = list(found.samples)
    agents = dict.fromkeys(row.agent for row in rows)
    cell = {(row.method, row.agent): row for row in rows}
    show("{model}, {dtype}, {device}, {threads} threads; medians of {requests} requests\n".format(**summary))
    for title, text in _TABLES.items():
        table = [[agent, *(text(cell[method, agent]) for method in methods)] for agent in agents]
        if any(any(row[1:]) for row in table):  # with a row for each method, because there are more of them
            show_table(title, ["agent", *agents], zip(methods, *(row[1:] for row in table), strict=True))
    totals = [cell[method, "all"] for method in methods if method not in ("stock", "floor")]
    show_table(
        "Beside the first token",
        ["policy", "calls that reused", "seeding requests", "put off, per request", "audits, of stock's time"],
        [
            [
                row.method,
                f"{row.reusing_calls} of {row.calls}",
                str(found.seed_requests.get(row.method, 0)),
                milliseconds(row.deferred),
                f"{summary['audit_share_of_stock'][row.method]:.0%}",
            ]
            for row in totals
        ],
    )
    show(f"floor: all but the last {FLOOR_TOKENS} tokens exactly cached. Policies: {', '.join(settings['policies'])}")
    if decoding := summary["decode_seconds_per_token"]:
        show("Decoding, per token: " + ", ".join(f"{name} {milliseconds(time)}" for name, time in decoding.items()))
    peaks = {name: summary[f"peak_{name.lower()}_bytes"] for name in ("engine", "process", "CUDA")}
    show(
        "Peak memory, all methods together: "
        + ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in peaks.items() if size)
    )
