"""Paths and file helpers shared by the scripts in this folder."""

import json
from pathlib import Path

HERE = Path(__file__).parent
CHECKPOINTS = HERE / "checkpoints"

FLOAT32 = ["llama", "llama-odd", "qwen", "qwen-moe", "kimi"]
QUANTISED = {  # conversion: its source
    "llama-mixed": "llama",
    "qwen-4bit": "qwen",
    "qwen-moe-4bit": "qwen-moe",
    "kimi-4bit": "kimi",
}


def folder(name):
    path = CHECKPOINTS / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_cases(path, value):
    """Write JSON with each list of numbers on one line."""

    def render(item, indent):
        inner = indent + "  "
        if isinstance(item, dict) and "role" not in item:
            rows = [f'{inner}"{key}": {render(child, inner)}' for key, child in item.items()]
            return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
        if isinstance(item, list) and item and isinstance(item[0], dict):
            rows = [inner + render(child, inner) for child in item]
            return "[\n" + ",\n".join(rows) + f"\n{indent}]"
        return json.dumps(item, ensure_ascii=False)

    path.write_text(render(value, "") + "\n", encoding="utf-8")


def added_tokens(name):
    """The ids of a checkpoint's control and other added tokens, by their text."""
    decoder = read_json(CHECKPOINTS / name / "tokenizer_config.json")["added_tokens_decoder"]
    return {entry["content"]: int(index) for index, entry in decoder.items()}


def chat(*turns, system=None):
    """Messages from turns that alternate between the user and the assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    roles = ("user", "assistant")
    return messages + [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
