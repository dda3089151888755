"""Batches, random draws, pixels, states and written shards are those that a release gave."""

import json

import pytest

from tests.support import released

PINNED = json.loads(released.PINNED.read_text())
PIPELINES, WRITES = released.pipelines(), released.writes()


def lasting(result):
    """The batches, and the parts of the state that every version has written alike."""
    parts = ("epoch", "step", "batch", "shards", "order")
    return result["batches"], {part: result["state"][part] for part in parts}


@pytest.mark.parametrize("name", PIPELINES)
def test_batches_and_states(name):
    result = released.loaded(PIPELINES[name], local=True)
    assert lasting(result) == lasting(PINNED[name])
    loader = PIPELINES[name].loader(1, 2, local=True)
    assert loader.load_state_dict(PINNED[name]["state"]) == []
    assert loader.state_dict() == result["state"]


def test_iterating_samples(workers):
    samples = released.iterated()
    assert released.digest(list(samples)) == PINNED["iterated"]
    assert released.digest([samples[i] for i in range(len(samples))]) == PINNED["iterated"]


@pytest.mark.parametrize("name", WRITES)
def test_shards_and_finishing_the_job_that_a_release_began(name, tmp_path, workers):
    shards = {file: digest for file, digest in PINNED[name].items() if file.endswith(".tar")}
    assert released.written(WRITES[name], tmp_path) == shards
    [job_file] = PINNED[name].keys() - shards.keys()
    (tmp_path / job_file).write_text(PINNED[name][job_file])
    (tmp_path / max(shards)).unlink()
    assert released.written(WRITES[name], tmp_path) == shards
