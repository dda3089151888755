"""The examples in the README and the docs run, and their links lead somewhere."""

import importlib
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data

import wdsray
from tests.support import command_line, trainers
from tests.support.datasets import screen, write_shards
from wdsray.media.encoder import encode

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples" / "README.md"]

RUN_ELSEWHERE = {"lightning.md"}  # By train/test_page.py.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A current folder with the data that the examples name."""
    monkeypatch.chdir(tmp_path)
    wells = screen()
    write_shards("screen", wells, 3)
    rows = [f"{well['__key__']},{n % 4}\n" for n, well in enumerate(wells)]
    Path("wells.csv").write_text("".join(["key,dose\n", *rows]))
    clips = [encode("wav", np.zeros(800 * n, np.float32), rate=8000) for n in range(1, 21)]
    write_shards("speech", [{"__key__": f"{n}", "wav": clip} for n, clip in enumerate(clips)], 2)
    return tmp_path


@pytest.mark.parametrize(
    ("page", "workers"),
    [
        (page, "ray" if re.search(r"\bray\b|to_ray|\.train\.|Readers", code) else "pool")
        for page in PAGES[1:]
        if (code := "".join(blocks(page, "python"))) and page.name not in RUN_ELSEWHERE
    ],
    ids=lambda value: getattr(value, "name", value),
    indirect=["workers"],
)
def test_a_pages_examples_run_in_order(page, workplace, workers):
    names = {"__name__": "__main__", "wdsray": wdsray, "samples": wdsray.read("screen")}
    with trainers.in_this_process():
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), names)


def test_the_torchvision_recipe_runs_and_repeats(workplace):
    pytest.importorskip("torchvision", reason="the dev extra leaves torchvision out")
    page, names = ROOT / "docs" / "recipes.md", {"__name__": "__main__"}
    for block in [*blocks(page, "python")[:2], *blocks(page, "py")]:
        exec(block, names)
    first, again = names["scenes"][3], names["scenes"][3]
    assert first["boxes"].equal(again["boxes"]) and first["boxes"].max() <= 32
    assert len(first["boxes"]) == len(first["labels"])
    assert set(first["mask"].unique().tolist()) <= {0, 7, 20}


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys, cluster):
    """Runs commands of the README in this process, and gives what the examples printed.

    test_jobs.py launches an example on real workers.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(importlib.import_module("launch"), "CACHE", tmp_path)

    def run(script):
        for program, *arguments in map(shlex.split, script.splitlines()):
            if program == "wdsray":
                command_line.text(*arguments)
            else:
                assert program == "python"
                monkeypatch.setattr(sys, "argv", arguments)
                with trainers.in_this_process():
                    runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_readme_takes_a_plate_screen_to_a_training_run(tmp_path, shell):
    runpy.run_path(str(ROOT / "examples" / "toy_data.py"))["plates"](tmp_path, count=8)
    printed = shell(blocks(PAGES[0], "sh")[1])
    [accuracy] = re.findall(r"held-out plates: (\S+)%", printed)
    assert float(accuracy) > 85


def test_the_readme_takes_scikit_images_samples_to_a_training_run(shell):
    formats = (".png", ".jpg", ".tif", ".gif")
    files = sorted(p for p in Path(skimage.data.__file__).parent.iterdir() if p.suffix in formats)
    assert any(file.suffix == ".gif" for file in files)
    shutil.copytree(files[0].parent, "images")
    rows = [f"{file.name},{'ab'[n % 2]},p{n // 4}" for n, file in enumerate(files)]
    Path("labels.csv").write_text("\n".join(["file,label,plate", *rows]))
    assert "Accuracy on held-out" in shell(blocks(PAGES[0], "sh")[2])
    assert "<svg" in Path("plan.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
