"""A response whose work ends when its client leaves."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvcomm.serve.errors import Refusal


class Attended(Response, ABC):
    """It listens from the start, also while it has nothing to send. The request's body must have been read.

    An error is an HTTP error until the response has begun, and after that the last event of its stream.
    """

    _begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noted(message: Message) -> None:
            self._begun = True
            await send(message)

        answer, leaving = asyncio.create_task(self._answer(scope, receive, noted)), asyncio.create_task(_left(receive))
        refusal = None
        try:
            await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            refusal = Refusal("the server is shutting down", status=503, code="unavailable")
        leaving.cancel()
        if answer.cancel():
            self._abandoned()
        try:
            with suppress(asyncio.CancelledError):
                await answer
        except Exception as error:
            refusal = Refusal.of(error)
        if refusal and self._begun:
            await send({"type": "http.response.body", "body": refusal.last_event(scope["path"])})
        elif refusal:
            await refusal.response(scope["path"])(scope, receive, send)

    @abstractmethod
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    def _abandoned(self) -> None:
        pass


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
