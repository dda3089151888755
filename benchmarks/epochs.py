"""Times one side of a comparison, and checks what it delivers."""

from __future__ import annotations

import time
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.measure import Figures

EPOCHS = 8


def check(batches: Iterable[Any], count: int, times: int = 1) -> None:
    counts = np.bincount(np.concatenate([np.asarray(batch) for batch in batches]), minlength=count)
    if len(counts) != count or (counts != times).any():
        raise AssertionError(f"{(counts != times).sum()} of {count} samples were lost or repeated")


def epochs(side: str, count: int, *options: Any) -> Figures:
    """A whole job: eight epochs from a cold start, with no index.

    The side imports its own libraries on the clock, so this module must not import wdsray.
    """
    import torch  # noqa: F401  Every trainer has paid for this before it loads anything.

    module, _, name = side.partition(".")
    make = getattr(import_module(f"benchmarks.{module}"), name)
    began = time.perf_counter()
    epoch, delivered, times = make(*options), list[list[Any]](), []
    for _ in range(EPOCHS):
        delivered.append([])
        for labels in epoch():
            delivered[-1].append(labels.tolist())
            times.append(time.perf_counter())
    seconds = time.perf_counter() - began
    for labels in delivered:
        check(labels, count)
    return {
        "rate": EPOCHS * count / seconds,
        "first batch": times[0] - began,
        "longest wait": max(np.diff(times).tolist()),
        "batches": len(delivered[0]),
    }


def on_started_ray(side: str, *options: Any) -> Figures:
    """Like `epochs`, but on a Ray whose workers are up, so that its start hides neither side's."""
    import ray.data

    ray.init(include_dashboard=False)
    ray.data.range(8, override_num_blocks=8).map(lambda row: time.sleep(0.5) or row).materialize()
    return epochs(side, data.IMAGES, *options)
