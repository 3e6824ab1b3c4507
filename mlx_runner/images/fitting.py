"""What to tell someone whose images do not fit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from mlx_runner.images.picture import Size
from mlx_runner.images.processor import Processor

REPLY_SHARE, MOST_FOR_REPLY = 4, 2048  # The advice leaves a quarter of the room, or these tokens.


def advice(
    processor: Processor, sizes: Sequence[Size], text_tokens: int, holds: Callable[[int], int]
) -> str:
    """`holds(n)` is the longest sequence that fits, if its largest image has n tokens."""

    def within(side: int) -> list[Size]:
        """The images, with no side longer than this."""
        scales = (min(1, side / max(size)) for size in sizes)
        return [
            Size(max(1, round(width * scale)), max(1, round(height * scale)))
            for (width, height), scale in zip(sizes, scales, strict=True)
        ]

    def reply_room(side: int) -> int:
        tokens = [processor.tokens(size) for size in within(side)]
        return holds(max(tokens)) - text_tokens - sum(tokens)

    is_one = len(sizes) == 1
    subject = f"The image of {sizes[0]} pixels takes" if is_one else f"The {len(sizes)} images take"
    taken = f"{subject} {sum(map(processor.tokens, sizes))} of the prompt's tokens"
    sides = range(max(map(max, sizes)), 0, -1)
    # A sliver takes more tokens at its very smallest than a little larger.
    modest = sides[-min(len(sides), 4 * processor.token_side) :]
    roomiest = max(modest, key=reply_room)
    if reply_room(roomiest) < 1:
        return f"{taken}, and no size of {'it' if is_one else 'them'} would fit."
    wanted = min(max(1, reply_room(roomiest) // REPLY_SHARE), MOST_FOR_REPLY)
    sides = sides[: sides.index(roomiest) + 1]
    side = sides[bisect_left(sides, True, key=lambda side: reply_room(side) >= wanted)]
    smaller = f"At {within(side)[0]} pixels it" if is_one else f"Within {side} pixels a side they"
    return f"{taken}. {smaller} would fit, and leave {reply_room(side)} for the reply."
