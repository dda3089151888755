"""A loader reads ahead only so far, and leaves nothing behind."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
import ray

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.waiting import eventually, running
from wdsray.workers.ray_core import session


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("numbers"), numbered(400), 2))


def heavy(log, sample):
    with open(log, "a") as file:
        file.write(".")
    time.sleep(0.01)
    return {"array": np.zeros(1 << 20, np.uint8)}


def idle():
    if not session.is_running():
        return all(child.status() != psutil.STATUS_RUNNING for child in psutil.Process().children())
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def settled_size(log):
    """The log's size once no task runs or adds to it."""
    size = None
    while size != (size := log.stat().st_size):
        time.sleep(1)
        eventually(idle)
    return size


def test_a_paused_consumer_bounds_the_read_ahead_and_can_go_on(samples, tmp_path, workers):
    log = tmp_path / "log"
    batches = samples.take(150).map(partial(heavy, log)).batch(1)
    loop = iter(batches.loader(prefetch_bytes=32 << 20))
    first = next(loop)
    assert 1 < settled_size(log) <= 40
    assert len([first, *loop]) == 150


@pytest.mark.parametrize("ending", ["break", "drop"])
def test_nothing_is_left_behind(samples, tmp_path, ending, workers):
    gc.collect()
    log, threads = tmp_path / "log", set(threading.enumerate())
    batches = samples.map(partial(heavy, log)).batch(2)
    loader = (batches if ending == "break" else batches.take(30)).loader()
    for step, _ in enumerate(loader):
        if ending == "break" and step == 20:
            break
    if ending == "drop":
        del loader
    eventually(lambda: all(t in threads or "wdsray" not in t.name for t in threading.enumerate()))
    assert settled_size(log) < 200
    if ending == "break":
        loader.close()
    eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("ending", ["interrupt", "shutdown"])
def test_a_program_that_is_reading_ahead_ends_cleanly(samples, ending, cluster):
    program = f"""
import ray, signal, time, wdsray
signal.signal(signal.SIGINT, signal.default_int_handler)
slow = lambda sample: time.sleep(0.01) or sample
samples = wdsray.read({samples.metadata()["__url__"][0]!r}, readers=wdsray.Readers(num_cpus=2))
loader = samples.map(slow).batch(4).loader(format="numpy")
try:
    while True:
        for batch in loader:
            pass
        print("ready", flush=True)
        if {ending == "shutdown"}:
            ray.shutdown()
            time.sleep(2)
            break
except KeyboardInterrupt:
    pass
print("running" if ray.is_initialized() else "down")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running([sys.executable, "-c", program], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        if ending == "interrupt":
            os.kill(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (out.split(), process.returncode) == (["down" if ending == "shutdown" else "running"], 0)
    assert "Traceback" not in err
    eventually(idle)


def test_validation_runs_in_the_middle_of_training(samples, workers):
    train = samples.resample().map(lambda s: time.sleep(0.002) or s).batch(8).loader()
    validate = samples.batch(100).loader(tail="uneven")
    counts = []
    for step, _ in zip(range(60), train, strict=False):
        if step % 20 == 10:
            counts.append(sum(len(batch["cls"]) for batch in validate))
    assert counts == [400] * 3


def test_eight_ranks_share_one_cpu(samples, cluster):
    readers = wdsray.Readers(num_cpus=2)
    batches = wdsray.read(samples.metadata()["__url__"].unique().tolist(), readers=readers).batch(
        10
    )
    steps = zip(*(batches.loader(rank, 8) for rank in range(8)), strict=True)
    assert len({key for step in steps for batch in step for key in batch["__key__"]}) == 400


def test_tasks_that_no_node_can_run_are_an_error(samples, tmp_path, cluster):
    readers = wdsray.Readers(label_selector={"role": "reader"}, patience=0)
    new, threads = write_shards(tmp_path, numbered(2), 1), set(threading.enumerate())
    for urls in (new, samples.metadata()["__url__"][0]):  # Before indexing, and after it.
        with pytest.raises(wdsray.WdsrayError, match=r"can ever run .* labelled \{'role'"):
            list(wdsray.read(urls, readers=readers))
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_a_jump_in_size_keeps_to_the_budget(samples, tmp_path, workers):
    def grow(sample):
        return heavy(log, sample) if int(sample["cls"]) >= 300 else {"array": np.zeros(1, np.uint8)}

    log = tmp_path / "log"
    loop = iter(samples.map(grow).batch(1).loader(format="numpy", prefetch_bytes=8 << 20))
    keys = [next(loop)["__key__"][0] for _ in range(301)]
    assert settled_size(log) <= 45  # With those that were dropped when the jump showed.
    assert keys + [batch["__key__"][0] for batch in loop] == [f"s{n:05d}" for n in range(400)]


class Counted:
    """Notes each time that it is unpickled."""

    def __init__(self, log):
        self.log = log

    def __setstate__(self, state):
        self.log = state["log"]
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)

    def __call__(self, sample):
        return time.sleep(0.005) or sample


def test_a_function_reaches_each_worker_once(samples, tmp_path, workers):
    urls = samples.metadata()["__url__"].unique().tolist()
    samples = wdsray.read(urls, readers=wdsray.Readers(concurrency=1))
    with samples.map(Counted(tmp_path / "log")).batch(4).loader(format="numpy") as loader:
        assert len(list(loader)) == 100
    processes = (tmp_path / "log").read_text().split()
    assert len(processes) == len(set(processes)) > 0


def test_a_class_is_constructed_once_for_the_loaders_life(samples, tmp_path, workers):
    class Model:
        def __init__(self):
            self.weight = np.random.rand()
            with open(tmp_path / "log", "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, batch):
            return batch["__key__"], self.weight, np.random.rand()

    batches = samples.shuffle().batch(100).map_batches(Model)
    with batches.loader(format="numpy") as loader:
        epochs = [list(loader) for _ in range(3)]
        next(iter(loader))
        loader.set_epoch(1)
        assert list(loader) == epochs[1]
    [actor] = map(int, (tmp_path / "log").read_text().split())
    eventually(lambda: not psutil.pid_exists(actor))
    assert list(batches.loader(format="numpy", local=True)) == epochs[0]


def test_actors_that_cannot_start_or_would_starve_the_readers_are_an_error(samples, cluster):
    urls = samples.metadata()["__url__"][0]
    batches = wdsray.read(urls, readers=wdsray.Readers(patience=0)).batch(4)
    for options, problem in [({"num_gpus": 1}, "no room"), ({"num_cpus": 2}, "leave no CPU")]:
        loader = batches.map_batches(dict, **options).loader()
        with loader, pytest.raises(wdsray.WdsrayError, match=problem):
            list(loader)


def test_cpus_that_another_job_holds_are_waited_for(samples, cluster):
    group = ray.util.placement_group([{"CPU": 2}])
    ray.get(group.ready())
    threading.Timer(7.5, ray.util.remove_placement_group, [group]).start()
    with pytest.warns(UserWarning, match="Other jobs"):
        assert len(list(samples.take(3))) == 3


def test_a_forked_child_goes_on_with_workers_of_its_own_and_so_does_its_parent(samples, workers):
    batches = samples.take(40).batch(4)
    loader = batches.loader(format="numpy")
    loop = iter(loader)
    next(loop)

    def child():
        assert len(list(loop)) == 9
        assert len(list(batches.loader(format="numpy"))) == 10
        assert len(list(samples.take(3))) == 3

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    assert (process.exitcode, len(list(loop))) == (0, 9)


def test_ray_client_is_refused_before_it_connects(samples):
    program = f"import wdsray; list(wdsray.read({samples.metadata()['__url__'][0]!r}))"
    variables = {**os.environ, "RAY_ADDRESS": "ray://127.0.0.1:1"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert b"ray job submit" in done.stderr


def test_sources_with_different_readers_mix(samples, cluster):
    urls, here = samples.metadata()["__url__"][0], session.this_node()

    def source(**options):
        held = wdsray.read(urls, readers=wdsray.Readers(**options)).take(6)
        return held.map(lambda _: ray.get_runtime_context().get_assigned_resources()["CPU"])

    small, large = source(num_cpus=0.5, label_selector=here), source(num_cpus=2)
    by_batch = wdsray.mix([small.batch(2), large.batch(2)]).take(4).loader()
    assert [batch.tolist() for batch in by_batch] == [[0.5] * 2, [2] * 2] * 2
    assert set(wdsray.mix([small, large])) == {2}
    with pytest.raises(ValueError, match="Mix their Batches"):
        wdsray.mix([small, source(label_selector={"ray.io/node-id": "elsewhere"})])
