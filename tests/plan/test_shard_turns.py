"""The order of counted shards."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plans import Imagined, drift, imagine
from wdsray.pipeline.planner import fingerprint
from wdsray.plan.tree import Plan


def order_of(counts, window, run=None, seed=0):
    pipeline = imagine(sum(counts)).window(window, run=run).shuffle(seed=seed)._pipeline
    metadata = Imagined(pipeline)
    metadata.shard_counts = lambda leaf: np.array(counts)
    return Plan(pipeline.tree, metadata).order


def through_a_buffer(ids, size, rng):
    """webdataset's shuffle, with a buffer that is full from the start."""
    buffer, given_out = list(ids[:size]), []
    for sample, place in zip(ids[size:], rng.integers(size, size=len(ids)), strict=False):
        given_out.append(buffer[place])
        buffer[place] = sample
    return np.array([*given_out, *rng.permutation(buffer)])


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 150), min_size=15, max_size=50).filter(any),
    st.integers(5, 400),
    st.none() | st.integers(1, 40),
    st.integers(0, 2),
)
def test_a_pass_has_each_sample_once_and_any_part_of_it_can_be_asked_for(
    counts, window, run, epoch
):
    ids = order_of(counts, window, run).whole(epoch).ids
    assert sorted(ids) == list(range(sum(counts)))
    places = np.arange(len(ids))[::-7]
    assert (order_of(counts, window, run).at(epoch, places).ids == ids[places]).all()


def test_the_order_stays_as_saved_states_know_it():
    order = order_of([100 + shard for shard in range(40)], 512)
    assert [fingerprint(order.whole(epoch)) for epoch in (0, 1)] == [
        "a7eacc4e450e6e8a",
        "a986e9e8ecb3716c",
    ]


def test_few_shards_are_open_at_a_time_and_each_is_announced_before_its_turn():
    order = order_of([1000] * 100, 1024)
    selection = order.whole(0)
    windows = np.split(np.arange(100_000), range(1024, 100_000, 1024))
    shards = [set(selection.ids[window] // 1000) for window in windows]
    assert len(set(selection.ids[:256] // 1000)) == 1
    assert len(shards[0]) <= 3 and 16 <= max(map(len, shards)) <= 18
    known = set(shards[0])
    for window, needed in zip(windows, shards, strict=True):
        assert needed <= known
        known |= set((selection.mark("upcoming")[window] - 1) // 1000)
    assert shards[0] != set(order.at(1, windows[0]).ids // 1000)


@pytest.mark.parametrize(("each", "window"), [(2000, 500), (1000, 1000), (250, 2048)])
def test_sorted_shards_drift_less_than_with_a_shard_shuffle_and_a_buffer(each, window):
    rng, total = np.random.default_rng(0), 96 * each
    ours = order_of([each] * 96, window).whole(0).ids
    theirs = through_a_buffer(
        rng.permutation(np.arange(total).reshape(96, -1)).ravel(), window, rng
    )
    unrelated = rng.normal(size=96)
    for value in (lambda ids: ids // 300, lambda ids: unrelated[ids // each]):
        drifts = [drift(np.split(ids, total // 64), value) for ids in (ours, theirs)]
        assert drifts[0] < drifts[1]
