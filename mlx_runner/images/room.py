"""The memory that an image takes in the worker. As arithmetic, it lets the caller refuse early."""

from dataclasses import dataclass

SCORE_BYTES = 256 << 20  # Where attention holds its scores, strips are cut to keep within this.


@dataclass(frozen=True)
class ImageRoom:
    """In bytes."""

    tower: int = 0  # Its weights.
    per_strip: int = 0
    per_image_token: int = 0
    scores_per_image_token: int = 0  # In a strip of full length.
    spare: int = 0  # For all that and the sequence's history, when it runs alone.
    per_token: int = 1

    def needed(self, image_tokens: int) -> int:
        scores = min(self.scores_per_image_token * image_tokens, SCORE_BYTES)
        return self.tower + self.per_strip + self.per_image_token * image_tokens + scores

    def longest_sequence(self, image_tokens: int) -> int:
        """In tokens, if its largest image has this many."""
        return max(0, (self.spare - self.needed(image_tokens)) // max(self.per_token, 1))
