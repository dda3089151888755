"""Shares, stop rules and passes of a mix."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.plans import column, epoch_of, imagine, items, leaves, order_of


def mix(a=3, b=10, **options):
    return wdsray.mix({"a": imagine(a), "b": imagine(b)}, **options)


def turns(chain, epoch=0):
    return "".join("abc"[leaf] for leaf in leaves(epoch_of(chain, epoch)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ababa"),
        ({"stop": "all_exhausted"}, "ab" * 10),
        ({"stop": "all_exhausted_without_replacement"}, "ababab" + "b" * 7),
        ({"max_passes": {"a": 2, "b": 0.3}}, "ababab" + "aaa"),
        ({"max_passes": {"a": 2}}, "ab" * 6 + "bbbb"),
        ({"max_passes": 1.5, "stop": "never"}, "ab" * 4 + "b" * 11),
        ({"weights": {"a": 0, "b": 1}, "stop": "all_exhausted"}, "b" * 10),
    ],
)
def test_stop_rules(options, expected):
    assert turns(mix(**options)) == turns(mix(**options), 5) == expected


def test_an_endless_mix_loses_its_capped_sources():
    assert turns(mix(stop="never", max_passes={"a": 1}).take(20)) == "ababab" + "b" * 14


@pytest.mark.filterwarnings("ignore:mix. source 'b' is empty")
@pytest.mark.parametrize("stop", ["first_exhausted", "all_exhausted", "never"])
def test_empty_sources_are_left_out_with_a_warning(stop):
    with pytest.warns(UserWarning, match="source 'a' is empty"):
        assert turns(mix(a=0, stop=stop).take(10)) == "b" * 10
        assert turns(mix(a=0, b=0, stop=stop).take(10)) == ""


@settings(max_examples=10)
@given(st.lists(st.floats(0.01, 10), min_size=2, max_size=12))
@example([20.0] + [1.0] * 20)
def test_shares_hold_over_every_stretch(weights):
    shares = {f"s{n}": weight for n, weight in enumerate(weights)}
    chain = wdsray.mix({name: imagine(100_000) for name in shares}, shares, stop="never")
    sources = leaves(epoch_of(chain.take(40_000)))
    for leaf, weight in enumerate(weights):
        counts = np.cumsum(np.append(0, sources == leaf))
        assert np.abs(counts[1000:] - counts[:-1000] - 1000 * weight / sum(weights)).max() <= 2


def test_a_source_cut_short_goes_on_and_each_pass_is_new():
    order = order_of(mix(a=5, b=12))
    stream = np.concatenate([items(order, epoch) for epoch in range(9)])
    passes = column("row", stream[leaves(stream) == 1]).reshape(3, 12).tolist()
    assert all(sorted(one) == list(range(12)) for one in passes)
    assert len(set(map(tuple, passes))) == 3


def test_mixes_nest_and_count_passes_at_each_level():
    chain = wdsray.mix(
        {"x": mix(4, 4, stop="all_exhausted"), "y": imagine(16)}, stop="all_exhausted"
    )
    order = order_of(chain)
    assert turns(chain) == "acbc" * 8
    names = [source.name for source in order.sources]
    assert dict(zip(names, order.passes_at(1, 16), strict=True)) == {
        "x": 3,
        "x/a": 3,
        "x/b": 3,
        "y": 1.5,
    }


def test_mixed_batches_keep_to_one_source():
    chain = wdsray.mix({"a": imagine(20).batch(4), "b": imagine(30).batch_by("group", 3)})
    assert [set(leaves(batch)) for batch in epoch_of(chain)] == [{0}, {1}] * 4 + [{0}]


def test_the_seed_changes_the_order_within_sources():
    sources = {"a": imagine(30).shuffle(), "b": imagine(30).shuffle()}
    assert epoch_of(wdsray.mix(sources, seed=1)) != epoch_of(wdsray.mix(sources, seed=2))
