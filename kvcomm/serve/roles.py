"""A server's two roles. The decode side takes the client's call, and asks a prefill side for its prompt."""

import asyncio
from uuid import uuid4

import httpx
from loguru import logger
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from xxhash import xxh3_64_intdigest

from kvcomm.engine.call import GenerateCall
from kvcomm.engine.handover import HandOverCall
from kvcomm.errors import InvalidRequest
from kvcomm.policies.registry import spec_of
from kvcomm.serve.affinity import Teams
from kvcomm.serve.attended import Attended
from kvcomm.serve.metrics import Metrics
from kvcomm.serve.schema import ChatBody
from kvcomm.serve.service import Caller, Service

HANDOVER_HEADER = "X-KVComm-Handover"
_PROMPT_FIELDS = {"messages", "tools", "tool_choice", "chat_template_kwargs", "cache_salt"}
_CONNECTING = 2.0  # seconds
_FEW_CALLS = 8  # with more under way, none holds a buffer while it waits for a prefill side
_RESTED = 5.0  # seconds, for which a prefill side that didn't answer is left alone


class Prefilling(Attended):
    """The prefill side's answer. It comes once the entry is in the buffer."""

    def __init__(self, service: Service, metrics: Metrics, body: ChatBody, caller: Caller, req_id: str) -> None:
        super().__init__()
        self._service, self._metrics, self._body, self._caller, self._req_id = service, metrics, body, caller, req_id

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.placed(1):
            call = await asyncio.to_thread(self._prepare)
            try:
                await asyncio.to_thread(self._service.llm.engine._hand_over, call, self._req_id)
            except asyncio.CancelledError:
                call.future.cancel()
                raise
        self._metrics.handovers.labels("sent").inc()
        await JSONResponse({"id": self._req_id, "ttft": call.ttft})(scope, receive, send)

    def _prepare(self) -> HandOverCall:
        return self._service.llm.engine._fetch(HandOverCall(self._service.order(self._body, self._caller, None)))


class Prefillers:
    """The decode side's view of the prefill sides. Whatever goes wrong with them, the call goes on without."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._engine, self._urls, self._metrics = service.llm.engine, service.settings.prefill_urls, metrics
        self._service = service
        timeout = httpx.Timeout(self._engine.config.transfer_timeout, connect=_CONNECTING)
        self._client = httpx.AsyncClient(timeout=timeout, limits=httpx.Limits(max_connections=None), trust_env=False)
        self._teams, self._resting = Teams(), dict[str, float]()

    async def fill(self, call: GenerateCall, body: ChatBody, caller: Caller) -> None:
        """Give the call what a prefill side computed, or else what the store has."""
        req_id, engine = uuid4().hex, self._engine
        if engine._storage:  # earlier replies, which this prompt may hold
            await asyncio.to_thread(engine._storage.outbox.flush, routine=False)
        assert engine._transfer
        early = [asyncio.to_thread(engine._transfer.expect, call)] if self._service.calls <= _FEW_CALLS else []
        sent, *_ = await asyncio.gather(self._ask(call, body, caller, req_id), *early)
        try:
            await asyncio.to_thread(engine._fetch, call, req_id if sent else None, 0)
        except InvalidRequest as error:
            logger.warning("a hand-over was refused: {}", error)
            await asyncio.to_thread(engine._fetch, call)
        self._metrics.handovers.labels("received" if call.received else "computed").inc()

    async def _ask(self, call: GenerateCall, body: ChatBody, caller: Caller, req_id: str) -> bool:
        team, loop = self._teams.of(body.messages, call.order.salt, caller.request), asyncio.get_running_loop()
        fields = {**body.model_dump(include=_PROMPT_FIELDS), "policy": spec_of(call.order.policy)}
        named = {"Authorization": caller.authorization, "X-KVComm-Agent": caller.agent, HANDOVER_HEADER: req_id}
        headers = {name: value.encode("latin-1") for name, value in named.items() if value}
        # Each team has its own order of the prefill sides, which stays the same when one of them goes.
        for url in sorted(self._urls, key=lambda url: xxh3_64_intdigest(f"{team} {url}".encode())):
            if loop.time() < self._resting.get(url, 0):
                continue
            try:
                response = await self._client.post(f"{url}/prefill", json=fields, headers=headers)  # type: ignore[arg-type]
            except httpx.HTTPError as error:
                self._resting[url] = loop.time() + _RESTED
                logger.warning("the prefill side at {} didn't answer: {}", url, type(error).__name__)
                if isinstance(error, httpx.ReadTimeout):
                    return False
            else:
                if response.is_success:
                    return True
                logger.warning("the prefill side at {} answered {}", url, response.status_code)
        return False
