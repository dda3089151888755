"""The commands that check and make shards."""

import io
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from typer.main import get_command

import wdsray
from tests.support.command_line import data, text
from tests.support.datasets import (
    EXPERIMENT_SIZES,
    image_bytes,
    numbered,
    screen,
    write_shards,
    write_tar,
)
from tests.support.videos import all_frames, film
from wdsray.cli import app
from wdsray.cli.reading_options import size


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("wells"), screen(), 3)


def test_inspect_counts_fields_sizes_and_columns(wells):
    found = data("inspect", wells, "-c", "json.experiment", "-c", "json.well", "--top", 2)
    assert (found["shards"], found["samples"], found["problems"]) == (3, 99, [])
    assert found["bytes"] == sum(path.stat().st_size for path in Path(wells).iterdir())
    png = found["fields"]["png"]
    assert (png["type"], png["example"], png["missing"]) == ("image", "uint8 (8, 8, 3)", 0)
    assert png["bytes"]["total"] == sum(len(sample["png"]) for sample in screen())
    experiments = found["columns"]["json.experiment"]
    assert experiments["distinct"] == len(EXPERIMENT_SIZES)
    assert experiments["counts"] == [
        {"value": "e01", "samples": 17},
        {"value": "e08", "samples": 14},
    ]
    assert found["columns"]["json.well"]["range"]["max"] == 16
    assert "99 samples in 3 shards" in text("inspect", wells, "-c", "json.well").stdout


def test_inspect_names_samples_that_lack_a_field(tmp_path):
    samples = numbered(10)
    del samples[7]["txt"]
    found = data("inspect", write_shards(tmp_path, samples, 2), "-c", "txt")
    assert found["fields"]["txt"]["missing_from"] == ["s00007"]
    assert found["fields"]["txt"]["missing"] == found["columns"]["txt"]["missing"] == 1


def test_inspect_and_index_cover_attached_shards_and_expanded_rows(tmp_path):
    shards, table = write_shards(tmp_path / "own", numbered(4), 2), tmp_path / "t.csv"
    side = write_tar(tmp_path / "side.tar", [("s00003.json", b"[1]"), ("s00000.json", b"[22]")])
    table.write_text("key,n\ns00000,1\ns00000,2\ns00001,3\ns00003,4\ns00003,5\n")
    options = ["--attach", side, "--table", table, "--on", "key", "--missing", "keep"]
    options += ["--duplicates", "expand", "-c", "n", "-c", "json.0"]
    found = data("inspect", shards, *options)
    assert (found["samples"], found["samples_per_shard"]["max"]) == (6, 3)
    attached = found["fields"]["json"]
    assert (attached["samples"], attached["bytes"]["total"], attached["example"]) == (4, 14, "[22]")
    data("index", shards, *options, "--index-dir", tmp_path / "index")
    assert len(list(tmp_path.glob("index/*.index"))) == 3


def test_contact_sheet_shows_dim_channels_and_survives_a_bad_image(tmp_path):
    ramp = np.tile(np.arange(0, 200, 10, np.uint16), (20, 1))
    files = [(f"a_w{n}.png", image_bytes(ramp * (n == 1))) for n in (1, 2, 3, 4)]
    shard, sheet = write_tar(tmp_path / "a.tar", [*files, ("b.png", b"no")]), tmp_path / "x/s.png"
    found = data("inspect", shard, "--channels", r"_w(\d)", "--sheet", sheet, code=1)
    assert [problem["key"] for problem in found["problems"]] == ["b"]
    assert (found["samples"], found["fields"]["png"]["samples"]) == (2, 2)
    assert (np.asarray(Image.open(sheet)) == (255, 0, 0)).all(axis=2).sum() > 500


def test_contact_sheet_shows_the_pages_of_a_stack_as_channels(tmp_path):
    ramp, file = np.tile(np.arange(40, dtype=np.uint16), (40, 1)), io.BytesIO()
    tifffile.imwrite(file, np.stack([ramp * (n == 1) for n in range(5)]))
    shard, sheet = write_tar(tmp_path / "a.tar", [("a.tif", file.getvalue())]), tmp_path / "s.png"
    data("inspect", shard, "--sheet", sheet)
    assert (np.asarray(Image.open(sheet)) == (0, 255, 0)).all(axis=2).sum() > 500


def test_where_takes_numbers_and_text_and_joined_columns(tmp_path):
    ids = [7, "7", "007", 8, None]
    files = [(f"s{n}.json", json.dumps({"id": id}).encode()) for n, id in enumerate(ids)]
    shard, table = write_tar(tmp_path / "a.tar", files), tmp_path / "t.csv"
    table.write_text("key,day\ns0,2025-01-01\ns1,a=b\ns3,a=b\n")

    def kept(*options):
        return data("inspect", shard, *options)["samples"]

    assert kept("--where", "json.id=7") == 2
    assert kept("--where", "json.id=007") == 1
    assert kept("--where", "json.id=007", "--where", "json.id=8") == 2
    joined = ("--table", table, "--on", "key")
    assert kept(*joined, "--missing", "drop", "--where", "day=a=b", "--where", "json.id=8") == 1
    assert "--missing drop" in text("inspect", shard, *joined, code=3).stderr
    nothing = text("inspect", shard, "--where", "json.id=9", "-c", "json.id")
    assert "0 samples" in nothing.stdout and "keeps no sample" in nothing.stderr


def test_verify_passes_sound_shards(wells):
    found = data("verify", wells)
    assert (found["good_samples"], found["bad_samples"], found["problems"]) == (99, 0, [])


def test_verify_lists_every_problem_even_when_nearly_all_is_bad(tmp_path):
    write_tar(tmp_path / "bad.tar", [(f"b{n:04d}.png", b"not a picture") for n in range(1200)])
    write_tar(tmp_path / "twice.tar", [("t.cls", b"1"), ("t.cls", b"2"), ("u.xyz", b"?")])
    cut = Path(write_tar(tmp_path / "cut.tar", [(f"c{n}.txt", b"x" * 2000) for n in range(4)]))
    cut.write_bytes(cut.read_bytes()[:9000])
    (tmp_path / "page.tar").write_text("<!doctype html><html>Access denied</html>")
    found = data("verify", tmp_path, code=1)
    keys = [problem["key"] for problem in found["problems"] if problem["key"]]
    assert keys == [*(f"b{n:04d}" for n in range(1200)), "c3", "t"]
    damaged = [Path(p["shard"]).name for p in found["problems"] if p["kind"] == "shard"]
    assert damaged == ["cut.tar", "page.tar"]
    assert (found["good_samples"], found["bad_samples"], found["damaged_shards"]) == (4, 1202, 2)
    assert found["not_decoded"] == ["xyz"]


def test_inspect_describes_video(tmp_path):
    frames, height, width, _ = all_frames(clip := film())[0].shape
    found = data(
        "inspect",
        write_tar(tmp_path / "a.tar", [("a.mp4", clip)]),
        "-c",
        "mp4.frames",
        "--sheet",
        tmp_path / "s.png",
    )
    assert np.asarray(Image.open(tmp_path / "s.png"))[40:140, 20:160].std() > 10
    assert found["fields"]["mp4"]["example"].startswith(f"uint8 {frames, height, width, 3}, ")
    assert found["columns"]["mp4.frames"]["range"]["max"] == frames


def test_verify_decodes_every_frame_of_a_video(tmp_path):
    clip = film(container_options={"movflags": "frag_keyframe+empty_moov"})
    late = len(clip) * 9 // 10
    holed = clip[:late] + bytes(200) + clip[late + 200 :]
    files = [("a.mp4", clip), ("b.mp4", holed), ("c.mkv", b"no film")]
    result = text("verify", write_tar(tmp_path / "a.tar", files), "--json", code=1)
    found = json.loads(result.stdout)
    assert [problem["key"] for problem in found["problems"]] == ["b", "c"]
    assert found["not_decoded"] == [] and "Warning" not in result.stderr


def test_pickles_pipes_and_limits_are_options(tmp_path, wells):
    shard = write_tar(tmp_path / "a.tar", [("a.pkl", pickle.dumps([1]))])
    assert "--allow-pickle" in text("verify", shard, code=1).stdout
    assert "--allow-pipe" in text("index", f"pipe:cat {shard}", code=3).stderr
    assert data("verify", f"pipe:cat {shard}", "--allow-pipe", "--allow-pickle")["good_samples"]
    assert data("verify", wells, "--limit", "pixels=63", code=1)["bad_samples"] == 99


def test_index_leaves_nothing_for_later_runs_to_build(wells, tmp_path, monkeypatch):
    command = ("index", wells, "--index-dir", tmp_path, "-c", "json.experiment")
    found, path = data(*command), next(tmp_path.glob("*.index"))
    assert (found["shards"], found["samples"]) == (3, 99)
    sound = path.read_bytes()
    path.write_bytes(sound.replace(b"pngcls", b"gifcls", 1))
    assert path.read_bytes() != sound and data(*command) == found and path.read_bytes() == sound
    monkeypatch.setattr("wdsray.index.index_files.build", None)
    assert len(wdsray.read(wells, index_dir=tmp_path).batch_by("json.experiment")) == 13


def test_index_fails_where_it_cannot_store(wells, tmp_path):
    (tmp_path / "file").touch()
    error = text("index", wells, "--index-dir", tmp_path / "file", code=3).stderr
    assert "Error: The index folder" in error and "make it a writable folder" in error


def test_index_lists_values_that_cannot_be_read(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("b.cls", b"one")])
    assert [p["key"] for p in data("index", shard, "-c", "cls", code=1)["problems"]] == ["b"]


def test_text_from_the_data_stays_text(tmp_path):
    odd = "[bold]\x1b[2J:smile:[/x]"
    files = [(f"{odd}.json", json.dumps({"g": odd}).encode()), (f"{odd}.[red]\x07.cls", b"x")]
    shard = write_tar(tmp_path / "[link=a].tar", files)
    for result in (
        text("inspect", tmp_path, "-c", "json.g", code=1),
        text("verify", tmp_path, code=1),
        text("inspect", tmp_path, "-c", odd, code=3),
    ):
        assert r"[bold]\x1b[2J:smile:[/x]" in result.output
        assert not {"\x1b", "\x07"} & set(result.output)
    assert data("verify", tmp_path, code=1)["problems"][0]["shard"] == shard


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--where", "cls"], 2, "'='"),
        (["--table", "t.csv"], 2, "--on"),
        (["--limit", "pixel=1"], 2, "'pixels'"),
        (["--channels", "("], 2, "channels"),
        (["--concurrency", "0"], 2, "concurrency"),
        (["-c", "plate"], 3, "no column 'plate'"),
        (["--table", "/absent.csv", "--on", "key"], 3, "absent.csv"),
    ],
)
def test_errors_have_a_message_and_an_exit_code(wells, options, code, words):
    result = text("inspect", wells, *options, "--json", code=code)
    assert words in result.stderr
    assert words in json.loads(result.stdout)["error"]


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_option_has_help(name):
    assert [p.name for p in get_command(app).commands[name].params if len(p.help or "") < 15] == []


def test_sizes_have_units():
    assert [size(s) for s in ("12", "500MB", "1.5 kB", "2GiB")] == [12, 5 * 10**8, 1500, 2 << 30]
    with pytest.raises(ValueError, match="500MB"):
        size("big")


def test_a_folder_and_a_table_become_verified_shards_and_a_plan(tmp_path):
    folder, out, table = tmp_path / "images", tmp_path / "shards", tmp_path / "t.csv"
    folder.mkdir()
    for n in range(12):
        (folder / f"i{n}.png").write_bytes(image_bytes(np.full((4, 4), n, np.uint8)))
    table.write_text("file,plate\n" + "".join(f"i{n}.png,p{n % 3}\n" for n in range(12)))
    packed = text("pack", folder, out, "--table", table, "--on", "file", "--max-samples", 5)
    assert "12 samples in 3 shards" in packed.stdout
    assert data("verify", out)["good_samples"] == 12
    assert data("plan", out, "--group", "json.plate")["series"]["size"] == [4, 4, 4]


def test_pack_names_the_flag_that_settles_a_decimal_comma(tmp_path):
    folder, out, table = tmp_path / "images", tmp_path / "shards", tmp_path / "t.csv"
    folder.mkdir()
    (folder / "a.png").write_bytes(image_bytes(np.zeros((4, 4), np.uint8)))
    table.write_text('file,dose\na.png,"1,250"\n')
    command = ("pack", folder, out, "--table", table)
    assert "--decimal" in text(*command, "--on", "file", code=3).stderr
    text(*command, "--decimal", ",")
    assert wdsray.read(out).metadata("json.dose")["json.dose"].tolist() == [1.25]


def test_reshard_filters_groups_and_resizes(wells, tmp_path):
    options = ("--where", "cls=0", "--group", "json.experiment", "--resize", 4, "--shuffle")
    found = data("reshard", wells, tmp_path, *options, "--max-bytes", "1MB")
    with tarfile.open(*found["shards"]) as tar:
        names = [name for name in tar.getnames() if name.endswith(".png")]
        assert Image.open(tar.extractfile(names[0])).size == (4, 4)
    assert sorted(names) == sorted(f"{s['__key__']}.png" for s in screen() if s["cls"] == b"0")
    groups = [name[:3] for name in names]
    assert groups == sorted(groups, key=groups.index)


def test_reshard_stops_at_a_bad_sample_unless_told_to_skip(tmp_path):
    good = image_bytes(np.zeros((8, 8), np.uint8))
    shard = write_tar(tmp_path / "in.tar", [("a.png", good), ("b.png", b"no")])
    error = text("reshard", shard, tmp_path / "a", "--resize", 4, code=1).stderr
    assert "key 'b'" in error and "--skip-bad" in error
    assert data("reshard", shard, tmp_path / "b", "--resize", 4, "--skip-bad")["samples"] == 1
