"""A fenced block of code, highlighted a line at a time."""

# mypy: disable-error-code="import-untyped"

import re
from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, String
from pygments.util import ClassNotFound
from rich.syntax import Syntax
from rich.text import Text

OPENING = re.compile(r"\s*(?:[-*+] +|\d+[.)] +)?(?P<fence>`{3,}|~{3,}) *(?P<language>[^`\s]*)[^`]*")
THEME = Syntax.get_theme("ansi_dark")  # The terminal's own colours, on its own background.


class CodeBlock:
    def __init__(self, fence: str, language: str) -> None:
        self._fence = fence
        self._lexer = _lexer_for(language)
        # The line that opened a string or comment which has yet to end. All others are forgotten,
        # so that the thousandth line costs the same as the first.
        self._context = ""

    @classmethod
    def opened_by(cls, line: str) -> "CodeBlock | None":
        opening = OPENING.fullmatch(line)
        return cls(opening["fence"], opening["language"]) if opening else None

    def is_closed_by(self, line: str) -> bool:
        mark = line.strip()
        return mark.startswith(self._fence) and not mark.strip(self._fence[0])

    def paint(self, line: str) -> Text:
        text = Text()
        for kind, piece in self._lexer.get_tokens(self._context + line):
            text.append(piece, THEME.get_style_for_token(kind))
        text = text[len(self._context) : len(self._context) + len(line)]
        if text.plain != line:  # A few lexers drop what they do not understand.
            text = Text(line)
        text.expand_tabs(4)
        return text

    def move_past(self, line: str) -> None:
        source = f"{self._context}{line}\n"
        kinds = [kind for kind, piece in self._lexer.get_tokens(source) if piece]
        if not kinds or not (kinds[-1] in String or kinds[-1] in Comment.Multiline):
            self._context = ""
        elif not self._context:
            self._context = source


@lru_cache(maxsize=32)
def _lexer_for(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return TextLexer(stripnl=False)
