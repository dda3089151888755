"""Ray and the calling process give the same batches, over random pipelines."""

import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.datasets import screen, write_shards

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


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(
    order=st.sampled_from(ORDERS),
    batching=st.sampled_from(BATCHINGS),
    place=st.sampled_from([(0, 1), (1, 2), (2, 3)]),
    tail=st.sampled_from(["pad", "drop", "uneven"]),
    epoch=st.integers(0, 5),
)
def test_a_local_loader_gives_rays_batches(cluster, samples, order, batching, place, tail, epoch):
    batches, seen = batching(order(samples)).map_batches(mixup), []
    for local in (True, False):
        with batches.loader(*place, tail, "numpy", local=local) as loader:
            loader.set_epoch(epoch)
            steps = [(b, vars(loader.info), loader.state_dict()) for _ in range(2) for b in loader]
            counts = {name: n for name, n in loader.stats().items() if name.endswith("samples")}
        seen.append((steps, counts))
    assert seen[0][0]
    np.testing.assert_equal(*seen)
