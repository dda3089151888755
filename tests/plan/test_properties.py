"""Guarantees 1 to 5, over random pipelines."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.plans import counted, epoch_of, flat, imagine, items, order_of, steps_of
from wdsray.plan.ranks import Position, RankSpec
from wdsray.plan.selection import ROW_BITS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
quick = settings(max_examples=80, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """So that these small streams cross the boundaries that long ones do."""
    monkeypatch.setattr("wdsray.plan.order.ENDLESS_WINDOW", 32)
    monkeypatch.setattr("wdsray.plan.batch_packed._STRETCH", 32)
    monkeypatch.setattr("wdsray.plan.batch_packed._STRETCH_BATCHES", 1)
    monkeypatch.setattr("wdsray.plan.bin_packing._FEWEST_ROWS", 2)
    monkeypatch.setattr("wdsray.plan.regroup._BOOKMARKS_KEPT", 3)
    monkeypatch.setattr("wdsray.plan.epochs._EMPTY_PASSES", (50, 50))


seeds, small, counts = st.integers(0, 3), st.integers(1, 9), st.integers(1, 40)
STOPS = ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement", "never"]


def step(name, *args, **kwargs):
    return st.tuples(st.just(name), st.tuples(*args), st.fixed_dictionaries(kwargs))


def ragged(frame):
    rows = np.random.permutation(len(frame))
    return [part for part in np.split(rows, np.unique(np.random.randint(1, 50, 9))) if len(part)]


KEEPING = step("shuffle", seed=seeds) | step("window", counts, run=st.none() | small)
COUNTING = step("repeat", st.none() | st.integers(1, 3)) | step("take", counts)
COUNTING |= step("with_epoch", counts)
CHOOSING = step("where", st.just("group"), st.sets(st.integers(0, 4), min_size=3))
CHOOSING |= step("resample", seed=seeds, balance=st.none() | st.just("group"))
CHOOSING |= step("resample", weights=st.just("length"), balance=st.none() | st.just("group"))
CHOOSING |= step("unique", st.sampled_from(["pair", "tokens"]), best=st.none() | st.just("length"))
GROUPING = {
    "quota": st.none() | st.tuples(st.just("third"), st.sampled_from([{0: 1}, {0: 2, 1: 1}])),
    "groups": st.none() | st.integers(1, 3),
    "even": st.booleans(),
    "together": st.booleans(),
}
SHAPES = st.sampled_from([256 * 256, 1024 * 1024, [(32, 32), (24, 48)]])
LIMITS = st.sampled_from([{"images": 3}, {"images": 6}, {"images": 5, "length": 22.5}])
BATCHING = st.one_of(
    step("batch", small),
    step("batch_by", st.just("group"), st.none() | small),
    step("batch_by", st.just("pair"), st.none() | small),
    step("batch_by", st.just("group"), small, **GROUPING),
    step("batch_by", st.just("group"), small, groups=small),
    step("batch_by_length", st.just("length"), st.integers(11, 60), st.none() | small),
    step("batch_by_shape", st.just("jpg"), small, SHAPES),
    step("batch_packed", st.just("tokens"), st.integers(12, 40), st.integers(1, 3)),
    step("batch_packed", st.just("tokens"), st.integers(12, 40), st.integers(1, 3), limits=LIMITS),
    step("batch_packed", st.just("tokens"), st.integers(6, 40), small, split=st.just(True)),
    step("batch_with", st.just(ragged)),
)
DROPPING = step("batch", small, st.just(True))
DROPPING |= step("batch_by", st.just("group"), small, st.just(True), groups=st.none() | small)
DROPPING |= step("batch_by_shape", st.just("jpg"), small, SHAPES, drop_last=st.just(True))


def extend(chain, steps):
    """Add the steps that are not refused."""
    for name, args, kwargs in steps:
        try:
            chain = getattr(chain, name)(*args, **kwargs)
        except ValueError:
            continue
    return chain


@st.composite
def mixes(draw, sources):
    named = dict(zip("abc", draw(st.lists(sources, min_size=1, max_size=3)), strict=False))
    weights = {name: draw(st.sampled_from([0, 1, 1, 2, 0.3])) for name in named}
    caps = st.dictionaries(st.sampled_from(list(named)), st.sampled_from([0, 0.5, 1, 2.5]))
    try:
        return wdsray.mix(named, weights, draw(st.sampled_from(STOPS)), draw(st.none() | caps))
    except ValueError:
        return named["a"]


@st.composite
def samples(draw, depth=2):
    stored = st.integers(0, 60).map(imagine)
    start = draw(stored | mixes(samples(depth - 1)) if depth else stored)
    return extend(start, draw(st.lists(KEEPING | COUNTING | CHOOSING, max_size=3)))


@st.composite
def batches(draw, depth=1):
    if depth and draw(st.integers(0, 3)) == 0:
        chain = draw(mixes(batches(depth - 1)))
    else:
        chain = extend(draw(samples(depth + 1)), [draw(BATCHING | DROPPING)])
        assume(isinstance(chain, wdsray.Batches))
    chain = extend(chain, draw(st.lists(COUNTING, max_size=2)))
    return chain.with_epoch(draw(small)) if chain._pipeline.traits.endless and depth else chain


def planned(chain, epoch):
    """The epoch's batches, unless its pipeline is refused for being empty for ever."""
    try:
        whole = epoch_of(chain, epoch)
    except wdsray.WdsrayError as error:
        assert "empty" in str(error) or "fills no batch" in str(error)
        assume(False)
    assume(len(whole) <= 150)
    return whole


@quick
@given(batches(), st.integers(0, 3), st.randoms(use_true_random=False))
def test_a_batch_depends_only_on_its_place(chain, epoch, rng):
    whole = planned(chain, epoch)
    assert all(whole)
    order = order_of(chain)
    for earlier in rng.sample(range(epoch + 1), epoch):
        items(order, earlier)
    for number in rng.sample(range(len(whole)), min(len(whole), 10)):
        assert items(order, epoch, [number]) == [whole[number]]


@quick
@given(batches(), st.integers(0, 2), st.integers(1, 5), st.sampled_from(["pad", "drop", "uneven"]))
def test_ranks_share_the_plan_in_equal_steps(chain, epoch, ranks, tail):
    whole = planned(chain, epoch)
    rank_specs = [RankSpec(rank, ranks, tail) for rank in range(ranks)]
    hands = [steps_of(order_of(chain), rank_spec, Position(epoch)) for rank_spec in rank_specs]
    kept = whole[: len(whole) - len(whole) % ranks] if tail == "drop" else whole
    for rank_spec, hand in zip(rank_specs, hands, strict=True):
        assert [batch for batch, padding, _ in hand if not padding] == kept[rank_spec.rank :: ranks]
        assert all(batch in whole[:ranks] for batch, padding, _ in hand if padding)
        assert len(hand) == rank_spec.steps_left(order_of(chain), Position(epoch))
    if tail != "uneven":
        assert len({tuple(after for *_, after in hand) for hand in hands}) == 1


@quick
@given(batches(), st.integers(0, 2), st.integers(1, 4), st.integers(1, 4), st.integers(0, 24))
def test_resuming_at_any_step_gives_the_rest_on_any_ranks(chain, epoch, before, after, step):
    whole = planned(chain, epoch)
    assume(len(whole) <= 25)
    hand = steps_of(order_of(chain), RankSpec(0, before, "pad"), Position(epoch))
    for steps in {1, step % len(hand) + 1, len(hand)} if hand else ():
        order, rest, position = order_of(chain), whole[steps * before :], hand[steps - 1][-1]
        for rank in range(after):
            given_ = steps_of(order, RankSpec(rank, after, "pad"), position, chunk=10)
            assert [batch for batch, padding, _ in given_ if not padding] == rest[rank::after]
            assert len(given_) == -(-len(rest) // after)


@quick
@given(st.integers(0, 200), st.lists(KEEPING, max_size=3), BATCHING, st.integers(1, 3), seeds)
def test_a_pass_holds_each_sample_once(count, steps, batching, passes, epoch):
    chain = extend(imagine(count), [*steps, batching])
    assume(isinstance(chain, wdsray.Batches))
    order = order_of(chain.repeat(passes))
    stream = flat(counted(order, epoch))
    kept = [sample for sample in range(count) if sample not in order.metadata.rejected]
    assert len(stream) == passes * len(kept)
    for number in range(passes):
        assert sorted(stream[number * len(kept) : (number + 1) * len(kept)]) == kept


@quick
@given(batches())
def test_a_length_that_is_said_to_be_constant_is(chain):
    lengths = {len(planned(chain, epoch)) for epoch in range(3)}
    assume(order_of(chain).traits.same_length)
    assert len(lengths) == 1


@quick
@given(batches(), st.integers(0, 2))
def test_passes_never_go_back_within_an_epoch(chain, epoch):
    whole = planned(chain, epoch)
    order = order_of(chain)
    passes = order.passes(epoch, np.arange(len(whole) + 1))
    assert passes.shape == (len(whole) + 1, len(order.sources))
    assert (np.diff(passes, axis=0) > -1e-9).all()


@quick
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.sampled_from(STOPS),
    st.lists(KEEPING | step("with_epoch", counts), max_size=2),
    BATCHING,
)
def test_passes_count_what_was_delivered_after_later_steps(sizes, stop, steps, batching):
    assume(batching[0] != "batch_with")
    sources = {name: imagine(size) for name, size in zip("abc", sizes, strict=False)}
    mixed = wdsray.mix(sources, stop=stop)
    chain = extend(mixed.with_epoch(30) if stop == "never" else mixed, [*steps, batching])
    assume(isinstance(chain, wdsray.Batches))
    order, seen = order_of(chain), Counter()
    for epoch in range(3):
        delivered = counted(order, epoch)
        assume(not order.metadata.rejected)
        for number, batch in enumerate(delivered, 1):
            seen.update(sample >> ROW_BITS for sample in batch)
            expected = [seen[leaf] / size for leaf, size in enumerate(sizes)]
            assert order.passes_at(epoch, number) == pytest.approx(expected)
