"""A run that only plans, so that thousands of steps cost nothing."""

import json
from dataclasses import replace

import numpy as np

from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.resume import state as states


class Run:
    """All ranks of a run together. `selections` holds the batches of each step taken."""

    def __init__(self, batches, state=None, adapt=False, ranks=1):
        self.planner, self.ranks = Planner(batches._pipeline, local=True), ranks
        self.position, self.changes, self.selections = Position(), [], []
        if state is not None:
            self.position, self.changes = states.resume(self.planner, state, adapt)

    def state(self):
        return json.loads(json.dumps(states.save(self.planner, self.position)))

    def step(self):
        """The keys of each batch of the next step; none if the epoch has just ended."""
        order, start = self.planner.order, self.position
        specs = (RankSpec(rank, self.ranks, "pad") for rank in range(self.ranks))
        dealt = [spec.deal(order, start, 1) for spec in specs]
        if not len(dealt[0].numbers):
            self.position = Position(start.epoch + 1)
            return []
        self.position = replace(start, step=start.step + 1, batch=int(dealt[0].dealt[0]))
        numbers = np.concatenate([steps.numbers[~steps.padding] for steps in dealt])
        self.selections.append(selection := order.at(start.epoch, numbers))
        keys = np.array(self.planner.metadata.values("__key__", selection.ids).to_pylist())
        return [batch.tolist() for batch in np.split(keys, np.cumsum(selection.sizes)[:-1])]

    def keys(self, steps):
        return [key for _ in range(steps) for batch in self.step() for key in batch]

    def rest_of_epoch(self):
        return [key for step in iter(self.step, []) for batch in step for key in batch]

    def batches(self, count):
        found = []
        while len(found) < count:
            found += self.step()
        return found[:count]

    def passes(self):
        order = self.planner.order
        made = order.passes_at(self.position.epoch, self.position.batch)
        return {source.name: value for source, value in zip(order.sources, made, strict=True)}
