"""The server's routes."""

import time
from time import perf_counter
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from kvcomm.chat import LLMChat
from kvcomm.errors import KVCommError
from kvcomm.serve.access import Access
from kvcomm.serve.body import read_json
from kvcomm.serve.cache_routes import cache_routes
from kvcomm.serve.completion import Completion
from kvcomm.serve.errors import Refusal
from kvcomm.serve.metrics import CountResponses, Metrics
from kvcomm.serve.schema import ChatBody
from kvcomm.serve.service import Caller, Service
from kvcomm.serve.settings import ANY_MODEL, ServerSettings

_LONGEST_NAME = 256


def create_app(llm: LLMChat, settings: ServerSettings) -> FastAPI:
    app, access, service = FastAPI(openapi_url=None), Access(settings), Service(llm, settings)
    metrics, created = Metrics(service), int(time.time())
    app.add_middleware(CountResponses, metrics)
    app.include_router(cache_routes(llm, access, settings.names))
    for kind in (Refusal, KVCommError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    def described(name: str) -> dict[str, Any]:
        length = llm.engine._executor.context_length
        return {"id": name, "object": "model", "created": created, "owned_by": "kvcomm", "max_model_len": length}

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        tenant = access.tenant(request)
        body = ChatBody.model_validate(await read_json(request))
        service.check_model(body.model)
        caller = Caller(
            tenant, _header(request, "X-KVComm-Agent"), _header(request, "X-KVComm-Request"), perf_counter()
        )
        return Completion(service, metrics, body, caller)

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
        if llm.engine._closed:
            raise Refusal("the engine is closed", status=503, code="unavailable")
        return {"status": "ok"}

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(_: Request, error: Exception) -> Response:
    return Refusal.of(error).response()


def _header(request: Request, name: str) -> str | None:
    if len(value := request.headers.get(name, "").strip()) > _LONGEST_NAME:
        raise Refusal(f"the header {name} has more than {_LONGEST_NAME} characters")
    return value or None
