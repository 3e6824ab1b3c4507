"""The loop detector needs no model, so it can watch the tokens of any runtime."""

import itertools

from mlx_runner import LoopDetector

detector = LoopDetector(prompt="How do I make tea?")
sentences = (f"Step {step}: Check once more that the water is hot. " for step in itertools.count(1))
pieces = (word + " " for sentence in sentences for word in sentence.split())

for count, piece in enumerate(pieces, 1):
    if loop := detector.feed(piece):
        print(f"After {count} pieces: from piece {loop.start} on, it repeats {loop.sample!r}")
        break
