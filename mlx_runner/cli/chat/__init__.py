"""`mlx-runner chat`: a conversation in the terminal."""

import click

import mlx_runner
from mlx_runner.cli import terminal
from mlx_runner.cli.flags import Settings
from mlx_runner.text.printable import printable

__all__ = ["chat"]


def chat(source: str, settings: Settings) -> None:
    messages = [{"role": "system", "content": settings.system}] if settings.system else []
    with terminal.reporting(), mlx_runner.load(source, **settings.load) as model:
        while True:
            try:
                messages.append({"role": "user", "content": input("> ")})
            except EOFError:
                return
            stream = model.chat(messages, **settings.options)
            for chunk in stream:
                click.echo(printable(chunk.text), nl=False)
            click.echo()
            messages.append({"role": "assistant", "content": stream.result().text})
