"""Weights that change along a mix, shares of a column's sum, and lists as arguments."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.plans import column, epoch_of, flat, imagine, items, leaves, order_of, steps_of
from wdsray.plan.ranks import Position, RankSpec
from wdsray.plan.schedule import Schedule

quick = settings(max_examples=20)
ENDING = ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


@st.composite
def schedules(draw, sources, farthest):
    row = st.lists(st.sampled_from([0, 1, 2, 7]), min_size=sources, max_size=sources).filter(any)
    later = draw(st.dictionaries(st.integers(1, farthest), row, max_size=3))
    return Schedule({0: draw(row), **later}, ramp=draw(st.booleans()))


def due(schedule, count):
    """Each source's share of each position."""
    points, rows = list(schedule.weights), np.array(list(schedule.weights.values()), float)
    rows /= rows.sum(axis=1, keepdims=True)
    if not schedule.ramp:
        return rows[np.searchsorted(points, np.arange(count), side="right") - 1].T
    return np.array([np.interp(np.arange(count) + 0.5, points, row) for row in rows.T])


@quick
@given(st.integers(2, 6).flatmap(lambda sources: schedules(sources, 20_000)))
def test_shares_follow_the_schedule_over_every_stretch(schedule):
    sources = [imagine(50_000) for _ in schedule.weights[0]]
    found = leaves(epoch_of(wdsray.mix(sources, schedule, "never").take(22_000)))
    for leaf, shares in enumerate(due(schedule, len(found))):
        off = np.cumsum(np.append(0, (found == leaf) - shares))
        assert np.abs(off[1000:] - off[:-1000]).max() <= 4
        assert not (found == leaf)[shares == 0].any()


@quick
@given(schedules(3, 90), st.sampled_from(ENDING), st.sampled_from([None, [0.5, None, 2]]))
def test_epochs_go_on_in_each_source_and_any_item_is_found_directly(schedule, stop, caps):
    sizes = [7, 12, 5]
    chain = wdsray.mix([imagine(size).shuffle() for size in sizes], schedule, stop, caps)
    order = order_of(chain)
    epochs = [items(order, epoch) for epoch in range(8)]
    stream = np.array(flat(epochs))
    for leaf, size in enumerate(sizes):
        rows = column("row", stream[leaves(stream) == leaf])
        assert all(len(set(one)) == len(one) for one in np.split(rows, range(size, 999, size)))
        assert order.passes_at(7, len(epochs[7]))[leaf] == pytest.approx(len(rows) / size)
    assert items(order_of(chain), 7, np.arange(len(epochs[7]))[::-1]) == epochs[7][::-1]

    whole = epoch_of(chain.batch(2), 3)
    for rank in range(3):
        steps = steps_of(order_of(chain.batch(2)), RankSpec(rank, 3, "uneven"), Position(3, 1, 1))
        assert [batch for batch, *_ in steps] == whole[1 + rank :: 3]


@pytest.mark.parametrize("ramp", [False, True])
def test_positions_count_across_epochs(ramp):
    schedule = Schedule({0: [1, 0], 250: [1, 0], 1000: [0, 1]}, ramp)
    order = order_of(wdsray.mix([imagine(100), imagine(100)], schedule))
    found = leaves(flat(items(order, epoch) for epoch in range(12)))[:1100]
    assert not found[:250].any()
    assert found[1000:].tolist() == [1] * 100
    assert found[250:1000].sum() == pytest.approx(375 if ramp else 0, abs=4)


def test_a_ramp_over_a_trillion_samples_is_found_by_arithmetic():
    schedule = Schedule({0: [1, 0], 10**12: [0, 1]}, ramp=True)
    order = order_of(wdsray.mix([imagine(999), imagine(999)], schedule, "never"))
    found = leaves(items(order, 0, 3 * 10**11 + np.arange(1000)))
    assert found.sum() == pytest.approx(300, abs=2)


def test_an_endless_mix_that_runs_dry_says_where():
    chain = wdsray.mix(
        [imagine(5), imagine(5)], Schedule({0: [1, 0], 9: [1, 1]}), "never", [1, None]
    )
    with pytest.raises(wdsray.WdsrayError, match="at position 5, every source that has a weight"):
        epoch_of(chain.take(3))


@pytest.mark.parametrize("weights", [[3, 1], Schedule({0: [1, 0], 10: [3, 1]}, ramp=True)])
@pytest.mark.parametrize("batched", [False, True])
def test_weigh_by_shares_out_the_sum_of_a_column(weights, batched):
    sources = [imagine(40).shuffle(), imagine(4000).shuffle().where("group", [1, 2])]
    sources = [source.batch(2 + n) for n, source in enumerate(sources)] if batched else sources
    found = epoch_of(wdsray.mix(sources, weights, "never", weigh_by="row").take(100_000))
    found = flat(found) if batched else found
    sums = np.bincount(leaves(found), column("row", found))
    assert sums[0] / sums.sum() == pytest.approx(0.75, abs=0.01)


def test_weigh_by_needs_amounts():
    with pytest.raises(wdsray.WdsrayError, match="needs numbers, but source '0' holds"):
        epoch_of(wdsray.mix([imagine(9)], weigh_by="rare"))
    with pytest.raises(wdsray.WdsrayError, match="0 throughout source '0'"):
        epoch_of(wdsray.mix([imagine(9)], weigh_by="shard"))


def test_lists_are_dicts_named_by_number():
    a, b = imagine(6), imagine(9)
    listed = wdsray.mix([a, b], np.array([0.25, 0.75]), max_passes=[None, 2])
    named = wdsray.mix({"0": a, "1": b}, {"0": 0.25, "1": 0.75}, max_passes={"1": 2})
    assert (repr(listed), epoch_of(listed)) == (repr(named), epoch_of(named))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda: [1, 2, 3], "3 entries for 2 sources"),
        (lambda: Schedule({5: [1, 1]}), "at position 0 too"),
        (lambda: Schedule({0: [1, 1], 0.5: [1, 2]}), "give a whole number"),
        (lambda: Schedule({0: [1, 1], 2000: [0, 0]}), "weights at 2,000 are all 0"),
        (lambda: Schedule({0: [1, 1], 7: {"0": 1}}), "weights at 7 lacks '1'"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wdsray.mix([imagine(1), imagine(1)], weights())
