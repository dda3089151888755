"""`read(counts=...)`: shards are indexed at their turn, and that changes no batch."""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import wdsray
from tests.support.datasets import numbered, write_shards, write_tar
from tests.support.servers import http_server
from tests.support.trainers import dataset_loader
from tests.support.waiting import eventually
from wdsray.errors import ShardError, WdsrayError, WdsrayWarning
from wdsray.loader.rank_plan import RankPlan
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec

SHARDS, EACH = 40, 24
KEYS = [sample["__key__"] for sample in numbered(SHARDS * EACH)]
NAMES = [f"part-{number:03d}.tar" for number in range(SHARDS)]
BRACES = f"part-{{000..{SHARDS - 1:03d}}}.tar"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return Path(write_shards(tmp_path_factory.mktemp("counted"), numbered(len(KEYS)), SHARDS))


@pytest.fixture
def folder(clean, tmp_path):
    """A copy that a test may change."""
    return Path(shutil.copytree(clean, tmp_path / "data"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSRAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def indexed(cache):
    return len(list(cache.glob("index/*.index")))


def shuffled(urls, counts=EACH, **options):
    return wdsray.read(urls, counts=counts, **options).window(16).shuffle()


def loader_of(batches, rank=0, ranks=1):
    return batches.loader(rank, ranks, format="numpy", local=True)


def keys(batches):
    return [batch["__key__"] for batch in batches]


def flat(batches):
    return [key for batch in batches for key in batch]


def shards_asked(server):
    return {path for _, path in server.log if path.endswith(".tar")}


@pytest.mark.parametrize("scheme", ["url", "s3_url"])
def test_the_first_batch_touches_few_shards_and_a_pass_fetches_each_once(clean, cache, scheme):
    with http_server(clean) as server:
        batches = shuffled(getattr(server, scheme)(BRACES)).decode().batch(8)
        loader = loader_of(batches)
        assert len(loader) == len(batches) == len(KEYS) // 8
        assert loader.state_dict()["shards"]["samples"] == len(KEYS)
        assert (len(shards_asked(server)), server.bytes) == (2, 0)
        first = next(iter(loader))
        assert indexed(cache) <= 2 and len(shards_asked(server)) < 12
        found = [first, *loader]
        assert sorted(flat(keys(found))) == KEYS
        assert all([f"s{n:05d}" for n in batch["cls"]] == batch["__key__"] for batch in found)
        assert server.bytes == sum(shard.stat().st_size for shard in clean.iterdir())
        assert next(iter(loader))["__key__"] != first["__key__"]


def test_ranks_scan_ahead_and_share_each_scan_and_a_later_run_scans_nothing(clean, cache):
    with http_server(clean) as server:
        batches = wdsray.read(server.url(BRACES), counts=EACH).window(96).shuffle().batch(16)
        expected = loader_of(batches)._planner.order.whole(0).ids
        with batches.loader(0, 2, format="numpy", prefetch_bytes=1) as pooled:
            steps = iter(pooled)
            found = [next(steps)]
            needed = len({row // EACH for row in expected[:96]})
            eventually(lambda: indexed(cache) >= needed + 6)
            others = keys(loader_of(batches, 1, 2))
            found += steps
        both = [batch for step in zip(keys(found), others, strict=True) for batch in step]
        assert flat(both) == [KEYS[row] for row in expected]
        assert server.bytes == sum(shard.stat().st_size for shard in clean.iterdir())
        shutil.rmtree(cache / "data")
        server.reset()
        next(iter(loader_of(batches)))
        assert 0 < server.bytes < needed * (clean / NAMES[0]).stat().st_size * 0.8


def test_planning_ahead_stops_at_a_shard_that_is_not_indexed_yet(clean):
    planner = Planner(wdsray.read(clean, counts=EACH).batch(8)._pipeline, local=True)
    plan = RankPlan(planner, RankSpec(0, 1, "pad"), Position(), read=None)
    assert [len(plan.advance(10, least)[0]) for least in (0, 1, 0, 0, 1)] == [0, 1, 2, 0, 1]


def mixed(folder):
    sources = {"a": folder / "part-00*.tar", "b": folder / "part-0[123]*.tar"}
    reads = {name: wdsray.read(urls, counts=EACH) for name, urls in sources.items()}
    return wdsray.mix(reads).window(16).shuffle().batch(40)


PIPELINES = {
    "stored": lambda folder: wdsray.read(folder, counts=EACH).batch(40),
    "shuffled": lambda folder: shuffled(folder).batch(40),
    "epochs": lambda folder: shuffled(folder).repeat().batch(40).with_epoch(18),
    "drawn": lambda f: wdsray.read(f, counts=EACH).window(16).resample().batch(40).with_epoch(12),
    "cut": lambda folder: wdsray.read(folder, counts=EACH).take(500).window(16).shuffle().batch(40),
    "mixed": mixed,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_run_resumes_on_other_ranks_whatever_is_indexed(clean, folder, cache, name):
    loader = loader_of(PIPELINES[name](clean))
    loader.set_epoch(1)
    steps = iter(loader)
    next(steps)
    assert indexed(cache) <= 20
    for _ in range(len(loader) % 3 + 2):
        next(steps)
    state, rest = json.loads(json.dumps(loader.state_dict())), keys(steps)
    for urls in (clean, folder):  # Indexed by now; and moved, with no index.
        ranks = [loader_of(PIPELINES[name](urls), rank, 3) for rank in range(3)]
        assert [rank.load_state_dict(state) for rank in ranks] == [[], [], []]
        assert flat(zip(*map(keys, ranks), strict=True)) == rest


def test_a_state_is_refused_for_other_counts_and_adapts_to_other_steps_and_shards(clean):
    loader = loader_of(shuffled([clean / name for name in NAMES[:30]]).batch(8))
    seen = flat(keys(batch for _, batch in zip(range(20), loader, strict=False)))
    state = loader.state_dict()
    with pytest.raises(WdsrayError, match="with other contents"):
        loader_of(shuffled([clean / name for name in NAMES[10:]]).batch(8)).load_state_dict(state)
    with pytest.raises(WdsrayError, match="one run knows them by counts="):
        loader_of(shuffled(clean, None).batch(8)).load_state_dict(state, adapt=True)
    loader = loader_of(shuffled(clean).batch(5))
    with pytest.warns(WdsrayWarning, match="gains 10 shards"):
        loader.load_state_dict(state, adapt=True)
    assert sorted(seen + flat(keys(loader))) == KEYS


def test_looking_at_columns_shows_the_order_of_the_loader(clean, tmp_path):
    samples = shuffled(clean)
    order = flat(keys(loader_of(samples.batch(8))))
    with pytest.warns(WdsrayWarning, match="all shards are indexed, for the column 'cls'"):
        frame = samples.batch(8).plan(columns="cls")
    assert list(frame["__key__"]) == [KEYS[n] for n in frame["cls"]] == order
    assert [sample["__key__"] for sample in samples] == order
    assert samples[5]["__key__"] == order[5] and samples.get(KEYS[7])["cls"] == b"7"
    wdsray.write(samples, tmp_path / "out")
    assert list(wdsray.read(tmp_path / "out").metadata()["__key__"]) == order


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda samples: samples.shuffle(), r"shuffle\(\) draws from all"),
        (lambda samples: samples.where("cls", range(0, 900, 2)).window(16), "column 'cls'"),
        (lambda samples: samples.window(16).select("cls", "txt.nbytes"), "column 'txt.nbytes'"),
    ],
)
def test_a_step_that_needs_the_index_says_so_and_orders_as_without_counts(clean, steps, reason):
    with pytest.warns(WdsrayWarning, match=f"Despite counts=.*{reason}"):
        found = keys(loader_of(steps(wdsray.read(clean, counts=EACH)).batch(8)))
    assert found == keys(loader_of(steps(wdsray.read(clean)).batch(8)))
    with pytest.warns(WdsrayWarning), pytest.raises(WdsrayError, match=r"25 samples.*part-000"):
        len(steps(wdsray.read(clean, counts=EACH + 1)))


def test_rays_datasets_give_the_samples_of_a_loader(clean, cluster):
    samples = shuffled(clean).take(48)
    expected = keys(loader_of(samples.batch(8)))
    assert keys(dataset_loader(samples.batch(8).to_ray())) == expected
    assert [row["__key__"] for row in samples.to_ray().take_all()] == flat(expected)


def test_channels_are_counted_as_stacks(tmp_path):
    write_tar(tmp_path / "a.tar", [(f"s{n}_w{w}.bin", b"x") for n in range(3) for w in "12"])
    with pytest.warns(WdsrayWarning, match="channels= compares"):
        assert len(wdsray.read(tmp_path / "a.tar", counts=3, channels=r"_w(\d)")) == 3


def test_compressed_shards_give_the_same_batches(clean, folder):
    for shard in list(folder.iterdir()):
        shard.write_bytes(gzip.compress(shard.read_bytes()))
    with http_server(folder) as server:
        found = loader_of(shuffled(server.url(BRACES)).batch(96))
        expected = loader_of(shuffled(clean).batch(96))
        assert [batch["txt"] for batch in found] == [batch["txt"] for batch in expected]
        assert server.bytes == sum(shard.stat().st_size for shard in folder.iterdir())


@pytest.mark.parametrize("count", [0, EACH - 1, EACH + 1])
def test_a_wrong_count_names_the_shard_whatever_on_error_says(clean, count):
    counts = dict.fromkeys(NAMES, EACH) | {NAMES[17]: count}
    with pytest.raises(WdsrayError, match=rf"gives {count} samples.*part-017.tar.*holds {EACH}"):
        keys(loader_of(shuffled(clean, counts, on_error="skip").batch(8)))


def test_a_short_last_shard_is_found_before_the_first_batch(folder):
    write_tar(folder / NAMES[-1], [("last.cls", b"1")])
    with pytest.raises(WdsrayError, match=rf"{NAMES[-1]}', but it holds 1\."):
        shuffled(folder).batch(8).loader()


@pytest.mark.parametrize("order", [lambda s: s, lambda s: s.window(16).shuffle()])
def test_damage_follows_on_error_and_ranks_keep_in_step(folder, order):
    (folder / NAMES[3]).write_bytes((folder / NAMES[3]).read_bytes()[: 10 * 2048 + 100])
    (folder / NAMES[5]).write_bytes(b"<html>")
    (folder / NAMES[6]).unlink()
    files = [(f"{key}.cls", b"1") for key in KEYS[8 * EACH : 9 * EACH]]
    write_tar(folder / NAMES[8], [*files, files[4]])
    lost = {*KEYS[3 * EACH + 9 : 4 * EACH], *KEYS[5 * EACH : 7 * EACH], KEYS[8 * EACH + 4]}
    with http_server(folder) as server:
        with pytest.raises(wdsray.DataError, match=r"part-00[3568]\.tar"):
            keys(loader_of(order(wdsray.read(server.url(BRACES), counts=EACH)).batch(8)))
        errors = []
        batches = order(wdsray.read(server.url(BRACES), counts=EACH, on_error=errors.append))
        steps, found = Counter(), []
        for rank in range(3):
            for batch in (loader := loader_of(batches.batch(8), rank, 3)):
                steps[rank] += 1
                found += [] if loader.info.padding else batch["__key__"]
    assert steps == dict.fromkeys(range(3), len(KEYS) // 24)
    assert sorted(found) == sorted(set(KEYS) - lost)
    assert {error.shard for error in errors} == {server.url(NAMES[n]) for n in (3, 5, 6, 8)}


def test_the_failure_budget_counts_lost_shards_and_not_their_samples(folder):
    (folder / NAMES[0]).write_bytes(b"")
    counts = dict.fromkeys(NAMES, EACH) | {NAMES[0]: 5000}
    assert sum(1 for _ in wdsray.read(folder, counts=counts, on_error="skip")) == len(KEYS) - EACH
    with pytest.raises(ShardError, match="is empty"):
        wdsray.read(folder, counts=counts)[0]
    for name in NAMES[1:-1]:
        (folder / name).write_bytes(b"")
    with pytest.raises(WdsrayError, match="shards were skipped, which is over the failure budget"):
        keys(loader_of(wdsray.read(folder, counts=EACH, on_error="skip").batch(200)))


def test_counts_come_from_the_files_of_open_clip_timm_and_img2dataset(tmp_path):
    sizes = {"00000.tar": 3, "00001.tar": 5, "00002.tar": 2}
    for name, size in sizes.items():
        write_tar(tmp_path / name, [(f"{name[:5]}{n}.cls", b"1") for n in range(size)])
        stats = {"count": 10, "successes": size, "status_dict": {"success": size}}
        (tmp_path / f"{name[:5]}_stats.json").write_text(json.dumps(stats, indent=4))
    (tmp_path / "sizes.json").write_text(json.dumps(sizes | {"extra.tar": 1}), "utf-8-sig")
    train = {"name": "train", "filenames": [*sizes], "shard_lengths": [*sizes.values()]}
    splits = {"train": train, "validation": {"filenames": ["v.tar"], "shard_lengths": [9]}}
    (tmp_path / "_info.json").write_text(json.dumps({"name": "set", "splits": splits}))
    with http_server(tmp_path) as server:
        by_url = {server.url(name): size for name, size in sizes.items()}
        files = "sizes.json", "_info.json", "*_stats.json"
        for counts in (sizes, by_url, *files, *(tmp_path / file for file in files)):
            for urls in (tmp_path, server.url("{00000..00002}.tar")):
                assert len(flat(keys(loader_of(wdsray.read(urls, counts=counts).batch(4))))) == 10


def test_shards_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for name, size in (("a", 2), ("b", 3), ("c", 1)):
        write_shards(tmp_path / name, numbered(size, name), 1)
    counts = {"a/part-000.tar": 2, "b/part-000.tar": 3}
    assert len(wdsray.read(tmp_path / "{a,b}", counts=counts)) == 5
    with pytest.raises(WdsrayError, match=r"no count for '\S+c/part-000.tar' \(1 of 3 shards"):
        len(wdsray.read(tmp_path / "{a,b,c}", counts=counts))


def test_bad_counts_and_ranges_are_refused_before_any_scan(folder, cache):
    for counts in (0, 2.5, True, [1, 2], {"a.tar": -1}, {"a.tar": "3"}):
        with pytest.raises((TypeError, ValueError), match="counts"):
            wdsray.read(folder, counts=counts)
    (folder / "list.json").write_text("[1, 2]")
    for name, message in (("sizes.json", "is not there"), ("list.json", "holds no counts")):
        with pytest.raises(WdsrayError, match=f"{name}'.* {message}"):
            len(wdsray.read(folder, counts=name))
    with http_server(folder) as server, pytest.raises(WdsrayError, match=r"no shard.*part-040"):
        len(wdsray.read(server.url("part-{000..040}.tar"), counts=EACH))
    assert not indexed(cache)
