"""One chat completion, from its place in the queue to its last byte."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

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
        self._replies: dict[int, Reply] = {}

    def _abandoned(self) -> None:
        self._metrics.cancelled.inc()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitted(self._body, self._caller) as request:
            choices = await asyncio.to_thread(self._service.prepare, self._body, self._caller, request)
            # The other choices find the exact part of the first one's prompt in their request.
            if self._prefillers:
                await self._prefillers.fill(choices[0].call, self._body, self._caller)
            elif (engine := self._service.llm.engine)._storage:
                await asyncio.to_thread(engine._fetch, choices[0].call)
            with self._submitted(choices):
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
    def _submitted(self, choices: list[Choice]) -> Iterator[None]:
        try:
            for choice in choices:
                pieces = self._pieces.setdefault(choice.index, [])
                _connect(choice, self._events, None if self._body.stream else pieces)
                self._service.llm.engine._submit(choice.call)
            yield
        finally:
            for choice in choices:
                choice.call.future.cancel()

    async def _chunks(self, choices: list[Choice]) -> AsyncIterator[Json]:
        """Wait for every reply. It yields nothing unless the client asked for a stream."""
        wants_usage = self._body.stream_options.include_usage
        head = {**self._head, "object": "chat.completion.chunk", **({"usage": None} if wants_usage else {})}
        while len(self._replies) < self._body.n:
            index, piece = await self._events.get()
            choice = choices[index]
            if piece is None:
                self._replies[choice.index] = reply = choice.call.future.result()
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


def _connect(choice: Choice, events: _Events, kept: list[_Piece] | None) -> None:
    """Pieces that are `kept` don't wake the event loop, which would take a core from decoding.

    No callback refers to the call, so that it is freed at once and not by the garbage collector.
    """
    loop, index, scores = asyncio.get_running_loop(), choice.index, choice.call.scores

    def deliver(piece: _Piece | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(events.put_nowait, (index, piece))

    take = deliver if kept is None else kept.append
    choice.call.on_text = lambda text: take((text, len(scores)))
    choice.call.future.add_done_callback(lambda _: deliver(None))
