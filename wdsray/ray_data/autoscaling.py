"""Keeps Ray Data from launching GPU nodes, or keeping them, on a cluster that autoscales."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ray
import ray.data

from wdsray.common.walk import values_in
from wdsray.reader.resources import Readers
from wdsray.workers.ray_core import capacity, session
from wdsray.workers.ray_core.tasks import value_of

_ON_THE_HEAD = {"node:__internal_head__": 0.001}


def confine(data: ray.data.Dataset, readers: Readers) -> None:
    """Make the Dataset ask the autoscaler only for nodes that `readers` allows.

    Ray Data's requests carry the labels of the context, and not those of an operator. These bind
    every operator too, so a Dataset is left alone if one of them needs other nodes.
    """
    options, labels = data.context.execution_options, readers.labels()
    if options.label_selector or not labels or not capacity.autoscales():
        return
    if not any(_needs_other_nodes(value, labels) for value in values_in(data)):
        options.label_selector = labels


def _needs_other_nodes(value: Any, labels: Mapping[str, str]) -> bool:
    """Whether this is an operator's options for Ray, and they choose its nodes."""
    if type(value) is not dict:
        return False
    special = any(map(value.get, ("num_gpus", "accelerator_type", "resources")))
    return special or (value.get("label_selector") or labels) != labels


def start_shared_actors() -> None:
    """Put the actors that all Datasets share on the head, which is never released anyway.

    They collect statistics and the places of other actors. Ray Data starts each on the node of the
    first process that needs it, and it outlives that job. A node with an actor is never idle.
    """
    _start_once(session.current())


@lru_cache(1)
def _start_once(connection: object) -> None:
    if capacity.autoscales():
        starter = ray.remote(_Starter).options(
            name="ray-data-starter",
            namespace="wdsray",
            get_if_exists=True,
            lifetime="detached",  # So that this happens once for a cluster.
            num_cpus=0,
            resources=_ON_THE_HEAD,
            scheduling_strategy="DEFAULT",
        )
        value_of(starter.remote().start.remote())


class _Starter:
    """Runs a Dataset of one row, which needs all of those actors."""

    started = False

    def start(self) -> None:
        if self.started:
            return
        ray.data.DataContext.get_current().enable_progress_bars = False
        place = {"num_cpus": 0, "label_selector": session.this_node()}
        one = ray.data.ActorPoolStrategy(size=1)
        ray.data.from_items([0]).map_batches(_Identity, compute=one, **place).materialize()
        self.started = True


class _Identity:
    def __call__(self, batch: Any) -> Any:
        return batch
