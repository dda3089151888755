"""Batches as a loader gives them: groups and quotas, samplers on a table, and packed rows."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wdsray
from tests.support.datasets import screen, write_shards
from tests.support.payloads import assert_same

LENGTHS = [0, *np.random.default_rng(0).integers(1, 33, 119).tolist()]


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("wells"), screen(), 3))


def tokens(number):
    return np.arange(1, LENGTHS[number] + 1, dtype=np.uint16) + 100 * number


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    def stored(number):
        np.save(file := io.BytesIO(), tokens(number))
        return {"__key__": f"{number:03d}", "npy": file.getvalue(), "cls": b"%d" % LENGTHS[number]}

    return write_shards(tmp_path_factory.mktemp("documents"), list(map(stored, range(120))), 2)


def loaded(batches, *ranks, **options):
    """Each batch with its `info`, and the loader's stats."""
    with batches.loader(*ranks, **{"format": "numpy", "local": True} | options) as loader:
        return [(batch, loader.info) for batch in loader], loader.stats()


def test_info_names_the_group_and_reused_samples_are_counted(wells):
    batches = wells.shuffle().decode().batch_by("json.experiment", 5, quota=("cls", {0: 2}))
    steps, stats = loaded(batches)
    for batch, info in steps:
        assert {about["experiment"] for about in batch["json"]} == {info.group}
        assert (batch["cls"] == 0).sum() == 2
    plan = batches.plan()
    assert stats["reused_samples"] == stats["samples"] - 99 == plan["reused"].sum() > 0
    assert plan["__key__"][~plan["reused"]].is_unique
    assert steps[-1][1].passes == {"default": 1}


def test_a_group_of_several_columns_or_groups_and_none_for_other_steps(wells):
    sources = {
        "pairs": wells.decode().batch_by(["json.experiment", "cls"], 2, groups=3),
        "plain": wells.decode().batch(6),
    }
    for batch, info in loaded(wdsray.mix(sources))[0]:
        own = [(j["experiment"], c) for j, c in zip(batch["json"], batch["cls"], strict=True)]
        assert info.group == (own[::2] if batch["__source__"][0] == "pairs" else None)


def test_a_quota_that_a_group_cannot_meet_names_the_group_and_the_values(wells):
    with pytest.raises(wdsray.SampleError, match=r"(?s)key 'e\d\d.*group 'e\d\d'.*'0'.*holds \d"):
        wells.batch_by("json.experiment", 5, quota=("cls", {"0": 2})).plan()


class ByExperiment:
    def __init__(self, table, column=None):
        self.table, self.column = table, column

    def __iter__(self):
        for _, rows in self.table.groupby(self.table["__key__"].str[:3]):
            yield rows.index if self.column is None else rows[self.column]


@pytest.fixture
def table():
    """The user's own, in another order than the shards."""
    return pd.DataFrame({"__key__": sorted(sample["__key__"] for sample in screen())})


def experiments_in_a_batch(batches):
    return batches.plan(columns="json.experiment").groupby("batch")["json.experiment"].nunique()


def test_a_sampler_on_the_users_table_runs_unchanged_with_keys(wells, table):
    frame = wells.metadata()
    for batches in [
        wells.batch_with(ByExperiment(table), keys=table["__key__"]),
        wells.shuffle().batch_with(ByExperiment(table), keys=table["__key__"].to_numpy()),
        wells.batch_with(ByExperiment(table, "__key__")),
        wells.batch_with(ByExperiment(frame)),
        wells.batch_with(ByExperiment),
    ]:
        with warnings.catch_warnings(action="error"):
            assert experiments_in_a_batch(batches).tolist() == [1] * 13


def test_without_keys_such_a_sampler_gets_one_warning(wells, table):
    batches = wells.batch_with(ByExperiment(table))
    with pytest.warns(UserWarning, match=r"(?s)rows of metadata\(\).*keys=") as caught:
        assert experiments_in_a_batch(batches).max() > 1
        batches.plan(epoch=1)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s: s.batch_with([[0, 1]], keys=["e00w00", 7]), r"1 keys .* '7'.* look like 'e"),
        (lambda s: s.batch_with([[2]], keys=["a", "b"]), "0 to 1: the places in keys="),
        (lambda s: s.batch_with([["e00w00"], [1]]), "both keys and indexes"),
        (lambda s: s.batch_with(["e00w00"]), "not a list of indexes or keys"),
        (lambda s: s.batch_with([[0]], keys="key"), "such as table"),
        (lambda s: s.batch_with([[0]], keys=["a", float("nan")]), "holds nan"),
        (lambda s: wdsray.mix({"a": s, "b": s}).batch_with([[0]], keys=["e01w00"]), "several"),
    ],
)
def test_keys_that_name_no_one_sample_are_explained(wells, write, message):
    with pytest.raises((wdsray.WdsrayError, TypeError), match=message):
        write(wells).plan()


@pytest.mark.parametrize("split", [False, True])
def test_packed_rows_hold_what_the_plan_says(documents, split):
    samples = wdsray.read(documents).window(50).shuffle().decode()
    batches = samples.batch_packed("cls", 32, rows=3, split=split, value={"npy": 9})
    plan, seen = batches.plan(), []
    for (batch, _), (_, planned) in zip(loaded(batches)[0], plan.groupby("batch"), strict=True):
        wanted = {"npy": [], "segment_ids": [], "position_ids": []}
        for row in range(3):
            own = planned[planned["row"] == row][["__key__", "start", "stop"]].to_numpy()
            parts = [tokens(int(key))[start:stop] for key, start, stop in own]
            parts.append(np.full(32 - sum(map(len, parts)), 9, np.uint16))
            ids = [*range(1, len(parts)), 0]
            wanted["npy"].append(np.concatenate(parts))
            wanted["segment_ids"].append(np.repeat(ids, list(map(len, parts))))
            wanted["position_ids"].append(np.concatenate([np.arange(len(p)) for p in parts]))
        assert_same({n: batch[n] for n in wanted}, {n: np.stack(r) for n, r in wanted.items()})
        firsts = np.flatnonzero(batch["position_ids"].ravel() == 0)
        assert_same(batch["cu_seqlens"], np.append(firsts, 96).astype(np.int32))
        assert batch["__key__"] == planned["__key__"].tolist()
        seen += batch["npy"][batch["segment_ids"] > 0].tolist()
    assert sorted(seen) == np.concatenate(list(map(tokens, range(120)))).tolist()


def test_chunks_of_long_documents_are_packed_whole(documents):
    batches = wdsray.read(documents).chunk("cls", 8).shuffle().decode().batch_packed("cls", 8, 5)
    seen = [batch["npy"][batch["segment_ids"] > 0] for batch, _ in loaded(batches)[0]]
    assert sorted(np.concatenate(seen)) == np.concatenate(list(map(tokens, range(120)))).tolist()


def test_workers_give_the_same_packs_and_they_resume_on_other_ranks(workers, documents):
    sources = {name: wdsray.read(documents).decode().to_tuple("npy") for name in "ab"}
    batches = wdsray.mix(sources, {"a": 2, "b": 1}).shuffle().batch_packed("cls", 20, 2, split=True)
    whole = [batch for batch, _ in loaded(batches)[0]]
    with batches.loader(0, 3, format="numpy", local=True) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with batches.loader(1, 2, "uneven", "numpy") as loader:
        loader.load_state_dict(state)
        assert_same(list(loader), whole[3:][1::2])


@pytest.mark.parametrize("split", [False, True])
def test_a_wrong_length_is_an_error_that_follows_on_error(documents, split):
    def lengthened(sample):
        ids = [*sample["npy"].tolist(), *[1] * (sample["__key__"] == "007")]
        return {"input_ids": ids, "weights": [0.5] * len(ids)}

    def packed(**options):
        samples = wdsray.read(documents, **options).decode().map(lengthened)
        return samples.batch_packed("cls", 64, split=split)

    said = f"key '007', field 'input_ids': it has {LENGTHS[7] + 1} items, but 'cls' says"
    with pytest.raises(wdsray.SampleError, match=said):
        loaded(packed())
    steps, stats = loaded(packed(on_error="skip"))
    assert sum(batch["weights"].sum() for batch, _ in steps) == (sum(LENGTHS) - LENGTHS[7]) / 2
    assert stats["skipped_samples"] == (packed().plan()["__key__"] == "007").sum()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s, "no array to pack among .*'bytes'"),
        (lambda s: s.decode().map(lambda x: {"position_ids": x["npy"]}), "would overwrite"),
        (lambda s: s.decode().map(lambda x: {"ab"[x["cls"] % 2]: x["npy"]}), "uint16 or absent"),
    ],
)
def test_what_cannot_be_packed_is_explained(documents, change, message):
    with pytest.raises(wdsray.WdsrayError, match=message):
        loaded(change(wdsray.read(documents)).batch_packed("cls", 200))


def packed_with(documents, fields, **options):
    """The first batch, with the fields that a function makes of each sample's tokens."""
    samples = wdsray.read(documents, on_error="skip").decode()
    return samples.map(lambda x: fields(x["npy"])).batch_packed("cls", 50, 3, **options)[0]


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist])
@pytest.mark.parametrize(
    ("options", "ignored"),
    [({}, -100), ({"split": True}, -100), ({"value": 9}, -100), ({"value": {"labels": -1}}, -1)],
)
def test_no_label_is_padding_or_begins_a_segment(documents, form, options, ignored):
    samples = wdsray.read(documents).take(9).decode()
    samples = samples.map(lambda x: dict.fromkeys(["ids", "labels"], form(x["npy"])))
    [(batch, _)] = loaded(samples.batch_packed("cls", 50, 6, **options))[0]
    known = (batch["segment_ids"] > 0) & (batch["position_ids"] > 0)
    assert (batch["segment_ids"] == 0).any()
    assert_same(batch["labels"], np.where(known, batch["ids"].astype(np.int64), ignored))


def test_a_value_for_no_packed_field_is_refused(documents):
    with pytest.raises(wdsray.WdsrayError, match="did you mean 'labels'"):
        packed_with(documents, lambda ids: {"labels": ids}, value={"label": -100})


def test_whole_numbers_are_packed_beside_floats(documents):
    batch = packed_with(documents, lambda ids: {"w": [(1, 0.5)[len(ids) % 2]] * len(ids)})
    assert set(batch["w"][batch["segment_ids"] > 0].tolist()) == {1, 0.5}
    with pytest.raises(wdsray.WdsrayError, match="int64 or float64"):
        packed_with(documents, lambda ids: {"w": [(2**53 + 1, 0.5)[len(ids) % 2]] * len(ids)})


@pytest.mark.parametrize(
    "media",
    [np.ones((4, 4, 3)), [np.ones((4, 4))], {"a": np.ones(3)}, Image.new("L", (4, 4)), b"\xff"],
    ids=type,
)
def test_samples_with_media_are_not_split(documents, media):
    assert packed_with(documents, lambda ids: {"ids": ids, "jpg": media})["ids"].shape == (3, 50)
    with pytest.raises(wdsray.WdsrayError, match="cannot cut field 'jpg'"):
        packed_with(documents, lambda ids: {"ids": ids, "jpg": media}, split=True)


def test_samples_with_metadata_are_split(documents):
    about = {"txt": b"raw", "json": {"tags": ["a"], "box": [1, 2]}, "score": np.float32(1)}
    assert packed_with(documents, lambda ids: {"ids": ids, **about}, split=True)["ids"].any()
