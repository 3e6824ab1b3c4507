"""The three kinds of tokenizer file. Each library is imported only if a model needs it."""

import base64
import json
from typing import Any

from mlx_runner.checkpoints.config import read_json, read_text
from mlx_runner.checkpoints.folder import TOKENIZERS, Checkpoint, tokenizer_file
from mlx_runner.checkpoints.gguf import GgufCheckpoint
from mlx_runner.errors import LoadError
from mlx_runner.text.gguf_settings import GgufSettings
from mlx_runner.text.gguf_tokenizers import read_gguf_tokenizer
from mlx_runner.text.settings import TextSettings
from mlx_runner.text.tokenizer import BREAK, Tokenizer
from mlx_runner.text.vocabulary import Vocabulary


def read_tokenizer(checkpoint: Checkpoint, settings: TextSettings) -> Tokenizer:
    if isinstance(checkpoint, GgufCheckpoint) and isinstance(settings, GgufSettings):
        return read_gguf_tokenizer(checkpoint, settings)
    folder = checkpoint.path
    path = tokenizer_file(folder)
    if path is None:
        raise LoadError(f"{folder} has no tokenizer: none of {', '.join(TOKENIZERS)}.")
    try:
        match path.name:
            case "tokenizer.json":
                return JsonTokenizer(read_json(path), settings)
            case "tokenizer.model":
                return SentencePieceTokenizer(path.read_bytes(), settings)
            case _:
                return KimiTokenizer(read_text(path), settings)
    except LoadError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise LoadError(f"{path} is damaged, or not a tokenizer: {error}") from None


class JsonTokenizer(Tokenizer):
    def __init__(self, spec: dict[str, Any], settings: TextSettings) -> None:
        import tokenizers

        # Control tokens are matched first, and then the normalizer drops the breaks.
        entries = spec.setdefault("added_tokens", [])
        for entry in filter(settings.is_control, entries):
            entry["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
        steps += filter(None, [spec.get("normalizer")])
        spec |= {"normalizer": {"type": "Sequence", "normalizers": steps}}
        spec |= {"truncation": None, "padding": None}
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))

        ids = self._tokenizer.get_vocab(with_added_tokens=False)
        pieces = [""] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            pieces[token] = piece
        added, hidden, controls = settings.sort_added(entries)
        if "ByteLevel" in json.dumps([spec.get("decoder"), spec.get("pre_tokenizer")]):
            vocabulary = Vocabulary(pieces, "byte-level", added, hidden)
        else:
            adds_space = pieces[self.encode("a")[0]].startswith("▁")
            vocabulary = Vocabulary(pieces, "sentencepiece", added, hidden, adds_space)
        framed = self._tokenizer.encode("a")
        super().__init__(vocabulary, controls, framed.ids[: framed.special_tokens_mask.index(0)])

    def encode(self, text: str) -> list[int]:
        # The batch call is the one that lets other threads run meanwhile.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)


class SentencePieceTokenizer(Tokenizer):
    # In protocol buffers a field that comes later wins: normalizer_spec.add_dummy_prefix = false.
    NO_FIRST_SPACE = bytes([0x1A, 0x02, 0x18, 0x00])

    def __init__(self, model: bytes, settings: TextSettings) -> None:
        from sentencepiece import SentencePieceProcessor

        first = self._first = SentencePieceProcessor(model_proto=model)
        self._later = SentencePieceProcessor(model_proto=model + self.NO_FIRST_SPACE)
        if settings.options.get("legacy"):  # Such tokenizers start anew after each control token.
            self._later = first
        pieces = first.id_to_piece(list(range(first.get_piece_size())))
        own = [
            {"id": token, "content": piece, "special": True}
            for token, piece in enumerate(pieces)
            if first.is_control(token) or first.is_unknown(token)
        ]
        added, hidden, controls = settings.sort_added(own + settings.added_tokens())
        adds_space = pieces[first.encode("a")[0]].startswith("▁")
        has_bos = settings.options.get("add_bos_token", True) and first.bos_id() >= 0
        vocabulary = Vocabulary(pieces, "sentencepiece", added, hidden, adds_space)
        super().__init__(vocabulary, controls, [first.bos_id()] if has_bos else [])

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._split(text):
            processor = self._later if tokens else self._first
            tokens += [part] if isinstance(part, int) else processor.encode(part)
        return tokens


class KimiTokenizer(Tokenizer):
    """tiktoken.model lists only the ranks. Kimi keeps the rest in Python, which we never run."""

    UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    PATTERN = (
        rf"\p{{Han}}+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    LONGEST_RUN = 400_000  # Characters at once. The regex engine overflows on much longer runs.

    def __init__(self, listing: str, settings: TextSettings) -> None:
        import tiktoken

        words = listing.split()
        ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise ValueError(f"it has no token for the byte {missing[0]}")
        if sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("its ranks do not count up from zero")
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=self.PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        pieces = [piece.decode("latin-1") for piece in sorted(ranks, key=ranks.__getitem__)]
        added, hidden, _ = settings.sort_added(settings.added_tokens())
        controls = {content: token for token, content in added.items()}
        super().__init__(Vocabulary(pieces, "latin-1", added, hidden), controls, [])

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._split(text):
            if isinstance(part, int):
                tokens.append(part)
                continue
            for start in range(0, len(part), self.LONGEST_RUN):
                tokens += self._encoding.encode_ordinary(part[start : start + self.LONGEST_RUN])
        return tokens
