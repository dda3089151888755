"""Runs pipelines' plans on an imaginary index, with no files and no Ray."""

from functools import cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa

import wdsray
from wdsray.columns.mixed_filter import Answers
from wdsray.plan.ranks import Position
from wdsray.plan.selection import ROW_BITS, ROW_MASK
from wdsray.plan.tree import Plan

_LOG_NORMAL = np.random.default_rng(0).lognormal(np.log(400), 0.9, 100_003).clip(1, 2048)

COLUMNS = {
    "document": lambda rows: _LOG_NORMAL[rows % len(_LOG_NORMAL)].astype(np.int64),
    "row": lambda rows: rows,
    "__key__": lambda rows: rows,
    "group": lambda rows: rows * rows % 7,
    "rare": lambda rows: rows % 10 == 0,
    "length": lambda rows: 1 + rows * 7919 % 1000 / 100,
    "jpg.height": lambda rows: 300 + rows * 7919 % 500,
    "jpg.width": lambda rows: 300 + rows * 104_729 % 700,
    "images": lambda rows: rows * rows % 11 // 2 * (rows % 3 > 0),
    "pair": lambda rows: rows // 2,
    "third": lambda rows: rows // 7 % 3,
    "tokens": lambda rows: rows * 7919 % 1000 // 60,
    "same": lambda rows: np.full(len(rows), 100),
    "shard": lambda rows: rows // 1000,
}


def imagine(count):
    """Samples that do not exist, numbered from 0."""
    return wdsray.read(f"/imagined/{count}")


class Imagined:
    def __init__(self, pipeline):
        urls = [branch.leaf.shards.urls[0] for branch in pipeline.branches()]
        self.counts = [int(url.rpartition("/")[2]) for url in urls]
        self.rejected, self.asked = set(), 0
        self.chosen = {}  # By leaf and hidden column, the ids that a filter after a mix keeps.
        for first, branch in enumerate(pipeline.branches()):
            for one in (one for one in branch.leaf.providers if isinstance(one, Answers)):
                names = [(first + leaf, one.step.answer) for leaf in range(len(one.filters))]
                self.chosen |= dict.fromkeys(names, cache(partial(one.chosen, self, first)))

    def count(self, leaf):
        return self.counts[leaf]

    def shard_counts(self, leaf):
        return None

    def values(self, column, ids):
        self.asked += len(ids)
        if column not in COLUMNS:
            return pa.array(np.isin(ids, self.chosen[ids[0] >> ROW_BITS, column]()))
        return pa.array(COLUMNS[column](ids & ROW_MASK))

    def unreadable(self, column, ids):
        return np.zeros(len(ids), bool)

    def frame(self, columns, ids):
        return pd.DataFrame({name: COLUMNS[name](ids & ROW_MASK) for name in ("row", *columns)})

    def reject(self, ids, column, problem, fix):
        self.rejected.update(ids.tolist())

    def isolated(self, function):
        return function()


def order_of(chain):
    return Plan(chain._pipeline.tree, Imagined(chain._pipeline)).order


def items(order, epoch=0, positions=None):
    """Ids, or lists of them for batches; by default the whole epoch's."""
    positions = np.arange(order.length(epoch)) if positions is None else np.asarray(positions)
    if not len(positions):
        return []
    selection = order.at(epoch, positions)
    if selection.sizes is None:
        return selection.ids.tolist()
    return [batch.tolist() for batch in np.split(selection.ids, np.cumsum(selection.sizes)[:-1])]


def counted(order, epoch=0):
    """The epoch's batches, without the extra turns of reused samples and the rest of cut ones."""
    if not order.length(epoch):
        return []
    selection = order.whole(epoch)
    parts = np.split(
        np.where(selection.counted, selection.ids, -1), np.cumsum(selection.sizes)[:-1]
    )
    return [part[part >= 0].tolist() for part in parts]


def epoch_of(chain, epoch=0):
    return items(order_of(chain), epoch)


def flat(batches):
    return [sample for batch in batches for sample in batch]


def leaves(ids):
    return np.array(ids, np.int64) >> ROW_BITS


def column(name, ids):
    return COLUMNS[name](np.array(ids, np.int64) & ROW_MASK)


def steps_of(order, rank_spec, position, chunk=3):
    """What one rank is given from `position` on: (batch, padding, position after) per step."""
    steps = []
    while True:
        hand = rank_spec.deal(order, position, chunk)
        batches = items(order, position.epoch, hand.numbers)
        for batch, padding, dealt in zip(batches, hand.padding, hand.dealt, strict=True):
            position = Position(position.epoch, position.step + 1, int(dealt))
            steps.append((batch, bool(padding), position))
        if hand.final:
            return steps


def drift(batches, value):
    """The variance of batch means over that of a perfect shuffle."""
    values = np.array([value(batch) for batch in batches if len(batch) == len(batches[0])])
    return values.mean(axis=1).var() / (values.var() / values.shape[1])
