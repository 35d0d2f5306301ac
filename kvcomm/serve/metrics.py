"""Prometheus metrics. No label holds anything that a client wrote."""

import os
from collections.abc import Iterator
from math import nan
from socket import gethostname
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvcomm.outputs import Reply
from kvcomm.serve.service import Service

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120)


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service, self.registry = service, CollectorRegistry()
        options: dict[str, Any] = {"namespace": "kvcomm", "registry": self.registry}
        self._ttft = Histogram("time_to_first_token_seconds", "Of finished calls.", buckets=_SECONDS, **options)
        self._tokens = Counter("tokens", "Of finished calls, by kind.", ["kind"], **options)
        self.responses = Counter("responses", "By HTTP status.", ["status"], **options)
        self.cancelled = Counter("cancelled", "Completions whose client left.", **options)
        self.handovers = Counter("handovers", "Sent; or received, or else computed here.", ["outcome"], **options)
        Info("instance", "Which process this is.", **options).info({"replica": f"{gethostname()}:{os.getpid()}"})
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, reply: Reply) -> None:
        self._ttft.observe(reply.ttft)
        self._tokens.labels("generated").inc(len(reply.token_ids))
        for kind in ("exact", "reused", "computed"):
            self._tokens.labels(kind).inc(getattr(reply.report, f"{kind}_tokens"))

    def collect(self) -> Iterator[Metric]:
        llm = self._service.llm
        stats, tiers = llm.engine.stats(), llm.cache.stats()
        yield CounterMetricFamily("kvcomm_audits", "Dense passes that checked a call.", stats["audits"])
        yield CounterMetricFamily("kvcomm_audit_seconds", "Spent on audits and learning.", stats["audit_seconds"])
        yield CounterMetricFamily("kvcomm_ahead_tokens", "Of prompts, computed by lookahead.", stats["ahead_tokens"])
        yield CounterMetricFamily("kvcomm_ahead_seconds", "Spent on lookahead, used or not.", stats["ahead_seconds"])
        for name, about, value in (
            ("audited_kl", "Mean KL", stats["audited_kl"]),
            ("audited_top_token", "Share of same top tokens", stats["audited_top_token"]),
        ):
            yield GaugeMetricFamily(
                f"kvcomm_{name}", f"{about} of audited calls that reused.", nan if value is None else value
            )
        yield GaugeMetricFamily("kvcomm_open_requests", "Requests that haven't committed.", stats["open_requests"])
        waiting, running = len(self._service.engine.scheduler.waiting), len(self._service.engine.scheduler.running)
        yield _gauge("queue_calls", "Calls in the engine.", "state", {"waiting": waiting, "running": running})
        yield GaugeMetricFamily(
            "kvcomm_queue_limit", "Calls past which a new one gets 429.", self._service.settings.max_calls
        )
        yield GaugeMetricFamily("kvcomm_calls_under_way", "Those that count towards it.", self._service.calls)
        yield _gauge("tier_bytes", "Held.", "tier", {tier["name"]: tier["bytes"] for tier in tiers})
        yield _gauge("tier_cap_bytes", "The most that is held.", "tier", {tier["name"]: tier["cap"] for tier in tiers})
        yield _gauge(
            "tier_available", "Whether it answers.", "tier", {tier["name"]: tier["available"] for tier in tiers}
        )
        yield _gauge("tier_faults", "Since the start.", "tier", {tier["name"]: tier["faults"] for tier in tiers})


class CountResponses:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith("/v1/"):
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)


def _gauge(name: str, about: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"kvcomm_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
