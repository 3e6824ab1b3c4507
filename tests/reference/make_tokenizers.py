"""Train the tiny tokenizers on corpus.txt and write them, with templates, into the checkpoints."""

import base64
import io
import json

import sentencepiece
from common import HERE, folder, write_json
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CORPUS = (HERE / "corpus.txt").read_text(encoding="utf-8")
VOCABULARY = 384
ODD_VOCABULARY = 389

# The split patterns are part of each family's format, so they match the published behaviour.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGITS = r"\p{N}{1,3}"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LLAMA_PATTERN = "|".join([CONTRACTION, LEAD + r"\p{L}+", DIGITS, PUNCTUATION, SPACES])
QWEN_PATTERN = "|".join(
    [CONTRACTION, LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES]
)
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?",
        f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?",
        DIGITS,
        PUNCTUATION,
        SPACES,
    ]
)


def template(name):
    return (HERE / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def train_byte_level(pattern, size, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    assert tokenizer.get_vocab_size() == size
    return tokenizer


def write_config(name, first_id, special, plain=(), **settings):
    """Write tokenizer_config.json, numbering the added tokens from `first_id`."""
    flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    decoder = {
        str(index): {"content": text, **flags, "special": text in special}
        for index, text in enumerate([*special, *plain], first_id)
    }
    config = {
        "added_tokens_decoder": decoder,
        "clean_up_tokenization_spaces": False,
        "model_max_length": 8192,
        **settings,
    }
    write_json(folder(name) / "tokenizer_config.json", config)


def llama():
    special = [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|python_tag|>",
    ]
    bos, first_id = special[0], VOCABULARY - len(special)
    # No merge leads to the last word: only `ignore_merges` can produce it.
    trained = json.loads(train_byte_level(LLAMA_PATTERN, first_id - 1, ignore_merges=True).to_str())
    trained["model"]["vocab"]["Ġzebra"] = first_id - 1
    tokenizer = Tokenizer.from_str(json.dumps(trained))
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=False),
            processors.TemplateProcessing(
                single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, first_id)]
            ),
        ]
    )
    tokenizer.save(str(folder("llama") / "tokenizer.json"))
    write_config(
        "llama",
        first_id,
        special,
        bos_token=bos,
        eos_token="<|eot_id|>",
        chat_template=template("llama"),
        tokenizer_class="PreTrainedTokenizerFast",
    )


def llama_odd():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=ODD_VOCABULARY,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
    )
    (folder("llama-odd") / "tokenizer.model").write_bytes(model.getvalue())
    write_config(
        "llama-odd",
        0,
        ["<unk>", "<s>", "</s>"],
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        add_eos_token=False,
        legacy=False,
        chat_template=template("llama-odd"),
        tokenizer_class="LlamaTokenizer",
    )


def qwen(name):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    plain = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    first_id = VOCABULARY - len(special) - len(plain)
    tokenizer = train_byte_level(QWEN_PATTERN, first_id)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel(add_prefix_space=False, trim_offsets=False)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=False) for text in plain])
    tokenizer.save(str(folder(name) / "tokenizer.json"))
    (folder(name) / "chat_template.jinja").write_text(template("qwen"), encoding="utf-8")
    write_config(
        name,
        first_id,
        special,
        plain,
        bos_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        tokenizer_class="PreTrainedTokenizerFast",
    )


def byte_of_character():
    """Undo byte-level BPE's alphabet, which moves the unprintable bytes to U+0100 onwards."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    kept = [ord(character) for character in alphabet if ord(character) < 256]
    moved = [byte for byte in range(256) if byte not in kept]
    return dict(zip(alphabet, kept + moved, strict=True))


def kimi():
    special = [
        "[BOS]",
        "[EOS]",
        "<|im_end|>",
        "<|im_user|>",
        "<|im_assistant|>",
        "<|im_system|>",
        "<|im_middle|>",
        "[UNK]",
        "[PAD]",
    ]
    plain = [
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ]
    first_id = VOCABULARY - len(special) - len(plain)
    tokenizer, byte_of = train_byte_level(KIMI_PATTERN, first_id), byte_of_character()
    lines = []
    for rank in range(first_id):
        piece = bytes(byte_of[character] for character in tokenizer.id_to_token(rank))
        lines.append(f"{base64.b64encode(piece).decode()} {rank}\n")
    (folder("kimi") / "tiktoken.model").write_text("".join(lines), encoding="ascii")
    (folder("kimi") / "chat_template.jinja").write_text(template("kimi"), encoding="utf-8")
    write_config(
        "kimi",
        first_id,
        special,
        plain,
        bos_token="[BOS]",
        eos_token="[EOS]",
        unk_token="[UNK]",
        pad_token="[PAD]",
        tokenizer_class="TikTokenTokenizer",
    )


if __name__ == "__main__":
    llama()
    llama_odd()
    qwen("qwen")
    qwen("qwen-moe")
    kimi()
