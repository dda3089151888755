"""Collects an evaluation's results from all ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsray.common.arrays import is_tensor
from wdsray.errors import WdsrayError, examples
from wdsray.loader import nested
from wdsray.loader.loader import Loader
from wdsray.plan.ranks import Position
from wdsray.workers import processes
from wdsray.workers.world import process_group


@dataclass(frozen=True)
class _Part:
    """What one rank sends. `samples` has the batch, id and key of each that was no padding."""

    rank: int
    samples: list[tuple[int, int, str]]
    values: dict[str, Any]


def gather(loader: Loader, values: Mapping[str, Any]) -> dict[str, Any]:
    """Collect every rank's values after an evaluation. Every rank must call it.

    It uses torch's process group, which Ray Train's `TorchTrainer` sets up. A loader with a world
    size of 1 needs none.

    Example:
        >>> labels = {}
        >>> for batch in loader:
        ...     labels.update(zip(batch["__key__"], batch["cls"]))
        >>> labels = gather(loader, labels)

    Args:
        loader: The one whose loop has just ended.
        values: This rank's, by sample key. Those of padding steps may be among them.

    Returns:
        The same dict on every rank, in the order of the plan. It has each sample once, with the
        value from the rank that did not get it as padding. Tensors are on the CPU.
    """
    if not isinstance(values, Mapping):
        raise TypeError(
            f"gather() needs a dict from sample keys to values, not a {type(values).__name__}. "
            "Fill one at each step, with values.update(zip(loader.info.keys, outputs))"
        )
    rank, world_size = loader._rank_spec.rank, loader._rank_spec.world_size
    if world_size > 1 and loader._rank_spec.tail == "drop":
        raise ValueError("gather(): tail='drop' loses samples. Evaluate with 'pad' or 'uneven'")
    copies = {key: nested.each(value, _detached) for key, value in values.items()}
    parts = [_Part(rank, _own_samples(loader), copies)]
    if world_size > 1 and (group := process_group()):
        own, parts = parts[0], parts * group.get_world_size()
        group.all_gather_object(parts, own)
    by_rank = {part.rank: part for part in reversed(parts)}  # Under tensor parallelism, many share.
    if len(by_rank) < world_size:
        raise WdsrayError(
            f"gather(): the loader is one of {world_size} ranks, but only {len(by_rank)} can be "
            "reached.\nFix: run all in one process group, with a TorchTrainer, or with torchrun "
            "and torch.distributed.init_process_group()"
        )
    return _merged(list(by_rank.values()))


def _detached(value: Any) -> Any:
    """A row of a tensor would be pickled with all of its batch, and unpickled onto its GPU."""
    return value.detach().to("cpu", copy=True) if is_tensor(value) else value


def _own_samples(loader: Loader) -> list[tuple[int, int, str]]:
    """What the plan has given this rank in its latest epoch so far, without the padding."""
    if (info := loader.info) is None:
        return []
    planner = loader._planner
    with processes.no_fork, planner.lock:
        steps = loader._rank_spec.deal(planner.order, Position(info.epoch), info.step + 1)
        if not len(numbers := steps.numbers[~steps.padding]):
            return []
        samples = planner.order.at(info.epoch, numbers)
        keys = planner.request(info.epoch, numbers).samples["key"].to_pylist()
    assert samples.sizes is not None
    batches = np.repeat(numbers, samples.sizes)
    return list(zip(batches.tolist(), samples.ids.tolist(), keys, strict=True))


def _merged(parts: list[_Part]) -> dict[str, Any]:
    """All ranks have the same parts, so they all raise or none does."""
    samples = [(*sample, part.values) for part in parts for sample in part.samples]
    merged: dict[str, Any] = {}
    ids: dict[str, int] = {}
    for _, id, key, values in sorted(samples, key=lambda sample: sample[0]):
        if key in values:
            merged.setdefault(key, values[key])
            if ids.setdefault(key, id) != id:
                raise WdsrayError(
                    f"gather(): several samples have the key {key!r}, so one value would replace "
                    "the other.\nFix: evaluate each source by itself, or give the samples keys of "
                    "their own"
                )
    if unknown := [key for part in parts for key in part.values if key not in merged]:
        raise WdsrayError(
            f"gather(): there are values for {examples(unknown)}, which the loader's latest epoch "
            "did not give to that rank.\nFix: fill a new dict in each loop, by loader.info.keys"
        )
    return merged
