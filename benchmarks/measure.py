"""Runs one measurement in a fresh process, on loopback, with empty caches."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from tests.support import loopback

Figures = dict[str, float]

_PEERS = ("nvidia", "spdl")  # The top-level modules of the `peers` extra.


class Absent(Exception):
    """A side needs a package or a program that is not installed."""


def measure(function: str, *args: Any) -> Figures:
    """The function's figures, and `memory`: the most gigabytes that the machine had to give it."""
    with tempfile.TemporaryDirectory() as folder:
        home, result, log = (
            loopback.private_home(Path(folder)),
            Path(folder, "out"),
            Path(folder, "log"),
        )
        variables = {
            **{name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
            **loopback.VARIABLES,
            "HOME": str(home),
            "WDSRAY_CACHE_DIR": str(home / "cache"),
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "AWS_EC2_METADATA_DISABLED": "true",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [
            sys.executable,
            "-m",
            "benchmarks.measure",
            function,
            json.dumps(args),
            str(result),
        ]
        least = before = psutil.virtual_memory().available
        with log.open("w") as output:
            process = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
            while process.poll() is None:
                least = min(least, psutil.virtual_memory().available)
                time.sleep(0.2)
        if process.returncode:
            raise RuntimeError(f"{function}{args} failed:\n{log.read_text()[-4000:]}")
        figures = json.loads(result.read_text())
        if "absent" in figures:
            raise Absent(figures["absent"])
        return {**figures, "memory": (before - least) / 1e9}


def wait_for_no_ray(seconds: float = 20) -> None:
    """Another Ray would hide a side's start, or take its CPUs and its memory."""
    deadline = time.monotonic() + seconds
    while running := [p.pid for p in psutil.process_iter(["name", "status"]) if _is_ray(p.info)]:
        if time.monotonic() > deadline:
            raise SystemExit(f"Ray is running, as processes {running}. End it first.")
        time.sleep(0.2)


def _is_ray(process: dict[str, str]) -> bool:
    return process["name"] in ("raylet", "gcs_server") and process["status"] != psutil.STATUS_ZOMBIE


def _call(function: str, args: list[Any]) -> dict[str, Any]:
    module, _, name = function.partition(".")
    try:
        return getattr(import_module(f"benchmarks.{module}"), name)(*args)
    except FileNotFoundError as error:
        if error.filename != "minio":
            raise
        return {"absent": "It needs a `minio` on PATH"}
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _PEERS:
            raise
        return {"absent": f"{error}. It needs the `peers` extra"}


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(_call(sys.argv[1], json.loads(sys.argv[2]))))
