"""What a loader does, says and refuses when its state is from another pipeline."""

import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.resume.runs import Run
from tests.support.plans import flat
from wdsray.errors import WdsrayWarning
from wdsray.plan.step import PlanStep

pytestmark = pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")

ONCE_EACH = "all_exhausted_without_replacement"


@pytest.fixture
def read(shards):
    return lambda name, part=slice(None): wdsray.read(list(shards[name])[part]).shuffle()


@pytest.fixture
def keys(shards):
    return lambda name, part=slice(None): sorted(flat(list(shards[name].values())[part]))


def after(steps, batches):
    """The keys of the first steps, and the state then."""
    run = Run(batches)
    return run.keys(steps), run.state()


def test_a_loader_reports_the_change_and_goes_on_in_the_epoch(read, keys):
    old = wdsray.mix({"a": read("a", slice(3)), "b": read("b")}, stop=ONCE_EACH).batch(4)
    loader = old.loader(local=True)
    loader.set_epoch(2)
    seen = [key for batch in islice(loader, 4) for key in batch["__key__"]]
    sources = {"a": read("a"), "c": read("c", slice(1))}
    state, loader = (
        loader.state_dict(),
        wdsray.mix(sources, stop=ONCE_EACH).batch(5).loader(local=True),
    )

    with pytest.raises(wdsray.WdsrayError, match="pass adapt=True"):
        loader.load_state_dict(state)
    with pytest.warns(WdsrayWarning, match="source 'b' is gone"):
        changes = loader.load_state_dict(state, adapt=True)
    assert "batch(4) is now batch(5)" in changes
    assert [line for line in changes if line.startswith("source")] == [
        "source 'b' is gone",
        "source 'a' gains 2 shards of 19 samples",
        "source 'a' goes on in pass 3, with 26 of 34 to come",
        "source 'c' is new",
    ]
    assert (loader.epoch, len(loader)) == (2, 4 + 7)
    seen += [key for batch in loader for key in batch["__key__"]]
    assert sorted(key for key in seen if key[0] != "b") == keys("a") + keys("c", slice(1))
    assert (loader.info.step, loader.info.passes) == (10, {"a": 3, "c": 1})
    assert sorted(key for batch in loader for key in batch["__key__"]) == sorted(
        keys("a") + keys("c", slice(1))
    )


def test_another_batch_size_keeps_the_order_of_the_samples(read):
    seen, state = after(3, read("a").batch(4))
    run = Run(read("a").batch(7), state, adapt=True)
    assert seen + run.rest_of_epoch() == Run(read("a").batch(4)).rest_of_epoch()
    assert run.rest_of_epoch() == read("a").batch(4).plan(1)["__key__"].tolist()


def test_at_an_epochs_end_new_shards_wait_for_the_next(read, keys):
    _, state = after(3, read("a", slice(3)).batch(5))
    run = Run(read("a").batch(4), state, adapt=True)
    assert (run.rest_of_epoch(), sorted(run.rest_of_epoch())) == ([], keys("a"))


def test_without_a_change_to_the_plan_the_batches_are_the_same(read):
    batches = read("a").batch_by("json.tokens", 2)
    _, state = after(3, batches)
    same = Run(batches, state, adapt=True)
    decoded = Run(read("a").decode().batch_by("json.tokens", 2), state, adapt=True)
    assert (same.changes, decoded.changes) == ([], ["decode() is new"])
    assert same.batches(30) == decoded.batches(30) == Run(batches).batches(33)[3:]


def test_caps_count_what_the_epoch_had_drawn(read):
    def capped(cap, size):
        return wdsray.mix({"a": read("a"), "b": read("b")}, max_passes=[cap, 0.5]).batch(size)

    seen, state = after(7, capped(1, 6))
    seen += Run(capped(2.5, 4), state, adapt=True).rest_of_epoch()
    assert Counter(key[0] for key in seen) == {"a": 85, "b": 17}


@pytest.mark.parametrize("end", ["with_epoch", "take"])
def test_an_epoch_keeps_its_number_of_batches(read, end):
    _, state = after(3, getattr(read("a").batch(2), end)(5))
    run = Run(getattr(read("a").batch(3), end)(5), state, adapt=True)
    assert [len(run.rest_of_epoch()) for _ in range(2)] == [2 * 3, 5 * 3]


def test_a_schedule_goes_on_from_the_position_reached(read):
    def mixed(weights):
        return wdsray.mix({"a": read("a"), "b": read("b")}, weights, "never").batch(10)

    _, state = after(9, mixed([1, 1]))
    run = Run(mixed(wdsray.Schedule({0: [1, 0], 100: [0, 1]})), state, adapt=True)
    assert "".join(key[0] for key in run.keys(2)) == "a" * 10 + "b" * 10


def test_one_source_becomes_a_part_of_a_mix(read, keys):
    seen, state = after(3, read("a").batch(4))
    run = Run(wdsray.mix([read("b"), read("a")], stop=ONCE_EACH).batch(4), state, adapt=True)
    assert "source 'default' is now called '1'" in run.changes
    assert sorted(seen + run.rest_of_epoch()) == keys("a") + keys("b")


def test_listed_sources_go_on_though_their_numbers_shift(read, keys):
    seen, state = [], None
    for names in ("abc", "bc", "cab", "ba"):
        run = Run(wdsray.mix(list(map(read, names)), stop=ONCE_EACH).batch(4), state, adapt=True)
        seen, state = seen + run.keys(3), run.state()
        if names == "bc":
            assert {"source '0' is gone", "source '1' is now called '0'"} < set(run.changes)
    seen += run.rest_of_epoch()
    assert sorted(key for key in seen if key[0] != "c") == keys("a") + keys("b")


def test_shards_are_known_by_their_contents(shards, keys, tmp_path):
    paths = list(shards["a"])
    seen, state = after(4, wdsray.read(paths[:4]).shuffle().batch(3))
    for number, path in enumerate(reversed(paths)):
        shutil.copy(path, tmp_path / f"{number}.tar")
    run = Run(wdsray.read(tmp_path).shuffle().batch(3), state, adapt=True)
    assert sorted(seen + run.rest_of_epoch()) == keys("a")


def test_draws_with_replacement_are_new_and_from_everything(shards, keys):
    def drawn(size):
        return wdsray.read(list(shards["a"])).resample().batch(size)

    seen, state = after(3, drawn(10))
    run = Run(drawn(20), state, adapt=True)
    assert run.passes() == {"default": pytest.approx(30 / 34)}
    later = run.keys(30)
    assert later[:30] != seen
    assert sorted(set(later)) == keys("a")


def tokens(run):
    """Each token that a packed run has delivered, as its sample's key and its number there."""
    return [
        (key, token)
        for selection in run.selections
        for key, start, stop in zip(
            run.planner.metadata.values("__key__", selection.ids).to_pylist(),
            selection.mark("start"),
            selection.mark("stop"),
            strict=True,
        )
        for token in range(start, stop)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_every_token_comes_once_though_batches_cut_samples(read, seed):
    def packed(weight, length, shuffled):
        mixed = wdsray.mix({"a": read("a"), "b": read("b")}, [weight, 1], ONCE_EACH)
        mixed = mixed.window(9).shuffle() if shuffled else mixed
        return mixed.batch_packed("json.tokens", length, 2, split=True)

    rng, seen, state = np.random.default_rng(seed), [], None
    for _ in range(6):
        run = Run(packed(*map(int, rng.integers([1, 2, 0], [4, 8, 2]))), state, adapt=True)
        run.keys(rng.integers(4))
        seen, state = seen + tokens(run), run.state()
    run, whole = Run(packed(1, 11, False), state, adapt=True), Run(packed(1, 11, False))
    assert len(run.rest_of_epoch()) < len(whole.rest_of_epoch())
    assert sorted(seen + tokens(run)) == sorted(tokens(whole))


def test_a_cut_sample_that_must_come_whole_is_reported(read):
    long = read("a").where("json.tokens", [8, 9])
    seen, state = after(1, long.batch_packed("json.tokens", 10, split=True))
    run = Run(long.batch(4), state, adapt=True)
    assert "source 'default' gives the sample that a batch had cut again, whole" in run.changes
    rest = run.rest_of_epoch()
    assert rest[0] == seen[1]
    assert sorted([seen[0], *rest]) == sorted(long.metadata()["__key__"])


def test_pieces_go_on_when_shards_are_added(shards):
    def pieces(count):
        samples = wdsray.read(list(shards["a"])[-count:]).chunk("json.tokens", 4)
        return samples.shuffle().batch_by("json.n", 2)

    seen, state = after(5, pieces(3))
    seen += Run(pieces(5), state, adapt=True).rest_of_epoch()
    assert sorted(seen) == sorted(pieces(5).plan()["__key__"])


def test_turns_that_would_have_filled_a_piece_are_not_owed(read, keys):
    old = read("a").batch_by("json.tokens", 3, groups=2)
    seen, state = after(1, old)
    assert old.plan().query("batch > 0")["reused"].any()
    rest = Run(read("a").batch(4), state, adapt=True).rest_of_epoch()
    assert sorted([*set(seen), *rest]) == keys("a")


def test_history_is_dropped_once_its_passes_are_through(read):
    _, state = after(2, read("a").batch_by("json.tokens", 2))
    run = Run(read("a").batch(4), state, adapt=True)
    run.rest_of_epoch()
    run.keys(2)
    assert len(Run(read("a", slice(1, 5)).batch(4), run.state(), adapt=True).rest_of_epoch()) > 20


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (
            lambda a: a().batch_by_length("json.tokens", 20),
            lambda a: a(slice(4)).batch_by_length("json.tokens", 20),
            "has since lost samples whose values are needed",
        ),
        (
            lambda a: a().where("json.n", lambda n: n > 0).batch(4),
            lambda a: a().where("json.n", lambda n: n > 1).batch(4),
            "now takes other samples from a shard",
        ),
        (
            lambda a: a().batch(4),
            lambda a: a().batch_with(lambda frame: [[0], [1]]),
            "which samples batch_with.. gives",
        ),
        (
            lambda a: a().take(20).where("json.n", [1, 2, 3]).batch(1),
            lambda a: a().batch(4),
            "put filters before",
        ),
        (
            lambda a: a().with_column("x", lambda s: len(s["json"])).batch_by("x", 2),
            lambda a: a().with_column("x", lambda s: s["json"][6]).batch_by("x", 3),
            "the column 'x', which has changed",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused_and_leaves_the_loader_alone(read, old, new, reason):
    def a(part=slice(None)):
        return read("a", part)

    _, state = after(3, old(a))
    loader = new(a).loader(local=True)
    before = loader.state_dict()
    with pytest.raises(wdsray.WdsrayError, match=f"(?s)cannot be adapted: .*{reason}"):
        loader.load_state_dict(state, adapt=True)
    assert loader.state_dict() == before


def test_a_damaged_history_is_refused(read):
    _, state = after(1, read("a").batch(4))
    with pytest.raises(wdsray.WdsrayError, match="damaged, at 'history'"):
        Run(read("a").batch(4), state | {"history": state["history"][:-20]})


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_whole_groups_go_on_when_shards_are_added(shards, keys, steps, windowed):
    def groups(count):
        samples = wdsray.read(list(shards["a"])[:count])
        return (samples.window(8) if windowed else samples).shuffle().decode().batch_by("json.n")

    seen, state = after(steps, groups(3))
    rest = list(iter(Run(groups(5), state, adapt=True).step, []))
    assert all(len({key[3:] for key in batch}) == 1 for [batch] in rest)
    assert sorted(seen + flat(flat(rest))) == keys("a")


def test_a_table_that_gains_rows_for_other_keys_is_no_change(read, keys):
    def joined(names, dose=0):
        table = pd.DataFrame({"key": names, "arm": [len(key) + int(key[1]) % 2 for key in names]})
        return read("a").join(table.assign(dose=dose), on="key").batch_by("arm", 3)

    _, state = after(2, joined(keys("a")))
    grown = Run(joined(keys("b") + keys("a") + keys("c")), state)
    assert grown.changes == []
    assert grown.batches(20) == Run(joined(keys("a"))).batches(22)[2:]

    with pytest.raises(wdsray.WdsrayError, match="other rows in a joined table"):
        Run(joined(keys("a"), dose=1), state)
    changes = Run(joined(keys("a"), dose=1), state, adapt=True).changes
    assert changes == ["the samples have other rows in a joined table"]


def test_a_steps_text_decides_nothing(read, monkeypatch):
    _, state = after(2, read("a").batch(4))
    monkeypatch.setattr(PlanStep, "text", "a step")
    assert Run(read("a").batch(4), state).changes == []
    assert Run(read("a").batch(5), state, adapt=True).changes[0] == "batch(4) is now a step"
