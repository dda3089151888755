"""Whole groups and quotas after a window: the same promises, with merged requests."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest

import wdsray
from tests.support.datasets import write_shards
from tests.support.plans import column, flat, imagine, items, order_of
from tests.support.servers import http_server

QUOTA = ("rare", {True: 2})
OPTIONS = [{}, {"size": 10, "quota": QUOTA}, {"size": 9, "even": True}]
OPTIONS += [{"size": 9, "together": True}, {"size": 9, "even": True, "groups": 2}]


def shapes(batches, name):
    return Counter((*np.unique(column(name, b)), len(b)) for b in batches)


@pytest.mark.parametrize("options", OPTIONS[:4])
@pytest.mark.parametrize(("name", "window"), [("shard", 2500), ("shard", 300), ("group", 300)])
def test_the_batches_have_the_groups_and_sizes_that_they_have_without_a_window(
    name, window, options
):
    plain = items(order_of(imagine(5300).shuffle().batch_by(name, **options)))
    order = order_of(imagine(5300).window(window).shuffle().batch_by(name, **options))
    given = items(order)
    assert shapes(given, name) == shapes(plain, name)
    assert set(flat(given)) == set(range(5300)) and given != items(order, 1)
    if "quota" in options:
        assert {column("rare", batch).sum() for batch in given} == {2}
    if "together" in options:
        turns = [group for group, _ in groupby(column(name, batch)[0] for batch in given)]
        assert len(turns) == len(set(turns))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("name", "window"), [("shard", 2048), ("shard", 512), ("third", 512)])
def test_what_is_fetched_with_a_sample_is_delivered_within_a_few_windows(name, window, options):
    order = order_of(imagine(30_000).window(window).shuffle().batch_by(name, **options))
    given = order.whole(0)
    assert ((given.neighbours[:, 0] <= given.ids) & (given.ids <= given.neighbours[:, 1])).all()
    _, firsts, stretches = np.unique(given.neighbours, True, True, axis=0)
    waits = np.arange(len(given.ids)) - firsts[stretches.ravel()]
    assert waits[given.counted].max() <= 3 * max(window, given.sizes.max())
    assert len(firsts) < 30_000 / (3 if name == "third" else 5)


def test_a_piece_is_drawn_from_all_of_a_group_that_fits_in_a_window():
    given = items(order_of(imagine(20_000).window(4096).shuffle().batch_by("shard", 20, even=True)))
    assert np.mean([len({sample // 32 for sample in batch}) for batch in given]) > 13
    assert len({column("shard", batch)[0] for batch in given[:30]}) == 4


def test_a_large_group_is_spread_over_the_pass():
    given = items(order_of(imagine(20_000).window(512).shuffle().batch_by("third", 16, even=True)))
    for start in range(0, len(given) - 64, 64):
        assert len({column("third", batch)[0] for batch in given[start : start + 64]}) == 3


def test_small_groups_that_lie_side_by_side_share_requests():
    given = order_of(imagine(20_000).window(1024).shuffle().batch_by("pair")).whole(0)
    assert len(np.unique(given.neighbours, axis=0)) < 20_000 / 24


@pytest.mark.parametrize("options", [{}, {"size": 12, "quota": ("cls", {0: 4}), "even": True}])
def test_a_screen_on_object_storage_takes_few_requests_with_a_small_cache(tmp_path, options):
    wells = [
        {"__key__": f"p{n // 96}/{n}", "bin": bytes(20_000), "cls": b"%d" % (n % 12 > 0)}
        for n in range(96 * 20)
    ]
    write_shards(tmp_path / "data", wells, 4)
    stored = sum(path.stat().st_size for path in (tmp_path / "data").iterdir())
    with http_server(tmp_path / "data") as server:
        cache = {"cache_dir": tmp_path / "cache", "cache_bytes": stored // 3}
        sites = wdsray.read(server.s3_url("*.tar"), key_pattern="(?P<plate>.+)/", **cache)
        batches = sites.window(256).shuffle().batch_by("plate", **options)
        with batches.loader(format="numpy", local=True) as loader:
            server.reset()
            given = [batch["__key__"] for batch in loader]
        assert len(set(flat(given))) == len(wells)
        assert all(len({key.partition("/")[0] for key in keys}) == 1 for keys in given)
        assert server.requests <= len(wells) / 16
        assert server.bytes <= 1.2 * stored
