"""An exchange in which a model writes a reply, streamed or whole."""

import time
from abc import abstractmethod
from dataclasses import dataclass

from anyio import to_thread
from starlette.requests import Request

from mlx_runner import Chunk, Model, Reply, Stream
from mlx_runner.server.exchange import Exchange
from mlx_runner.server.wire import Json


@dataclass(frozen=True)
class Outcome:
    model: Model
    reply: Reply
    chunks: list[Chunk]
    load_seconds: float
    total_seconds: float


class Generation(Exchange):
    """Each route says how to start, and how its protocol spells the parts of a reply."""

    def __init__(
        self, request: Request, model: str, is_streamed: bool, keep_alive: float | None = None
    ) -> None:
        super().__init__(request, model, keep_alive)
        self._is_streamed = is_streamed
        self._arrived = time.monotonic()

    @abstractmethod
    def start(self, model: Model) -> Stream:
        """This runs on a thread, since it tokenizes."""

    @abstractmethod
    def event(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def last_events(self, outcome: Outcome) -> list[Json]: ...

    @abstractmethod
    def whole(self, outcome: Outcome) -> Json: ...

    async def answer(self, model: Model) -> None:
        load_seconds = time.monotonic() - self._arrived
        # If we are cancelled meanwhile, the stream is dropped, and that cancels it too.
        stream = await to_thread.run_sync(self.start, model, abandon_on_cancel=True)
        chunks = []
        try:
            async for chunk in stream:
                chunks.append(chunk)
                if self._is_streamed and (chunk.text or chunk.thinking):
                    await self.stream(self.event(chunk))
            reply = stream.result()
        finally:
            stream.close()
        outcome = Outcome(model, reply, chunks, load_seconds, time.monotonic() - self._arrived)
        if self._is_streamed:
            await self.stream(*await to_thread.run_sync(self.last_events, outcome), is_last=True)
        else:
            await self.reply(await to_thread.run_sync(self.whole, outcome))
