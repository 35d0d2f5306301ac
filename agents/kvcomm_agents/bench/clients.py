"""Concurrent teams, as clients of any OpenAI-compatible server."""

import asyncio
import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvcomm import KVCommError
from kvcomm.errors import first_line
from kvcomm.locations import redacted
from kvcomm_agents.bench.workload import Sizes, user_text

_SAMPLES = 4  # of the server's memory, in a run of a given duration


@dataclass
class Call:
    """Times are on `perf_counter`."""

    started: float
    outcome: str = "failed"  # an HTTP status, "hung up", or "failed" for a stream that broke
    arrivals: list[float] = field(default_factory=list)  # of each piece of text
    ended: float = 0
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    engine_ttft: float | None = None


@dataclass
class Run:
    calls: list[Call] = field(default_factory=list)
    request_seconds: list[float] = field(default_factory=list)  # of those that all agents answered
    seconds: float = 0
    memory: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # once the server is idle


@dataclass(frozen=True)
class Clients:
    """In each request, every agent reads the input and all earlier replies, behind its own system prompt."""

    url: str
    model: str
    key: str | None
    sizes: Sizes
    systems: list[str]
    new_input: Callable[[], str]
    hang_up: float = 0  # the share of calls that leave before their reply ends
    draws: random.Random = field(default_factory=lambda: random.Random(0))

    async def run(self, teams: int, duration: float | None = None) -> Run:
        """Each team takes `sizes.requests` requests in a row, or starts new ones for `duration` seconds."""
        headers, limits = (
            {"Authorization": f"Bearer {self.key}"} if self.key else {},
            httpx.Limits(max_connections=None),
        )
        async with httpx.AsyncClient(headers=headers, limits=limits, timeout=None, trust_env=False) as client:
            run, started = Run(), perf_counter()

            async def team() -> None:
                for number in count():
                    if perf_counter() - started >= duration if duration else number == self.sizes.requests:
                        return
                    await self._request(client, run)

            async def watch() -> None:
                for _ in range(_SAMPLES if duration else 0):
                    await asyncio.sleep((duration or 0) / _SAMPLES)
                    run.memory += filter(None, [(await self._metrics(client)).get("process_resident_memory_bytes")])

            await asyncio.gather(watch(), *(team() for _ in range(teams)))
            run.seconds = perf_counter() - started
            for _ in range(50):  # a call that was hung up on ends at its next layer
                run.metrics = await self._metrics(client)
                if not run.metrics.get("kvcomm_queue_calls"):
                    break
                await asyncio.sleep(0.1)
        return run

    async def _request(self, client: httpx.AsyncClient, run: Run) -> None:
        question, started = self.new_input(), perf_counter()
        replies: list[str] = []
        for system in self.systems:
            user = user_text(question, replies)
            run.calls.append(call := Call(perf_counter()))
            await self._call(client, [{"role": "system", "content": system}, {"role": "user", "content": user}], call)
            if call.outcome == "429":
                await asyncio.sleep(1)
            if call.outcome != "200":
                return
            replies.append(call.text)
        run.request_seconds.append(perf_counter() - started)

    async def _call(self, client: httpx.AsyncClient, messages: list[dict[str, str]], call: Call) -> None:
        body = {"model": self.model, "messages": messages, "max_tokens": self.sizes.reply_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        # Half of those that hang up do so within a second, and the others in the middle of the reply.
        leaves, early = self.draws.random() < self.hang_up, self.draws.random() < 0.5
        pieces = self.draws.randint(1, max(1, self.sizes.reply_tokens // 2)) if leaves else None
        try:
            async with (
                asyncio.timeout(self.draws.random() if leaves and early else None),
                client.stream("POST", f"{self.url}/chat/completions", json=body) as response,
            ):
                await _read(response, call, pieces)
        except TimeoutError:
            call.outcome = "hung up"
        except (httpx.ConnectError, httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
            raise KVCommError(f"can't reach {redacted(self.url)}: {first_line(error)}") from None
        except httpx.HTTPError:
            call.outcome = "failed"
        call.ended = perf_counter()

    async def _metrics(self, client: httpx.AsyncClient) -> dict[str, float]:
        """Summed over labels. Another server has none of ours."""
        sums: dict[str, float] = {}
        with suppress(httpx.HTTPError, ValueError):
            response = await client.get(f"{self.url.removesuffix('/v1')}/metrics")
            for family in text_string_to_metric_families(response.raise_for_status().text):
                for sample in family.samples:
                    sums[sample.name] = sums.get(sample.name, 0) + sample.value
        return sums


async def _read(response: httpx.Response, call: Call, most_pieces: int | None) -> None:
    if response.status_code != 200:
        said = (await response.aread()).decode(errors="replace")
        if response.is_client_error and response.status_code != 429:
            raise KVCommError(f"the server refused a call with {response.status_code}: {said:.300}")
        call.outcome = str(response.status_code)
        return
    async for line in response.aiter_lines():
        if line == "data: [DONE]":
            call.outcome = "200"
        elif line.startswith("data:"):
            chunk = json.loads(line.removeprefix("data:"))
            if text := "".join(choice["delta"].get("content") or "" for choice in chunk.get("choices") or ()):
                call.arrivals.append(perf_counter())
                call.text += text
            call.usage = chunk.get("usage") or call.usage
            call.engine_ttft = chunk.get("kvcomm", {}).get("ttft", call.engine_ttft)
            if len(call.arrivals) == most_pieces:
                raise TimeoutError
