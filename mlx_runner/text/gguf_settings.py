"""What a GGUF's metadata says about text."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from mlx_runner.checkpoints.gguf import GgufCheckpoint
from mlx_runner.errors import LoadError
from mlx_runner.text.builtin import builtin_template, template_source, thinks_by_default
from mlx_runner.text.settings import TURN_ENDS, TextSettings
from mlx_runner.text.splitting import SPLITTINGS

KEY = "tokenizer.ggml."
# A GGUF often has room for only one of its model's end tokens.
USUAL_ENDS = (*TURN_ENDS, "<|endoftext|>", "<|end_of_text|>", "[EOS]", "<|user|>")
# Converters may mark these as control tokens, but a reply is read by them, so they must show.
REPLY_MARKUP = re.compile(r"</?think>|</?tool_call>|<\|tool_call\w*\|>")
LONGEST_ADDED, MOST_ADDED = 1000, 20_000


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class GgufSettings(TextSettings):
    pieces: list[str]
    kinds: list[int]
    added: list[dict[str, Any]]
    opening: list[int]

    @classmethod
    def of(cls, checkpoint: GgufCheckpoint) -> "GgufSettings":
        metadata, modelfile = checkpoint.metadata, checkpoint.modelfile
        pieces, kinds = _vocabulary(checkpoint)
        added = _added(checkpoint, pieces, kinds)
        is_sentencepiece = metadata.get(KEY + "model") == "llama"

        def token(role: str, default: int | None = None) -> int | None:
            found = metadata.get(f"{KEY}{role}_token_id", default if is_sentencepiece else None)
            return found if type(found) is int and 0 <= found < len(pieces) else None

        roles = {"bos": token("bos", 1), "eos": token("eos", 2), "unk": token("unknown", 0)}
        named: dict[str, Any] = {
            f"{role}_token": pieces[found] for role, found in roles.items() if found is not None
        }
        splitting = SPLITTINGS.get(str(metadata.get(KEY + "pre")))
        usually_opens = is_sentencepiece or bool(splitting and splitting.opens_with_bos)
        opens = metadata.get(KEY + "add_bos_token", usually_opens)
        opening = [roles["bos"]] if opens and roles["bos"] is not None else []

        template = metadata.get("tokenizer.chat_template")
        if not (template and isinstance(template, str)):
            controls = {entry["content"] for entry in added}
            family, go_template = checkpoint.config.family, modelfile.go_template
            template = builtin_template(family, go_template, controls, is_sentencepiece)
            named["opening"] = named["bos_token"] if opening else ""
            named["thinks_by_default"] = thinks_by_default(checkpoint.config)
        template = template.removeprefix("\ufeff")
        if template and (modelfile.system or modelfile.messages):
            template = template_source("modelfile").removesuffix("-%}") + "%}\n" + template
            system = [{"role": "system", "content": modelfile.system}] if modelfile.system else []
            named |= {"modelfile_system": system, "modelfile_messages": list(modelfile.messages)}

        ends = [roles["eos"], token("eot"), token("eom")]
        ends += checkpoint.items(KEY + "eos_token_ids", int)
        end_ids = {end for end in ends if end is not None and 0 <= end < len(pieces)}
        end_names = {*USUAL_ENDS, *modelfile.stop}
        return cls({}, template, named, end_names, end_ids, pieces, kinds, added, opening)

    def added_tokens(self) -> list[dict[str, Any]]:
        return self.added

    def is_control(self, added: dict[str, Any]) -> bool:
        return bool(added["special"]) or super().is_control(added)

    def is_hidden(self, added: dict[str, Any]) -> bool:
        return super().is_hidden(added) and not REPLY_MARKUP.fullmatch(added["content"])


def _vocabulary(checkpoint: GgufCheckpoint) -> tuple[list[str], list[int]]:
    pieces, rows = checkpoint.items(KEY + "tokens", str), checkpoint.config.size("vocab_size")
    if not 0 < len(pieces) <= rows:
        raise LoadError(f"{checkpoint.path} has {len(pieces)} tokens for {rows} embeddings.")
    kinds = checkpoint.items(KEY + "token_type", int) or [Kind.NORMAL] * len(pieces)
    if len(kinds) != len(pieces):
        raise LoadError(f"{checkpoint.path} has {len(kinds)} types for {len(pieces)} tokens.")
    return pieces, kinds


def _added(checkpoint: GgufCheckpoint, pieces: list[str], kinds: list[int]) -> list[dict[str, Any]]:
    """The tokens that are found in a text as they are, before it is split into words."""
    special, whole = (Kind.CONTROL, Kind.UNKNOWN), {Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED}
    tokens = [token for token, kind in enumerate(kinds) if kind in whole and pieces[token]]
    if len(tokens) > MOST_ADDED or any(len(pieces[token]) > LONGEST_ADDED for token in tokens):
        raise LoadError(
            f"{checkpoint.path} is over the limit of {MOST_ADDED} added tokens, "
            f"or of {LONGEST_ADDED} characters in one."
        )
    return [{"id": t, "content": pieces[t], "special": kinds[t] in special} for t in tokens]
