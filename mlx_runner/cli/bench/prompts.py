"""What the benchmark asks."""

import itertools
import string

import mlx_runner

QUESTION = "Why is the sky blue?"

PROSE = (
    "Write a short story about a lighthouse keeper who finds a letter in a bottle.",
    "Explain to a curious teenager how vaccines train the immune system.",
    "Write an essay on how the railways changed daily life in the nineteenth century.",
)

REWRITE = '''\
Rewrite this code with the class renamed to `Warehouse` and `self.items` renamed to `self.stock`. \
Change nothing else, and reply with the whole code.

```python
class Inventory:
    """Keeps count of the goods in a shop."""

    def __init__(self, low_mark=5):
        self.items = {}
        self.low_mark = low_mark

    def add(self, name, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.items[name] = self.items.get(name, 0) + quantity

    def remove(self, name, quantity):
        available = self.items.get(name, 0)
        if quantity > available:
            raise ValueError(f"only {available} of {name} left")
        self.items[name] = available - quantity

    def running_low(self):
        return sorted(name for name, count in self.items.items() if count < self.low_mark)

    def total_value(self, prices):
        total = 0.0
        for name, count in self.items.items():
            total += prices.get(name, 0.0) * count
        return round(total, 2)
```
'''


class Counting:
    """Prompts of any length, which a model goes on with and does not end.

    Each opens with another letter, so that no side's prefix cache can help.
    """

    def __init__(self, model: mlx_runner.Model) -> None:
        self._model = model
        self._letters = itertools.cycle(string.ascii_letters)

    def prompt(self, tokens: int) -> str:
        text = f"{next(self._letters)}: " + ", ".join(map(str, range(1, tokens + 1)))
        return self._model.detokenize(self._model.tokenize(text)[:tokens])
