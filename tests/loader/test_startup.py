"""The first batches come before a local Ray has started."""

import os
import subprocess
import sys

import pytest

from tests.support.datasets import numbered, write_shards

PROGRAM = """
import itertools, random, sys, time
import numpy as np
import wdsray

batches = wdsray.read(sys.argv[1]).shuffle().decode().batch(50)
loader, reference = batches.loader(format="numpy"), batches.loader(format="numpy", local=True)
random.seed(1), np.random.seed(2)
before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
next(iter(loader)), next(iter(reference))
assert "ray" not in sys.modules

deadline, on_ray = time.monotonic() + 100, 0
while on_ray < 2:
    assert time.monotonic() < deadline
    on_ray += loader._feed.cpus is not None
    for ours, theirs in zip(loader, reference, strict=True):
        assert ours["__key__"] == theirs["__key__"] and ours["txt"] == theirs["txt"]
assert before == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(500), 2)


def test_ray_takes_over_without_a_trace(folder, no_cluster):
    command = [sys.executable, "-c", PROGRAM, folder]
    done = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
