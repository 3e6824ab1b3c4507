"""One worker process, seen from outside. Nothing here waits on the worker without a limit."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from mlx_runner import protocol
from mlx_runner.protocol import Command, Event

GRACE_SECONDS = 1.0  # Users report wired memory stranded by a hard kill, so TERM comes first.
LAST_WORDS_BYTES = 16_000
SEND_BUFFER_BYTES = 1 << 20
# Without this, a write to a dead worker would kill a program that has not ignored SIGPIPE.
QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


class WorkerProcess:
    def __init__(self) -> None:
        self.connection, their_connection = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `stop`)
        self._received, self.unsent = bytearray(), bytearray()
        self._hung_up = False
        _all_workers.add(self)
        with their_connection, their_lifeline:
            inherited = their_connection.fileno(), their_lifeline.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "mlx_runner.engine", *map(str, (*inherited, os.getpid()))],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=_environment(),
                process_group=0,  # The terminal's Ctrl-C and Ctrl-Z are not meant for it.
            )
        self.connection.setblocking(False)
        with suppress(OSError):  # macOS's default of 8 kB would take an image in tiny sips.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)

    @property
    def has_ended(self) -> bool:
        return self._hung_up or self._process.poll() is not None

    def send(self, command: Command) -> None:
        self.unsent += protocol.pack(command)

    def exchange(self) -> list[Event]:
        """Write what the socket takes, and read what it has."""
        with suppress(BlockingIOError, ConnectionError):
            if self.unsent:
                del self.unsent[: self.connection.send(self.unsent, QUIETLY)]
        try:
            while data := self.connection.recv(1 << 16):
                self._received += data
            self._hung_up = True
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hung_up = True
        return [event for event in protocol.unpack(self._received) if isinstance(event, Event)]

    def how_it_ended(self) -> str:
        self._exits_within(GRACE_SECONDS)
        code = self._process.returncode
        if code is None:
            return "closed its connection"
        if -code in list(signal.Signals):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"

    def stop(self) -> str:
        """End it. Returns what it printed last, which is its stack if it was still running."""
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)  # A stopped process heeds nothing else.
        if not self._exits_within(GRACE_SECONDS):
            self._signal(signal.SIGKILL)
            if not self._exits_within(GRACE_SECONDS):  # It is stuck inside a driver.
                threading.Thread(target=self._process.wait, daemon=True).start()
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - LAST_WORDS_BYTES))
        last_words = self._output.read().decode(errors="replace")
        self.release()
        return last_words

    def release(self) -> None:
        for resource in (self.connection, self._lifeline, self._output):
            resource.close()

    def _signal(self, number: int) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS's word for a zombie.
                os.killpg(self._process.pid, number)

    def _exits_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None


def _environment() -> dict[str, str]:
    package_root = str(Path(__file__).parents[2])
    return os.environ | {
        # It imports the same mlx_runner as we did, and nothing from the working directory,
        # which may be a checkpoint's.
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root])),
        "PYTHONSAFEPATH": "1",
        "OPENBLAS_NUM_THREADS": "1",  # Its threads would compete with the kernels' own.
        # Else glibc returns a layer's activations to the system, and pages them in for the next.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    }


def _release_after_fork() -> None:
    """A fork that kept the lifeline open would hide the parent's death."""
    for worker in list(_all_workers):
        worker.release()


_all_workers: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_after_fork)
