"""`unique`, and columns that are made from whole columns."""

import json
import math
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wdsray
from tests.resume.runs import Run
from tests.support.datasets import write_shards
from wdsray import SampleError, WdsrayError
from wdsray.common import arrow
from wdsray.plan import unique

BIG = 2**62


@pytest.fixture
def source(tmp_path):
    """Makes samples with a `json.NAME` for each list of values. Bytes stand for a damaged file."""

    def make(name, on_error="raise", **columns):
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        files = (b"{" if row["x"] == b"" else json.dumps(row).encode() for row in rows)
        samples = [{"__key__": f"{name}{n}", "json": file} for n, file in enumerate(files)]
        return wdsray.read(write_shards(tmp_path / name, samples, 2), on_error=on_error)

    return make


def keys(samples):
    return sorted(samples.metadata()["__key__"])


def mixed(**sources):
    return wdsray.mix(sources, stop="all_exhausted_without_replacement")


def by_key(samples, column):
    return dict(samples.metadata(column)[["__key__", column]].to_numpy())


class Listed:
    """Each answer has the type that its own values suggest, as each shard's has."""

    def __init__(self, **columns):
        self.columns = columns

    def values(self, column, ids):
        return arrow.from_python([self.columns[column][n] for n in ids])

    def unreadable(self, column, ids):
        return np.zeros(len(ids), bool)


VALUES = [None, math.nan, 0, -0.0, 7, 7.0, 7.5, "7", "", "é", True, BIG, BIG + 1, [7], {"a": 7}]
SCORES = [None, math.nan, -math.inf, -1, 0, 0.5, math.inf]


@given(st.lists(st.tuples(*map(st.sampled_from, (VALUES, [0, 7, None], SCORES))), min_size=1))
def test_the_first_with_the_largest_score_stays_whatever_the_types(rows):
    def identity(n):
        x, y, _ = rows[n]
        return n if None in (x, y) or x != x else (x is True, x, y)

    def rank(n):
        score = rows[n][2]
        return (0, 0, -n) if score is None or score != score else (1, score, -n)

    places, (x, y, scores) = range(len(rows)), zip(*rows, strict=True)
    winners = {max((m for m in places if identity(m) == identity(n)), key=rank) for n in places}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unique, "_BLOCK", 3)
        step = unique.UniqueStep(("x", "y"), "score")
        kept = step.keep(Listed(x=x, y=y, score=scores), np.array(places))
    assert set(np.flatnonzero(kept)) == winners


def test_values_whose_hashes_begin_alike_stay_apart(source, monkeypatch):
    whole = unique.xxh3_128_digest
    monkeypatch.setattr(unique, "xxh3_128_digest", lambda *given: bytes(8) + whole(*given)[8:])
    assert keys(source("a", x=list("pqpqrp")).unique("json.x")) == ["a0", "a1", "a4"]


@pytest.mark.parametrize(
    "before", [lambda s: s.shuffle(), lambda s: s.window(4, run=2).shuffle(), lambda s: s.repeat(1)]
)
def test_every_pass_keeps_the_same_samples(source, before):
    batches = before(source("a", x=[3, 1, 3, None, 1, None, 2, 2])).unique("json.x").batch(2)
    for epoch in range(3):
        assert sorted(batches.plan(epoch)["__key__"]) == ["a0", "a1", "a3", "a5", "a6"]


def test_unique_cannot_follow_a_step_that_gives_other_samples_in_each_epoch(source):
    samples = source("a", x=[1, 1, 2, 3])
    with pytest.raises(ValueError, match=r"put it before take\(\)"):
        samples.shuffle().take(3).unique("json.x")
    assert keys(samples.take(3).unique("json.x")) == ["a0", "a2"]


@pytest.mark.parametrize(
    "scores",
    [
        np.array([1, 2, np.nan], np.float16),
        [BIG, BIG + 1, None],
        [False, True, None],
        pd.to_datetime([BIG, BIG + 1, None]),
    ],
)
def test_best_is_compared_exactly(source, scores):
    table = pa.table({"key": ["a0", "a1", "a2"], "score": pa.array(scores)})
    assert keys(source("a", x=[0] * 3).join(table, "key").unique("json.x", "score")) == ["a1"]


def test_best_must_hold_numbers(source):
    with pytest.raises(WdsrayError, match=r"needs numbers.*'10', '9'"):
        len(source("a", x=[0, 0], y=["10", "9"]).unique("json.x", best="json.y"))


def test_sources_of_a_mix_are_compared_and_shares_count_what_stays(source):
    a, b = source("a", x=[1, 2, 3, 3], y=[5, 1, 1, 2]), source("b", x=[1, 2, 4.5], y=[5, 2, 0])
    assert keys(mixed(a=a, b=b).shuffle().unique("json.x")) == ["a0", "a1", "a2", "b2"]
    best = pickle.loads(pickle.dumps(mixed(b=b, a=a).unique("json.x", best="json.y")))
    assert keys(best) == keys(best.with_column("n", len)) == ["a3", "b0", "b1", "b2"]
    assert keys(mixed(a=a.where("json.y", 1), b=b).unique("json.x")) == ["a1", "a2", "b0", "b2"]
    turns = wdsray.mix({"a": a, "b": b}, stop="never").unique("json.x").take(12)
    assert Counter(keys(turns)) == {"a0": 2, "a1": 2, "a2": 2, "b2": 6}


def test_a_computed_column_has_values_for_what_unique_kept_of_a_sources_first_samples(source):
    first = source("a", x=[1, 1, 1], y=[1, 2, 3]).take(2).unique("json.x", best="json.y")
    assert by_key(mixed(a=first).with_column("n", lambda sample: 7), "n") == {"a1": 7}


@pytest.mark.parametrize(
    "step", [lambda s: s.unique("json.x"), lambda s: s.with_column("y", np.sqrt, "json.x")]
)
def test_a_sample_whose_column_is_damaged_follows_on_error(source, step):
    with pytest.raises(SampleError, match="a1"):
        len(step(source("a", x=[1, b"", 2])))
    loader = step(source("b", "skip", x=[1, b"", 2])).batch(4).loader(local=True)
    assert [batch["__key__"] for batch in loader] == [["b0", "b2"]]
    assert loader.stats()["skipped_samples"] == 1


def test_a_run_goes_on_when_a_source_with_duplicates_joins(source):
    a, b = source("a", x=[*range(8), 0, 1]).shuffle(), source("b", x=[7, 8, 9, 0])
    run = Run(mixed(a=a).unique("json.x").batch(2), ranks=2)
    seen = run.keys(1)
    with pytest.warns(UserWarning, match="source 'b' is new"):
        run = Run(mixed(a=a, b=b).unique("json.x").batch(3), run.state(), adapt=True)
    assert sorted(seen + run.rest_of_epoch()) == [*(f"a{n}" for n in range(8)), "b1", "b2"]


@pytest.mark.filterwarnings("ignore:mix. source")
def test_a_function_of_columns_sees_all_sources_and_only_the_samples_that_are_kept(source):
    a, b = source("a", x=[1, 2, 90], y=[1, 1, 0]).where("json.y", 1), source("b", x=[3, 6])
    shares = mixed(a=a, b=b).shuffle().with_column("share", lambda x: x / x.sum(), ["json.x"])
    assert by_key(shares, "share") == {"a0": 1 / 12, "a1": 2 / 12, "b0": 3 / 12, "b1": 6 / 12}
    assert shares.get("b1")["share"] == 0.5
    outer = mixed(c=source("c", x=[0, 0]), inner=shares).where("share", lambda share: share > 0.2)
    assert keys(outer) == ["b0", "b1"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.where(x > 1, "high", "low"), ["low", "high", "high"]),
        (lambda x: pd.Series(x).map({1: "one", 3: "three"}), ["one", None, "three"]),
        (lambda x: pd.cut(x, [1, 2, 3], labels=["two", "three"]), [None, "two", "three"]),
        (lambda x: pd.array([BIG + 1, None, 1], "Int64"), [BIG + 1, None, 1]),
        (lambda x: np.ma.masked_equal(x, 2), [1, None, 3]),
        (lambda x: pa.array(["a", None, "c"]), ["a", None, "c"]),
        (lambda x: [n if n > 1 else [n] for n in x], [[1], 2, 3]),
        (lambda x: np.stack([x, -x], axis=1), [[1, -1], [2, -2], [3, -3]]),
        (lambda x: (x / 2).astype(np.float16), [0.5, 1.0, 1.5]),
        (lambda x: x == 2, [False, True, False]),
    ],
)
def test_a_function_of_columns_may_return_any_kind_of_array(source, function, expected):
    samples = source("a", x=[1, 2, 3]).with_column("y", function, "json.x")
    assert repr([np.asarray(samples[n]["y"]).tolist() for n in range(3)]) == repr(expected)


@pytest.mark.parametrize(
    ("function", "column", "message"),
    [
        (np.sum, "json.x", "must return 3 values, but it returned np.int64"),
        (np.diff, "json.x", "must return 3 values, but it returned 2"),
        (lambda x: x if x > 1 else 0, "json.x", "each whole column"),
        (lambda x: x.upper(), "json.X", "did you mean 'json.x'"),
    ],
)
def test_a_mistake_in_a_function_of_columns_is_named(source, function, column, message):
    with pytest.raises((WdsrayError, ValueError), match=message):
        len(source("a", x=[1, 2, 3]).with_column("y", function, [column]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_samples_give_no_values(source):
    none = source("a", x=[1, 2]).take(0)
    for samples in (none, mixed(a=none, b=none)):
        assert keys(samples.with_column("y", np.sqrt, "json.x").unique("y", best="json.x")) == []


def test_a_function_of_columns_draws_alike_on_every_rank(source):
    rng = np.random.default_rng()

    def noise(x):
        return np.random.rand(len(x)) + rng.random(len(x))

    samples, state = source("a", x=[1, 2, 3]), rng.bit_generator.state
    first = by_key(samples.with_column("noise", noise, "json.x"), "noise")
    assert rng.bit_generator.state == state
    np.random.rand(), rng.random()
    assert by_key(samples.with_column("noise", noise, "json.x"), "noise") == first


def test_a_cached_column_follows_the_column_that_it_was_computed_from(source):
    samples = source("a", x=range(40))
    for last in (BIG, BIG + 1):
        made = samples.with_column("y", lambda x, last=last: np.append(x[1:], last), "json.x")
        assert by_key(made.with_column("z", lambda sample: sample["y"]), "z")["a39"] == last
