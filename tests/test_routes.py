"""Every route gives the same batches, bit for bit, and they are those of the last release."""

import json
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wdsray
from tests.support import released
from tests.support.datasets import screen, write_shards
from tests.support.trainers import dataset_loader
from wdsray.workers.ray_core import session

ORDERS = [
    lambda s: s,
    lambda s: s.shuffle(seed=1),
    lambda s: s.window(24).shuffle(),
    lambda s: s.where("cls", [0, 2]).repeat(2),
    lambda s: s.resample().take(50),
    lambda s: wdsray.mix(s.split({"a": 1, "b": 1}), {"a": 2, "b": 1}, "all_exhausted"),
]
BATCHINGS = [
    lambda s: s.batch(7),
    lambda s: s.batch(2),
    lambda s: s.batch_by("json.experiment", 5),
    lambda s: s.batch_by_length("png.nbytes", 2000),
]


def on_workers(batches, *place, local=False):
    return batches.loader(*place, format="numpy", local=local)


def in_pool(batches, *place):
    with mock.patch.object(session, "is_running", lambda: False):
        return on_workers(batches, *place)


def through_dataset(rows, batches, rank, world_size, tail):
    return dataset_loader(batches.to_ray(rows=rows), None, rank, world_size, tail=tail)


ROUTES = {
    "calling thread": partial(on_workers, local=True),
    "pool": in_pool,
    "tasks": on_workers,
    "rows of batches": partial(through_dataset, "batches"),
    "rows of samples": partial(through_dataset, "samples"),
}


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, sample):
        if sample["json"]["well"] == 1:
            raise ValueError("a bad well")
        return {**sample, "noise": np.array([self.rng.random(), random.random()])}


def mixup(batch):
    return {**batch, "mixed": batch["png"][np.random.permutation(len(batch["png"]))]}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    wells = wdsray.read(
        write_shards(tmp_path_factory.mktemp("wells"), screen(), 3), on_error="skip"
    )
    wells = wells.decode(image=wdsray.image.RandomResizedCrop(4, flip=True))
    return wells.map(Jitter()).filter(lambda sample: random.random() < 0.8)


@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(
    order=st.sampled_from(ORDERS),
    batching=st.sampled_from(BATCHINGS),
    place=st.sampled_from([(0, 1), (1, 2), (2, 3)]),
    tail=st.sampled_from(["pad", "drop", "uneven"]),
    epoch=st.integers(0, 5),
)
def test_random_pipelines_on_every_route(cluster, samples, order, batching, place, tail, epoch):
    batches, seen = batching(order(samples)).map_batches(mixup), []
    for route in ROUTES.values():
        with route(batches, *place, tail) as loader:
            loader.set_epoch(epoch)
            steps = [(b, vars(loader.info), loader.state_dict()) for _ in range(2) for b in loader]
            counts = {name: n for name, n in loader.stats().items() if name.endswith("samples")}
        seen.append((released.digest([batch for batch, *_ in steps]), steps, counts))
    assert seen[0][1]
    np.testing.assert_equal(seen[1:], seen[:-1])


def test_deep_tensors_of_several_sizes_arrive_on_every_route(cluster, tmp_path):
    images = [np.full((4 + n, 5), 40_000 + n, np.uint16) for n in range(2)]
    wdsray.write([{"png": image} for image in images], tmp_path)
    batches = wdsray.read(tmp_path).decode(image="tensor").batch(2)
    for route in ROUTES.values():
        with route(batches, 0, 1, "pad") as loader:
            [batch] = loader
        np.testing.assert_equal([np.asarray(one)[0] for one in batch["png"]], images)


PINNED, PIPELINES = json.loads(released.PINNED.read_text()), released.pipelines()
TUPLES = {"lengths"}


def pinned_part(loader):
    steps = []
    with loader:
        for batch in (batch for _ in range(2) for batch in loader):
            info = loader.info
            steps.append([batch, info.epoch, info.step, info.keys, info.padding, info.passes])
    return released.digest(steps)


@pytest.mark.parametrize("name", PIPELINES)
def test_released_batches_in_this_machines_pool(name):
    assert pinned_part(in_pool(PIPELINES[name], 1, 2, "pad")) == PINNED[name]["batches"]


@pytest.mark.parametrize("name", PIPELINES)
def test_released_batches_on_ray(name, cluster):
    routes = ["tasks", "rows of batches", *([] if name in TUPLES else ["rows of samples"])]
    found = {route: pinned_part(ROUTES[route](PIPELINES[name], 1, 2, "pad")) for route in routes}
    assert found == dict.fromkeys(routes, PINNED[name]["batches"])
