"""What only a process of its own shows: imports, and the Ray that the command starts."""

import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.datasets import numbered, write_shards
from wdsray import loopback

# A pipeline that looks at the Ray which the command has started for it.
PROBE = """
import json, os, pathlib, psutil, sys, wdsray
from wdsray import loopback

# Fail before a Ray can start anywhere else.
assert "ray" not in sys.modules and loopback.VARIABLES.items() <= os.environ.items()
import ray

def batches():
    samples = wdsray.read({shards!r})
    samples.batch(5).loader(format="numpy")

    @ray.remote
    def home():
        print("a worker's chatter")
        return os.environ["HOME"]

    processes = psutil.Process().children(recursive=True)
    service = next(p for p in processes if p.cmdline()[0].endswith("gcs_server"))
    seen = dict(
        homes=[ray.get(home.remote()), os.environ["HOME"]],
        asks=not os.path.exists(service.environ()["HOME"] + "/ray_bootstrap_config.yaml"),
        hosts=[c.laddr.ip for p in processes for c in p.net_connections()],
        service_home=service.environ()["HOME"],
    )
    pathlib.Path({seen!r}).write_text(json.dumps(seen))
    return samples.batch(5)
"""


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


def test_its_own_ray_stays_on_loopback_and_starts_only_when_needed(no_cluster, tmp_path):
    shards, seen = write_shards(tmp_path / "shards", numbered(20), 2), tmp_path / "seen.json"
    (tmp_path / "probe.py").write_text(PROBE.format(shards=shards, seen=str(seen)))
    # HOME stays the tests' own, so that even a fault here asks no metadata service.
    env = {name: value for name, value in os.environ.items() if name not in loopback.VARIABLES}
    command = [Path(sys.executable).with_name("wdsray"), "plan", f"{tmp_path}/probe.py:batches"]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 4

    found = json.loads(seen.read_text())
    assert found["homes"] == [env["HOME"]] * 2
    assert found["service_home"] != env["HOME"] and not found["asks"]
    hosts = [ipaddress.ip_address(host.removeprefix("::ffff:")) for host in found["hosts"]]
    assert hosts and all(host.is_loopback for host in hosts)

    output, modules = imports("plan", shards, "--batch-size", 5, "--json")
    assert json.loads(output)["steps"] == 4 and "ray" not in modules
