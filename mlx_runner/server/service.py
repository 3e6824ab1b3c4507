"""What all requests share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

import mlx_runner
from mlx_runner.server.pool import Pool
from mlx_runner.server.shelf import Entry, Shelf
from mlx_runner.server.wire import Failure

MOST_REQUESTS = 128  # Running or waiting. Each holds a socket, and macOS allows a program 256.


class Service:
    def __init__(self, shelf: Shelf, pool: Pool) -> None:
        self.shelf = shelf
        self.pool = pool
        self.is_closing = asyncio.Event()
        self._requests = 0

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    async def find(self, name: str) -> Entry:
        return await self.shelf.find(name, [resident.entry for resident in self.pool.loaded])

    @asynccontextmanager
    async def model(self, name: str, keep_alive: float | None) -> AsyncIterator[mlx_runner.Model]:
        """A place in the queue, and the model once it has loaded."""
        if self._requests >= MOST_REQUESTS:
            raise Failure(503, f"The server is busy with {MOST_REQUESTS} requests. Try again soon.")
        self._requests += 1
        try:
            async with self.pool.lend(await self.find(name), keep_alive) as model:
                yield model
        finally:
            self._requests -= 1
