"""The server's routes."""

import time
from time import perf_counter
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvcomm.chat import LLMChat
from kvcomm.serve.access import Access
from kvcomm.serve.body import read_json
from kvcomm.serve.cache_routes import cache_routes
from kvcomm.serve.completion import Completion
from kvcomm.serve.errors import Refusal, refuse_in_openai_shape
from kvcomm.serve.metrics import CountResponses, Metrics
from kvcomm.serve.roles import HANDOVER_HEADER, Prefillers, Prefilling
from kvcomm.serve.schema import ChatBody
from kvcomm.serve.service import Caller, Service
from kvcomm.serve.settings import ANY_MODEL, ServerSettings

_LONGEST_NAME = 256


def create_app(llm: LLMChat, settings: ServerSettings) -> FastAPI:
    app, access, service = FastAPI(openapi_url=None), Access(settings), Service(llm, settings)
    metrics, created = Metrics(service), int(time.time())
    app.add_middleware(CountResponses, metrics)
    app.include_router(cache_routes(llm, access, settings.names))
    refuse_in_openai_shape(app)
    prefillers = Prefillers(service, metrics) if settings.prefill_urls else None

    def described(name: str) -> dict[str, Any]:
        length = service.engine.backend.context_length
        return {"id": name, "object": "model", "created": created, "owned_by": "kvcomm", "max_model_len": length}

    async def checked(request: Request) -> tuple[ChatBody, Caller]:
        tenant = access.tenant(request)
        body = ChatBody.model_validate(await read_json(request))
        service.check_model(body.model)
        agent, name = (_header(request, f"X-KVComm-{each}") for each in ("Agent", "Request"))
        return body, Caller(tenant, agent, name, perf_counter(), request.headers.get("authorization"))

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        return Completion(service, metrics, prefillers, *await checked(request))

    if settings.prefills:

        @app.post("/v1/prefill")
        async def prefill(request: Request) -> Response:
            return Prefilling(service, metrics, *await checked(request), _header(request, HANDOVER_HEADER) or "")

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        access.tenant(request)
        return {"object": "list", "data": [described(name) for name in settings.names if name != ANY_MODEL]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        access.tenant(request)
        service.check_model(name)
        return described(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.engine.core.stopped:
            raise Refusal("the engine is closed", status=503, code="unavailable")
        return {"status": "ok"}

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _header(request: Request, name: str) -> str | None:
    if len(value := request.headers.get(name, "").strip()) > _LONGEST_NAME:
        raise Refusal(f"the header {name} has more than {_LONGEST_NAME} characters")
    return value or None
