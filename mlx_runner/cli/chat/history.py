"""What was typed in earlier runs. It is a convenience, so no trouble with its file ends a chat."""

from collections.abc import Iterable
from contextlib import suppress

import platformdirs
from prompt_toolkit.history import FileHistory

from mlx_runner.cli import terminal


class PrivateHistory(FileHistory):
    def __init__(self) -> None:
        self._path = platformdirs.user_state_path("mlx-runner") / "history"
        super().__init__(self._path)
        try:
            self._create()
        except OSError as error:
            terminal.notice(f"Cannot keep a history in {self._path}: {error.strerror}.", "dim")

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:
            return []

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            self._create()  # If it was deleted meanwhile, it must not come back public.
            super().store_string(string)

    def _create(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(mode=0o600)
