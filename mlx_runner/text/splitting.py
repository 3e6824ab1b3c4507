"""How each byte-level vocabulary splits a text into words. A GGUF holds only the rule's name."""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN3_5 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
# Kimi's own rule also splits a word where its case changes. This is llama.cpp's, which does not.
KIMI = (
    rf"\p{{Han}}+|{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
)


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces that those before it left.
    whole_words_first: bool = False  # Is a word that is a token taken without any merging?
    opens_with_bos: bool = False


_LLAMA3 = Splitting((LLAMA3,), whole_words_first=True, opens_with_bos=True)

SPLITTINGS = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "glm4": Splitting((LLAMA3,), whole_words_first=True),
    "gpt-2": Splitting((GPT2,)),
    "kimi-k2": Splitting((KIMI,)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": Splitting((QWEN2,)),
    "qwen35": Splitting((QWEN3_5,)),
    "smaug-bpe": Splitting((LLAMA3,)),
    "smollm": Splitting((r"\p{N}", GPT2)),
}
