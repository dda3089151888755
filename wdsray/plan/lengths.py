"""Reads a column of lengths, for the batch steps that plan with one."""

from __future__ import annotations

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.common.arrow import to_floats, to_python
from wdsray.errors import WdsrayError, examples
from wdsray.plan.order import Metadata

# So many batches in a row cost about the same, as ranks wait for each other at every step.
SIMILAR_BATCHES = 8

LEAVE_OUT = "leave such samples out with where(), or pass on_error='skip' to read()"


def lengths_of(metadata: Metadata, column: str, ids: Ints, step: str) -> Floats:
    """The samples' lengths; NaN for those that were reported and are left out."""
    values = metadata.values(column, ids)
    if (lengths := to_floats(values)) is None:
        raise WdsrayError(
            f"{step} needs numbers, but {column!r} holds {examples(to_python(values[:6]))}. "
            "Name a column of lengths, such as 'wav.frames', or make one with with_column()"
        )
    if (known := lengths >= 0).all():
        return lengths
    if (unknown := ~known & ~metadata.unreadable(column, ids)).any():
        metadata.reject(ids[unknown], column, "its length is missing or negative", LEAVE_OUT)
    return np.where(known, lengths, np.nan)
