"""Makes the test's process a `TorchTrainer`'s one worker, since real ones take 30 s to start."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import ray.cloudpickle
import torch
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution import train_fn_utils


class _Worker:
    """What Ray Train's functions call. It is also the run's result."""

    metrics = None

    def get_context(self):
        ranks = dict.fromkeys(["get_world_rank", "get_local_rank", "get_node_rank"], lambda: 0)
        return SimpleNamespace(**ranks, get_world_size=lambda: 1, get_experiment_name=lambda: "run")

    def get_checkpoint(self):
        return None

    def report(self, metrics, **_):
        self.metrics = metrics

    def broadcast_from_rank_zero(self, data):
        return data


def _fit(trainer):
    ray.cloudpickle.dumps(trainer.train_loop_per_worker)  # Real workers would be sent it.
    with ExitStack() as stack:
        worker = stack.enter_context(
            mock.patch.object(train_fn_utils, "_train_fn_utils", _Worker())
        )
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
