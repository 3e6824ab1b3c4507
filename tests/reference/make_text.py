"""Write text.json: token ids of plain texts and chat prompts under each tiny tokenizer."""

import base64

import sentencepiece
import tiktoken
from common import CHECKPOINTS, HERE, added_tokens, chat, write_cases
from make_tokenizers import KIMI_PATTERN, template
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

TEXTS = [
    "",
    "Hello, world!",
    "The keeper thinks that the weather is interesting.",
    "A zebra met two zebras.",
    "I'm sure it's fine; they'll say we're late, but SHE'S not and he doesn't mind.",
    "def getValue(items):\n    if not items:\n\t\treturn {'a': [1, 2]}  # empty\n\n",
    "parseHTTPResponse setValue XMLHttp snake_case",
    "你好，世界。今天天气很好！",
    "我们的ferry很小 and 中文Text混合123个",
    "こんにちは 안녕 Привет مرحبا नमस्ते",
    "🙂 good 🎉🐙 👩\u200d🚀 🇳🇿",
    " the leading space",
    "   three   spaces,  two  and trailing   ",
    " ",
    "\n\nfirst\r\nsecond \n \n\tthird\n",
    "1 12 123 1234 1200100 3.14159 2025-12-01",
    "café, cafe\u0301, Grüße, ﬁn\u00a0du jour",
]
CHATS = [
    chat("Hello, world!"),
    chat("What's the weather?", system="You are the keeper."),
    chat("Who are you?", "The assistant.", "And in 2025?", "The same.", "Thanks."),
    chat("你好 🙂", "你好！", "Café?", system="Answer briefly."),
    chat("  def total(items):\n    return 0\n\n"),
]
THOUGHTFUL = chat("Is it raining?", "<think>\nThe hill is wet.\n</think>\n\nYes.", "Still?")


def cases(encode, encode_chat, chats=CHATS, modes=(False,)):
    return {
        "texts": [{"text": text, "ids": encode(text)} for text in TEXTS],
        "chats": [
            {"messages": messages, "think": think, "ids": encode_chat(messages, think)}
            for messages in chats
            for think in modes
        ],
    }


def chat_encoder(tokenizer):
    return lambda messages, think: tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=think, return_dict=False
    )


def byte_level(name, **options):
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS / name)
    file = Tokenizer.from_file(str(CHECKPOINTS / name / "tokenizer.json"))

    def encode(text):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == file.encode(text, add_special_tokens=False).ids, text
        return ids

    return cases(encode, chat_encoder(tokenizer), **options)


def llama_odd():
    path = CHECKPOINTS / "llama-odd"
    tokenizer = AutoTokenizer.from_pretrained(path)
    library = sentencepiece.SentencePieceProcessor(model_file=str(path / "tokenizer.model"))
    for text in TEXTS:
        if library.encode(text) != tokenizer.encode(text, add_special_tokens=False):
            print(f"sentencepiece and transformers disagree on {text!r}")
    return cases(library.encode, chat_encoder(tokenizer))


def kimi():
    lines = (CHECKPOINTS / "kimi" / "tiktoken.model").read_text().splitlines()
    ranks = {base64.b64decode(piece): int(rank) for piece, rank in map(str.split, lines)}
    encoding = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=added_tokens("kimi")
    )

    def encode_chat(messages, _think):
        (prompt,), _ = render_jinja_template(
            [messages], chat_template=template("kimi"), add_generation_prompt=True
        )
        return encoding.encode(prompt, allowed_special="all")

    return cases(encoding.encode_ordinary, encode_chat)


if __name__ == "__main__":
    references = {
        "llama": byte_level("llama"),
        "llama-odd": llama_odd(),
        "qwen": byte_level("qwen", chats=[*CHATS, THOUGHTFUL], modes=(False, True)),
        "kimi": kimi(),
    }
    write_cases(HERE / "text.json", references)
