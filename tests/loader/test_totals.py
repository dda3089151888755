"""`info.total` and `info.total_of` equal what the ranks would get by adding up their batches."""

import copy
import dataclasses
import json
import pickle
from itertools import zip_longest

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.support.datasets import numbered, write_shards
from wdsray import WdsrayError
from wdsray.media.encoder import encode


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Each has tokens, of which those that are 1 are answers."""
    rng, rows = np.random.default_rng(0), []
    for n in range(53):
        tokens = rng.integers(0, 2, rng.integers(1, 21))
        facts = {
            "answers": int(tokens.sum()),
            "topic": n % 7,
            "control": n < 7,
            "twice": 2 * len(tokens),
        }
        rows.append(
            {"__key__": f"t{n}", "npy": encode("npy", tokens), "json": encode("json", facts)}
        )
    return wdsray.read(write_shards(tmp_path_factory.mktemp("talks"), rows, 3))


def steps_of_all(batches, ranks, tail="pad", state=None, epochs=1):
    """For each step, the batch and the info of each rank that takes it."""
    loaders = [batches.loader(r, ranks, tail, "numpy", local=True) for r in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state, adapt=True)
    for _ in range(epochs):
        hands = [[(batch, loader.info) for batch in loader] for loader in loaders]
        yield from (list(filter(None, step)) for step in zip_longest(*hands))


def assert_adds_up(steps, column, of_batch):
    steps = list(steps)
    assert steps
    for step in steps:
        expected = sum(len(info.keys) for _, info in step), sum(of_batch(b) for b, _ in step)
        assert {(info.total, info.total_of(column)) for _, info in step} == {expected}


def ones(batch):
    return sum(int(row.sum()) for row in batch["npy"])


@pytest.mark.parametrize("tail", ["pad", "drop", "uneven"])
@pytest.mark.parametrize(
    "batching",
    [
        lambda s: s.shuffle().batch(4),
        lambda s: s.batch_by("json.topic", 3, quota=("json.control", {True: 1})),
        lambda s: s.window(16, run=2).shuffle().batch_packed("npy.length", 20, 2),
        lambda s: wdsray.mix([s.batch(2), s.batch_packed("npy.length", 32)]).with_epoch(11),
    ],
)
def test_totals_are_the_sums_of_what_the_ranks_get(talks, batching, tail):
    batches = batching(talks.decode())
    assert_adds_up(steps_of_all(batches, 3, tail, epochs=2), "json.answers", ones)


def test_padding_counts_as_often_as_it_is_given(talks):
    [step] = steps_of_all(talks.decode().batch(30), 5)
    assert [info.padding for _, info in step] == [False] * 2 + [True] * 3
    assert step[0][1].total == 3 * 30 + 2 * 23
    assert_adds_up([step], "json.answers", ones)


def test_a_cut_sample_counts_by_what_is_in_the_step(talks):
    steps = list(
        steps_of_all(talks.shuffle().decode().batch_packed("npy.length", 7, 2, split=True), 2)
    )
    assert_adds_up(steps, "npy.length", lambda batch: (batch["segment_ids"] > 0).sum())
    assert_adds_up(steps, "json.twice", lambda batch: 2 * (batch["segment_ids"] > 0).sum())


def test_pieces_count_by_their_own_columns(talks):
    pieces = talks.chunk("npy.length", 6).decode().with_column("ones", lambda s: s["npy"].sum())
    steps = list(steps_of_all(pieces.shuffle().batch(16), 2))
    assert_adds_up(steps, "npy.length", lambda batch: sum(map(len, batch["npy"])))
    assert_adds_up(steps, "ones", ones)


def test_segments_count_by_their_own_duration(tmp_path):
    wav = encode("wav", np.zeros(8000, np.float32), rate=8000)
    recordings = wdsray.read(write_shards(tmp_path, [{"__key__": "a", "wav": wav}], 1))
    table = pd.DataFrame({"key": "a", "start": [0, 0.5], "seconds": [0.25, 0.125]})
    segments = recordings.join(table, "key", duplicates="expand")
    loader = (
        segments.decode(audio=wdsray.Audio(start="start", duration="seconds"))
        .batch(2)
        .loader(local=True)
    )
    assert [loader.info.total_of("wav.duration") for _ in loader] == [0.375]


@pytest.mark.filterwarnings("ignore:The run goes on")
@pytest.mark.parametrize("size", [4, 3])
def test_totals_follow_a_resume_on_other_ranks_and_a_change(talks, size):
    loader = talks.shuffle().decode().batch(4).loader(0, 2, local=True)
    next(iter(loader))
    early, batches = loader.info, talks.shuffle().decode().batch(size)
    assert_adds_up(steps_of_all(batches, 3, state=loader.state_dict()), "json.answers", ones)
    loader.set_epoch(5)
    first = batches.plan()["__key__"][:8]
    assert early.total_of("json.answers") == sum(talks.decode().get(k)["npy"].sum() for k in first)


def test_totals_beside_a_thread_that_plans_ahead(tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(300), 6))
    with samples.window(16).shuffle().decode().batch(2).loader(format="numpy") as loader:
        for _ in range(2):
            found = [(loader.info.total_of("cls"), batch["cls"].sum()) for batch in loader]
            assert len(found) == 150 and all(type(a) is int and a == b for a, b in found)


def test_nothing_is_looked_up_unless_it_is_asked_for(talks, monkeypatch):
    monkeypatch.setattr("wdsray.plan.ranks.RankSpec.deal_to_all", lambda *_: 1 / 0)
    loader = talks.batch(4).loader(local=True)
    assert len(list(loader)) == 14
    with pytest.raises(ZeroDivisionError):
        _ = loader.info.total


def test_an_info_is_still_plain_values(talks):
    loader = talks.batch(4).loader(local=True)
    next(iter(loader))
    assert json.loads(json.dumps(vars(loader.info))) == dataclasses.asdict(loader.info)
    sent = pickle.loads(pickle.dumps(loader.info))
    assert sent == copy.deepcopy(loader.info) == loader.info
    with pytest.raises(WdsrayError, match="A copy"):
        sent.total_of("json.answers")


def test_mistakes_are_named_at_their_own_step(tmp_path):
    rows = numbered(12)
    del rows[7]["cls"]
    loader = wdsray.read(write_shards(tmp_path, rows, 2)).batch(1).loader(local=True)
    with pytest.raises(WdsrayError, match=r"no 'cls' for total_of.*s00007"):
        for _ in loader:
            assert loader.info.total_of("cls") == loader.info.step
    assert loader.info.step == 7
    with pytest.raises(WdsrayError, match="did you mean 'cls'"):
        loader.info.total_of("clss")
    with pytest.raises(WdsrayError, match=r"needs numbers.*text 7"):
        loader.info.total_of("txt")
    write_shards(tmp_path, rows, 3)
    with pytest.raises(WdsrayError, match="the shards have changed"):
        loader.info.total_of("txt.nbytes")


def test_a_bad_sample_is_told_of_once(tmp_path):
    rows, told = numbered(4), []
    rows[2]["cls"] = b"spoiled"
    samples = wdsray.read(write_shards(tmp_path, rows, 1), on_error=told.append)
    loader = samples.decode().batch(4).loader(local=True)
    assert [(loader.info.total, loader.info.total_of("cls")) for _ in loader] == [(4, 4)]
    assert [error.key for error in told] == ["s00002"]


def test_totals_of_shards_that_are_indexed_at_their_turn(tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(24), 4), counts=6)
    steps = steps_of_all(samples.window(8, run=2).shuffle().decode().batch(5), 2)
    assert_adds_up(steps, "cls", lambda batch: batch["cls"].sum())
