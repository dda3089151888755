"""Batches, random draws, pixels, states and written shards are those that a release gave."""

import json

import pytest

from tests.support import released

PINNED = json.loads(released.PINNED.read_text())
PIPELINES, WRITES = released.pipelines(), released.writes()

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("name", PIPELINES)
def test_batches_and_states(name):
    assert released.loaded(PIPELINES[name]) == PINNED[name]


def test_iterating_samples():
    assert released.digest(list(released.iterated())) == PINNED["iterated"]


@pytest.mark.parametrize("name", WRITES)
def test_shards_and_the_job_that_would_resume_them(name, tmp_path):
    assert released.written(WRITES[name], tmp_path) == PINNED[name]
