"""No cached file is trusted, and no run depends on being able to store one."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import wdsray
from tests.support.catalogs import catalog_of, shardset
from tests.support.datasets import numbered, write_shards
from wdsray.errors import WdsrayError
from wdsray.index import folder as folder_module
from wdsray.index.shard_index import BLOCK_ROWS

COLUMNS = ["cls", "txt", "json.tags"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    samples = [
        sample | {"json": json.dumps({"tags": [n % 3]} if n % 5 else {}).encode()}
        for n, sample in enumerate(numbered(BLOCK_ROWS + 100))
    ]
    folder = tmp_path_factory.mktemp("data")
    write_shards(folder / "large", samples, 1)
    write_shards(folder / "small", samples[:12], 3)
    return folder


def answers(catalog, seed=0):
    """All that a plan can learn, asked first for a few rows and then for every one."""
    rows, found = np.random.default_rng(seed).permutation(len(catalog)), [catalog.summary]
    for some in (rows[:2], rows):
        found += [catalog.values(column, some) for column in ("__key__", *COLUMNS)]
        found.append(catalog.locate(some, np.column_stack([some - 3, some + 3])))
    return found


def damaged(content, rng):
    at, kind = rng.randrange(len(content)), rng.choice(["bit"] * 5 + ["zeros", "noise", "cut"])
    size = rng.choice([4, 64, 4096])
    patch = {"bit": bytes([content[at] ^ 1 << rng.randrange(8)]), "zeros": bytes(size)}
    patch = patch.get(kind) or rng.randbytes(size)
    rest = b"" if kind == "cut" else patch + content[at + len(patch) :]
    return (content[:at] + rest)[: len(content)]


@pytest.mark.parametrize(("name", "times"), [("small", 60), ("large", 15)])
@pytest.mark.parametrize("kind", ["index", "column", "json"])
def test_damage_at_random_places_changes_no_answer(data, tmp_path, kind, name, times):
    options = {"index_dir": tmp_path, "columns": COLUMNS}
    expected = [answers(catalog_of(data / name, **options)[0], seed) for seed in range(2)]
    sound = {path: path.read_bytes() for path in tmp_path.glob(f"*.{kind}")}
    rng, built = random.Random(0), []
    for turn in range(times):
        path = rng.choice(sorted(sound, key=sound.get))
        path.write_bytes(damaged(sound[path], rng))
        catalog, problems = catalog_of(data / name, built=built, keep_open=turn % 3, **options)
        assert (answers(catalog, turn % 2), problems) == (expected[turn % 2], [])
        path.write_bytes(sound[path])
    assert bool(built) == (kind != "json")  # A summary is made again from the indexes.


def test_a_few_rows_are_found_without_reading_the_others(data, tmp_path):
    catalog_of(data / "large", index_dir=tmp_path)
    [path], built = tmp_path.glob("*.index"), []
    path.write_bytes(path.read_bytes().replace(b"s00600", b"s00666"))
    catalog, _ = catalog_of(data / "large", index_dir=tmp_path, built=built)
    assert (catalog.locate(np.array([5]), None)["key"].to_pylist(), built) == (["s00005"], [])
    assert catalog.values("__key__", np.array([600])).to_pylist() == ["s00600"]
    assert len(built) == 1 and b"s00666" not in path.read_bytes()


def test_many_lost_files_are_built_in_one_round(data, tmp_path):
    expected, built = answers(catalog_of(data / "small", COLUMNS, index_dir=tmp_path)[0]), []
    for path in [*tmp_path.glob("*.index"), *tmp_path.glob("*.json")]:
        path.write_bytes(b"")
    assert answers(catalog_of(data / "small", COLUMNS, built, index_dir=tmp_path)[0]) == expected
    assert list(map(len, built)) == [3]


def test_another_shards_file_under_this_name_is_replaced(data, tmp_path):
    expected = answers(catalog_of(data / "large", COLUMNS, index_dir=tmp_path / "a")[0])
    catalog_of(data / "small", COLUMNS, index_dir=tmp_path / "b")
    for kind in ("*.index", "*.column"):
        for path in (tmp_path / "a").glob(kind):
            shutil.copy(next((tmp_path / "b").glob(kind)), path)
    assert answers(catalog_of(data / "large", COLUMNS, index_dir=tmp_path / "a")[0]) == expected


def test_a_teams_files_mend_a_nodes_and_are_mended_in_turn(data, tmp_path):
    team, built = fsspec.filesystem("memory"), []
    options = {"index_dir": f"memory://{tmp_path.name}", "cache_dir": tmp_path}
    expected = answers(catalog_of(data / "large", COLUMNS, **options)[0])
    [own], [published] = tmp_path.glob("index/*.index"), team.glob(f"/{tmp_path.name}/*.index")
    sound = own.read_bytes()
    for rounds, copy in enumerate([sound, bad := sound.replace(b"s00600", b"s00666")]):
        own.write_bytes(bad)
        team.pipe(published, copy)
        assert answers(catalog_of(data / "large", COLUMNS, built, **options)[0]) == expected
        assert (len(built), own.read_bytes(), team.cat(published)) == (rounds, sound, sound)


def refuse(monkeypatch, folder, code):
    """Tests may run as root, whom no permission stops."""
    draft = folder_module.AtomicFile

    def refusing(path):
        if path.startswith(str(folder)):
            raise OSError(code, os.strerror(code))
        return draft(path)

    monkeypatch.setattr(folder_module, "AtomicFile", refusing)


@pytest.mark.parametrize(
    ("code", "advice"), [(errno.ENOSPC, "free some space"), (errno.EROFS, "a writable folder")]
)
def test_a_cache_that_takes_nothing_costs_one_warning(data, tmp_path, monkeypatch, code, advice):
    expected = answers(catalog_of(data / "small", COLUMNS)[0])
    catalog_of(data / "small", cache_dir=tmp_path)
    refuse(monkeypatch, tmp_path, code)
    with pytest.warns(match=f"(?s)not being saved.*{advice}.*index_dir=") as caught:
        catalog, _ = catalog_of(data / "small", COLUMNS, cache_dir=tmp_path)
    assert (answers(catalog), len(caught)) == (expected, 1)
    with pytest.raises(WdsrayError, match=advice):
        catalog.store(COLUMNS)


def test_what_a_read_only_index_dir_lacks_is_kept_in_the_cache(data, tmp_path, monkeypatch):
    options, built = {"index_dir": tmp_path / "team", "cache_dir": tmp_path / "own"}, []
    catalog_of(data / "small", **options)
    with monkeypatch.context() as patch:
        refuse(patch, tmp_path / "team", errno.EACCES)
        with pytest.warns(match="Permission denied"):
            catalog_of(data / "small", ["cls"], **options)
        catalog, _ = catalog_of(data / "small", ["cls"], built, **options)
        assert catalog.values("cls", np.arange(12)) == pa.array(range(12))
        with pytest.raises(WdsrayError, match="writable"):
            catalog.store(["cls"])
    catalog.store(["cls"])
    shutil.rmtree(tmp_path / "own")
    catalog_of(data / "small", ["cls"], built, **options)[0].values("cls", np.arange(12))
    assert not built


def test_an_index_dir_that_is_a_file_is_named(data, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(match="(?s)index folder .*file.* cannot be written.*writable folder"):
        assert len(catalog_of(data / "small", index_dir=tmp_path / "file")[0]) == 12


@pytest.mark.timeout(60)
def test_a_worker_forked_while_indexing_does_not_keep_the_lock(data, tmp_path):
    folder = folder_module.IndexFolder(shardset(data / "small", tmp_path))
    worker = multiprocessing.get_context("fork").Process(target=signal.pause)
    try:
        with folder.lock("name"):
            worker.start()
        with folder.lock("name"):
            assert worker.is_alive()
    finally:
        worker.kill()
        worker.join()


def test_damage_changes_no_batch(data, tmp_path):
    def batches():
        samples = wdsray.read(data / "small", index_dir=tmp_path).where("cls", range(1, 11))
        with (
            samples.window(8, run=2)
            .shuffle()
            .batch_by("json.tags", 2, missing="keep")
            .loader(local=True, format="numpy") as loader
        ):
            return [(batch["__key__"], batch["txt"]) for batch in loader]

    expected, rng = batches(), random.Random(1)
    for _ in range(10):
        for path in sorted(tmp_path.glob("[!.]*"), key=lambda path: path.read_bytes()):
            if rng.random() < 0.4 and path.stat().st_size:
                path.write_bytes(damaged(path.read_bytes(), rng))
        assert batches() == expected
