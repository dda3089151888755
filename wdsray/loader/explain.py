"""What a loader's statistics say about its limit, in words."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_FEWEST_BATCHES = 3
_NEGLIGIBLE = 0.05  # Of the time.
_BUSY = 0.5  # Of the CPUs' time; below this they were not the limit.

_STORAGE = (
    "Use window(8192).shuffle(), with a longer run for tiny samples; select() only the fields that "
    "you need; raise cache_bytes; or overlap more reads with Readers(num_cpus=0.5) "
    "on Ray, or Readers(concurrency=...) without it."
)
_STEPS = {
    "decode": "Decode less: select() only the fields that you need. Images are fastest with a "
    "fused crop from wdsray.image, and faster still after `wdsray reshard --resize`.",
    "map": "Make it faster, or store its result with wdsray.write() if it is not random.",
    "filter": "Use with_column() and where(), which decide once.",
    "map_batches": "Make it faster, or give it more workers with concurrency=.",
    "collate": "Make it faster, or collate smaller arrays.",
}


def explanation(stats: Mapping[str, Any], cpus: float | None) -> str:
    """From `Loader.stats`, and the rank's CPUs for reading; None if it reads in its own thread."""
    if stats["batches"] < _FEWEST_BATCHES:
        return "Too few batches have been delivered to tell."
    first = stats["first_wait_seconds"]
    seconds, waited = stats["seconds"] - first, stats["wait_seconds"] - first
    costs = {"fetching": stats["fetch_seconds"], **stats["step_seconds"]}
    total = sum(costs.values())
    lines = [
        f"{stats['samples'] / seconds:,.0f} samples a second, with {waited / seconds:.0%} of the "
        f"time spent waiting for batches, after {first:.1f} s for the first.",
        *_verdict(costs, seconds, waited, cpus),
        "Time in the reader, for each sample:",
    ]
    for name, cost in sorted(costs.items(), key=lambda item: -item[1]):
        if cost >= 0.005 * total:
            lines.append(f"  {1000 * cost / stats['samples']:9.3f} ms {cost / total:4.0%}  {name}")
    return "\n".join(lines)


def _verdict(
    costs: Mapping[str, float], seconds: float, waited: float, cpus: float | None
) -> list[str]:
    if waited < _NEGLIGIBLE * seconds:
        return ["The limit is your model. Nothing in the loader needs to change."]
    total, slowest = sum(costs.values()), max(costs, key=costs.__getitem__)
    if cpus and total < _BUSY * cpus * seconds:
        return [
            f"The limit is not the reading: its {cpus:g} CPUs were busy for "
            f"{total / cpus / seconds:.0%} of the time.",
            "Raise prefetch_bytes, and see whether other work holds the CPUs. In a short run, the "
            "workers' start is the cause.",
        ]
    if slowest == "fetching":
        return ["The limit is storage.", _STORAGE]
    advice = [_STEPS.get(slowest.partition("(")[0], "")]
    if cpus is None:
        advice.append(
            "Batches are being made in the calling thread; workers make them in parallel."
        )
    elif (busy := seconds - waited) > _NEGLIGIBLE * seconds:
        advice.append(
            f"About {math.ceil(total / busy)} CPUs would keep up; this rank has {cpus:g}."
        )
    else:
        advice.append("Or add CPUs.")
    return [f"The limit is CPU time, mostly in {slowest}.", " ".join(filter(None, advice))]
