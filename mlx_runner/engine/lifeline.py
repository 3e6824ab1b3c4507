"""No worker outlives its parent, although macOS has no parent-death signal."""

import ctypes
import fcntl
import os
import signal
import sys
import threading
import time

POLL_SECONDS = 0.5
PR_SET_PDEATHSIG = 1


def die_with_parent(lifeline: int, parent: int) -> None:
    """Nothing is ever sent on the `lifeline` socket. It stirs only when its far end closes."""
    # The signal goes straight to C's `_exit`, so it works while a stuck native call holds the GIL.
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGIO), libc._exit)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A mask is inherited from the parent.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    # A suspended worker must wake to die. Both systems wake an orphaned process group, but Linux
    # misses one whose suspension was still on its way.
    if sys.platform == "linux":
        libc.prctl(PR_SET_PDEATHSIG, int(signal.SIGCONT))
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    """For a parent that died too early, or left its end of the lifeline open in a fork."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(1)
