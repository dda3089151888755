"""What each order step promises."""

import random
from collections import Counter

import numpy as np
import pytest

import wdsray
from tests.support.plans import column, drift, epoch_of, flat, imagine, items, order_of


def shard_of(batch):
    return column("shard", batch)


@pytest.mark.parametrize("epoch", [0, 1])
def test_shuffles_do_not_drift_on_sorted_shards(epoch):
    samples = imagine(100_000)
    assert drift(epoch_of(samples.shuffle().batch(64), epoch), shard_of) <= 1.15
    assert drift(epoch_of(samples.window(8192).shuffle().batch(64), epoch), shard_of) <= 1.3
    assert drift(epoch_of(samples.batch(64)), shard_of) > 50


@pytest.mark.parametrize("make", [lambda s: s, lambda s: s.window(4, run=2)])
def test_every_sample_is_equally_likely_at_every_place(make):
    order = order_of(make(imagine(10)).shuffle())
    orders = np.array([items(order, epoch) for epoch in range(2000)])
    counts = np.array([np.bincount(place, minlength=10) for place in orders.T])
    assert counts.min() > 150 and counts.max() < 250


@pytest.mark.parametrize("make", [lambda s: s, lambda s: s.window(64)])
def test_the_order_changes_by_epoch_and_by_seed(make):
    one, other = (make(imagine(500)).shuffle(seed=seed) for seed in (1, 2))
    assert epoch_of(one, 1) == epoch_of(make(imagine(500)).shuffle(seed=1), 1)
    firsts = [frozenset(epoch_of(s, epoch)[:64]) for s in (one, other) for epoch in range(3)]
    assert len(set(firsts)) == 6


def test_a_window_is_long_runs_from_all_shards_cut_anew():
    order = order_of(imagine(100_000).window(8192).shuffle())
    starts = []
    for epoch in range(2):
        window = np.sort(items(order, epoch, range(8192)))
        starts.append(set(window[np.append(True, np.diff(window) > 1)] % 32))
        assert (np.diff(window) > 1).sum() <= 256
        assert len(set(shard_of(window))) == 100
    assert items(order, 0, range(8192)) != items(order, 1, range(8192))


def test_a_window_over_a_trillion_samples_looks_at_one_window():
    order = order_of(imagine(10**12).window(1024).shuffle().batch_by("group", 8).repeat())
    assert len(items(order, 0, range(50))) == 50
    assert order.metadata.asked == 1024


@pytest.mark.parametrize(
    "make",
    [
        lambda s: s.shuffle().repeat().batch(7),
        lambda s: s.shuffle().batch_by("group").repeat(),
        lambda s: s.window(64).shuffle().batch_by("group", 4).repeat(),
        lambda s: s.batch_by_length("length", 50).repeat(),
        lambda s: s.resample().batch_by_length("length", 50),
        lambda s: s.resample(balance="group").batch(4),
        lambda s: wdsray.mix({"a": s.resample().batch_by_length("length", 50)}),
        lambda s: wdsray.mix({"a": s.batch_by("group", 4), "b": s.batch(3)}),
    ],
)
def test_a_distant_epoch_is_reached_without_those_before(make):
    order = order_of(make(imagine(300)).with_epoch(20))
    assert len(items(order, 10**6)) == 20
    assert order.metadata.asked < 20_000


def test_epochs_go_on_where_the_last_stopped():
    stream = imagine(10).shuffle().repeat()
    cut = order_of(stream.with_epoch(7))
    assert flat(items(cut, epoch) for epoch in range(5)) == epoch_of(stream.take(35))


@pytest.mark.parametrize("make", [lambda s: s, lambda s: s.batch(2)])
def test_repeat_keeps_the_stored_order_once_and_then_renews_it(make):
    stored = epoch_of(make(imagine(40)))
    stream, n = epoch_of(make(imagine(40)).repeat(3)), len(stored)
    assert stream[:n] == stored != stream[n : 2 * n] != stream[2 * n :]
    assert sorted(stream[2 * n :]) == stored


def test_resample_draws_with_replacement_and_can_balance():
    plain = epoch_of(imagine(1000).resample().take(1000))
    assert 590 < len(set(plain)) < 680
    for samples in (imagine(1000), imagine(1000).window(200)):
        drawn = epoch_of(samples.resample(balance="rare").take(4000))
        assert column("rare", drawn).mean() == pytest.approx(0.5, abs=0.03)


def test_where_sees_only_what_take_left():
    assert epoch_of(imagine(100).take(25).where("rare", True)) == [0, 10, 20]
    assert epoch_of(imagine(100).where("row", lambda rows: rows > 96).take(2)) == [97, 98]
    assert sorted(epoch_of(imagine(30).shuffle().repeat().where("rare", True).take(3))) == [
        0,
        10,
        20,
    ]


def test_split_is_stable_and_keeps_groups_whole():
    shares = {"train": 0.8, "val": 0.2}
    few, many = (
        {n: set(epoch_of(p)) for n, p in imagine(c).split(shares).items()} for c in (999, 5000)
    )
    assert few["val"] == {row for row in many["val"] if row < 999}
    assert many["train"] == set(range(5000)) - many["val"]
    assert len(many["val"]) == pytest.approx(1000, abs=90)
    parts = imagine(50_000).split(shares, by="shard").values()
    train, val = (set(shard_of(epoch_of(part))) for part in parts)
    assert val and not train & val


@pytest.mark.parametrize("window", [None, 32])
def test_pieces_are_pure_and_only_a_groups_last_is_short(window):
    samples = imagine(1000).window(window) if window else imagine(1000)
    batches = epoch_of(samples.shuffle().batch_by(["group", "rare"], 16))
    groups = [set(zip(column("group", b), column("rare", b), strict=True)) for b in batches]
    assert all(len(group) == 1 for group in groups)
    short = Counter(g.pop() for g, batch in zip(groups, batches, strict=True) if len(batch) < 16)
    assert set(short.values()) == {1}


@pytest.mark.parametrize("window", [None, 500])
def test_length_batches_keep_the_budget_and_vary(window):
    samples = imagine(3000).window(window) if window else imagine(3000)
    order = order_of(samples.shuffle().batch_by_length("length", 100))
    batches = items(order)
    costs = np.array([column("length", batch).max() * len(batch) for batch in batches])
    assert costs.max() <= 100
    assert (costs < 80).sum() <= 1
    assert column("length", flat(batches)).sum() / costs.sum() > 0.94
    assert len(set(map(frozenset, batches)) & set(map(frozenset, items(order, 1)))) < 5


def test_equal_lengths_fill_the_budget_exactly():
    assert {len(batch) for batch in epoch_of(imagine(100).batch_by_length("same", 1000))} == {10}


def test_batches_taken_at_one_step_cost_about_the_same():
    batches = epoch_of(imagine(20_000).batch_by_length("length", 200, max_size=20))
    costs = np.array([column("length", batch).max() * len(batch) for batch in batches])
    steps = costs[: len(costs) // 4 * 4].reshape(-1, 4)
    assert steps.mean() / steps.max(axis=1).mean() > 0.88


def test_a_sample_over_the_budget_is_reported():
    order = order_of(imagine(500).batch_by_length("length", 10))
    kept = set(flat(items(order)))
    assert order.metadata.rejected == set(np.flatnonzero(column("length", range(500)) > 10))
    assert kept == set(range(500)) - order.metadata.rejected


class Pairs:
    """Has no `__len__`, an odd constructor, and whatever randomness it is given."""

    def __init__(self, count, *, shuffle):
        self.count, self.shuffle = count, shuffle

    def __iter__(self):
        rows = list(range(self.count))
        self.shuffle(rows)
        yield from zip(rows[::2], rows[1::2], strict=True)


class Owner(Pairs):
    def __init__(self, count, rng):
        self.count, self.rng = count, rng

    def shuffle(self, rows):
        self.rng.shuffle(rows)


class ByEpoch(Owner):
    def set_epoch(self, epoch):
        self.rng = random.Random(epoch)


def torch_sampler(generator=None):
    from torch.utils.data import BatchSampler, RandomSampler

    return BatchSampler(RandomSampler(range(20), generator=generator), 2, False)


def torch_generator():
    import torch

    return torch.Generator().manual_seed(1)


@pytest.mark.filterwarnings("ignore:batch_with")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Pairs(20, shuffle=lambda rows: random.shuffle(rows)),
        lambda: Pairs(20, shuffle=lambda rows: np.random.shuffle(rows)),
        lambda: Owner(20, np.random.default_rng(1)),
        lambda: Owner(20, random.Random(1)),
        lambda: ByEpoch(20, None),
        lambda: lambda frame: np.random.permutation(len(frame)).reshape(-1, 2),
        torch_sampler,
        lambda: torch_sampler(torch_generator()),
    ],
)
def test_any_sampler_repeats_by_epoch_and_leaves_the_generators_alone(make):
    chain = imagine(20).batch_with(make())
    before = random.getstate(), np.random.get_state()[1].tolist()
    first = epoch_of(chain, 3)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert first == epoch_of(imagine(20).batch_with(make()), 3) != epoch_of(chain, 4)
    assert sorted(flat(first)) == list(range(20))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ([[0, 1], [2, 20]], "batch 1 of the sampler holds 20, .* 0 to 19"),
        ([[-1]], "holds -1"),
        ([[0.5, "a", True]], "holds 0.5, 'a', True"),
        ([[0], []], "batch 1 of the sampler is empty"),
        (range(3), "is 0, not a list of indexes"),
        (lambda frame: None, "returned None"),
        (lambda frame: iter(lambda: list(range(20)) * 500, None), "seems endless"),
        (lambda frame: [np.random.default_rng().permutation(20)], "ranks would disagree"),
    ],
)
def test_a_bad_sampler_is_named(sampler, message):
    with pytest.raises(wdsray.WdsrayError, match=message):
        epoch_of(imagine(20).batch_with(sampler))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s: s.shuffle(1000), r"window\(1000\)\.shuffle\(\)"),
        (lambda s: s.resample().batch_by("group"), "pass size="),
        (lambda s: s.resample().batch_by("group"), "endless"),
        (lambda s: s.resample().repeat(), "never ends"),
        (lambda s: s.repeat().resample(), "never ends"),
        (lambda s: s.window(8).batch_with([[0]]), "cannot follow window"),
        (lambda s: s.shuffle().batch_with([[0]]), "reorders the samples"),
        (lambda s: s.batch_with(iter([[0]])), "every epoch"),
        (lambda s: s.batch_by("group", drop_last=True), "needs size="),
        (lambda s: s.batch(0), "size=0"),
        (lambda s: s.batch(2).shuffle(), "before the batch step"),
        (lambda s: s.to_tuple("a").select("a"), "before to_tuple"),
        (lambda s: s.to_tuple("a").chunk("length", 4), r"^chunk\(.*before to_tuple"),
        (lambda s: s.repeat().batch(2).plan(), "needs an end"),
        (lambda s: len(s.repeat()), "no len"),
        (lambda s: wdsray.mix({"a": s, "b": s.batch(2)}), "all Samples or all Batches"),
        (lambda s: wdsray.mix({"a": s}, weights={"b": 1}), "weights names 'b'"),
        (lambda s: wdsray.mix({"a": s}, weights={"a": 0}), "all 0"),
        (lambda s: wdsray.mix({"a": s.repeat()}, max_passes={"a": 1}), "never ends"),
    ],
)
def test_what_cannot_work_is_refused_when_written(write, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        write(imagine(20))


def test_a_part_can_be_split_again():
    rest = imagine(5000).split({"train": 0.8, "rest": 0.2})["rest"]
    val, test = (len(epoch_of(part)) for part in rest.split({"val": 1, "test": 1}).values())
    assert val == pytest.approx(test, rel=0.2)


@pytest.mark.parametrize("make", [lambda s: s, lambda s: s.window(2048)])
def test_a_shuffle_after_a_mix_reaches_all_of_each_source(make):
    mixed = wdsray.mix({"small": imagine(5000), "large": imagine(100_000)})
    assert len(set(shard_of(epoch_of(make(mixed).shuffle().take(2000))))) > 55
