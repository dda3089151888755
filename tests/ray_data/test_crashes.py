"""Samples that kill their worker or never return, and workers whose task is cancelled."""

import os
import sys
import time
from functools import partial

import pytest
import ray

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.waiting import eventually
from wdsray.ray_data.crashes import CrashLog

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(8), 1)


def fatal(sample):
    if sample["cls"] == 2:
        os._exit(1)
    if sample["cls"] == 5:
        time.sleep(600)
    return sample


def test_a_sample_that_crashes_or_hangs_is_named_and_follows_on_error(folder, capfd):
    errors, readers = [], wdsray.Readers(sample_timeout=2)
    samples = wdsray.read(folder, on_error=errors.append, readers=readers).decode().map(fatal)
    assert [sample["cls"] for sample in samples] == [0, 1, 3, 4, 6, 7]
    assert [(type(error), error.key) for error in errors] == [
        (wdsray.SampleError, "s00002"),
        (wdsray.SampleError, "s00005"),
    ]
    assert "killed its worker" in errors[0].problem and "sample_timeout=2" in errors[1].problem
    assert "key 's00005' has been in the reader for" in capfd.readouterr().err


def exiting(sample):
    return os.abort() if sample["__key__"] == "s00002" else sample


def test_a_write_names_the_sample_that_aborts_its_worker(folder, tmp_path):
    with pytest.raises(wdsray.SampleError, match=r"(?s)s00002.*killed its worker"):
        wdsray.write(wdsray.read(folder).map(exiting), tmp_path)


def test_one_death_at_each_place_blames_nobody():
    log = CrashLog()
    for place in [(0, 3), (0, 4), (1, None), (1, 9)]:
        log.begin("task")
        log.enter("task", place)
    attempts = log.begin("task")
    assert not attempts.bad_rows and not any(map(attempts.is_hopeless, (0, 1, None)))
    log.enter("task", (1, 9))
    assert log.begin("task").bad_rows == {9: False}


SLOW_MODULE = """
import pathlib, time
here = pathlib.Path(__file__).parent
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


def test_cancelling_lets_a_workers_import_finish(folder, tmp_path):
    (tmp_path / "slow_module.py").write_text(SLOW_MODULE)
    [task] = wdsray.Datasource(
        wdsray.read(folder).map(partial(importing, tmp_path))
    ).get_read_tasks(1)
    running = ray.remote(lambda: list(task())).remote()
    eventually((tmp_path / "began").exists)
    ray.cancel(running)
    time.sleep(1)
    (tmp_path / "go").touch()
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(running)
    assert (tmp_path / "imported").exists()
