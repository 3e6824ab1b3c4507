"""What a checkpoint's small files say about text: its template, its named and its end tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_runner.checkpoints.config import read_json, read_text
from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.gguf import GgufCheckpoint

# Checkpoints often leave their template's end of turn out of the tokens that they stop on.
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>")


@dataclass(frozen=True)
class TextSettings:
    options: dict[str, Any]  # tokenizer_config.json
    template: str
    named: dict[str, Any]  # The template's variables, such as "bos_token" -> "<s>".
    end_names: set[str]
    end_ids: set[int]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "TextSettings":
        if isinstance(checkpoint, GgufCheckpoint):
            from mlx_runner.text.gguf_settings import GgufSettings  # It builds on this class.

            return GgufSettings.of(checkpoint)
        folder = checkpoint.path
        options = read_json(folder / "tokenizer_config.json", optional=True)
        older = read_json(folder / "special_tokens_map.json", optional=True)
        named = _named(older) | _named(options)
        ends = {_named(source).get("eos_token", "") for source in (older, options)}
        sources = read_json(folder / "config.json"), checkpoint.config, checkpoint.generation
        entries = [source.get("eos_token_id") for source in sources]
        ids = [token for e in entries for token in (e if isinstance(e, list) else [e])]
        end_ids = {token for token in ids if isinstance(token, int)}
        return cls(options, _template(folder, options), named, ends, end_ids)

    def end_tokens(self, controls: dict[str, int]) -> frozenset[int]:
        """Every end token that the checkpoint names anywhere."""
        names = self.end_names | {name for name in TURN_ENDS if name in self.template}
        return frozenset(self.end_ids | {controls[name] for name in names if name in controls})

    def added_tokens(self) -> list[dict[str, Any]]:
        """The entries as tokenizer.json would list them."""
        entries = self.options.get("added_tokens_decoder") or {}
        return [entry | {"id": int(token)} for token, entry in entries.items()]

    def sort_added(
        self, added: list[dict[str, Any]]
    ) -> tuple[dict[int, str], frozenset[int], dict[str, int]]:
        """All the added tokens, those that replies hide, and those that only templates may make."""
        return (
            {entry["id"]: entry["content"] for entry in added},
            frozenset(entry["id"] for entry in added if self.is_hidden(entry)),
            {entry["content"]: entry["id"] for entry in added if self.is_control(entry)},
        )

    def is_control(self, added: dict[str, Any]) -> bool:
        """Qwen's <think> is not marked special, yet only the template should make it."""
        content = added["content"]
        in_template = not content.isspace() and content in self.template
        return self.is_hidden(added) or in_template

    def is_hidden(self, added: dict[str, Any]) -> bool:
        names = (text for key, text in self.named.items() if key.endswith("_token"))
        return bool(added.get("special")) or added["content"] in names


def _named(source: dict[str, Any]) -> dict[str, str]:
    entries = {key: value for key, value in source.items() if key.endswith("_token")}
    texts = {key: v.get("content") if isinstance(v, dict) else v for key, v in entries.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _template(folder: Path, options: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    options = read_json(folder / "chat_template.json", optional=True) | options
    template = options.get("chat_template")
    if isinstance(template, list):
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    return template if isinstance(template, str) else ""
