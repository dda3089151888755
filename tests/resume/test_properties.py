"""Random changes at random steps: each source goes on in its pass, and each state resumes."""

import json
import random
from collections import Counter, defaultdict

import pytest

import wdsray
from tests.resume.runs import Run

pytestmark = pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")

STOPS = ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement", "never"]
ORDERS = [lambda s: s, lambda s: s.shuffle(seed=1), lambda s: s.window(8, run=2).shuffle()]
CHOOSING = {
    "a": lambda s: s.with_column("third", lambda n: n == 2, "json.n").where("third", False),
    "b": lambda s: s.unique(["__url__", "json.tokens"], best="json.n"),
    "c": lambda s: s.where("json.n", lambda n: n % 3 != 1),
}
KEPT = {
    "a": lambda key: key[3:] != "2",
    "b": lambda key: key not in ("b3-0", "b3-1", "b3-2"),  # Later ones have as many tokens.
    "c": lambda key: int(key[3:]) % 3 != 1,
}
BATCHINGS = [
    lambda samples: samples.batch(4),
    lambda samples: samples.batch_by("json.tokens", 2),
    lambda samples: samples.batch_by_length("json.tokens", 20),
    lambda samples: samples.batch_by_shape("json", 3, [(8, 8), (4, 16), (16, 4)]),
    lambda samples: samples.batch_packed("json.tokens", 12, 2),
    lambda samples: samples.batch_packed("json.tokens", 20, limits={"json.n": 12}),
]
# These need an end, so `regrouped` cannot use them.
WHOLE_GROUPS = [
    lambda samples: samples.batch_by("json.tokens"),
    lambda samples: samples.batch_by("json.tokens", 3, even=True),
    lambda samples: samples.batch_by("json.tokens", 2, together=True),
]


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """So that these small streams cross the boundaries that long ones do."""
    monkeypatch.setattr("wdsray.plan.order.ENDLESS_WINDOW", 16)


def read(rng, name, paths):
    return CHOOSING[name](rng.choice(ORDERS)(wdsray.read(paths)))


def kept(shards, chosen):
    keys = {
        name: [key for path in paths for key in shards[name][path]]
        for name, paths in chosen.items()
    }
    return {name: set(filter(KEPT[name], keys[name])) for name in keys}


def mixed(rng, sources):
    def row():
        weights = {name: rng.choice([0, 1, 2, 5]) for name in sources}
        return weights | {rng.choice(list(sources)): 1}

    stop, caps = rng.choice(STOPS), {}
    if rng.random() < 0.3:
        caps = {name: rng.choice([1, 1.5, 2]) for name in sources if rng.random() < 0.6}
    weights = row()
    if not caps and rng.random() < 0.3:
        weights = wdsray.Schedule({0: weights, rng.randint(1, 200): row()}, rng.random() < 0.5)
    return wdsray.mix(sources, weights, stop, caps, seed=rng.randrange(2))


def counted(rng, chain):
    if rng.random() < 0.3:
        return chain.with_epoch(rng.randint(3, 30))
    if rng.random() < 0.2 and not chain._pipeline.traits.endless:
        return chain.repeat(rng.choice([None, 2]))
    return chain


def in_order(rng, sources):
    """A pipeline that never starts a source's pass before the last is through."""
    size = rng.randint(1, 7)
    if rng.random() < 0.3:
        return counted(rng, mixed(rng, {name: s.batch(size) for name, s in sources.items()}))
    if len(sources) == 3 and rng.random() < 0.3:
        first, *others = sources
        sources = {first: sources[first], "inner": mixed(rng, {n: sources[n] for n in others})}
        if sources["inner"]._pipeline.traits.endless:
            return wdsray.mix(sources, stop="never").batch(size)
    return counted(rng, counted(rng, mixed(rng, sources)).batch(size))


def alone(rng, sources):
    return counted(rng, counted(rng, sources["a"]).batch(rng.randint(1, 7)))


def regrouped(rng, sources):
    """A pipeline whose later steps hold samples back, across the end of a pass too."""
    batch = rng.choice(BATCHINGS)
    if rng.random() < 0.3:
        return counted(rng, mixed(rng, {name: batch(s) for name, s in sources.items()}))
    return counted(rng, batch(rng.choice(ORDERS)(counted(rng, mixed(rng, sources)))))


class Passes:
    """Checks that nothing comes twice before all of its source has come once."""

    def __init__(self):
        self.come, self.present = {name: set() for name in "abc"}, {}

    def change(self, present):
        for name, keys in self.present.items():
            if keys <= self.come[name]:
                self.come[name] = set()
        self.present = present

    def see(self, key):
        come, present = self.come[key[0]], self.present[key[0]]
        if present <= come:
            come.clear()
        assert key in present - come
        come.add(key)


def assert_resumes(run, batches, ranks):
    state = run.state()
    here, there = (Run(batches, state, ranks=count) for count in (run.ranks, ranks))
    assert here.changes == []
    assert there.batches(8) == here.batches(8) == run.batches(8)
    return state


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 13, 14])
def test_no_sample_is_repeated_or_skipped_whatever_changes(shards, seed):
    rng, passes, state = random.Random(seed), Passes(), None
    chosen = {name: rng.sample(list(shards[name]), 3) for name in "abc"}
    for _ in range(20):
        names = rng.sample("abc", rng.randint(1, 3)) if seed % 4 else ["a"]
        for name in names:
            if rng.random() < 0.4:
                chosen[name] = rng.sample(list(shards[name]), rng.randint(2, 5))
        sources = {name: read(rng, name, chosen[name]) for name in names}
        batches = (in_order if seed % 4 else alone)(rng, sources)
        run = Run(batches, state, adapt=True, ranks=rng.randint(1, 3))
        passes.change(kept(shards, {name: chosen[name] for name in names}))
        for key in run.keys(rng.choice([0, 1, 2, 5, 12])):
            passes.see(key)
        state = assert_resumes(run, batches, rng.randint(1, 4))
    assert len(json.dumps(state)) < 16_000


@pytest.mark.parametrize("seed", range(6))
def test_what_shuffles_and_batch_steps_held_back_comes_first(shards, seed):
    rng, seen, state = random.Random(seed), Counter(), None
    chosen = {name: list(shards[name]) for name in "abc"}
    for _ in range(5):
        batches = regrouped(rng, {name: read(rng, name, paths) for name, paths in chosen.items()})
        run = Run(batches, state, adapt=True, ranks=rng.randint(1, 3))
        seen.update(run.keys(rng.choice([0, 1, 2, 5, 20])))
        state = assert_resumes(run, batches, rng.randint(1, 4))

    sources = {name: read(rng, name, paths) for name, paths in chosen.items()}
    run = Run(wdsray.mix(sources, stop=STOPS[2]).batch(3), state, adapt=True)
    seen.update(run.rest_of_epoch())
    for name, keys in kept(shards, chosen).items():
        assert {seen[key] for key in keys} == {round(run.passes()[name], 6)}


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_stays_one_pass_while_batch_steps_change_and_shards_are_added(shards, seed):
    rng, state, paths, epochs = random.Random(seed), None, list(shards["c"]), defaultdict(list)
    for count in (2, 2, 3, 3, 4, 5, 5, 5):
        batches = rng.choice(BATCHINGS + WHOLE_GROUPS)(
            read(rng, "c", rng.sample(paths[:count], count))
        )
        run = Run(batches, state, adapt=True, ranks=rng.randint(1, 2))
        for _ in range(rng.randint(0, 5)):
            epochs[run.position.epoch] += run.keys(1)
        state = assert_resumes(run, batches, 3)
    run = Run(batches, state)
    epochs[run.position.epoch] += run.rest_of_epoch()
    wholes = [sorted(kept(shards, {"c": paths[:count]})["c"]) for count in range(2, 6)]
    assert all(sorted(keys) in wholes for keys in epochs.values())
    assert sorted(run.rest_of_epoch()) == wholes[-1]
