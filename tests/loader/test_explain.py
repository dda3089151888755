"""`explain` names the limit and what to change. Time passes only when a test says so."""

import time

import pytest

import wdsray
from tests.support.datasets import numbered, write_shards
from wdsray.loader.explain import explanation


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize(
    ("training", "limit"), [(0, "CPU time, mostly in map(slow)"), (100, "your model")]
)
def test_a_loader_tells_its_steps_from_the_model(tmp_path, monkeypatch, training, limit):
    def slow(sample):
        time.perf_counter.now += 1
        return sample

    samples = wdsray.read(write_shards(tmp_path, numbered(4), 1))
    loader = samples.decode().map(slow).batch(1).loader(format="numpy", local=True)
    assert "Too few" in loader.explain()
    monkeypatch.setattr(time, "perf_counter", clock := Clock())
    for _ in loader:
        clock.now += training
    assert f"The limit is {limit}." in loader.explain()
    assert "1000.000 ms 100%  map(slow)" in loader.explain()


@pytest.mark.parametrize(
    ("fetching", "decoding", "advice"),
    [
        (30, 10, "The limit is storage."),
        (1, 39, "About 20 CPUs would keep up; this rank has 4."),
        (1, 3, "its 4 CPUs were busy for 10% of the time"),
    ],
)
def test_the_advice_for_a_rank_that_waits_for_ray(fetching, decoding, advice):
    waiting = {"seconds": 11, "wait_seconds": 9, "first_wait_seconds": 1}
    reading = {"fetch_seconds": fetching, "step_seconds": {"decode()": decoding}}
    assert advice in explanation({"batches": 10, "samples": 100, **waiting, **reading}, cpus=4)
