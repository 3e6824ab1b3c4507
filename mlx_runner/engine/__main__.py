"""`python -m mlx_runner.engine CHANNEL LIFELINE PARENT`: a model's worker. `load` starts it."""

import faulthandler
import gc
import signal
import socket
import sys

from mlx_runner.engine.lifeline import die_with_parent

if __name__ == "__main__":
    channel, lifeline, parent = map(int, sys.argv[1:])
    die_with_parent(lifeline, parent)
    # Whether it crashes or is stopped as stuck, its last words say where it was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)

    gc.disable()  # Imports make many objects and little garbage.
    from mlx_runner.engine.worker import serve  # Slow to import, so only after the guards.

    gc.freeze()  # No later collection, in the middle of a reply, walks them either.
    gc.enable()
    serve(socket.socket(fileno=channel))
