"""Batches, random draws, pixels, states and written shards are those that a release gave."""

import json

import pytest

from tests.support import released

PINNED = json.loads(released.PINNED.read_text())
PIPELINES, WRITES = released.pipelines(), released.writes()


@pytest.mark.parametrize("name", PIPELINES)
def test_batches_and_states(name):
    assert released.loaded(PIPELINES[name], local=True) == PINNED[name]


@pytest.mark.parametrize("name", ["shuffle", "sampler", "mix of batches", "random crops"])
def test_batches_and_states_on_ray(name, cluster):
    assert released.loaded(PIPELINES[name]) == PINNED[name]


def test_iterating_samples(cluster):
    samples = released.iterated()
    assert released.digest(list(samples)) == PINNED["iterated"]
    assert released.digest([samples[i] for i in range(len(samples))]) == PINNED["iterated"]


@pytest.mark.parametrize("name", WRITES)
def test_shards_and_the_job_that_would_resume_them(name, tmp_path, cluster):
    assert released.written(WRITES[name], tmp_path) == PINNED[name]
