"""Hands Datasets from `Batches.to_ray` to Ray Train's workers. Importing this imports Ray Train."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import ray.data
import ray.train

from wdsray.ray_data import autoscaling
from wdsray.ray_data.batch_source import ORIGIN


class DataConfig(ray.train.DataConfig):
    """Lets each worker read its own batches of a wdsray Dataset, through `get_loader(name)`.

    Ray's own split would cut batches, drop rows and repeat one epoch. Other Datasets are still
    left to Ray, and the arguments are those of `ray.train.DataConfig`.

    Example:
        >>> datasets = {"train": batches.to_ray(rows="samples")}
        >>> TorchTrainer(train_loop, datasets=datasets, dataset_config=wdsray.train.DataConfig())
    """

    def __init__(
        self, datasets_to_split: Any = "all", execution_options: Any = None, **options: Any
    ) -> None:
        super().__init__(datasets_to_split, execution_options, **options)
        self._unsplit = _Unsplit(execution_options)

    def configure(
        self, datasets: dict[str, ray.data.Dataset], world_size: int, *args: Any, **kwargs: Any
    ) -> list[dict[str, ray.data.DataIterator]]:
        ours = {name: data for name, data in datasets.items() if data.context.get_config(ORIGIN)}
        others = {name: data for name, data in datasets.items() if name not in ours}
        shards = super().configure(others, world_size, *args, **kwargs)
        copies = {name: data.copy(data, _deep_copy=True) for name, data in ours.items()}
        unsplit = self._unsplit.configure(copies, world_size, None, None)
        for shard, own in zip(shards, unsplit, strict=True):
            shard |= own
        for data in copies.values():  # Its iterators share its context.
            origin = data.context.get_config(ORIGIN)
            data.context.set_config(ORIGIN, replace(origin, own=True))
            autoscaling.confine(data, origin.pipeline.get().readers)
        return shards


class _Unsplit(ray.train.DataConfig):
    """Ray gives each worker an iterator of its own over a Dataset that it is not to split."""

    def __init__(self, execution_options: Any) -> None:
        super().__init__([], execution_options)

    @staticmethod
    def default_ingest_options() -> ray.data.ExecutionOptions:
        """Ray's version copies a deprecated option, and then warns of it."""
        return copy.copy(ray.data.DataContext.get_current().execution_options)
