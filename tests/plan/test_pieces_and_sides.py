"""The guarantees, for the steps that join, attach, compute and cut, on small real shards."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.datasets import write_shards

seeded = settings(max_examples=25)
LENGTHS = {f"d{n:02d}": n * 7 % 11 for n in range(17)}
ROWS = pd.DataFrame({"g": [2, 0, 2, 2, 3], "row": range(5)})


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def tokens(key):
    return np.arange(LENGTHS[key]) + 100 * int(key[1:])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pieces")
    main = [
        {"__key__": key, "npy": npy(tokens(key)), "json": json.dumps({"g": n % 4}).encode()}
        for n, key in enumerate(LENGTHS)
    ]
    write_shards(root / "main", main, 3)
    write_shards(root / "side", [{"__key__": k, "txt": k.encode()} for k in [*LENGTHS][:2:-1]], 2)
    return root


def group(key):
    return int(key[1:3]) % 4


def pieces(keys, count):
    return [f"{key}#{n}" for key in keys for n in range(count(key))]


# Each step, and what it should make of a list of keys.
STEPS = {
    "join": (
        lambda s: s.join(pd.DataFrame({"g": [0, 1, 2], "x": 1}), {"json.g": "g"}, missing="drop"),
        lambda keys: [key for key in keys if group(key) < 3],
    ),
    "expand": (
        lambda s: s.join(ROWS, {"json.g": "g"}, duplicates="expand", missing="drop"),
        lambda keys: pieces(keys, lambda key: (ROWS["g"] == group(key)).sum()),
    ),
    "chunk": (
        lambda s: s.chunk("npy.length", 4),
        lambda keys: pieces(keys, lambda key: max(1, -(-LENGTHS[key[:3]] // 4))),
    ),
    "with_column": (
        lambda s: s.with_column("n", lambda x: int(x["__key__"][1:3])).where(
            ["n", "json.g"], lambda n, g: (n > 4) | (g == 2)
        ),
        lambda keys: [key for key in keys if int(key[1:3]) > 4 or group(key) == 2],
    ),
}
ORDERS = [lambda s: s, lambda s: s.shuffle(seed=3), lambda s: s.window(8).shuffle(seed=3)]


@st.composite
def recipes(draw):
    names = draw(st.lists(st.sampled_from(list(STEPS)), unique=True, min_size=1))
    return (
        draw(st.booleans()),
        names,
        draw(st.sampled_from(ORDERS)),
        draw(st.integers(0, len(names))),
    )


def build(folder, recipe):
    """The samples, and the keys that a pass should hold."""
    attach, names, order, order_at = recipe
    samples, keys = wdsray.read(folder / "main").decode(), list(LENGTHS)
    if attach:
        samples, keys = samples.attach(wdsray.read(folder / "side"), missing="drop"), keys[3:]
    steps = [STEPS[name][0] for name in names]
    for step in [*steps[:order_at], order, *steps[order_at:]]:
        samples = step(samples)
    for name in names:
        keys = STEPS[name][1](keys)
    return samples, keys


def loader(batches, **options):
    return batches.loader(local=True, format="numpy", **options)


def contents(batches):
    return [[(s["__key__"], s["npy"].tolist(), s.get("row")) for s in batch] for batch in batches]


@seeded
@given(recipe=recipes(), epoch=st.integers(0, 2))
def test_a_pass_holds_each_sample_once_with_its_own_contents(folder, recipe, epoch):
    samples, keys = build(folder, recipe)
    if chunked := "chunk" in recipe[1]:
        samples = (
            samples.select("npy", "txt", "chunk.start")
            if recipe[0]
            else samples.select("npy", "chunk.start")
        )
    with loader(samples.batch(5, collate=list)) as batches:
        batches.set_epoch(epoch)
        found = [sample for batch in batches for sample in batch]
    assert sorted(s["__key__"] for s in found) == sorted(keys) and len(samples) == len(keys)
    for sample in found:
        key, start = sample["__key__"][:3], sample.get("chunk.start", 0)
        assert (
            sample["npy"].tolist() == tokens(key)[start : start + (4 if chunked else 99)].tolist()
        )
        assert sample.get("txt") == (key if recipe[0] else None)


@seeded
@given(recipe=recipes(), ranks=st.integers(1, 3), done=st.integers(0, 2))
def test_any_ranks_resume_with_exactly_the_remaining_batches(folder, recipe, ranks, done):
    batches = build(folder, recipe)[0].batch(3, collate=list)
    whole, first = contents(loader(batches)), loader(batches)
    done = min(done, len(whole) - 1)
    assert contents(batch for _, batch in zip(range(done), first, strict=False)) == whole[:done]
    state, steps = first.state_dict(), set()
    for rank in range(ranks):
        again = build(folder, recipe)[0].batch(3, collate=list)
        resumed = loader(again, rank=rank, world_size=ranks, tail="uneven")
        resumed.load_state_dict(state)
        assert contents(resumed) == whole[done + rank :: ranks]
        steps.add(len(loader(again, rank=rank, world_size=ranks)))
    assert len(steps) == 1


@seeded
@given(size=st.integers(1, 12), overlap=st.integers(0, 11), scale=st.sampled_from([1, 0.1]))
def test_pieces_cover_a_sample_and_none_lies_within_another(folder, size, overlap, scale):
    overlap %= size
    table = pd.DataFrame({"key": list(LENGTHS), "n": np.array([*LENGTHS.values()]) * scale})
    samples = wdsray.read(folder / "main").join(table, "key")
    frame = samples.chunk("n", size * scale, overlap * scale).metadata(
        "chunk.start", "chunk.stop", "n"
    )
    for key, own in frame.groupby(frame["__key__"].str[:3]):
        starts, stops = (
            np.round(own[f"chunk.{end}"].to_numpy() / scale) for end in ("start", "stop")
        )
        assert (starts[0], stops[-1]) == (0, LENGTHS[key])
        assert (stops[:-1] - starts[1:] == overlap).all() and (np.diff(stops) > 0).all()
        assert np.allclose(own["n"] / scale, stops - starts) and own["n"].max() <= size * scale


def test_a_split_before_a_chunk_keeps_each_samples_pieces_together(folder):
    parts = wdsray.read(folder / "main").split({"a": 1, "b": 1})
    a, b = (set(p.chunk("npy.length", 2).metadata()["__key__"].str[:3]) for p in parts.values())
    assert a and b and not a & b and a | b == set(LENGTHS)


@pytest.mark.parametrize("taken", [None, 9])
def test_a_mix_is_cut_and_computed_for_each_source(folder, taken):
    samples = wdsray.read(folder / "main").decode()
    mixed = wdsray.mix(
        {"a": samples, "b": samples.where("json.g", 1)}, stop="all_exhausted_without_replacement"
    )
    mixed = mixed.shuffle().take(taken) if taken else mixed
    chunks = mixed.with_column("n", lambda s: len(s["npy"])).chunk("n", 3)
    found = [t for batch in loader(chunks.batch(4, collate=list)) for s in batch for t in s["npy"]]
    assert sorted(found) == sorted(t for key in mixed.metadata()["__key__"] for t in tokens(key))


@pytest.mark.parametrize("column", ["npy.length", "n"])
def test_packing_after_a_chunk_gives_every_token_once(folder, column):
    samples = wdsray.read(folder / "main").decode().with_column("n", lambda s: len(s["npy"]))
    packed = (
        samples.where(column, lambda n: n > 0).chunk(column, 4).shuffle().batch_packed(column, 8, 2)
    )
    found = np.concatenate([b["npy"][b["segment_ids"] > 0] for b in loader(packed)])
    assert sorted(found) == sorted(token for key in LENGTHS for token in tokens(key))
