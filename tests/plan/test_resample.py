"""`resample(weights=)`."""

import math

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.resume.runs import Run
from tests.support.datasets import numbered, write_shards
from wdsray import SampleError, WdsrayError

DRAWS = 4000
ORDERS = [lambda s: s, lambda s: s.shuffle(), lambda s: s.window(4, run=2).shuffle()]


@pytest.fixture
def weighted(tmp_path):
    """Makes samples with the columns "cls", their number; "weight"; and "group"."""

    def make(weights, groups=0, **options):
        rows = numbered(len(weights))
        table = {"key": [row["__key__"] for row in rows], "weight": weights, "group": groups}
        samples = wdsray.read(write_shards(tmp_path, rows, 2), **options)
        return samples.join(pd.DataFrame(table), on="key")

    return make


def assert_chances(stream, expected):
    chances = np.array(expected) / sum(expected)
    counts = np.bincount(stream.take(DRAWS).metadata("cls")["cls"], minlength=len(expected))
    assert (abs(counts - DRAWS * chances) <= 5 * np.sqrt(DRAWS * chances * (1 - chances))).all()


@pytest.mark.parametrize("order", ORDERS)
def test_draws_are_in_proportion_also_where_windows_differ_in_weight(weighted, order):
    weights = [0, 0, 0, 1, 2.5, *[0] * 190, 40, 7, 0, 0, 0]
    assert_chances(order(weighted(weights)).resample(weights="weight"), weights)


@pytest.mark.parametrize("order", ORDERS)
def test_with_balance_weights_apply_within_each_group(weighted, order):
    weights = [1, 3, 0, 50, 0, None, *[2] * 194]
    samples = order(weighted(weights, ["a", "a", "a", "b", "unused", None, *["c"] * 194]))
    stream = samples.resample(weights="weight", balance="group", missing="drop")
    assert_chances(stream, [1 / 4, 3 / 4, 0, 1, 0, 0, *[1 / 194] * 194])


@pytest.mark.parametrize("scale", [1e-320, 5e307])
def test_only_the_ratios_count(weighted, scale):
    assert_chances(weighted([scale, 3 * scale, 3 * scale]).resample(weights="weight"), [1, 3, 3])


def test_draws_after_a_window_stay_within_a_few_of_its_windows(weighted):
    windows = weighted(list(range(1, 201))).window(20, run=5)
    place = {key: n for n, key in enumerate(windows.shuffle().metadata()["__key__"])}
    drawn = windows.resample(weights="weight").take(200).metadata()["__key__"].map(place) // 20
    assert drawn.nunique() == 10 and np.count_nonzero(np.diff(drawn)) <= 10


def test_the_first_draws_of_an_epoch_are_in_proportion_too(weighted):
    stream = weighted([1] * 20 + [3] * 20).window(2, run=2).resample(weights="weight")
    order = stream._planner.order
    firsts = [order.at(epoch, np.arange(1)).ids[0] for epoch in range(300)]
    assert np.mean(np.array(firsts) >= 20) == pytest.approx(0.75, abs=0.08)


@pytest.mark.parametrize("bad", [-1, None, math.nan, math.inf])
def test_a_bad_weight_follows_on_error(weighted, bad):
    with pytest.raises(SampleError, match=r"key 's00001', field 'weight': its weight"):
        weighted([1, bad, 3]).resample(weights="weight")[0]
    told = []
    assert_chances(
        weighted([1, bad, 3], on_error=told.append).resample(weights="weight"), [1, 0, 3]
    )
    assert [error.key for error in told] == ["s00001"]


def test_weights_that_give_no_draw_are_errors(weighted):
    with pytest.raises(WdsrayError, match="none of the 2 samples has a weight above 0"):
        weighted([0, 0]).resample(weights="weight")[0]
    with pytest.raises(WdsrayError, match=r"needs numbers.*'high'"):
        weighted(["high", "low"]).resample(weights="weight")[0]
    with pytest.raises(TypeError, match="give the name of a column"):
        weighted([1, 2]).resample(weights=[1, 2])


@pytest.mark.filterwarnings("ignore:The run goes on")
@pytest.mark.parametrize("order", ORDERS)
def test_a_run_adapts_to_weights_and_then_resumes_on_other_ranks(weighted, order):
    samples = order(weighted([0, 1] * 6))
    run = Run(samples.resample().batch(2).with_epoch(20), ranks=2)
    run.keys(3)
    batches = samples.resample(weights="weight").batch(3).with_epoch(20)
    run = Run(batches, run.state(), adapt=True, ranks=2)
    assert all(int(key[1:]) % 2 for key in run.keys(3))
    assert Run(batches, run.state(), ranks=3).batches(20) == run.batches(20)
