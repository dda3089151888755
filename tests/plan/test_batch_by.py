"""What `batch_by` promises with quotas, several groups, and even or consecutive pieces."""

import tracemalloc
from collections import Counter
from itertools import groupby

import numpy as np
import pytest

from tests.support.plans import column, counted, epoch_of, flat, imagine, items, order_of


def group_of(batch):
    [group] = set(column("group", batch))
    return group


@pytest.mark.parametrize("even", [False, True])
def test_every_piece_has_its_own_groups_quota_in_turn(even):
    batches = imagine(1000).shuffle().batch_by("group", 16, quota=("rare", {True: 4}), even=even)
    given = epoch_of(batches)
    assert {column("rare", batch).sum() for batch in given} == {4}
    assert max(map(len, given)) == 16
    turns = Counter(flat(given))
    assert {count for sample, count in turns.items() if sample % 10} == {1} and len(turns) == 1000
    for group in {group_of(batch) for batch in given}:
        own = [turns[sample] for sample in range(0, 1000, 10) if group_of([sample]) == group]
        assert max(own) - min(own) <= 1
    order = order_of(batches)
    assert sorted(flat(counted(order))) == list(range(1000))
    assert order.passes_at(0, len(given)) == pytest.approx([1])


def test_a_surplus_of_quota_samples_makes_more_pieces_unless_short_ones_are_dropped():
    options = {"column": "group", "size": 16, "quota": ("third", {0: 2, 1: 3})}
    given = epoch_of(imagine(700).shuffle().batch_by(**options))
    assert set(flat(given)) == set(range(700))
    full = epoch_of(imagine(700).shuffle().batch_by(**options, drop_last=True))
    assert {tuple(np.bincount(column("third", batch))) for batch in full} == {(2, 3, 11)}
    assert {tuple(np.bincount(column("third", batch))) for batch in given} <= {(2, 3, 1), (2, 3, 2)}


def test_a_group_without_quota_samples_is_reported():
    order = order_of(imagine(20).batch_by("pair", 3, quota=("rare", {True: 2})))
    assert items(order) == [[1, 0, 0], [11, 10, 10]]
    assert order.metadata.rejected == set(range(20)) - {0, 1, 10, 11}


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("drop_last", [False, True])
def test_p_groups_of_k_samples(window, drop_last):
    samples = imagine(1003).window(window) if window else imagine(1003)
    order = order_of(samples.shuffle().batch_by(["group", "third"], 4, drop_last, groups=3))
    given = items(order)
    names = [(column("group", b) * 3 + column("third", b)).reshape(-1, 4) for b in given]
    assert all((rows == rows[:, :1]).all() and len(set(rows[:, 0])) == len(rows) for rows in names)
    assert sum(len(rows) != 3 for rows in names) <= (0 if drop_last else 3)
    assert len({frozenset(rows[:, 0]) for rows in names}) > len(given) / 2
    once = flat(counted(order))
    assert len(set(once)) == len(once) >= (950 if drop_last else 1003)
    assert len(flat(given)) - len(once) <= (0 if drop_last else 12 * 3)


def test_a_group_that_outweighs_the_others_does_not_pile_up_between_windows():
    order = order_of(imagine(20_000).window(100).shuffle().batch_by("rare", 2, groups=2))
    assert sorted(flat(counted(order))) == list(range(20_000))
    assert order.metadata.asked < 10 * 20_000


def test_even_pieces_differ_by_one_at_most():
    given = epoch_of(imagine(1000).shuffle().batch_by("group", 64, even=True))
    assert len(given) == len(plain := epoch_of(imagine(1000).batch_by("group", 64)))
    assert min(map(len, plain)) < 32
    for group in {group_of(batch) for batch in given}:
        assert np.ptp([len(batch) for batch in given if group_of(batch) == group]) <= 1


@pytest.mark.parametrize("make", [lambda s: s, lambda s: s.shuffle()])
def test_a_groups_pieces_come_in_a_row_on_every_pass(make):
    order = order_of(make(imagine(200)).batch_by("group", 8, together=True).repeat(1))
    runs = [tuple(g for g, _ in groupby(items(order, epoch), group_of)) for epoch in range(6)]
    assert {len(run) for run in runs} == {4} and len(set(runs)) > 1


def test_what_is_undelivered_is_what_the_parent_gave_less_the_batches_so_far():
    samples = imagine(300).window(8).shuffle()
    order, stream = order_of(samples.batch_by(["group", "third"], 5)), epoch_of(samples)
    given = items(order)
    for count in (len(given), 1, 20):
        drawn, rest = order.consumed(0, count)
        assert sorted([*flat(given[:count]), *rest.ids]) == sorted(stream[:drawn])


def test_groups_that_never_fill_a_piece_cost_linear_time_and_memory():
    costs = []
    for count in (10_000, 40_000):
        order = order_of(imagine(count).window(256).shuffle().batch_by("pair", 4))
        tracemalloc.start()
        assert order.length(0) == count // 2
        costs.append([order.metadata.asked, tracemalloc.get_traced_memory()[1]])
        tracemalloc.stop()
    assert (np.divide(costs[1], costs[0]) < 4.5).all()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s: s.batch_by("group", quota=("rare", {True: 1})), "needs size="),
        (lambda s: s.batch_by("group", groups=2), "needs size="),
        (lambda s: s.batch_by("group", 4, quota={"negcon": 1}), "a column and counts"),
        (lambda s: s.batch_by("group", 4, quota=("rare", {True: 4})), "no room"),
        (lambda s: s.batch_by("group", 4, quota=("rare", {True: 0.5})), "whole number"),
        (lambda s: s.batch_by("group", 4, quota=("group", {1: 1})), "another column"),
        (lambda s: s.batch_by("group", 4, True, even=True), "omit drop_last"),
        (lambda s: s.resample().batch_by("group", 4, together=True), "endless"),
    ],
)
def test_what_cannot_work_is_refused_when_written(write, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write(imagine(20))
