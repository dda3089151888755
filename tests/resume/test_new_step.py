"""docs/architecture.md shows true code, and its toy step needs no edit elsewhere."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import wdsray
from tests.resume.runs import Run
from tests.support.plans import flat
from wdsray.plan import batch_fixed
from wdsray.plan.order import DerivedOrder
from wdsray.plan.step import PlanStep

pytestmark = pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def block_with(text):
    blocks = re.findall(r"^```py\w*\n(.*?)^```", PAGE.read_text(), re.S | re.M)
    return next(block for block in blocks if text in block)


@pytest.fixture
def toy():
    names = {"__name__": __name__}
    exec(block_with("class ReverseStep"), names)
    return names


def test_the_docs_show_a_real_step_as_it_is():
    assert Path(batch_fixed.__file__).read_text().endswith(block_with("class FixedBatchStep"))


@pytest.mark.parametrize("steps", [0, 2, 5])
def test_a_new_step_resumes_and_adapts(shards, toy, steps):
    def batches(count, block):
        samples = wdsray.read(list(shards["a"])[:count]).shuffle()
        return samples._then(toy["ReverseStep"](block)).batch(3)

    run = Run(batches(4, 7))
    seen, state = run.keys(steps), run.state()
    assert Run(batches(4, 7), state).batches(12) == run.batches(12)
    with pytest.raises(wdsray.WdsrayError, match=r"reverse\(7\) where .* reverse\(4\)"):
        Run(batches(4, 4), state)
    seen += Run(batches(5, 4), state, adapt=True).rest_of_epoch()
    assert sorted(seen) == sorted(flat(shards["a"].values()))


def test_a_new_step_with_a_function_is_replayed_with_the_current_one(shards, toy):
    @dataclass(frozen=True)
    class ReverseByStep(PlanStep):
        block: object

        method = "reverse_by"
        adapts_midway = True

        def order(self, parent, later):
            return toy["Reverse"](parent, self.block())

    def batches(block, size):
        return wdsray.read(list(shards["a"]))._then(ReverseByStep(lambda: block)).batch(size)

    run = Run(batches(7, 3))
    seen, state = run.keys(3), run.state()
    seen += Run(batches(7, 4), state, adapt=True).rest_of_epoch()
    assert sorted(seen) == sorted(flat(shards["a"].values()))
    with pytest.raises(wdsray.WdsrayError, match="no longer come out as they did"):
        Run(batches(8, 4), state, adapt=True)


@dataclass(frozen=True)
class EveryStep(PlanStep):
    n: int

    method = "every"

    def order(self, parent, later):
        return Every(parent, self.n)


class Every(DerivedOrder):
    def __init__(self, parent, n):
        super().__init__(parent)
        self.n = n

    def length(self, epoch, enough=None):
        return -(-self.parent.length(epoch) // self.n)

    def at(self, epoch, positions):
        return self.parent.at(epoch, positions * self.n)


def test_a_new_step_that_drops_samples_loses_none_to_adapting(shards):
    thinned = wdsray.read(list(shards["a"]))._then(EveryStep(3))
    run = Run(thinned.batch(2))
    run.keys(1)
    with pytest.raises(wdsray.WdsrayError, match=r"which samples every\(\) gives"):
        Run(thinned.batch(3), run.state(), adapt=True)


def test_a_new_step_cannot_take_the_name_of_another():
    with pytest.raises(TypeError, match="ShuffleStep has the method 'shuffle'"):
        type("MyStep", (PlanStep,), {"method": "shuffle"})
