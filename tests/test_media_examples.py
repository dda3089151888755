"""The examples for speech and video run, and learn what only the right segments can teach."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(("name", "count"), [("speech_segments", 160), ("video_captions", 96)])
def test_an_example_learns_from_its_segments(name, count, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(sys, "argv", [name, "--local", "--epochs", "2"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    *_, (seen, accuracy) = re.findall(r"(\d+) \w+  accuracy (\d+)%", capsys.readouterr().out)
    assert int(seen) == count and int(accuracy) > 90
