"""A function's digest and its generators cover all that it holds, however it is built."""

import functools
import os
import pickle
import random
import subprocess
import sys
import threading
from dataclasses import dataclass, field, make_dataclass

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings

import wdsray
from tests.common import programs
from tests.common.programs import GENERATORS, found_in, graphs, run, script
from tests.support.datasets import numbered, write_shards
from wdsray.common import walk
from wdsray.common.generators import seed_all
from wdsray.common.walk import attributes_of, digest_of, generators_of


@settings(max_examples=150)
@given(graphs())
def test_any_edit_changes_the_digest(nodes):
    edits = [None, *(n for n, (kind, _, _) in enumerate(nodes) if kind not in GENERATORS)]
    assert len({digest_of(run(script(nodes, edit))["value"]) for edit in edits}) == len(edits)


@settings(max_examples=200)
@given(graphs())
def test_every_generator_is_found_once_and_its_state_does_not_count(nodes):
    scope = run(script(nodes))
    held = [scope[f"v{n}"] for n, (kind, _, _) in enumerate(nodes) if kind in GENERATORS]
    found, digest = generators_of(scope["value"]), digest_of(scope["value"])
    assert sorted(map(id, found)) == sorted(map(id, held))
    seed_all(1, found)
    assert digest_of(scope["value"]) == digest


@pytest.fixture(scope="module")
def elsewhere():
    """Gives what another process finds in a script's value, and in a pickle."""
    command = [sys.executable, "-m", programs.__name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, env=os.environ | {"PYTHONHASHSEED": "1"}) as process:

        def ask(text, pickled):
            pickle.dump((text, pickled), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield ask


@settings(max_examples=200)
@given(graphs())
def test_another_process_finds_the_same_also_in_a_pickle(elsewhere, nodes):
    value = run(script(nodes))["value"]
    here = found_in(value)
    assert elsewhere(script(nodes), cloudpickle.dumps(value)) == [here, here]
    assert found_in(value) == here


def test_generators_that_the_last_release_found_keep_their_places():
    scope = run(
        programs.HEADER
        + """
a, b, c, d, e, new = map(random.Random, range(6))

class Step:
    shared = c
    shortcut = staticmethod(e.random)

    def __call__(self, sample, by=b):
        return d.random()

value = Step()
value.queue, value.nested, value.own = collections.deque([new, e]), [[[[[e]]]]], a
"""
    )
    assert generators_of(scope["value"]) == [scope[name] for name in [*"acdbe", "new"]]


def test_a_samplers_parts_are_its_attributes_and_short_lists_depth_first():
    class Part:
        shared = random.Random()

        def __init__(self, **attributes):
            vars(self).update(attributes)

    inner, last = Part(), Part()
    listed = [middle := Part(inner=inner)]
    sampler = Part(listed=listed, named={"a": Part()}, long=[Part()] * 65, last=last)
    parts = [part for part in attributes_of(sampler) if isinstance(part, Part | random.Random)]
    assert parts == [sampler, middle, inner, last]


def test_looking_for_generators_neither_pickles_nor_enters_bulk_data(monkeypatch):
    class Tokenizer:
        def __reduce_ex__(self, protocol):
            pytest.fail("pickled")

    rows, visited, parts = [(n, str(n)) for n in range(100_000)], [], walk._parts
    monkeypatch.setattr(walk, "_parts", lambda thing: visited.append(thing) or parts(thing))
    function = functools.partial(print, rows, Tokenizer(), own := random.Random())
    assert generators_of(function) == [own] and len(visited) < 100


def test_the_state_of_a_generator_that_is_not_seeded_counts():
    assert len({digest_of([0] * 2000 + [random.Random(seed)]) for seed in (1, 1, 2)}) == 2


def test_drawing_from_the_global_generators_changes_no_digest():
    held = [random.choice, np.random.rand, torch.default_generator]
    before = digest_of(held)
    _ = random.random(), np.random.rand(), torch.rand(1)
    assert digest_of(held) == before and generators_of(held) == []


class Unpicklable:
    def __init__(self, value):
        self.lock, self.value = threading.Lock(), value

    def __getstate__(self):
        raise TypeError


def linear(weight):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.constant_(model[0].weight, weight)
    return model


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        Unpicklable,
        linear,
        lambda value: torch.jit.script(linear(value)),
        lambda value: functools.cache(lambda: value),
        lambda value: np.array([None] * 2000 + [value]),
        lambda value: {"a": value}.values(),
    ],
)
def test_values_that_pickle_oddly_or_not_at_all_count(make):
    assert digest_of(make(1)) == digest_of(make(1)) != digest_of(make(2))


def test_what_a_dataclass_has_cached_does_not_count():
    @dataclass
    class Step:
        @functools.cached_property  # noqa: TID251
        def table(self):
            return [1]

    before = digest_of(step := Step())
    assert step.table and digest_of(step) == before


def test_our_own_classes_can_move_gain_fields_and_be_renamed():
    def ours(module, name, fields):
        cls = make_dataclass(name, fields)
        cls.__module__ = f"wdsray.{module}"
        return cls(7)

    first, renamed = ours("a", "Map", ["x"]), ours("a", "Apply", ["y"])
    assert digest_of(first) == digest_of(ours("b", "Map", ["x", ("y", int, field(default=0))]))
    assert digest_of(first) != digest_of(renamed)
    assert digest_of(first, own_names=False) == digest_of(renamed, own_names=False)


class Scorer:
    def __init__(self, weight):
        self.weight = weight

    @torch.no_grad()
    def score(self, sample):
        return self.weight * int(sample["cls"])


def test_each_function_gets_a_column_of_its_own(tmp_path):
    import library

    samples = wdsray.read(write_shards(tmp_path, numbered(3), 1))

    def column(function):
        return samples.with_column("q", function).metadata("q")["q"].tolist()

    assert [column(Scorer(weight).score) for weight in (1, 100)] == [[0, 1, 2], [0, 100, 200]]
    assert [column(lambda _, f=f: f()[2]) for f in library.lambdas(0, 0)] == [[0] * 3, [1] * 3]


SCRIPT = """
import functools, threading
import numpy as np
import helper
from wdsray.common.walk import digest_of

LIMIT, TABLE, LOCK = 1, np.arange(2000), threading.Lock()

class Step:
    names = {"a", "b", "c"}

    def __init__(self, scale):
        self.scale = scale

    @property
    def twice(self):
        return self.scale * 2

    def __call__(self, x, by=3):
        with LOCK:
            return [helper.clean(y) + LIMIT + TABLE[y] for y in x if y in {"p", "q"}]

print(digest_of(functools.partial(Step(4), by=5)))
"""
EDITS = [("= 1,", "= 9,"), ("(2000)", "(2000) % 1999"), ('"c"', '"d"'), ("* 2", "* 9")]
EDITS += [("Step(4)", "Step(9)"), ("by=5", "by=9"), ("+ LIMIT", "- LIMIT"), ("+ 6", "+ 9")]


def test_a_function_has_one_identity_in_every_process_until_it_is_edited(tmp_path):
    def identity(old="", new="", seed="0"):
        (tmp_path / "job.py").write_text(SCRIPT.replace(old, new))
        (tmp_path / "helper.py").write_text("def clean(y): return y + 6".replace(old, new))
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-B", tmp_path / "job.py"], env=environment)

    first = identity()
    assert identity(seed="1") == identity("class Step", "# A remark.\nclass Step") == first
    assert len({first, *(identity(*edit) for edit in EDITS)}) == len(EDITS) + 1
