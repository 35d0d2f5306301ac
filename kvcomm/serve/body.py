"""Reading a request's JSON, within limits that hold before anything is tokenised."""

from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from kvcomm.serve.errors import Refusal

LARGEST_BODY = 8 << 20
DEEPEST = 32


async def read_json(request: Request) -> dict[str, Any]:
    return parse_json(await read_body(request))


async def read_body(request: Request) -> bytes:
    too_large = Refusal(f"the body is larger than {LARGEST_BODY:,} bytes", status=413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > LARGEST_BODY:
                raise too_large
    except ClientDisconnect:
        raise Refusal("the client left before its body ended") from None
    return bytes(data)


def parse_json(data: bytes) -> dict[str, Any]:
    """A field that is null counts as absent, and an empty body as an empty object."""
    try:
        body = from_json(data.removeprefix(b"\xef\xbb\xbf") or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise (_too_deep() if "recursion" in str(error) else Refusal(f"the body isn't JSON: {error}")) from None
    if not isinstance(body, dict):
        raise Refusal("the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise _too_deep()
    return {name: value for name, value in body.items() if value is not None}


def _too_deep() -> Refusal:
    return Refusal(f"the body is nested more than {DEEPEST} deep")
