"""A checkpoint's chat template. It is a stranger's program, so it runs in a sandbox, on a clock."""

import json
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlx_runner.errors import RequestError
from mlx_runner.text.calls import format_of
from mlx_runner.text.streaming import THINK_START

MOST_SECONDS = 5.0  # Of the rendering thread's own time. Real templates take milliseconds.
LARGEST_FACTOR = 100_000

_deadline: ContextVar[float] = ContextVar("deadline")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens

    @cached_property
    def capabilities(self) -> frozenset[str]:
        thinks = THINK_START in self.source or "enable_thinking" in self.source
        able = {"thinking": thinks, "tools": format_of(self.source) is not None}
        return frozenset(name for name in able if able[name])

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        if not self.source:
            raise RequestError(
                "This model has no chat template. Use `complete`, or `run --raw` in a terminal."
            )
        _deadline.set(time.thread_time() + MOST_SECONDS)
        try:
            return self._template.render(self._named_tokens, messages=messages, **variables)
        except Exception as error:  # A template can raise whatever Python can.
            raise RequestError(f"The model's chat template failed: {error}") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters |= {"tojson": _to_json, "on_the_clock": _on_the_clock}
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now}
        tree = sandbox.parse(self.source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "on_the_clock", [], [], None, None)
        return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_clock()
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        if max(sizes) > (LARGEST_FACTOR if operator == "*" else 100):
            _raise("it makes a value that is too large")
        return super().call_binop(context, operator, left, right)


def _on_the_clock(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_clock()
        yield item


def _check_clock() -> None:
    if time.thread_time() > _deadline.get():
        _raise(f"it ran for more than {MOST_SECONDS:g} s")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
