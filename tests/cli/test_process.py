"""What only a process of its own shows: imports, and the Ray that a command joins."""

import json
import subprocess
import sys

from tests.support.datasets import numbered, write_shards


def imports(*arguments):
    """The output of `python -m wdsray`, and the packages it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "wdsray", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    for arguments in (["--help"], ["plan", "--help"]):
        output, modules = imports(*arguments)
        assert "Usage: wdsray" in output and "typer" in modules
        assert not modules & {"ray", "torch", "pandas", "pyarrow", "numpy"}


def test_address_joins_that_cluster(cluster, tmp_path, monkeypatch):
    import ray

    shards = write_shards(tmp_path, numbered(20), 2)
    only_there = f"ray.io/node-id={ray.nodes()[0]['NodeID']}"
    monkeypatch.delenv("RAY_ADDRESS")
    output, _ = imports("index", shards, "--address", cluster, "--reader-label", only_there)
    assert "20 samples in 2 shards" in output


def test_no_command_starts_a_ray(tmp_path):
    shards = write_shards(tmp_path / "shards", numbered(20), 2)
    for arguments in (["verify"], ["reshard", tmp_path / "out"], ["plan", "--batch-size", 5]):
        output, modules = imports(arguments[0], shards, *arguments[1:], "--json")
        assert json.loads(output) and "ray" not in modules
