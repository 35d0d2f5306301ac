"""A response whose work ends when its client leaves."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send


class Attended(Response, ABC):
    """It listens from the start, also while it has nothing to send. The request's body must have been read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, leaving = asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(_left(receive))
        try:
            await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if answer.cancel():
                self._abandoned()
            with suppress(asyncio.CancelledError):
                await answer

    @abstractmethod
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    def _abandoned(self) -> None:
        pass


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
