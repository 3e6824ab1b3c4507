"""How the memory limit is divided, and what a sequence and a step take of it."""

from bisect import bisect_right
from dataclasses import dataclass

from mlx_runner.errors import LoadError
from mlx_runner.models.state import Layout
from mlx_runner.units import format_bytes

HISTORY_BLOCK = 256  # History grows by this many tokens at a time.
MOST_SNAPSHOTS = 2  # That a running sequence holds.
LIVE_ACTIVATIONS = 12  # Arrays of the widest kind that a step may hold at once, generously.
LIVE_LOGITS = 8  # Copies of a row of logits while it is sampled.
MOST_SCRATCH = 1 << 30
MOST_PAIRS = 1 << 25  # Of a query and a key. macOS kills a GPU kernel that runs for long.
AMPLE_BUFFER_CACHE = 256 << 20  # Unless a step's scratch is larger: all of that should be reused.


@dataclass(frozen=True)
class MemoryPlan:
    """All in bytes, except `context` and `chunk`."""

    context: int
    chunk: int  # The most tokens in one step.
    state: int  # For running sequences and the prefix cache.
    per_token: int
    per_sequence: int
    scratch: int = 0
    scratch_per_token: int = 0
    scratch_per_score: int = 0
    buffer_cache: int = 0
    summary: str = ""
    limit: int = 0
    weights: int = 0
    logits_row: int = 0

    @classmethod
    def divide(
        cls, limit: int, weights: int, layout: Layout, vocab_size: int, context: int
    ) -> "MemoryPlan":
        spare, chunk = limit - weights, layout.kernels.prefill_chunk
        per_token = LIVE_ACTIVATIONS * 4 * layout.widest_activation
        per_score = 2 * 4 * layout.heads_with_scores  # The scores, and their softmax.
        wanted = chunk * (per_token + per_score * context)
        scratch = max(min(wanted, spare // 4, MOST_SCRATCH), per_token)
        reusable = max(scratch, AMPLE_BUFFER_CACHE) if layout.kernels.queues_work else 0
        buffer_cache = min(spare // 8, reusable)
        state = spare - scratch - buffer_cache
        # A step reads the old carries while it makes the new ones.
        per_sequence = (2 + MOST_SNAPSHOTS) * layout.carry_bytes + LIVE_LOGITS * 4 * vocab_size
        summary = (
            f"of the memory limit of {format_bytes(limit)}, weights take {format_bytes(weights)} "
            f"and {format_bytes(state)} is left for state, at {format_bytes(per_sequence)} a "
            f"request and {format_bytes(layout.bytes_per_token)} a token"
        )
        plan = cls(
            context=context,
            chunk=chunk,
            state=state,
            per_token=layout.bytes_per_token,
            per_sequence=per_sequence,
            scratch=scratch,
            scratch_per_token=per_token,
            scratch_per_score=per_score,
            buffer_cache=buffer_cache,
            summary=summary,
            limit=limit,
            weights=weights,
            logits_row=4 * vocab_size,
        )
        if plan.longest_sequence < 2:
            raise too_large(weights, scratch + buffer_cache + plan.sequence_bytes(2), limit)
        return plan

    def capacity(self, tokens: int) -> int:
        return min(-(-tokens // HISTORY_BLOCK) * HISTORY_BLOCK, max(self.context, tokens))

    def sequence_bytes(self, tokens: int) -> int:
        return self.per_sequence + self.per_token * self.capacity(tokens)

    @property
    def longest_sequence(self) -> int:
        """The most tokens that fit when one sequence has all the memory."""
        return bisect_right(range(1, self.context + 1), self.state, key=self.sequence_bytes)

    def tokens_per_step(self, length: int) -> int:
        """How many tokens a step may take at once, in a sequence of `length`."""
        each = self.scratch_per_token + self.scratch_per_score * length
        fitting = self.scratch // each if each else self.chunk
        return max(1, min(self.chunk, fitting, MOST_PAIRS // length))

    def checked_per_step(self, length: int) -> int:
        """The same for a step with drafts, in which every token gets its logits."""
        each = self.scratch_per_token + self.scratch_per_score * length + 2 * self.logits_row
        return min(self.chunk, self.scratch // max(each, 1))


def too_large(weights: int, working: int, limit: int) -> LoadError:
    more = f" and running it takes {format_bytes(working)} more" if working else ""
    return LoadError(
        f"The model is too large for memory: its weights take {format_bytes(weights)}{more}, but "
        f"the limit is {format_bytes(limit)}. "
        "Use a smaller or quantised model, or raise memory_limit."
    )


def is_out_of_memory(error: Exception) -> bool:
    """MLX reports it as a RuntimeError, and a mapping as an OSError."""
    signs = ("malloc]", "insufficient memory", "out of memory", "cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
