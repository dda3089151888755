"""Times one side of a comparison, and checks what it delivers."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.measure import Figures

_TIMED_SECONDS, _SETTLING_SECONDS = 9, 45


def check(batches: Iterable[Any], count: int, times: int = 1) -> None:
    counts = np.bincount(np.concatenate([np.asarray(batch) for batch in batches]), minlength=count)
    if len(counts) != count or (counts != times).any():
        raise AssertionError(f"{(counts != times).sum()} of {count} samples were lost or repeated")


def _rate(ends: list[float]) -> float:
    """Epochs a second from the first of their `ends` until 9 s have passed; 0 if they have not."""
    spans = enumerate(end - ends[0] for end in ends)
    return next((epochs / seconds for epochs, seconds in spans if seconds >= _TIMED_SECONDS), 0)


def epochs(side: str, count: int, *options: Any) -> Figures:
    """The first epoch from a cold start and with no index, then further ones back to back.

    The first epoch can end before Ray has taken over, which on two cores takes 18 to 35 s. So
    `settled rate` is timed like `rate`, but from the first epoch that begins after 45 s. For a side
    without Ray, the two are the same.

    The side imports its own libraries on the clock, so this module must not import wdsray.
    """
    import torch  # noqa: F401  Every trainer has paid for this before it loads anything.

    module, _, name = side.partition(".")
    make = getattr(import_module(f"benchmarks.{module}"), name)
    began = time.perf_counter()
    epoch = make(*options)
    batches = iter(epoch())
    delivered = [[next(batches).tolist()]]
    first_batch = time.perf_counter() - began
    delivered[0] += [labels.tolist() for labels in batches]
    times = [time.perf_counter()]
    ends = [times[0]]

    def settled_rate() -> float:
        since = began + (_SETTLING_SECONDS if "ray" in sys.modules else 0)
        return _rate([end for end in ends if end >= since])

    while not settled_rate():
        delivered.append([])
        for labels in epoch():
            delivered[-1].append(labels.tolist())
            times.append(time.perf_counter())
        ends.append(time.perf_counter())
    for labels in delivered:
        check(labels, count)
    return {
        "rate": count * _rate(ends),
        "settled rate": count * settled_rate(),
        "longest wait": max(np.diff(times).tolist()),
        "first batch": first_batch,
        "first epoch": times[0] - began,
        "batches": len(delivered[0]),
    }


def on_started_ray(side: str) -> Figures:
    """Like `epochs`, but on a Ray whose workers are up, so that its start hides neither side's."""
    import ray.data

    ray.init(include_dashboard=False)
    ray.data.range(8, override_num_blocks=8).map(lambda row: time.sleep(0.5) or row).materialize()
    return epochs(side, data.IMAGES)
