"""Joins, key patterns, side shards, computed columns and chunks, read in this process."""

import io
import json
import os
import re
from types import ModuleType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import wdsray
from tests.support import command_line
from tests.support.datasets import image_bytes, numbered, write_shards, write_tar
from wdsray import WdsrayError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BY_WELL = {"json.plate": "plate", "json.well": "well"}
PLATE_MAP = pd.DataFrame(
    [(plate, well, plate + n / 10) for plate in (7, 8) for n, well in enumerate(("A1", "A10"))],
    columns=["plate", "well", "dose"],
)


def delivered(samples):
    return [samples[n] for n in range(len(samples))]


def column(samples, name):
    return samples.metadata(name)[name].tolist()


def npy(values):
    np.save(file := io.BytesIO(), np.asarray(values))
    return file.getvalue()


@pytest.fixture
def sites(tmp_path):
    samples = [
        {
            "__key__": f"p{plate}/{well}_s{site}",
            "json": json.dumps({"plate": plate, "well": well, "NSFW": False}).encode(),
            "png": image_bytes(np.full((2, 3), site, np.uint8)),
        }
        for plate in (7, 8)
        for well in ("A1", "A10")
        for site in (1, 2)
    ]
    return write_shards(tmp_path / "sites", samples, 3)


@pytest.mark.parametrize("form", ["frame", "csv", "jsonl", "xlsx"])
def test_many_samples_share_the_row_of_their_plate_and_well(sites, tmp_path, form):
    table = PLATE_MAP if form == "frame" else tmp_path / f"map.{form}"
    PLATE_MAP.astype({"plate": float}).to_csv(tmp_path / "map.csv")
    PLATE_MAP.to_json(tmp_path / "map.jsonl", orient="records", lines=True)
    PLATE_MAP.to_excel(tmp_path / "map.xlsx")
    joined = wdsray.read(sites).join(table, on=BY_WELL, columns="dose")
    assert [s["dose"] for s in delivered(joined)] == np.repeat(PLATE_MAP["dose"], 2).tolist()
    assert len(joined.batch_by("plate")) == 2


def test_a_mismatch_of_spelling_is_shown_from_both_sides(sites):
    samples, padded = wdsray.read(sites), PLATE_MAP.replace("A1", "A01")
    with pytest.raises(WdsrayError, match=r"(?s)4 of 8 samples.*\(7, 'A1'\).*\(7, 'A01'\)"):
        len(samples.join(padded, on=BY_WELL))
    with pytest.warns(UserWarning, match=r"(?s)'A1'.*'A01'.*Spell them alike"):
        assert len(samples.join(padded, on=BY_WELL, missing="drop")) == 4
    with pytest.raises(WdsrayError, match=r"(?s)\(7, 'A1'\).*\('7', 'A1'\)"):
        len(samples.join(PLATE_MAP.astype({"plate": str}), on=BY_WELL))
    assert len(samples.join(PLATE_MAP[1:], on=BY_WELL, missing="drop")) == 6


def test_groups_of_the_key_are_columns(sites, tmp_path):
    samples = wdsray.read(sites, key_pattern=r"p(?P<plate>\d+)/(?P<well>[A-Z]\d+)")
    joined = samples.join(PLATE_MAP, on=["plate", "well"]).where("plate", "8")
    assert delivered(joined.to_tuple("well", "dose"))[1:3] == [("A1", 8.0), ("A10", 8.1)]
    shard = write_tar(tmp_path / "0.tar", [("plättchen/B2.txt", b""), ("odd.txt", b"")])
    found = column(wdsray.read(shard, key_pattern=r"(?P<plate>\w+)/"), "plate")
    assert found[0] == "plättchen" and pd.isna(found[1])
    with pytest.raises(WdsrayError, match=r"matches no key.*'plättchen/B2'"):
        len(wdsray.read(shard, key_pattern=r"(?P<plate>\d+)-").batch_by("plate"))
    assert column(wdsray.read(sites, key_pattern=r"/(?P<well>A\d{,2})"), "well")[2] == "A10"
    with pytest.raises(ValueError, match="named groups"):
        wdsray.read(shard, key_pattern=r"(\w+)")


@pytest.mark.parametrize("name", ["{}.wav", "./{}.WAV", "/data/x/{}.wav", r"C:\x\{}.wav.gz"])
def test_keys_may_be_written_as_file_names(tmp_path, name):
    shard = write_tar(tmp_path / "0.tar", [("utt1.wav", b""), ("utt2.wav", b"")])
    table = pd.DataFrame({"audio": [name.format("utt2"), name.format("utt1")], "n": [2, 1]})
    assert column(wdsray.read(shard).join(table, on="audio"), "n") == [1, 2]


@pytest.mark.parametrize(
    "keys", [pd.RangeIndex(7, 9), [7.0, 8.0], [7, "8"], pd.CategoricalIndex(["7", "8"])]
)
def test_a_frames_numbers_stand_for_keys_unless_they_hide_the_spelling(tmp_path, keys):
    samples = wdsray.read(write_tar(tmp_path / "0.tar", [("8.txt", b""), ("7.txt", b"")]))
    frame = pd.DataFrame({"x": pd.Categorical(["007", "b"])}, index=pd.Index(keys, name="key"))
    assert column(samples.join(frame, on="key"), "x") == ["b", "007"]
    for key in (1.5, 2.0**53):
        with pytest.raises(WdsrayError, match="load it as text"):
            samples.join(pd.DataFrame({"key": [key]}), on="key")


def test_lists_of_numbers_arrive_as_arrays(tmp_path):
    vectors = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32()))
    table = pa.table({"k": ["s00000", "s00001"], "v": vectors, "tags": [["a"], []]})
    samples = wdsray.read(write_shards(tmp_path, numbered(2), 1)).join(table, "k")
    [batch] = samples.batch(2).loader(local=True, format="numpy")
    assert (batch["v"].dtype, batch["v"].tolist()) == (np.float32, [[1, 2], [3, 4]])
    assert batch["tags"] == [["a"], []]


def test_any_column_can_be_selected_as_a_field(sites):
    samples = wdsray.read(sites)
    first = samples.select("json.plate", "png.width")[0]
    assert (first["json.plate"], first["png.width"], "json" in first) == (7, 3, False)
    assert samples.decode().rename(well="json.well").to_tuple("well", "json.x;json.plate")[7] == (
        "A10",
        8,
    )
    made = samples.map(lambda s: {"json.plate": 1, "json.new": 2}).to_tuple(
        "json.plate", "json.new"
    )
    assert made[0] == (1, 2)


def test_where_gives_a_function_each_column(sites):
    samples = wdsray.read(sites).where(
        ["json.plate", "json.well"], lambda p, w: (p > 7) & (w == "A1")
    )
    assert column(samples, "__key__") == ["p8/A1_s1", "p8/A1_s2"]


@pytest.mark.parametrize(
    "use",
    [
        lambda samples: samples.where("json.nsfw", lambda flag: ~flag),
        lambda samples: samples.where("json.nsfw", False),
        lambda samples: samples.split({"a": 1}, by="json.nsfw")["a"],
        lambda samples: samples.batch_by("json.nsfw", missing="drop"),
        lambda samples: samples.select("json.nsfw"),
        lambda samples: samples.chunk("json.nsfw", 2),
        lambda samples: samples.join(PLATE_MAP, {"json.nsfw": "dose"}, columns=[]),
    ],
)
def test_a_column_that_no_sample_has_is_named_with_its_likely_spelling(sites, use):
    with pytest.raises(WdsrayError, match=r"(?s)No sample has.*'json.nsfw'.*'json.NSFW'"):
        len(use(wdsray.read(sites)))


def test_a_name_inside_the_json_is_suggested_with_its_path(sites):
    with pytest.raises(WdsrayError, match=r"did you mean 'json\.plate'"):
        len(wdsray.read(sites).batch_by("plate"))


def test_an_empty_column_only_warns_where_gaps_are_expected(sites):
    with pytest.warns(UserWarning, match="json.NSFW"):
        assert len(wdsray.read(sites).where("json.nsfw", None)) == 8


def test_side_shards_are_attached_in_any_order_and_sharding(tmp_path):
    samples = wdsray.read(write_shards(tmp_path / "main", numbered(20), 3))
    new = [{"__key__": f"s{n:05d}", "e.npy": np.arange(n), "txt": ""} for n in range(19, 0, -1)]
    wdsray.write(new, tmp_path / "side", max_samples=4)
    side = wdsray.read(tmp_path / "side")
    with pytest.raises(WdsrayError, match=r"have the field 'txt'"):
        len(samples.attach(side))
    with pytest.raises(WdsrayError, match=r"1 of 20 samples are not in.*'s00000'"):
        len(samples.attach(side.select("e.npy")))
    both = samples.attach(side.select("e.npy"), missing="drop").decode()
    batches = both.window(8).shuffle().batch(4, collate=list).loader(local=True, format="numpy")
    found = [sample for batch in batches for sample in batch]
    assert sorted((s["cls"], len(s["e.npy"])) for s in found) == [(n, n) for n in range(1, 20)]
    assert all(s["txt"] == f"text {s['cls']}" and "main" in s["__url__"] for s in found)
    kept = samples.attach(side.select("e.npy"), missing="keep")
    assert column(kept.where("e.npy.length", lambda n: ~(n > 2)), "cls") == [0, 1, 2]
    assert kept.select("e.npy")[0]["e.npy"] is None
    with pytest.raises(WdsrayError, match="more than once"):
        len(samples.attach(wdsray.read([tmp_path / "side"] * 2).select("e.npy")))


def test_side_shards_of_another_folder_are_not_taken_for_ours(tmp_path):
    samples = wdsray.read(write_shards(tmp_path / "main", numbered(1), 1))
    side = wdsray.read(write_tar(tmp_path / "side.tar", [("val/s00000.json", b"1")]))
    with pytest.raises(WdsrayError, match=r"(?s)'s00000'.*look like 'val/s00000'"):
        len(samples.attach(side))


def logged(path, factor):
    def compute(sample):
        with open(path, "a") as file:
            file.write(".")
        return np.int64(sample["cls"] * factor)

    return compute


def test_a_computed_column_is_cached_until_the_function_or_a_shard_changes(tmp_path):
    log, folder = tmp_path / "calls", write_shards(tmp_path / "data", numbered(6), 3)

    def run(factor):
        log.write_text("")
        samples = wdsray.read(folder, index_dir=tmp_path / "index").decode()
        samples = samples.where("cls", lambda cls: cls > 0).with_column("n", logged(log, factor))
        return [sample["n"] for sample in delivered(samples)], len(log.read_text())

    assert run(2) == ([2, 4, 6, 8, 10], 5)
    assert run(2) == ([2, 4, 6, 8, 10], 4)  # A few are checked.
    assert run(3) == ([3, 6, 9, 12, 15], 5)
    write_shards(folder, [{**sample, "cls": b"9"} for sample in numbered(2)], 1)
    assert run(3) == ([27, 27, 6, 9, 12, 15], 2 + 4)
    for file in (tmp_path / "index").glob("*.column"):
        os.truncate(file, 50)
    assert run(3) == ([27, 27, 6, 9, 12, 15], 6)


def test_a_sample_that_the_function_fails_on_follows_on_error(tmp_path):
    folder, errors = write_shards(tmp_path, numbered(4), 2), []
    inverse = lambda sample: 6 // sample["cls"]  # noqa: E731
    for _ in range(2):
        samples = (
            wdsray.read(folder, on_error=errors.append).decode().filter(lambda s: s["cls"] != 2)
        )
        assert column(samples.with_column("n", inverse), "n") == [6, 2]
        with pytest.raises(wdsray.SampleError, match=r"part-000.*'s00000'.*ZeroDivisionError"):
            len(wdsray.read(folder).decode().with_column("n", inverse))
    assert [error.key for error in errors] == ["s00000"] * 2


def test_a_column_is_computed_from_samples_that_are_no_dicts(tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(3), 1)).decode()
    for tuples in (samples.to_tuple("cls"), samples.map(lambda s: (s["cls"],))):
        assert delivered(tuples.with_column("n", sum).where("n", 2)) == [(2,)]


def test_numbers_stay_numbers_inside_a_computed_value(tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(1), 1))
    value = {"range": (np.uint8(0), np.float32(0.5)), "flags": np.array([True])}
    assert samples.with_column("n", lambda _: value)[0]["n"] == {"range": [0, 0.5], "flags": [True]}
    with pytest.raises(WdsrayError, match="returned a bytes"):
        len(samples.with_column("n", lambda sample: [sample["txt"]]))


def test_only_globals_that_the_function_reads_make_it_another(tmp_path):
    index = tmp_path / "index"
    samples = wdsray.read(write_shards(tmp_path, numbered(1), 1), index_dir=index).decode()
    log, scope = tmp_path / "calls", {"factor": 2}
    scope["note"] = logged(log, 1)
    counted = samples.with_column("n", eval("lambda s: (note(s) + 1).size * factor", scope))
    for change, value, parts in [({}, 2, 1), ({"size": 9}, 2, 1), ({"factor": 3}, 3, 2)]:
        scope |= change
        assert (column(counted, "n"), len(list(index.glob("*.column")))) == ([value], parts)


def in_submodule(letter):
    package = ModuleType("mine")
    package.text = ModuleType("mine.text")
    package.text.count = lambda text: text.count(letter)
    return eval("lambda s: mine.text.count(s['txt'])", {"mine": package})


def with_pattern(letter):
    pattern = re.compile(letter)
    return lambda sample: len(pattern.findall(sample["txt"]))


def with_dict_keys(letter):
    letters = {letter: 1}.keys()
    return lambda sample: sum(one in letters for one in sample["txt"])


@pytest.mark.parametrize("counter", [in_submodule, with_pattern, with_dict_keys])
def test_an_edit_to_what_the_function_uses_is_never_served_from_the_cache(tmp_path, counter):
    samples = wdsray.read(write_shards(tmp_path, numbered(1), 1)).decode()
    assert [column(samples.with_column("n", counter(one)), "n") for one in "tx"] == [[2], [1]]


class Tokenizer:
    """Notes its warnings as those of Hugging Face do."""

    def __init__(self, log):
        self.count, self.deprecation_warnings = logged(log, 1), {}

    def __call__(self, sample):
        self.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = True
        return self.count(sample)


def test_a_tokenizer_that_has_warned_is_the_same_function(tmp_path):
    index = tmp_path / "index"
    samples = wdsray.read(write_shards(tmp_path, numbered(3), 1), index_dir=index).decode()
    counted = samples.with_column("n", Tokenizer(tmp_path / "calls"))
    assert column(counted, "n") == column(counted, "n") == [0, 1, 2]
    assert len(list(index.glob("*.column"))) == 1


def test_expanding_gives_a_sample_for_each_row(tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(3), 2)).decode()
    table = pd.DataFrame({"k": ["s00002", "s00000", "s00002"], "caption": list("abc")})
    expanded = samples.join(table, "k", duplicates="expand", missing="keep")
    assert delivered(expanded.to_tuple("__key__", "cls", "caption")) == [
        ("s00000#0", 0, "b"),
        ("s00001#0", 1, None),
        ("s00002#0", 2, "a"),
        ("s00002#1", 2, "c"),
    ]
    assert expanded.get("s00002#1")["caption"] == "c"
    assert column(expanded.with_column("n", lambda s: s["__key__"][-1]), "n") == list("0001")


def test_chunks_cut_every_array_of_the_columns_length(tmp_path):
    fields = {"npy": npy(range(7)), "y.npy": npy(range(10, 17)), "other.npy": npy([1, 2])}
    samples = wdsray.read(write_shards(tmp_path, [{"__key__": "a", **fields}], 1))
    for chunks in (
        samples.chunk("npy.length", 4, 2).decode(),
        samples.decode().chunk("npy.length", 4, 2),
    ):
        found = delivered(chunks.to_tuple("npy", "y.npy", "other.npy", "chunk.start"))
        assert [[np.asarray(value).tolist() for value in sample] for sample in found] == [
            [[0, 1, 2, 3], [10, 11, 12, 13], [1, 2], 0],
            [[2, 3, 4, 5], [12, 13, 14, 15], [1, 2], 2],
            [[4, 5, 6], [14, 15, 16], [1, 2], 4],
        ]
        assert column(chunks, "npy.length") == [4, 4, 3]
    with pytest.raises(wdsray.SampleError, match=r"(?s)'a#0'.*nothing to cut.*decode"):
        samples.chunk("npy.length", 4)[0]


def test_tokens_are_cut_once_a_later_step_has_made_them(tmp_path):
    texts = wdsray.read(
        write_shards(tmp_path, [{"__key__": "a", "txt": b"a bb c dd e"}], 1)
    ).decode()
    counted = texts.with_column("n", lambda s: len(s["txt"].split()))
    chunks = counted.chunk("n", 2).map(lambda s: {"ids": list(map(len, s["txt"].split()))})
    assert [sample["ids"] for sample in delivered(chunks)] == [[1, 2], [1, 2], [1]]
    letters = texts.chunk("txt.nbytes", 6, fields="txt")
    assert [sample["txt"] for sample in delivered(letters)] == ["a bb c", " dd e"]
    with pytest.raises(wdsray.SampleError, match="'n' is 5, and no array"):
        counted.chunk("n", 2).map(lambda s: {"ids": [1, 2, 3]})[0]


def test_a_sample_without_a_length_follows_on_error(tmp_path):
    files = [
        ("a.json", b'{"n": 3}'),
        ("b.json", b"{}"),
        ("c.json", b'{"n": 1e30}'),
        ("d.json", b"{"),
    ]
    errors = []
    samples = wdsray.read(write_tar(tmp_path / "0.tar", files), on_error=errors.append)
    assert column(samples.chunk("json.n", 2), "__key__") == ["a#0", "a#1"]
    assert sorted(error.key for error in errors) == ["b", "c", "d"]


def test_a_chunk_of_a_recording_is_its_own_stretch(tmp_path):
    sound = (np.arange(2500) % 200).astype(np.float32) / 256
    wdsray.write([{"__key__": "a", "wav": sound, "wav.rate": 1000}], tmp_path / "long")
    samples = wdsray.read(tmp_path / "long")
    for chunks in (
        samples.chunk("wav.duration", 1).decode(),
        samples.decode().chunk("wav.frames", 1000),
    ):
        found = [sample["wav"] for sample in delivered(chunks)]
        assert [piece.size for piece in found] == [1000, 1000, 500]
        assert np.array_equal(np.concatenate(found, axis=None), samples.decode()[0]["wav"].ravel())


def test_a_column_that_only_sounds_like_a_recordings_never_gives_the_whole_as_a_piece(tmp_path):
    sample = {"__key__": "a", "npy": np.arange(5), "json": {"duration": 2.5, "n": {"frames": 5}}}
    samples = wdsray.read(wdsray.write([sample], tmp_path / "features"))
    assert samples.chunk("json.n.frames", 2).decode()[1]["npy"].tolist() == [2, 3]
    with pytest.raises(wdsray.SampleError, match="nothing to cut"):
        samples.chunk("json.duration", 1).decode()[1]
    sound = wdsray.read(wdsray.write([{"wav": np.zeros(20), "wav.rate": 10}], tmp_path / "sound"))
    with pytest.raises(wdsray.SampleError, match="nothing to cut"):
        sound.chunk("wav.duration", 1).decode(codecs={"wav": bytes})[1]
    renamed = sound.map(lambda s: {"x.flac": s["wav"]}).chunk("wav.duration", 1).decode()
    assert renamed[1]["x.flac"].shape == (10,)


def test_the_commands_take_the_same_joins(sites, tmp_path):
    PLATE_MAP.to_csv(table := tmp_path / "map.csv", sep=";", decimal=",")
    wdsray.write([{"__key__": "p8/A10_s2", "cls": 1}], tmp_path / "side")
    joins = ["--key-pattern", r"/(?P<well>[A-Z]\d+)", "--table", str(table), "--on", "well"]
    joins += ["--on", "json.plate=plate", "--missing", "drop", "--where", "dose=8.1"]
    for more, count in (([], 2), (["--attach", str(tmp_path / "side")], 1)):
        assert command_line.data("inspect", sites, *joins, *more)["samples"] == count
