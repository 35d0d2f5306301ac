"""One chat completion, from its place in the queue to its last byte."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from uuid import uuid4

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from kvcomm.engine.params import Received, RequestParams
from kvcomm.outputs import Reply
from kvcomm.serve.attended import Attended, event
from kvcomm.serve.choices import Choice, Json
from kvcomm.serve.metrics import Metrics
from kvcomm.serve.roles import Prefillers
from kvcomm.serve.schema import ChatBody
from kvcomm.serve.service import Caller, Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_Piece = tuple[str, int]  # some text, and how many tokens had been chosen
_Events = asyncio.Queue[tuple[int, _Piece | None]]  # by a choice's index; None says that its call has ended


class Completion(Attended):
    """A stream's status waits for the first token, so that an error before that is an HTTP error."""

    def __init__(
        self, service: Service, metrics: Metrics, prefillers: Prefillers | None, body: ChatBody, caller: Caller
    ) -> None:
        super().__init__()
        self._prefillers = prefillers
        self._service, self._metrics, self._body, self._caller = service, metrics, body, caller
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": service.settings.names[0]}
        self._events: _Events = asyncio.Queue()
        self._pieces: dict[int, list[_Piece]] = {}
        self._futures: list[Future[Reply]] = []
        self._replies: dict[int, Reply] = {}

    def _abandoned(self) -> None:
        self._metrics.cancelled.inc()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitted(self._body, self._caller) as request:
            params, choices = await asyncio.to_thread(self._service.prepare, self._body, self._caller, request)
            received = None
            if self._prefillers:
                received = await self._prefillers.receive(params, choices[0].task, self._body, self._caller)
            with self._queued(params, received, choices):
                async for chunk in self._chunks(choices):
                    if not self._begun:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await send({"type": "http.response.body", "body": event(chunk), "more_body": True})
        # The request has committed by now, so the client's next call finds its KV.
        if self._body.stream:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        else:
            await JSONResponse(self._whole(choices))(scope, receive, send)

    @contextmanager
    def _queued(self, params: RequestParams, received: Received | None, choices: list[Choice]) -> Iterator[None]:
        """The later choices find the exact part of the first one's prompt in their request."""
        try:
            for choice in choices:
                pieces = self._pieces.setdefault(choice.index, [])
                deliver = _connect(choice, self._events, None if self._body.stream else pieces)
                own = replace(params, received=None if choice.index else received)
                self._futures.append(self._service.engine.add_request(own, choice.task))
                self._futures[-1].add_done_callback(deliver)
            yield
        finally:
            for future in self._futures:
                future.cancel()

    async def _chunks(self, choices: list[Choice]) -> AsyncIterator[Json]:
        """Wait for every reply. It yields nothing unless the client asked for a stream."""
        wants_usage = self._body.stream_options.include_usage
        head = {**self._head, "object": "chat.completion.chunk", **({"usage": None} if wants_usage else {})}
        while len(self._replies) < self._body.n:
            index, piece = await self._events.get()
            choice = choices[index]
            if piece is None:
                self._replies[choice.index] = reply = self._futures[index].result()
                self._metrics.count(reply)
            if self._body.stream:
                deltas = choice.last_deltas(reply) if piece is None else choice.deltas(*piece)
                for delta in deltas:
                    last = len(self._replies) == self._body.n and delta is deltas[-1] and not wants_usage
                    yield {**head, "choices": [delta], **({"kvcomm": self._report()} if last else {})}
        if self._body.stream and wants_usage:
            yield {**head, "choices": [], "usage": self._usage(), "kvcomm": self._report()}

    def _whole(self, choices: list[Choice]) -> Json:
        whole = [choice.whole(self._pieces[choice.index], self._replies[choice.index]) for choice in choices]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": whole,
            "usage": self._usage(),
            "kvcomm": self._report(),
        }

    def _usage(self) -> Json:
        report, completion = self._replies[0].report, sum(len(reply.token_ids) for reply in self._replies.values())
        return {
            "prompt_tokens": report.prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": report.prompt_tokens + completion,
            "prompt_tokens_details": {"cached_tokens": report.exact_tokens + report.reused_tokens, **self._counts()},
        }

    def _report(self) -> Json:
        reply = self._replies[0]
        return {"agent": reply.report.agent, "policy": reply.report.policy, "ttft": reply.ttft, **self._counts()}

    def _counts(self) -> dict[str, int]:
        return {
            name: getattr(self._replies[0].report, name)
            for name in ("exact_tokens", "reused_tokens", "computed_tokens")
        }


def _connect(choice: Choice, events: _Events, kept: list[_Piece] | None) -> Callable[[object], None]:
    """Send a choice's text to `events`. Returns the callback for the end of its call.

    Pieces that are `kept` don't wake the event loop, which would take a core from decoding.
    """
    loop, index, scores = asyncio.get_running_loop(), choice.index, choice.task.sampler.scores

    def deliver(piece: _Piece | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(events.put_nowait, (index, piece))

    take = deliver if kept is None else kept.append
    choice.task.on_text = lambda text: take((text, len(scores)))
    return lambda _: deliver(None)
