"""Runs the examples of docs/lightning.md, each in the test that has its trainer running."""

import re
from pathlib import Path

import wdsray

PAGE = Path(__file__).parents[2] / "docs" / "lightning.md"


def examples():
    """Each example with the heading above it."""
    sections = re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#+ |\Z)", PAGE.read_text(), re.S | re.M)
    pattern = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
    return [(heading, code) for heading, text in sections for code in pattern.findall(text)]


def run_example(heading, **names):
    """Run it with these names defined, and return all that are defined afterwards."""
    [code] = [code for found, code in examples() if found == heading]
    names["wdsray"] = wdsray
    exec(compile(code, str(PAGE), "exec"), names)
    return names
