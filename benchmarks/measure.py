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

from wdsray import loopback


def measure(function: str, *args: Any) -> dict[str, float]:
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
        return {**json.loads(result.read_text()), "memory": (before - least) / 1e9}


if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(".")
    figures = getattr(import_module(f"benchmarks.{module}"), name)(*json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(figures))
