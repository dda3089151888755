"""Which differences between a kept result and a fresh one are a change."""

import numpy as np
import pytest

from wdsray.common.recheck import first_change, some_of


@pytest.mark.parametrize(
    ("kept", "fresh", "same"),
    [
        (1.0, 1.000001, True),
        ([1.0, 1e-9], [1.0, -1e-9], True),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ({"a": [[1], "b", None, {}]}, {"a": [[1], "b", None, {}]}, True),
        (1.0, 1.001, False),
        (1.0, np.nan, False),
        (2**62, 2**62 + 1, False),
        (2**70, 2**70 + 1, False),
        ([1], [1, 1], False),
        (None, "None", False),
        ({"a": None}, {}, False),
        ([[1], "a"], [[1], "b"], False),
    ],
)
def test_only_rounding_is_no_change(kept, fresh, same):
    assert (first_change([kept], lambda: [fresh]) is None) == same


@pytest.mark.parametrize("seed", range(20))
def test_draws_are_no_change_and_hide_none(seed):
    rng = np.random.RandomState(seed)

    def compute(mean=0):
        return [{"x": rng.normal(mean), "side": "lr"[rng.randint(2)]} for _ in range(4)]

    assert first_change(compute(), compute) is None
    assert first_change(compute(100), compute) == (0, ("x",))


@pytest.mark.parametrize("count", [0, 1, 5, 100, 10**10])
def test_a_few_distinct_places_are_chosen(count):
    places = some_of(count).tolist()
    assert places == sorted(set(places)) and all(place < count for place in places)
    assert min(count, 4) <= len(places) <= 16
