"""The memory that an image takes in the worker. As arithmetic, it lets the caller refuse early."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageRoom:
    """In bytes. A strip's own work is not here: it keeps within the scratch of a step."""

    tower: int = 0  # Its weights.
    per_image_token: int = 0
    spare: int = 0  # For those and the sequence's history, when it runs alone.
    per_token: int = 1

    def needed(self, image_tokens: int) -> int:
        return self.tower + self.per_image_token * image_tokens

    def longest_sequence(self, image_tokens: int) -> int:
        """In tokens, if its largest image has this many."""
        return max(0, (self.spare - self.needed(image_tokens)) // max(self.per_token, 1))
