"""Log-probabilities, in the shape that both protocols share."""

from functools import cache

from mlx_runner.server.generation import Outcome
from mlx_runner.server.wire import Json

MOST_ALTERNATIVES = 20


def of_answer(outcome: Outcome, alternatives: int) -> list[Json]:
    """An entry for each token of the answer. Thinking, calls and the end of the turn have none."""
    model, reply = outcome.model, outcome.reply
    # Some tokenizers drop the space before a first word, so a token is spelled after another.
    lead = model.tokenize("a")

    @cache
    def spelling(token: int) -> Json:
        text = model.detokenize([*lead, token]).removeprefix("a")
        return {"token": text, "bytes": None if "\ufffd" in text else list(text.encode())}

    def entry(token: int, logprobs: dict[int, float]) -> Json:
        best = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:alternatives]
        top = [spelling(other) | {"logprob": logprobs[other]} for other in best]
        return spelling(token) | {"logprob": logprobs[token], "top_logprobs": top}

    has_text = [bool(chunk.text) for chunk in outcome.chunks for _ in chunk.tokens]
    written = [index for index, has in enumerate(has_text) if has]
    if not written or reply.logprobs is None:
        return []
    answer = range(written[0] if reply.thinking else 0, written[-1] + 1)
    return [entry(reply.tokens[index], reply.logprobs[index]) for index in answer]
