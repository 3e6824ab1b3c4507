"""The most memory that this process and a model's worker hold at once."""

import threading
from contextlib import suppress
from typing import Self

import psutil

SAMPLE_SECONDS = 0.25


class PeakMemory:
    """Enter it while the worker is this process's only child, so that no peer is counted."""

    def __init__(self) -> None:
        self._processes = [psutil.Process(), *psutil.Process().children()]
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_done, daemon=True)
        self.bytes = 0

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample_until_done(self) -> None:
        is_done = False
        while not is_done:
            is_done = self._done.wait(SAMPLE_SECONDS)
            with suppress(psutil.Error):
                held = sum(process.memory_info().rss for process in self._processes)
                self.bytes = max(self.bytes, held)
