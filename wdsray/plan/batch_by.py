"""`batch_by`: one group per batch."""

from __future__ import annotations

import numpy as np

from wdsray.plan.groups import Missing, group_codes, members
from wdsray.plan.order import Order
from wdsray.plan.picks import Ints, ranges
from wdsray.plan.regroup import Partition, Regroup


class BatchBy(Regroup):
    """Each batch is a whole group, or a piece of one. A group has one short piece at most."""

    def __init__(
        self,
        parent: Order,
        columns: tuple[str, ...],
        size: int | None,
        drop_last: bool,
        missing: Missing,
    ) -> None:
        traits = parent.traits
        if size is None and (traits.window or traits.endless):
            raise ValueError(
                "batch_by() without a size needs all of a group at once, but "
                f"{'a window' if traits.window else 'an endless stream'} shows only a part of it: "
                "pass size=, or drop that step (repeat() and with_epoch() work on the batches)"
            )
        super().__init__(parent, same_length=traits.same_samples, varies=traits.varies)
        self._columns, self._size = columns, size
        self._drop_last, self._missing = drop_last, missing

    def cut(self, ids: Ints, rng: np.random.RandomState, last: bool) -> Partition:
        codes = group_codes(self.facts, self._columns, ids, self._missing)
        places, starts, sizes = members(codes)
        leftovers = places[:0]
        if self._size is not None:
            if self._drop_last or not last:
                spare = sizes % self._size
                sizes = sizes - spare
                if not last:
                    leftovers = np.sort(places[ranges(starts + sizes, spare)])
            pieces = -(-sizes // self._size)
            ends = np.repeat(starts + sizes, pieces)
            starts = np.repeat(starts, pieces) + self._size * ranges(np.zeros_like(pieces), pieces)
            sizes = np.minimum(ends - starts, self._size)
        order = rng.permutation(len(sizes)) if self.traits.varies else np.argsort(places[starts])
        return Partition(places, starts[order], sizes[order], leftovers)
