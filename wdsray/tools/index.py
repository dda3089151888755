"""Builds indexes and columns ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsray.pipeline.planner import Planner
from wdsray.samples import Samples
from wdsray.tools.problems import Problems

_ROWS = 1 << 20


def index(samples: Samples, columns: Sequence[str] = ()) -> dict[str, Any]:
    """Index every shard and extract `columns`, so that later runs open no shard to plan.

    What is cached already is not built again, and then no Ray is started.
    """
    problems = Problems()
    leaves = Planner(problems.watch(samples)._pipeline, columns).facts.leaves
    for leaf in leaves:
        for start in range(0, len(leaf.catalog), _ROWS):
            rows = np.arange(start, min(start + _ROWS, len(leaf.catalog)))
            for column in columns:
                leaf.values(column, rows)  # A bad value is reported when it is first read.
    return {
        "shards": sum(len(leaf.catalog.shards) for leaf in leaves),
        "samples": sum(len(leaf.catalog) for leaf in leaves),
        "columns": list(columns),
        "problems": problems.listed(),
    }
