"""One request that needs a model, from its place in the queue to its last byte.

Whatever happens meanwhile, a client that still listens gets a final event or an error.
"""

import asyncio
from abc import ABC, abstractmethod

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlx_runner import Model
from mlx_runner.server.service import Service
from mlx_runner.server.wire import Failure, Json, error_response, json_response, log, wire_for

UNREAD_SECONDS = 300.0  # A client that reads nothing for this long must not keep a model loaded.


class Exchange(Response, ABC):
    """A response that does its work while it is sent, so that it can stop when its client does."""

    def __init__(self, request: Request, model: str, keep_alive: float | None = None) -> None:
        self._service = Service.of(request)
        self._scope = request.scope
        self._wire = wire_for(request.scope["path"])
        self._model = model
        self._keep_alive = keep_alive
        self._is_streaming = False

    @abstractmethod
    async def answer(self, model: Model) -> None:
        """Either `reply` once, or `stream` until the last event."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        work = asyncio.create_task(self._work())
        closing = asyncio.create_task(self._service.is_closing.wait())
        departure = asyncio.ensure_future(receive())  # After the body, nothing else can come.
        try:
            await asyncio.wait([work, closing, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, closing, departure):
                task.cancel()
        try:
            await work
        except asyncio.CancelledError:
            if self._service.is_closing.is_set():
                await self._fail(Failure(503, "The server is shutting down."))
        except TimeoutError:
            log.warning("Dropped a client that had stopped reading.")
        except Exception as error:
            await self._fail(Failure.of(error))

    async def reply(self, content: Json) -> None:
        await json_response(content)(self._scope, self._receive, self._send)

    async def stream(self, *events: Json, is_last: bool = False) -> None:
        """The status goes with the first event, so that an error before it has a true one."""
        if not self._is_streaming:
            headers = [(b"content-type", self._wire.media_type.encode())]
            headers.append((b"cache-control", b"no-cache"))
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._is_streaming = True
        body = b"".join(map(self._wire.frame, events)) + (self._wire.farewell if is_last else b"")
        async with asyncio.timeout(UNREAD_SECONDS):
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _work(self) -> None:
        async with self._service.model(self._model, self._keep_alive) as model:
            await self.answer(model)

    async def _fail(self, failure: Failure) -> None:
        if self._is_streaming:
            await self.stream(self._wire.error(failure), is_last=True)
        else:
            response = error_response(self._scope["path"], failure)
            await response(self._scope, self._receive, self._send)
