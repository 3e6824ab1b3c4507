"""A reply as it is being written."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from mlx_runner.errors import GenerationError
from mlx_runner.results import Chunk, Reply
from mlx_runner.watchdog.transcript import Transcript


class Stream:
    """Yields `Chunk`s under `for` and `async for`. To close it, or drop it, cancels the request."""

    def __init__(self, transcript: Transcript, wake: Callable[[], None], owner: object) -> None:
        self._transcript = transcript
        # The model lives while the request runs, but no longer: notebooks keep old streams.
        transcript.keeps_alive = owner
        self._read = 0
        self._is_closed = False
        self._cancel = weakref.finalize(self, _cancel, transcript, wake)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            with self._transcript.changed:
                self._transcript.changed.wait_for(self._can_take)
                chunk = self._take()
        except KeyboardInterrupt:
            self.close()
            raise
        if chunk is None:
            raise StopIteration
        return chunk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        import asyncio  # Slow to import, and whoever gets here has done so already.

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def listen() -> None:
            with suppress(RuntimeError):  # The event loop may have closed.
                loop.call_soon_threadsafe(changed.set)

        while True:
            with self._transcript.changed:
                if self._can_take():
                    if (chunk := self._take()) is None:
                        raise StopAsyncIteration
                    return chunk
                changed.clear()
                self._transcript.listeners.add(listen)
            try:
                await changed.wait()
            except asyncio.CancelledError:
                self.close()
                raise

    def result(self) -> Reply:
        """Wait for the end. The reply is whole, with the chunks that were already read."""
        for _ in self:
            pass
        return self._transcript.reply()

    def close(self) -> None:
        """Cancel the request, if it has not ended. `result` then gives what it had produced."""
        self._is_closed = True
        self._cancel()

    def _ipython_display_(self) -> None:
        from mlx_runner.notebook import show_live

        try:
            show_live(self, self._transcript.reply)
        except KeyboardInterrupt:
            self.close()
            raise

    def _can_take(self) -> bool:
        return self._read < len(self._transcript.chunks) or self._transcript.has_ended

    def _take(self) -> Chunk | None:
        transcript = self._transcript
        if self._read < len(transcript.chunks) and not self._is_closed:
            self._read += 1
            return transcript.chunks[self._read - 1]
        if transcript.failure:
            raise GenerationError(transcript.failure, transcript.reply())
        return None


def _cancel(transcript: Transcript, wake: Callable[[], None]) -> None:
    if not transcript.has_ended:
        transcript.end("cancelled")
        wake()
