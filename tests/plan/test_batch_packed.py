"""What the plan of `batch_packed` promises."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.plans import column, epoch_of, flat, imagine, items, leaves, order_of
from wdsray.plan.bin_packing import pack

quick = settings(max_examples=60)


def layout(order, epoch=0):
    """Each piece's id, batch, row, start and stop."""
    selection = order.whole(epoch)
    batch = np.repeat(np.arange(len(selection.sizes)), selection.sizes)
    return selection.ids, batch, *(selection.marks[name] for name in ("row", "start", "stop"))


def windowed(count, window):
    return (imagine(count).window(window) if window else imagine(count)).shuffle()


@quick
@given(
    st.integers(1, 400), st.none() | st.integers(1, 99), st.integers(16, 50), st.integers(1, 3),
    st.booleans(), st.integers(0, 2),
)  # fmt: skip
def test_every_item_comes_once_and_no_row_overflows(count, window, length, rows, split, epoch):
    length = length // 8 if split and epoch else length
    order = order_of(windowed(count, window).batch_packed("tokens", length, rows, split=split))
    ids, batch, row, start, stop = layout(order, epoch)
    reached = defaultdict(int)
    for sample, begin, end in zip(ids.tolist(), start, stop, strict=True):
        assert reached[sample] == begin <= end
        reached[sample] = end
    assert reached == dict(enumerate(column("tokens", range(count))))
    slots = batch * rows + row
    used = np.bincount(slots, stop - start)
    assert row.max() < rows and set(np.diff(slots)) <= {0, 1} and used.max() <= length
    assert (used[:-1] == length).all() if split else len(ids) == count


@pytest.mark.parametrize("window", [None, 8192])
def test_whole_documents_fill_the_rows(window):
    order = order_of(windowed(50_000, window).batch_packed("document", 2048, rows=2))
    assert column("document", range(50_000)).sum() / (order.length(0) * 2 * 2048) >= 0.998


@pytest.mark.parametrize(("low", "high", "fill"), [(1, 2049, 0.985), (500, 1100, 0.915)])
def test_lengths_that_are_hard_to_pack_do_as_well_as_with_best_fit(low, high, fill):
    rng = np.random.RandomState(0)
    lengths = rng.randint(low, high, 8000)
    used = np.bincount(pack(lengths, 2048, rng), lengths)
    assert used.max() <= 2048 and used.mean() / 2048 > fill


@pytest.mark.parametrize(("count", "most_alike"), [(200, 0.5), (5000, 0.1)])
def test_packs_differ_by_epoch_even_without_a_shuffle(count, most_alike):
    order = order_of(imagine(count).batch_packed("document", 2048))
    one, other = ({frozenset(b) for b in items(order, epoch) if len(b) > 1} for epoch in (0, 1))
    assert len(one & other) < most_alike * len(one)


@pytest.mark.parametrize(
    ("rows", "split", "window", "least"),
    [
        (1, False, None, 0.99),
        (1, False, 1000, 0.95),
        (4, False, 1000, 0.97),
        (8, True, None, 0.87),
        (1, True, None, 0.85),
        (2, True, 1000, 0.85),
    ],
)
def test_batches_taken_at_one_step_cost_about_the_same(rows, split, window, least):
    batches = windowed(20_000, window).batch_packed("document", 2048, rows, split=split)
    _, batch, _, start, stop = layout(order_of(batches))
    costs = np.bincount(batch, (stop - start) ** 2)
    steps = costs[: len(costs) // 8 * 8].reshape(-1, 8)
    assert steps.mean() / steps.max(axis=1).mean() > least


def test_split_keeps_the_stored_order_once_and_then_packs_anew():
    order = order_of(imagine(100).batch_packed("document", 2048, split=True).repeat(1))
    assert flat(items(order)) == sorted(flat(items(order)))
    assert not set(map(tuple, items(order, 1))) >= set(map(tuple, items(order)))


@pytest.mark.parametrize("split", [False, True])
def test_a_schedule_survives_packing(split):
    weights = wdsray.Schedule({0: {"a": 1, "b": 0}, 40_000: {"a": 0, "b": 1}})
    mixed = wdsray.mix({"a": imagine(9000), "b": imagine(9000)}, weights, "never").take(80_000)
    sources = leaves(flat(epoch_of(mixed.batch_packed("document", 2048, split=split))))
    early, _, _, late = np.array_split(sources, 4)
    assert early.mean() < 0.01 and late.mean() > 0.99


def test_no_sample_of_an_endless_stream_waits_long():
    order = order_of(imagine(10**9).window(256).shuffle().batch_packed("document", 2048).repeat())
    given = set(flat(items(order, 0, range(1000))))
    assert given >= set(items(order_of(imagine(10**9).window(256).shuffle()), 0, range(2500)))


def test_the_first_batch_looks_at_one_window_and_a_long_walk_at_many_at_once(monkeypatch):
    order = order_of(windowed(10**12, 1024).batch_packed("document", 2048))
    assert items(order, 0, [0]) and order.metadata.asked == 1024
    calls, values = [], order.metadata.values
    monkeypatch.setattr(
        order.metadata, "values", lambda *asked: calls.append(asked) or values(*asked)
    )
    assert items(order, 0, [10_000]) and len(calls) <= 6


def test_a_sample_longer_than_a_row_is_reported():
    order = order_of(imagine(500).batch_packed("tokens", 10))
    kept = set(flat(items(order)))
    assert order.metadata.rejected == set(np.flatnonzero(column("tokens", range(500)) > 10))
    assert kept == set(range(500)) - order.metadata.rejected


def test_lengths_must_be_whole_numbers():
    with pytest.raises(wdsray.WdsrayError, match="whole numbers"):
        epoch_of(imagine(5).batch_packed("length", 100))


@quick
@given(
    st.integers(1, 400), st.none() | st.integers(1, 99), st.integers(16, 50), st.integers(1, 3),
    st.integers(1, 9), st.floats(11, 40),
)  # fmt: skip
def test_no_row_is_over_a_limit(count, window, length, rows, images, seconds):
    limits = {"images": images, "length": seconds}
    order = order_of(windowed(count, window).batch_packed("tokens", length, rows, limits=limits))
    too_many = column("images", range(count)) > images
    ids, batch, row, *_ = layout(order)
    assert sorted(ids) == np.flatnonzero(~too_many).tolist()
    assert order.metadata.rejected == set(np.flatnonzero(too_many))
    for name, most in {"tokens": length, **limits}.items():
        assert np.bincount(batch * rows + row, column(name, ids)).max() <= most


@pytest.mark.parametrize("window", [None, 4096])
def test_rows_are_full_where_the_limit_leaves_room_and_else_reach_the_limit(window):
    def fill(name, length, images):
        limits = {"images": images}
        order = order_of(windowed(20_000, window).batch_packed("document", length, limits=limits))
        return column(name, range(20_000)).sum() / order.length(0) / limits.get(name, length)

    assert fill("document", 2048, 18) >= 0.99
    assert fill("document", 2048, 6) >= 0.98
    assert fill("images", 8192, 8) >= 0.98
