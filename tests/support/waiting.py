"""Starts other processes, and waits for what they do."""

import subprocess
import time
from contextlib import contextmanager


@contextmanager
def running(command, **options):
    """A process that is killed at the end of the block, so that a failing test cannot hang."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
