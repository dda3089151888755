"""Turns in a mix whose sources drop out."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsray.plan.cycle import Cycle
from wdsray.plan.schedule import Shares
from wdsray.plan.turns import Turns


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 300)), min_size=1, max_size=12),
    st.integers(1, 4000),
)
def test_jumping_to_where_a_source_runs_out_agrees_with_taking_every_turn(sources, most):
    weights, caps = zip(*sources, strict=True)
    caps = np.array(caps)
    slots, turns = Cycle(weights).until(caps, most)
    series, before = Cycle(weights).at(np.arange(most))
    assert slots == min([most, *(np.flatnonzero(before + 1 == caps[series]) + 1)])
    assert turns.tolist() == np.bincount(series[:slots], minlength=len(caps)).tolist()


CAPS = [50 + n * n * 7 % 201 for n in range(12)]
EQUAL, ROOTS = (1.0,) * 12, tuple(cap**0.5 for cap in CAPS)


@pytest.mark.parametrize(
    ("shares", "checksum"),
    [
        (Shares((0,), (EQUAL,)), 2730502824),
        (Shares((0,), (ROOTS,)), 4249612411),
        (Shares((0, 1500), (EQUAL, ROOTS), ramp=True), 2063287336),
    ],
)
def test_the_turns_are_those_of_the_last_release(shares, checksum):
    turns = Turns(shares, np.ones(12), CAPS, 0)
    sources, _ = turns.at(np.arange(turns.end))
    assert zlib.crc32(bytes(sources.tolist())) == checksum


def test_planning_takes_few_turns_one_by_one(monkeypatch):
    steps, series = [], Cycle._series

    def counted(*arguments):
        return (steps.append(source) or source for source in series(*arguments))

    monkeypatch.setattr(Cycle, "_series", counted)
    caps = [10**6 + n * n * 7919 % 10**6 for n in range(100)]
    turns = Turns(Shares((0,), (tuple(cap**0.5 for cap in caps),)), np.ones(100), caps, 0)
    ends = [turns.slots_for(source, cap) for source, cap in enumerate(caps)]
    assert turns.end == max(ends) == sum(caps) and len(steps) < 100 * 100
