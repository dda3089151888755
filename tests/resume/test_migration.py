"""States that releases have written resume exactly, and adapt as they did."""

import json
from pathlib import Path

import pytest

import wdsray
from tests.resume.runs import Run
from tests.support import released, saved_runs
from tests.support.saved_runs import following, loaded

pytestmark = pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")

PINNED, RUNS = json.loads(saved_runs.PINNED.read_text()), saved_runs.runs()
VERSION_3 = json.loads((saved_runs.STORED / "states-3.json").read_text())


def version_1(name):
    """The state of a run that has never changed, as version 1 held it."""
    state = PINNED[name]["state"]
    return {part: value for part, value in state.items() if part != "history"} | {"format": 1}


@pytest.mark.parametrize("name", RUNS)
def test_a_state_of_any_version_gives_the_batches_that_followed(name):
    batches, pinned = RUNS[name][-1], PINNED[name]
    assert (pinned["state"]["format"], VERSION_3[name]["format"]) == (2, 3)
    states = [pinned["state"], VERSION_3[name]] + [version_1(name)] * (len(RUNS[name]) == 1)
    for state in states:
        loader = loaded(batches)
        assert loader.load_state_dict(state) == []
        saved_again = json.loads(json.dumps(loader.state_dict()))
        assert following(loader) == pinned["batches"]
        assert saved_again["format"] == 3
    assert following(loaded(batches, saved_again)) == pinned["batches"]


@pytest.mark.parametrize("name", [name for name in RUNS if "adapted" in PINNED[name]])
def test_a_state_of_version_2_adapts_as_it_did(name):
    loader = loaded(saved_runs.next_change(), PINNED[name]["state"], adapt=True)
    state = loader.state_dict()
    assert following(loader) == PINNED[name]["adapted"]
    assert following(loaded(saved_runs.next_change(), state)) == PINNED[name]["adapted"]


@pytest.mark.parametrize("name", [name for name in RUNS if len(RUNS[name]) > 1])
def test_the_same_changes_lead_to_the_same_batches_as_they_did(name):
    state = saved_runs.saved_state(RUNS[name])
    assert following(loaded(RUNS[name][-1], state)) == PINNED[name]["batches"]


def test_an_old_state_is_refused_by_another_pipeline():
    for state in (PINNED["shuffle"]["state"], version_1("shuffle")):
        with pytest.raises(wdsray.WdsrayError, match=r"has batch\(4\) where .* has batch\(5\)"):
            loaded(saved_runs.read().shuffle(seed=2).batch(5), state)


def test_quotas_in_a_state_of_version_2_can_be_adapted():
    [old] = RUNS["quota"]
    rest = Run(saved_runs.read().batch(5), PINNED["quota"]["state"], adapt=True).rest_of_epoch()
    assert sorted(rest) == sorted(old.plan().query("batch >= 2 and not reused")["__key__"])


def test_a_stored_state_of_version_2_resumes():
    stored = json.loads(Path(__file__).with_name("state-2.json").read_text())
    assert Run(stored_run(3), stored["state"]).keys(12) == stored["keys"].split()


def stored_run(change):
    """The pipeline after each change of the run that state-2.json is from, two steps apart."""
    samples = wdsray.read(released.STORED / "media" / ("*.tar" if change else "1.tar")).shuffle()
    weights = wdsray.Schedule({0: [1, 1], 50: [1, change + 1]}, ramp=True)
    mixed = wdsray.mix(samples.split({"a": 1, "b": 1}), weights, "all_exhausted")
    return mixed.batch_by("cls", 2) if change == 2 else mixed.batch(change + 2)


def test_released_states_resume_and_can_be_adapted():
    pinned, pipelines = json.loads(released.PINNED.read_text()), released.pipelines()
    for name in ("shuffle", "window", "groups", "join", "draws", "mix", "mix of batches"):
        state = pinned[name]["state"] | {"step": 1, "batch": 1}
        assert state["format"] == 1
        rest = Run(pipelines[name], state).rest_of_epoch()
        adapted = Run(pipelines[name].with_epoch(500), state, adapt=True).keys(40)
        assert len(adapted) > len(rest) > 0
        if name in ("shuffle", "window", "groups", "join"):
            assert sorted(adapted[: len(rest)]) == sorted(rest), name


def test_version_1_takes_new_sources_and_weights_but_not_new_shards():
    def mixed(weights=None, **sources):
        return wdsray.mix(sources, weights, saved_runs.ONCE_EACH).batch(4)

    first, second = saved_runs.read("0.tar"), saved_runs.read("1.tar")
    state, seen = version_1("once each"), Run(RUNS["once each"][0]).keys(2)
    grown = mixed([1, 3, 2], p=first, q=second, r=saved_runs.sides())
    seen += Run(grown, state, adapt=True).rest_of_epoch()
    assert sorted(seen) == sorted(grown.plan()["__key__"])
    for other in (mixed(p=saved_runs.read(), q=second), mixed(p=first)):
        with pytest.raises(wdsray.WdsrayError, match=r"(?s)version 1.*load it into the pipeline"):
            Run(other, state, adapt=True)
