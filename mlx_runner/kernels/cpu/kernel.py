"""The `@kernel` decorator, which makes a function in the kernel language callable from Python."""

import ctypes
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from mlx_runner.kernels.cpu.compiler import load_function
from mlx_runner.kernels.cpu.language import ADDRESS, INT, VOID, Ints, Pointer, Value, define, emit
from mlx_runner.kernels.cpu.threads import TASK, pool, write_launch


class Kernel:
    """`body(task, *arguments, **constants)`, run for every task from 0 on, on all cores.

    An argument is a contiguous array where `body` takes a pointer, and otherwise an integer.
    Constants are known to the compiler: each set of them gets machine code of its own.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        _, *parameters = inspect.signature(body).parameters.values()
        self._kinds = [p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._compiled: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, tasks: int, *arguments: Any, **constants: Any) -> None:
        key = tuple(constants.values())
        launch = self._compiled.get(key) or self._compiled.setdefault(key, self._load(constants))
        if tasks > 1 and self._pool.asleep:
            self._pool.wake()
        launch(self._pool.board_address, tasks, *arguments)

    def write_module(self, name: str, constants: dict[str, Any]) -> Any:
        module = ir.Module()
        with define(module, "task", TASK) as task:
            task.linkage = "internal"
            slots, index = Ints(task.args[0]), Value(task.args[1])
            arguments = [
                slots[slot] if kind is Value else kind.at(slots[slot])
                for slot, kind in enumerate(self._kinds)
            ]
            self._body(index, *arguments, **constants)

        signature = ir.FunctionType(VOID, [ADDRESS, INT, *[INT] * len(self._kinds)])
        with define(module, name, signature) as launch:
            board, tasks, *given = launch.args
            slots = Ints.on_stack(len(given))
            for slot, (kind, argument) in enumerate(zip(self._kinds, given, strict=True)):
                slots[slot] = Value(argument) if kind is Value else _data_of(Value(argument))
            with emit().if_else((Value(tasks) > 1).ir) as (shared, alone):
                with shared:
                    write_launch(Ints(board), task, slots, Value(tasks))
                with alone:
                    emit().call(task, [slots.address, ir.Constant(INT, 0)])
        return module

    def _load(self, constants: dict[str, Any]) -> Callable[..., None]:
        self._pool = pool()
        description = f"{self._body.__module__}.{self._body.__name__}{constants}"
        address = load_function(description, partial(self.write_module, constants=constants))
        types = [ctypes.c_int64 if kind is Value else ctypes.py_object for kind in self._kinds]
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, *types)(address)


kernel = Kernel


def _data_of(array_object: Value) -> Value:
    """The `data` field of a NumPy array, which its C interface puts right after the object's head.

    Asking for it in Python would take longer than most small kernels run.
    """
    return (Pointer.at(array_object) + object.__basicsize__).read(INT)
