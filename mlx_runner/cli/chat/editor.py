"""The prompt at which a person types."""

import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.styles import Style

from mlx_runner.cli.chat.completion import CommandCompleter
from mlx_runner.cli.chat.history import PrivateHistory
from mlx_runner.cli.chat.status import Status

QUOTES = '"""'
STYLE = Style.from_dict({"prompt": "bold ansigreen", "bottom-toolbar": "noreverse ansibrightblack"})

keys = KeyBindings()


@keys.add("enter", filter=~is_searching)
def send_or_continue(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.text.startswith(QUOTES) and buffer.text.count(QUOTES) == 1:
        buffer.insert_text("\n")
    elif buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


@keys.add("escape", "enter")
def start_new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@Condition
def is_typing_command() -> bool:
    return get_app().current_buffer.text.startswith("/")


class Editor:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._prompt: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            completer=CommandCompleter(),
            complete_while_typing=is_typing_command,  # Else the menu's room is always taken.
            history=PrivateHistory(),
            style=STYLE,
            enable_suspend=True,
        )

    def read(self, status: Status, unsent: str) -> str:
        """Ctrl-C gives an empty entry, and Ctrl-D an `EOFError`."""
        try:
            with patch_stdout(raw=True):  # The watchdog may speak at any time.
                entry = self._prompt.prompt(
                    default=unsent,
                    bottom_toolbar=lambda: status.line(self._output.get_size().columns),
                )
        except KeyboardInterrupt:
            return ""
        finally:
            _mark_pastes(self._output)
        return _without_quotes(entry)


@contextmanager
def editing() -> Iterator[Editor]:
    """Whatever is typed or pasted between prompts waits, unseen and unchanged, for the next."""
    output = create_output(always_prefer_tty=True)
    usual = termios.tcgetattr(sys.stdin)
    input_flags, output_flags, control_flags, local_flags, *rest = usual
    input_flags &= ~termios.ICRNL
    local_flags &= ~(termios.ECHO | termios.ICANON)
    quiet = [input_flags, output_flags, control_flags, local_flags, *rest]
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        _mark_pastes(output)
        with create_app_session(output=output):
            yield Editor(output)
    finally:
        with suppress(OSError, termios.error):  # The terminal may be gone.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
            output.disable_bracketed_paste()
            output.flush()


def _mark_pastes(output: Output) -> None:
    output.enable_bracketed_paste()
    output.flush()


def _without_quotes(entry: str) -> str:
    if entry.startswith(QUOTES) and entry.rstrip().endswith(QUOTES) and entry.count(QUOTES) == 2:
        return entry.replace(QUOTES, "").strip("\n")
    return entry
