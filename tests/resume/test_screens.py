"""A plate screen goes on while plates arrive, and any run goes on between epochs."""

import random
from collections import Counter

import pandas as pd
import pytest

import wdsray
from tests.resume.runs import Run
from tests.support.datasets import write_tar
from tests.support.plans import flat

pytestmark = pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")

# Each plate's treated wells and controls. Some have too few controls, and some too many.
PLATES = [(13, 2), (6, 5), (20, 1), (9, 3), (17, 4), (11, 2)]
WELLS = [
    [f"p{plate}/T{n}" for n in range(treated)] + [f"p{plate}/C{n}" for n in range(controls)]
    for plate, (treated, controls) in enumerate(PLATES)
]


def is_control(key):
    return "/C" in key


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    """Some plates, with a plate map of just those, read as examples/train_screen.py does."""
    folder = tmp_path_factory.mktemp("screen")
    paths = [
        write_tar(folder / f"{plate}.tar", [(f"{key}_s1.txt", b"x") for key in keys])
        for plate, keys in enumerate(WELLS)
    ]

    def read(stop, start=0):
        rows = [(*key.split("/"), is_control(key)) for key in flat(WELLS[start:stop])]
        table = pd.DataFrame(rows, columns=["plate", "well", "control"])
        table["role"] = table.pop("control").map({True: "negcon", False: "treated"})
        sites = wdsray.read(paths[start:stop], key_pattern=r"(?P<plate>.+)/(?P<well>[^_]+)")
        sites = sites.join(table, on={"plate": "plate", "well": "well"})
        return sites.split({"train": 1, "test": 0}, by="plate")["train"]

    return read


def keys_of(stop, start=0):
    return sorted(f"{key}_s1" for key in flat(WELLS[start:stop]))


def with_controls(sites, size=6, **options):
    batches = (
        sites.shuffle().decode().batch_by("plate", size, quota=("role", {"negcon": 2}), **options)
    )
    return batches.map_batches(lambda batch: batch)


@pytest.mark.parametrize("seed", range(12))
def test_plates_that_arrive_in_mid_epoch_join_it(screen, seed):
    rng, state, given, counted = random.Random(seed), None, [], 0
    for count in (3, 4, 4, 6):
        sites = screen(count).window(rng.choice([8, 30])) if rng.random() < 0.5 else screen(count)
        options = {name: rng.random() < 0.5 for name in ("even", "together")}
        batches = with_controls(sites, rng.randint(5, 7), **options)
        run = Run(batches, state, adapt=True, ranks=rng.randint(1, 2))
        if count < 6:
            given += flat(run.step() for _ in range(rng.randint(0, 2)))
            counted += sum(selection.counted.sum() for selection in run.selections)
        state = run.state()
    rest = flat(iter(run.step, []))
    assert flat(iter(Run(batches, state, ranks=3).step, [])) == rest

    for batch in given + rest:
        assert len({key[:2] for key in batch}) == 1 and sum(map(is_control, batch)) == 2
    turns = Counter(flat(given + rest))
    assert sorted(turns) == keys_of(6)
    assert {count for key, count in turns.items() if not is_control(key)} == {1}
    assert counted + sum(selection.counted.sum() for selection in run.selections) == len(turns)
    assert sorted(set(run.rest_of_epoch())) == keys_of(6)


def test_no_batch_of_the_rest_has_only_controls(screen):
    for steps in range(1, 12):
        run = Run(with_controls(screen(3), even=True))
        run.keys(steps)
        rest = flat(iter(Run(with_controls(screen(4), even=True), run.state(), True).step, []))
        assert not any(all(map(is_control, batch)) for batch in rest)


class Sampler:
    """Gives every sample once, in an order that tells the number that `set_epoch` was given."""

    def __init__(self, keys):
        self.keys, self.epoch = keys, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        keys = self.keys[self.epoch :] + self.keys[: self.epoch]
        return (keys[start : start + 5] for start in range(0, len(keys), 5))


STEPS = {
    "batch": lambda s, keys: s.shuffle().batch(5),
    "groups": lambda s, keys: s.window(16).shuffle().batch_by("plate"),
    "quota": lambda s, keys: with_controls(s),
    "lengths": lambda s, keys: s.batch_by_length("txt.nbytes", 6),
    "packed": lambda s, keys: s.batch_packed("txt.nbytes", 7, split=True),
    "sampler": lambda s, keys: s.batch_with(Sampler(keys)),
    "factory": lambda s, keys: s.batch_with(lambda frame: Sampler(list(frame["__key__"]))),
    "late filter": lambda s, keys: s.shuffle().take(999).where("role", lambda r: r != "").batch(5),
}


@pytest.mark.parametrize("after_last_batch", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_between_epochs_any_step_adapts_though_plates_come_and_go(screen, name, after_last_batch):
    run = Run(STEPS[name](screen(3), keys_of(3)))
    run.rest_of_epoch()
    run.keys(run.planner.order.length(1)) if after_last_batch else run.rest_of_epoch()
    state = run.state()
    for stop, start in (5, 1), (6, 2):
        batches = STEPS[name](screen(stop, start), keys_of(stop, start))
        run = Run(batches, state, adapt=True)
        assert not any("new pass" in line or "unfinished" in line for line in run.changes)
        state = run.state()
    if after_last_batch:
        assert run.rest_of_epoch() == []
    assert run.position.epoch == 2
    if name != "late filter":  # take() counts passes from the last change.
        assert run.passes() == {"default": 2}
    given = run.rest_of_epoch()
    assert sorted(set(given)) == keys_of(6, 2)
    assert given == Run(batches, state, ranks=2).keys(99)[: len(given)]
    if name == "sampler":
        assert given[0] == keys_of(6, 2)[2]


def test_a_pass_that_is_left_for_a_sampler_is_reported(screen):
    run = Run(screen(3).batch(5).with_epoch(2))
    run.rest_of_epoch()
    run = Run(screen(3).batch_with(Sampler(keys_of(3))), run.state(), adapt=True)
    assert "source 'default' leaves its pass unfinished, and begins a new one" in run.changes
    assert sorted(run.rest_of_epoch()) == keys_of(3)


@pytest.mark.parametrize("same_sampler", [False, True])
def test_a_source_beside_a_sampler_goes_on_in_its_pass_or_is_reported(screen, same_sampler):
    def mixed(sampled, size):
        sources = screen(sampled).batch_with(Sampler(keys_of(sampled))), screen(6, 2).batch(size)
        return wdsray.mix(sources)

    run = Run(mixed(1, 4))
    seen = run.rest_of_epoch()
    run = Run(mixed(1 if same_sampler else 2, 3), run.state(), adapt=True)
    assert any("every source begins a new pass" in line for line in run.changes) != same_sampler
    plain = [key for key in seen * same_sampler + run.keys(99) if key >= "p2"]
    assert sorted(plain[: len(keys_of(6, 2))]) == keys_of(6, 2)


def test_another_sampler_takes_over_between_epochs_only(screen):
    old, new = (screen(3).batch_with(Sampler(keys_of(3)[::way])) for way in (1, -1))
    run = Run(old)
    run.step()
    with pytest.raises(wdsray.WdsrayError, match="a sampler"):
        Run(new, run.state(), adapt=True)
    run.rest_of_epoch()
    run = Run(new, run.state(), adapt=True)
    assert ["a sampler" in line for line in run.changes] == [True]
    assert run.rest_of_epoch() == new.plan(1)["__key__"].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_quotas_go_on_in_a_mix_and_across_epochs_of_a_set_length(screen, seed):
    rng, state, given = random.Random(seed), None, []
    for count in (2, 3, 4):
        sources = {"few": with_controls(screen(count)), "other": with_controls(screen(6, 4))}
        batches = wdsray.mix(sources, [1, rng.randint(1, 2)], "never").with_epoch(3)
        run = Run(batches, state, adapt=True)
        given += run.batches(rng.randint(1, 3))
        state = run.state()
    assert Run(batches, state, ranks=2).batches(60) == (rest := run.batches(60))
    assert all(sum(map(is_control, batch)) == 2 for batch in given + rest)
    treated = [key for key in keys_of(4) if not is_control(key)]
    assert sorted([key for key in flat(given + rest) if key in treated][: len(treated)]) == treated
