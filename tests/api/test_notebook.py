"""Replies as Markdown, and a real Jupyter kernel."""

import random

import pytest
from jupyter_client.manager import start_new_kernel
from markdown_it import MarkdownIt

from mlx_runner import Reply
from tests.support import is_gone, wait_for, workers


def html_of(text, thinking=""):
    markdown = Reply(text=text, thinking=thinking)._repr_markdown_()
    return MarkdownIt("commonmark").enable("table").render(markdown)


def test_markdown_renders_and_code_keeps_its_brackets():
    html = html_of("**Hi** <b>x</b> `a<b` [site](https://example.org)\n\n```c\n#include <x.h>\n```")
    assert "<strong>Hi</strong> &lt;b&gt;x&lt;/b&gt; <code>a&lt;b</code> <a href" in html
    assert "#include &lt;x.h&gt;" in html


@pytest.mark.parametrize("seed", range(20))
def test_no_html_image_or_script_gets_through(seed):
    pieces = ["<img src=x>", "<script>", "![a](http://x)", "[a](", ")", "`", "```", "\n", "\n\n"]
    pieces += ["\\", "|", "\n|-|-|\n", "> ", "    ", "- ", "~~~", "a"]
    chance = random.Random(seed)
    for _ in range(25):
        html = html_of(*("".join(chance.choices(pieces, k=12)) for _ in range(2)))
        assert "<img" not in html
        assert "<script" not in html


@pytest.fixture
def kernel():
    manager, client = start_new_kernel()

    def run(code, on_output=lambda content: None):
        outputs = []

        def collect(message):
            if "data" in message["content"]:
                outputs.append(message["content"]["data"])
                on_output(outputs[-1])

        status = client.execute_interactive(code, output_hook=collect, timeout=120)["content"]
        return status, outputs

    run.manager = manager
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_session_in_jupyter(kernel, thinker):
    load_cell = f"import mlx_runner; model = mlx_runner.load({str(thinker)!r})"
    kernel(load_cell)
    (first,) = workers(kernel.manager.provisioner.pid)

    _, frames = kernel("model.chat('hello')")
    assert len(frames) > 2
    assert frames[-1]["text/markdown"].startswith("> Wait, let me")
    assert frames[-1]["text/markdown"].endswith("\n\nHello there!")

    interrupted = []

    def interrupt_once(frame):
        if frame["text/plain"] and not interrupted:
            interrupted.append(kernel.manager.interrupt_kernel())

    endless = "stream = model.complete('\\n', watchdog=mlx_runner.Watchdog(on_loop='ignore'))"
    kernel(f"{endless}\nstream", interrupt_once)
    assert kernel("stream.result().finish_reason")[1][0]["text/plain"] == "'cancelled'"
    _, (reply,) = kernel("model.chat('hello', think=False).result()")
    assert reply["text/markdown"] == "Hello there!"
    assert workers(kernel.manager.provisioner.pid) == [first]

    kernel(load_cell)
    wait_for(lambda: is_gone(first))
    (second,) = workers(kernel.manager.provisioner.pid)
    kernel.manager.restart_kernel(now=True)
    wait_for(lambda: is_gone(second))
