"""JSON Lines files are read as shards."""

import bz2
import gzip
import json
import lzma
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support import command_line
from tests.support.datasets import numbered, write_shards
from tests.support.servers import http_server

RECORDS = [
    {"text": f"naïve line {n}\u2028\x85" + "!" * n, "Score": n / 2, "meta": {"lang": "ab"[n % 2]}}
    for n in range(12)
]


def lines(records, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def fields(samples):
    return [{name: one[name] for name in one if not name.startswith("__")} for one in samples]


def loaded(samples):
    return [one for batch in samples.batch(5, collate=list).loader(local=True) for one in batch]


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    (folder / "a.jsonl").write_text(lines(RECORDS[:7]))
    (folder / "b.00.jsonl.gz").write_bytes(gzip.compress(lines(RECORDS[7:]).encode()))
    (folder / "info.json").write_text("{}")
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "*.jsonl*", "{a.jsonl,b.00.jsonl.gz}"])
def test_a_line_is_a_sample_and_its_keys_are_fields(corpus, pattern):
    samples = loaded(wdsray.read(corpus / pattern).decode())
    assert fields(samples) == RECORDS
    keys = [re.sub(r"-\w{8}/", "/", samples[n]["__key__"]) for n in (0, 6, 7)]
    assert keys == ["a/1", "a/7", "b.00/1"]


def test_keys_differ_between_files_of_one_name_and_survive_a_move(tmp_path):
    for folder, records in {"en": RECORDS[:2], "de": RECORDS[2:4]}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.jsonl").write_text(lines(records))
    keys = wdsray.read(tmp_path / "*/*.jsonl").metadata()["__key__"].tolist()
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(lines(RECORDS[2:4], "\r\n").encode()))
    assert len(set(keys)) == 4
    assert wdsray.read(tmp_path).metadata()["__key__"].tolist() == keys[:2]


def test_keys_that_are_named_like_types_hold_values_also_for_the_commands(tmp_path):
    (tmp_path / "x.jsonl").write_text(
        lines([{"index": "007", "jpg": "a.jpg", "text": "b", "n": 1}])
    )
    samples = wdsray.read(tmp_path / "x.jsonl")
    wdsray.write(samples, tmp_path / "out")
    written = {"index.txt": "007", "jpg.txt": "a.jpg", "text": "b", "n.json": 1}
    assert fields(loaded(wdsray.read(tmp_path / "out").decode())) == [written]
    assert "not decoded" not in command_line.text("verify", tmp_path / "x.jsonl").stdout
    assert re.search(r"jpg +JSON value", command_line.text("inspect", tmp_path / "x.jsonl").stdout)


@pytest.mark.parametrize("pattern", ["", "*"])
def test_lines_beside_tars_are_no_shards(corpus, pattern):
    write_shards(corpus, numbered(3), 1)
    assert len(wdsray.read(corpus / pattern)) == 3


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@given(
    st.lists(st.dictionaries(st.text("abÄ.\t", max_size=3), values, min_size=1), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \r\n \r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
    st.booleans(),
)
@settings(max_examples=60)
def test_files_are_read_as_they_are_saved(tmp_path_factory, records, end, codec, pack, joined):
    text, mark = lines(records, end), "\ufeff" * (codec == "utf-16-be")
    data = (mark + text).encode(codec) * joined + (mark + text.rstrip()).encode(codec)
    (path := tmp_path_factory.mktemp("lines") / "x.jsonl").write_bytes(pack(data))
    samples = wdsray.read(path)
    assert fields(samples[n] for n in range(len(samples))) == records * (1 + joined)


def test_keys_are_columns_for_every_step(corpus):
    samples = wdsray.read(corpus)
    frame = samples.metadata("Score", "meta.lang", "text.length", "text.nbytes")
    assert frame["text.length"].tolist() == [len(one["text"]) for one in RECORDS]
    assert frame["text.nbytes"].tolist() == [len(one["text"].encode()) for one in RECORDS]
    good = samples.where("Score", lambda score: score >= 2).shuffle().select("Score", words="text")
    batches = list(good.batch_by("meta.lang").loader(local=True))
    assert sorted(sorted(batch["Score"].tolist()) for batch in batches) == [
        [2, 3, 4, 5],
        [2.5, 3.5, 4.5, 5.5],
    ]
    assert set(batches[0]) == {"__key__", "__url__", "Score", "words"}
    with pytest.raises(wdsray.WdsrayError, match="did you mean 'Score'"):
        len(samples.where("Scores", 1))


def test_pieces_of_a_line_do_not_share_its_values(tmp_path):
    (tmp_path / "x.jsonl").write_text(lines([{"__key__": 7, "ids": list(range(10)), "seen": []}]))
    pieces = wdsray.read(tmp_path).chunk("ids.length", 4).map(lambda s: s["seen"].append(1) or s)
    found = [(one["__key__"], one["ids"], one["seen"]) for one in loaded(pieces)]
    assert found == [("7#0", [0, 1, 2, 3], [1]), ("7#1", [4, 5, 6, 7], [1]), ("7#2", [8, 9], [1])]


@pytest.mark.parametrize("counts", [None, {"a.jsonl": 7, "b.00.jsonl.gz": 5}])
def test_remote_lines_mix_with_tars_and_resume(corpus, tmp_path, counts):
    tars = wdsray.read(write_shards(tmp_path / "tars", numbered(12), 2)).rename(text="txt")
    with http_server(corpus) as server:
        text = wdsray.read(server.url("{a.jsonl,b.00.jsonl.gz}"), counts=counts)
        mixed = wdsray.mix([text.window(4).shuffle(), tars], max_passes=1)
        mixed = mixed.decode().select("text").batch(4)
        first, second = mixed.loader(local=True), mixed.loader(local=True)
        texts = next(iter(first))["text"]
        second.load_state_dict(first.state_dict())
        texts += [one for batch in second for one in batch["text"]]
    expected = [*(one["text"] for one in RECORDS), *(f"text {n}" for n in range(12))]
    assert sorted(texts) == sorted(expected)


@pytest.mark.parametrize(
    "broken",
    [b'{"text": "cut', b'"text"', b"{}", b'{"a": "\xe9"}', b"\0" * 9, b'{"a":1}{"a":2}', b"[1]"],
)
def test_a_broken_line_follows_on_error_and_is_named_by_its_number(tmp_path, broken):
    (path := tmp_path / "x.jsonl").write_bytes(b'{"a": 1}\r\n\r\n' + broken + b'\r\n{"a": 2}')
    with pytest.raises(wdsray.SampleError, match=r"(?s)x\.jsonl.*line 3: .*Fix: mend or remove"):
        len(wdsray.read(path))
    kept = loaded(wdsray.read(path, on_error="skip"))
    assert [(one["__key__"][-2:], one["a"]) for one in kept] == [("/1", 1), ("/4", 2)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("whole", [RECORDS, {"data": RECORDS}], ids=["array", "object"])
def test_one_json_document_is_told_from_lines(tmp_path, whole, indent):
    (path := tmp_path / "x.json").write_text(json.dumps(whole, indent=indent))
    if indent is None and isinstance(whole, dict):
        assert fields(loaded(wdsray.read(path))) == [whole]
        return
    with pytest.raises(wdsray.ShardError, match=r"(?s)not JSON Lines.*lines=True"):
        len(wdsray.read(path))


def test_a_cut_stream_keeps_its_whole_lines(tmp_path):
    records = [{"n": n, "text": str(n**9)} for n in range(3000)]
    packed = gzip.compress(lines(records).encode())
    (path := tmp_path / "x.jsonl.gz").write_bytes(packed[: len(packed) // 2])
    errors = []
    kept = fields(loaded(wdsray.read(path, on_error=errors.append)))
    assert 1000 < len(kept) < 2000 and kept == records[: len(kept)]
    assert [type(error) for error in errors] == [wdsray.ShardError]
