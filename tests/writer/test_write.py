"""`wdsray.write`: what it writes, and who can read it."""

import gzip
import io
import re
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import webdataset

import wdsray
from tests.support.datasets import image_bytes, numbered, write_shards, write_tar
from tests.support.servers import SECRET, s3_server
from wdsray.common.limits import Limits
from wdsray.index.shard_index import ShardIndex, scan
from wdsray.index.tar.keys import KeyRule
from wdsray.storage.urls import sidecar_url

pytestmark = pytest.mark.usefixtures("cluster")

PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
ODD = [
    {"__key__": key, "png": image_bytes(PIXELS + n), "json": b' {"n":%d}\n' % n, **more}
    for n, (key, more) in enumerate(
        [
            ("plain", {"txt.gz": gzip.compress(b"hello", 1, mtime=7)}),
            ("v1.2/größe 图", {"txt.gz": b"not gzip at all"}),
            ("long/" + "k" * 180, {"txt.gz": b""}),
        ]
    )
]


def members(*urls):
    found = []
    for url in urls:
        with tarfile.open(url) as tar:
            found += [(member.name, tar.extractfile(member).read()) for member in tar]
    return found


def fields(samples):
    return [{k: v for k, v in s.items() if k == "__key__" or k[:2] != "__"} for s in samples]


def test_other_readers_get_the_very_bytes_that_went_in(tmp_path):
    urls = wdsray.write(wdsray.read(write_shards(tmp_path / "in", ODD, 1)), tmp_path / "out")
    assert urls == [str(tmp_path / "out/part-000000.tar")]
    assert fields(wdsray.read(urls)) == ODD
    assert fields(webdataset.WebDataset(urls, shardshuffle=False)) == ODD
    assert fields(ray.data.read_webdataset(urls, decoder=None).take_all()) == ODD
    done = subprocess.run(["tar", "xf", urls[0], "-C", tmp_path], capture_output=True, check=True)
    assert not done.stderr
    for name, data in members(tmp_path / "in/part-000.tar"):
        assert (tmp_path / name).read_bytes() == data


def test_we_read_what_the_others_write(tmp_path):
    samples = numbered(3)
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as writer:
        for sample in samples:
            writer.write(sample)
    subprocess.run("tar xf a.tar && tar cf b.tar s0*", shell=True, cwd=tmp_path, check=True)
    rows = ray.data.from_items(samples, override_num_blocks=1)
    rows.write_webdataset(str(tmp_path / "c"), encoder=None)
    assert fields(wdsray.read([tmp_path / name for name in ("a.tar", "b.tar", "c")])) == samples * 3


def test_shards_are_full_and_do_not_depend_on_blocks_or_tasks(tmp_path):
    samples = [{"__key__": f"k{n:03d}", "bin": bytes(n * 37 % 1500)} for n in range(90)]
    samples[40]["bin"] = bytes(30_000)
    readers = wdsray.Readers(num_cpus=2)
    sources = [
        wdsray.read(write_shards(tmp_path / "a", samples, 4)),
        wdsray.read(write_shards(tmp_path / "b", samples, 1), readers=readers),
        ray.data.from_items(samples, override_num_blocks=7),
    ]
    results = [
        wdsray.write(source, tmp_path / f"out{n}", max_samples=11, max_bytes=16_000)
        for n, source in enumerate(sources)
    ]
    contents = [[Path(url).read_bytes() for url in urls] for urls in results]
    assert contents[0] == contents[1] == contents[2]
    shards = [members(url) for url in results[0]]
    assert [data for shard in shards for _, data in shard] == [s["bin"] for s in samples]
    for shard, data, after in zip(shards, contents[0], shards[1:], strict=False):
        assert len(shard) <= 11 and (len(data) <= 16_000 or len(shard) == 1)
        assert len(shard) == 11 or len(data) + 512 + -(-len(after[0][1]) // 512) * 512 > 16_000
    assert not sources[2].context.execution_options.preserve_order


def test_the_index_equals_a_scan_and_spares_readers_one(tmp_path, monkeypatch):
    from wdsray.index import indexer as build

    [url] = wdsray.write(wdsray.read(write_shards(tmp_path / "in", ODD, 1)), tmp_path / "out")
    data, index = (
        Path(url).read_bytes(),
        ShardIndex.from_buffer(Path(sidecar_url(url)).read_bytes()),
    )
    found = scan(lambda at, n: data[at : at + n], len(data), rule=KeyRule(), limits=Limits())
    assert (index.rows, index.fields, index.digest) == (found.rows, found.fields, found.digest)

    monkeypatch.setattr("wdsray.workers.ray_core.session.is_running", lambda: False)
    monkeypatch.setattr(build, "scan_shard", lambda *_: 1 / 0)
    assert len(wdsray.read(url)) == 3
    Path(sidecar_url(url)).unlink()
    with pytest.raises(ZeroDivisionError):
        len(wdsray.read(url, index_dir=tmp_path / "other"))


def test_values_are_encoded_by_extension_and_get_one_if_they_lack_it(tmp_path):
    sound = np.linspace(-1, 1, 50, dtype=np.float32)
    more = {"wav": sound, "wav.rate": 8000, "Emb": np.ones(2), "score": 0.5, "gone": None}
    more |= {"eeg.npy": sound, "eeg.npy.rate": 256}
    table = pd.DataFrame({"key": ["s00000"], "plate": ["007"], "index": ["A1"]})
    shards = write_shards(tmp_path / "in", [{**numbered(1)[0], "png": image_bytes(PIXELS)}], 1)
    source = wdsray.read(shards).join(table, on="key").decode().map(lambda s: s | more)
    urls = wdsray.write(source, tmp_path / "out")
    names = ["cls", "txt", "png", "plate.txt", "index.txt", "wav", "emb.npy", "score.json"]
    names += ["eeg.npy", "eeg.npy.rate.json"]
    assert [name for name, _ in members(*urls)] == [f"s00000.{name}" for name in names]
    [back] = wdsray.read(urls).decode()
    assert (back["plate.txt"], back["score.json"], back["wav.rate"]) == ("007", 0.5, 8000)
    for name, value in {"png": PIXELS, "wav": sound, "emb.npy": np.ones(2)}.items():
        np.testing.assert_array_equal(back[name], value)


def test_channels_and_renamed_fields_keep_their_bytes(tmp_path):
    files = [("a_w2.png", b"two"), ("a_w10.png", b"ten"), ("a.jpg", b"photo")]
    source = wdsray.read(write_tar(tmp_path / "in.tar", files), channels=r"_w(\d+)")
    urls = wdsray.write(source.rename(image="jpg"), tmp_path / "out")
    [back] = wdsray.read(urls, channels=r"_c(\d+)")
    assert (back["png"], back["image.jpg"]) == ([b"two", b"ten"], b"photo")


def test_an_alternative_that_was_stored_in_another_form_reads_back(tmp_path):
    files = [("a.txt", b"plain"), ("b.txt.gz", gzip.compress(b"packed"))]
    source = wdsray.read(write_tar(tmp_path / "in.tar", files)).select("txt;txt.gz")
    urls = wdsray.write(source, tmp_path / "out")
    assert list(wdsray.read(urls).decode().to_tuple("txt;txt.gz")) == [("plain",), ("packed",)]


def test_order_and_random_maps_are_those_of_iterating(tmp_path):
    source = wdsray.read(write_shards(tmp_path / "in", numbered(70), 2)).shuffle(seed=3)
    source = source.map(lambda s: {"bin": np.random.bytes(4)})
    urls = wdsray.write(source, tmp_path / "out", max_samples=30)
    assert members(*urls) == [(f"{s['__key__']}.bin", s["bin"]) for s in source]


def test_bad_samples_follow_on_error(tmp_path):
    shards = write_shards(tmp_path / "in", numbered(10), 1)

    def spoil(sample):
        return {"cls": "many"} if sample["__key__"] == "s00004" else sample

    with pytest.raises(wdsray.SampleError, match=r"part-000.tar', key 's00004', field 'cls'"):
        wdsray.write(wdsray.read(shards).map(spoil), tmp_path / "out", max_samples=3)
    with pytest.warns(match="skipped 1 samples"):
        source = wdsray.read(shards, on_error="skip").map(spoil)
        urls = wdsray.write(source, tmp_path / "out", max_samples=3)
    assert [len(members(url)) for url in urls] == [6, 6, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.to_tuple("cls"), "needs dicts"),
        (lambda s: s.repeat(2), "would have the key"),
        (lambda s: s.repeat(), "needs an end"),
        (lambda s: s.map(lambda _: {"__key__": "a.b", "cls": 1}), "has a dot"),
        (lambda _: ray.data.from_items([{"cls": 1}]), "has no __key__"),
        (lambda s: s.to_ray().map(lambda _: 1 / 0), "Dataset raised ZeroDivisionError"),
    ],
)
def test_refusals_name_the_cause_and_leave_no_shard(tmp_path, change, message):
    source = change(wdsray.read(write_shards(tmp_path / "in", numbered(2), 1)))
    with pytest.raises((wdsray.WdsrayError, TypeError, ValueError), match=message) as caught:
        wdsray.write(source, tmp_path / "out")
    assert not any("/ray/" in str(frame.path) for frame in caught.traceback)
    assert not list(tmp_path.glob("out/*"))


def test_the_docs_recipe_converts_parquet_as_hugging_face_stores_it(tmp_path, monkeypatch):
    """It needs these files, so its block is marked `py`, which test_docs.py passes over."""
    monkeypatch.chdir(tmp_path)
    images = [image_bytes(PIXELS, kind) for kind in ("JPEG", "PNG", "PNG")]
    paths = [None, "a.b.png", "a.b.png"]
    structs = [{"bytes": data, "path": path} for data, path in zip(images, paths, strict=True)]
    Path("hub").mkdir()
    for number in range(2):
        pq.write_table(pa.table({"image": structs, "label": [-1, 0, 1]}), f"hub/{number}.parquet")
    page = (Path(__file__).parents[2] / "docs" / "writing.md").read_text()
    exec(re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)[0], {"wdsray": wdsray})
    batch = wdsray.read("images").rename(image="jpeg;png").batch(9)[0]
    assert batch["image"] == images * 2 and batch["cls"] == [b"-1", b"0", b"1"] * 2
    assert len(set(batch["__key__"])) == 6


def test_a_cluster_that_cannot_run_the_tasks_is_an_error(tmp_path):
    shards = write_shards(tmp_path / "in", numbered(2), 1)
    assert len(wdsray.read(shards)) == 2
    source = wdsray.read(shards, readers=wdsray.Readers(num_cpus=64, patience=0))
    with pytest.raises(wdsray.WdsrayError, match="can ever run"):
        wdsray.write(source, tmp_path / "out")


def test_object_storage_gets_the_same_shards_and_no_secret(tmp_path):
    from wdsray.storage.access import Storage

    source = wdsray.read(write_shards(tmp_path / "in", numbered(5), 1))
    with s3_server() as server:
        urls = wdsray.write(source, server.url("out/p-%02d.tar"), max_samples=3)
        assert urls == [f"s3://{server.bucket}/out/p-0{n}.tar" for n in range(2)]
        assert wdsray.write(source, server.url("out/p-%02d.tar"), max_samples=3) == urls
        names = Storage().names(server.url("out"))
        stored = {name: Storage().read_file(server.url(f"out/{name}")) for name in names}
        with pytest.raises(wdsray.WdsrayError, match="its own input"):
            wdsray.write(wdsray.read(server.url("out")), server.url("out/p-%02d.tar"))
    assert len(stored) == 5 and not any(SECRET.encode() in data for data in stored.values())
    with tarfile.open(fileobj=io.BytesIO(stored["p-01.tar"])) as tar:
        assert tar.getnames() == ["s00003.cls", "s00003.txt", "s00004.cls", "s00004.txt"]
