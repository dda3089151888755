"""Builds indexes and columns ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsray.api.samples import Samples

_ROWS = 1 << 20


def index(samples: Samples, columns: Sequence[str] = ()) -> dict[str, Any]:
    """Build indexes and columns ahead of time, so that later runs open no shard to plan.

    Cached files are checked whole, and only those that are missing or damaged are built. Unlike
    reading, this fails if the index folder cannot be written.

    Example:
        >>> index(wdsray.read("s3://lab/screen/", index_dir="s3://lab/index"), ["json.plate"])

    Args:
        samples: What to index.
        columns: Columns to extract, such as cls, json.plate or wav.duration.

    Returns:
        The numbers of `shards` and `samples`, the `columns`, and the `problems` that were met.
    """
    import numpy as np

    from wdsray.pipeline.planner import Planner
    from wdsray.tools.problems import Problems

    problems = Problems()
    leaves = Planner(problems.watch(samples)._pipeline, columns).metadata.leaves
    for leaf in leaves:
        for catalog in leaf.catalogs:
            catalog.store(columns)
        first, stop = leaf.rows.first, leaf.rows.first + len(leaf.rows)
        for start in range(first, stop, _ROWS):
            rows = np.arange(start, min(start + _ROWS, stop))
            for column in columns:
                leaf.values(column, rows)  # A bad value is reported when it is first read.
    return {
        "shards": sum(len(leaf.catalog.shards) for leaf in leaves),
        "samples": sum(len(leaf.catalog) for leaf in leaves),
        "columns": list(columns),
        "problems": problems.listed(),
    }
