"""Makes the test's process a `TorchTrainer`'s one worker, since real ones take 30 s to start."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import ray.cloudpickle
import torch
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution import train_fn_utils

import wdsray


class _Worker:
    """What Ray Train's functions call. It is also the run's result."""

    metrics = None

    def __init__(self, datasets, config, world_size=1):
        self._shards, self._size = config.configure(datasets, 1, None, None)[0], world_size

    def get_dataset_shard(self, info):
        return self._shards[info.dataset_name]

    def get_context(self):
        ranks = dict.fromkeys(["get_world_rank", "get_local_rank", "get_node_rank"], lambda: 0)
        return SimpleNamespace(
            **ranks, get_world_size=lambda: self._size, get_experiment_name=lambda: "run"
        )

    def get_checkpoint(self):
        return None

    def report(self, metrics, **_):
        self.metrics = metrics

    def broadcast_from_rank_zero(self, data):
        return data


def _as_worker(*arguments):
    return mock.patch.object(train_fn_utils, "_train_fn_utils", _Worker(*arguments))


def dataset_loader(data, config=None, rank=0, world_size=1, **options):
    """What `get_loader` gives a worker whose trainer has this Dataset."""
    with _as_worker({"train": data}, config or wdsray.train.DataConfig(), world_size):
        options |= {"rank": rank, "world_size": world_size, "format": "numpy"}
        return wdsray.train.get_loader("train", **options)


def _fit(trainer):
    ray.cloudpickle.dumps(trainer.train_loop_per_worker)  # Real workers would be sent it.
    with ExitStack() as stack:
        worker = stack.enter_context(_as_worker(trainer.datasets, trainer.data_config))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        group = torch.distributed
        group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
        stack.callback(group.destroy_process_group)
        trainer.train_loop_per_worker()
    return worker


def in_this_process():
    """A context in which `fit` does so. Loaders still read on the cluster."""
    return mock.patch.object(TorchTrainer, "fit", _fit)
