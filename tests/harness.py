"""Engines in this process, with no worker or supervisor around them."""

from collections import Counter, defaultdict

from mlx_runner.checkpoints.locate import locate
from mlx_runner.engine.engine import Engine
from mlx_runner.engine.loading import load_model
from mlx_runner.engine.speculation.loading import load_drafter
from mlx_runner.engine.speculation.speculator import Speculator
from mlx_runner.protocol import Decoded, Language, Load
from mlx_runner.text.vocabulary import Vocabulary
from mlx_runner.watchdog.pace import Pace

LANGUAGE = Language(Vocabulary([], "latin-1", {}, frozenset()), frozenset(range(10)), [])


class Harness:
    def __init__(self, model, memory, speculator=None):
        self.events, self.tokens = [], defaultdict(list)
        self.engine = Engine(model, memory, LANGUAGE, Pace(1), self.receive, None, speculator)

    def receive(self, event):
        self.events.append(event)
        if isinstance(event, Decoded):
            self.tokens[event.id] += event.chunk.tokens

    def run(self, *requests):
        for request in requests:
            self.engine.add(request)
        while not self.engine.is_idle:
            self.engine.step()
        return self.tokens


def loaded_with_drafter(source, device, speculate, memory_limit=None):
    draft = speculate if isinstance(speculate, bool) else locate(speculate)
    order = Load(locate(source), device, 1024, memory_limit, draft)
    model, memory, _ = load_model(order)
    drafter, memory = load_drafter(order, model, memory, device, lambda: None)
    return model, memory, drafter


class Simulated(Speculator):
    """On a machine where a step takes one second, and `cost` more for each token of a draft.

    It counts its steps, and the tokens that were drafted and accepted.
    """

    def __init__(self, drafter, cost, send=lambda event: None):
        super().__init__(drafter, Pace(1), send, lambda: self.seconds)
        self.seconds, self.cost, self.counts, self._drafts = 0.0, cost, Counter(), {}

    def draft(self, batch, memory):
        super().draft(batch, memory)
        self._drafts = {s: (len(s.tokens), list(s.draft)) for s in batch if s.draft}

    def lap(self, batch):
        self.seconds += 1
        self.counts["steps"] += 1
        for sequence, (start, draft) in self._drafts.items():
            self.seconds += self.cost * len(draft)
            self.counts["drafted"] += len(draft)
            self.counts["accepted"] += sum(map(int.__eq__, draft, sequence.tokens[start:]))
        self._drafts = {}
        super().lap(batch)
