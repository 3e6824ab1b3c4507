"""A reply as it is being written."""

import queue
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            while (taken := self._take(or_else=partial(changes.put, None))) is None:
                changes.get()
        except KeyboardInterrupt:
            self.close()
            raise
        if not taken:
            raise StopIteration
        return taken[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        import asyncio  # Slow to import, and whoever gets here has done so already.

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def listen() -> None:
            with suppress(RuntimeError):  # The event loop may have closed.
                loop.call_soon_threadsafe(changed.set)

        try:
            while (taken := self._take(or_else=listen)) is None:
                await changed.wait()
                changed.clear()
        except asyncio.CancelledError:
            self.close()
            raise
        if not taken:
            raise StopAsyncIteration
        return taken[0]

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

    def _take(self, or_else: Callable[[], None]) -> list[Chunk] | None:
        """The next chunk, or none at the end. If it is None, `or_else` is called at a change."""
        transcript = self._transcript
        with transcript.lock:
            if self._read < len(transcript.chunks) and not self._is_closed:
                self._read += 1
                return [transcript.chunks[self._read - 1]]
            if transcript.failure:
                raise GenerationError(transcript.failure, transcript.reply())
            if transcript.has_ended:
                return []
            transcript.listeners.add(or_else)
            return None


def _cancel(transcript: Transcript, wake: Callable[[], None]) -> None:
    if not transcript.has_ended:
        transcript.end("cancelled")
        wake()
