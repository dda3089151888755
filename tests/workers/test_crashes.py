"""Samples that kill their worker or never return, and workers whose task is cancelled."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import ray

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(8), 1)


def fatal(sample):
    if sample["cls"] == 2:
        os._exit(1)
    if sample["cls"] == 5:
        time.sleep(600)
    return sample


def test_a_sample_that_crashes_or_hangs_is_named_and_follows_on_error(folder, workers):
    errors, readers = [], wdsray.Readers(sample_timeout=1)
    samples = wdsray.read(folder, on_error=errors.append, readers=readers).decode().map(fatal)
    assert [sample["cls"] for sample in samples] == [0, 1, 3, 4, 6, 7]
    assert [(type(error), error.key) for error in errors] == [
        (wdsray.SampleError, "s00002"),
        (wdsray.SampleError, "s00005"),
    ]
    assert "killed its worker" in errors[0].problem and "sample_timeout=1" in errors[1].problem


def exiting(sample):
    return os.kill(os.getpid(), signal.SIGKILL) if sample["__key__"] == "s00002" else sample


def test_a_write_names_the_sample_that_kills_its_worker(folder, tmp_path, workers):
    with pytest.raises(wdsray.SampleError, match=r"(?s)s00002.*killed its worker"):
        wdsray.write(wdsray.read(folder).map(exiting), tmp_path)


def test_a_slow_sample_gets_a_warning_with_its_key(folder):
    program = f"""
import time, wdsray
samples = wdsray.read({folder!r}, readers=wdsray.Readers(sample_timeout=4)).take(1)
list(samples.map(lambda sample: time.sleep(3) or sample))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "key 's00000' has been in the reader for" in done.stderr


def test_a_worker_that_is_lost_now_and_then_blames_nobody(folder, tmp_path):
    def unlucky(sample):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
            doomed = calls.tell() in (2, 4, 5, 9)
        return os._exit(1) if doomed else sample

    samples = wdsray.read(folder, readers=wdsray.Readers(concurrency=1)).decode().map(unlucky)
    found = [batch["cls"].tolist() for batch in samples.batch(4).loader(format="numpy")]
    assert found == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_deaths_that_no_sample_explains_are_an_error(folder):
    class Unloadable:
        def __reduce__(self):
            return os._exit, (1,)

        def __call__(self, sample):
            return sample

    samples = wdsray.read(folder, on_error="skip")
    with pytest.raises(wdsray.WdsrayError, match=r"keep dying.*'s00000'.*collate or map_batches"):
        list(samples.batch(2, collate=lambda _: sys.exit()).loader(format="numpy"))
    with pytest.raises(wdsray.WdsrayError, match="outside any sample"):
        list(samples.map(Unloadable()))


SLOW_MODULE = """
import pathlib, signal, time
here = pathlib.Path(__file__).parent
handler = signal.getsignal(signal.SIGINT)
handler = handler if callable(handler) else signal.default_int_handler  # As in a background job.
signal.signal(signal.SIGINT, lambda *a: ((here / "cancelled").touch(), handler(*a)))
with open(here / "began", "a") as file:
    file.write(".")
while not (here / "go").exists():
    time.sleep(0.05)
(here / "imported").touch()
"""


def importing(folder, sample):
    sys.path.append(str(folder))
    import slow_module  # noqa: F401

    return sample


def test_cancelling_lets_a_workers_import_finish(folder, tmp_path, cluster):
    (tmp_path / "slow_module.py").write_text(SLOW_MODULE)
    [task] = wdsray.Datasource(
        wdsray.read(folder).map(partial(importing, tmp_path))
    ).get_read_tasks(1)
    running = ray.remote(lambda: list(task())).remote()
    eventually((tmp_path / "began").exists)
    ray.cancel(running)
    eventually((tmp_path / "cancelled").exists)
    (tmp_path / "go").touch()
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(running)
    assert (tmp_path / "imported").exists()
