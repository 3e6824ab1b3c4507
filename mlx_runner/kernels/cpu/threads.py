"""Sharing a kernel's tasks among cores.

A decode step launches over a hundred kernels, and waking a sleeping thread takes about as long as
one of them runs. So helpers watch a shared board in native code, and sleep only once it has been
empty for a while. The launching thread takes tasks too, so an absent helper only costs speed.
"""

import ctypes
import os
import threading
from functools import cache
from typing import Any

import numpy as np
import psutil
from llvmlite import ir

from mlx_runner.kernels.cpu.compiler import load_function
from mlx_runner.kernels.cpu.language import (
    ADDRESS,
    INT,
    VOID,
    WORD,
    Ints,
    Value,
    Variable,
    call,
    define,
    emit,
    integer,
    loop,
    repeat_while,
    when,
)

# The board's fields. The two counters have a cache line each, since every core writes them.
UNCLAIMED, FINISHED, FUNCTION, ARGUMENTS, TASKS = 0, 16, 32, 33, 34
BOARD_SIZE = 48

TASK = ir.FunctionType(VOID, [ADDRESS, INT])  # task(arguments, index)
ONE = ir.Constant(INT, 1)
LOOKS_PER_YIELD = 1000
YIELDS_BEFORE_SLEEP = 10_000  # Some milliseconds: longer than the pause between two steps.
MOST_THREADS = 12  # Memory bandwidth is used up well before this.


def thread_count() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return min(cores, allowed, MOST_THREADS)


class Pool:
    def __init__(self) -> None:
        self._board = np.zeros(BOARD_SIZE, np.int64)
        self.board_address = self._board.ctypes.data
        self.asleep: list[threading.Lock] = []
        watch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load_function("watch", write_watch))
        for _ in range(thread_count() - 1):
            threading.Thread(target=self._help, args=(watch,), daemon=True).start()

    def wake(self) -> None:
        while self.asleep:
            self.asleep.pop().release()

    def _help(self, watch: Any) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self.asleep.append(alarm)
            alarm.acquire()
            watch(self.board_address)


@cache
def pool() -> Pool:
    return Pool()


def write_watch(name: str) -> Any:
    """A helper's life while it is awake: take tasks until none has come for a while."""
    module = ir.Module()
    with define(module, name, ir.FunctionType(VOID, [ADDRESS])) as function:
        board = Ints(function.args[0])
        idle = Variable(integer(0))
        for _ in repeat_while(lambda: idle.value < YIELDS_BEFORE_SLEEP):
            idle.value += 1
            for _ in loop(LOOKS_PER_YIELD):
                with when(_read(board, UNCLAIMED) > 0):
                    _take_tasks(board)
                    idle.value = integer(0)
            call("sched_yield", WORD)
    return module


def write_launch(board: Ints, task: Any, arguments: Ints, tasks: Value) -> None:
    """Post the tasks, join in, and wait for the last one."""
    board[FUNCTION] = Value(emit().ptrtoint(task, INT))
    board[ARGUMENTS] = Value(emit().ptrtoint(arguments.address, INT))
    board[TASKS] = tasks
    board[FINISHED] = integer(0)
    emit().atomic_rmw("xchg", (board + UNCLAIMED).address, tasks.ir, "acq_rel")
    _take_tasks(board)
    looks = Variable(integer(0))
    for _ in repeat_while(lambda: _read(board, FINISHED) < tasks):
        looks.value += 1
        with when(looks.value > LOOKS_PER_YIELD):
            call("sched_yield", WORD)  # The helper that we wait for may need this very core.
            looks.value = integer(0)


def _take_tasks(board: Ints) -> None:
    for _ in repeat_while(lambda: _read(board, UNCLAIMED) > 0):
        left = Value(emit().atomic_rmw("sub", (board + UNCLAIMED).address, ONE, "acq_rel"))
        # A claimed task holds its launch open, so the other fields cannot change under us.
        with when(left > 0):
            task = emit().inttoptr(board[FUNCTION].ir, TASK.as_pointer())
            emit().call(task, [Ints.at(board[ARGUMENTS]).address, (board[TASKS] - left).ir])
            emit().atomic_rmw("add", (board + FINISHED).address, ONE, "release")


def _read(board: Ints, field: int) -> Value:
    return Value(emit().load_atomic((board + field).address, "acquire", 8, typ=INT))
