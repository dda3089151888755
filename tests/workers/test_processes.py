"""With no Ray running, programs use this machine's cores, and leave no process behind."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.waiting import eventually, running
from wdsray.common.caching import cached_property
from wdsray.workers.processes import ProcessPool, size_for_planning
from wdsray.workers.ray_core.session import is_running

# It has no `__main__` guard, and its function and class can be imported from nowhere, as in a
# notebook.
UNGUARDED = """
import os, sys, time, torch, wdsray
print("began", flush=True)
torch.ones(500, 500) @ torch.ones(500, 500)  # A fork must survive torch's threads.

class Tagged:
    def __init__(self, sample):
        self.pid, self.total = os.getpid(), (torch.ones(500, 500) @ torch.ones(500, 500)).sum()

def slow_pid(sample):
    time.sleep(0.02)
    return os.getpid()

samples = wdsray.read(sys.argv[1], allow_pipe=True).decode()
tags = [tag for batch in samples.map(Tagged).batch(4).loader() for tag in batch]
assert len(tags) == 24 and all(type(tag) is Tagged and tag.pid != os.getpid() for tag in tags)
if not sys.argv[1].startswith("pipe:"):
    pids = set(samples.with_column("pid", slow_pid).metadata("pid")["pid"])
    assert pids - {os.getpid()}
    wdsray.write(samples.map(lambda sample: {"cls": os.getpid()}), "out")
    assert os.getpid() not in set(wdsray.read("out").metadata("cls")["cls"])
    pairs = samples.batch_with(lambda frame: [[0, 1], [2, 3]]).loader()
    assert [batch["cls"].tolist() for batch in pairs] == [[0, 1], [2, 3]]
assert "ray" not in sys.modules
"""

HANGING = """
import os, signal, sys, time, wdsray
signal.signal(signal.SIGINT, signal.default_int_handler)
hang = lambda sample: time.sleep(600 * (sample["cls"] > 3)) or sample
loader = wdsray.read(sys.argv[1]).decode().map(hang).batch(4).loader(format="numpy")
loop = iter(loader)
next(loop)
print("ready", flush=True)
if sys.argv[2] != "exit":
    next(loop)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(24), 6)


@pytest.mark.parametrize("start", ["forked", "fresh"])
def test_a_script_without_a_guard_uses_workers_and_never_imports_ray(folder, tmp_path, start):
    (tmp_path / "script.py").write_text(UNGUARDED)
    whole = write_shards(tmp_path / "whole", numbered(24), 1)
    urls = folder if start == "forked" else f"pipe:cat {whole}/part-000.tar"
    command = [sys.executable, "script.py", urls]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "began\n"), done.stderr
    assert "Traceback" not in done.stderr


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill"])
def test_workers_end_with_their_parent_even_in_a_sample_that_hangs(folder, ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    program = HANGING.replace('if sys.argv[2] != "exit"', 'input()\nif sys.argv[2] != "exit"')
    command = [sys.executable, "-c", program, folder, ending]
    with running(command, **pipes, text=True, start_new_session=True) as parent:
        assert parent.stdout.readline() == "ready\n"
        workers = psutil.Process(parent.pid).children(recursive=True)
        print(file=parent.stdin, flush=True)
        if ending == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)  # As a terminal sends it.
        elif ending == "kill":
            parent.kill()
        errors = parent.communicate(timeout=60)[1]
    assert workers
    eventually(lambda: not any(map(is_alive, workers)))
    assert parent.returncode == {"exit": 0, "ctrl-c": -signal.SIGINT, "kill": -9}[ending]
    assert errors.count("Traceback") == (ending == "ctrl-c")


def pid_of(sample):
    time.sleep(0.01)
    return os.getpid()


def test_the_ranks_of_a_node_share_its_cores(folder, monkeypatch):
    batches = wdsray.read(folder).map(pid_of).batch(1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert len({batch.item() for batch in batches.loader()}) == 1
    readers = wdsray.Readers(concurrency=3)
    before = set(psutil.Process().children())
    with wdsray.read(folder, readers=readers).batch(1).loader() as loader:
        next(iter(loader))
        workers = set(psutil.Process().children()) - before
    assert len(workers) == 3
    eventually(lambda: not any(map(is_alive, workers)))


def test_batches_that_the_trainer_keeps_are_never_overwritten(folder):
    def large(sample):
        return np.full(1 << 18, sample["cls"])

    kept = list(wdsray.read(folder).decode().map(large).batch(1).repeat(3).loader(format="numpy"))
    assert all(batch.min() == batch.max() for batch in kept)
    assert sorted(batch[0, 0] for batch in kept) == sorted([*range(24)] * 3)


def test_a_batch_that_cannot_be_pickled_is_an_error_at_its_step(folder):
    batches = wdsray.read(folder).decode().map(lambda s: s["cls"] < 2 or threading.Lock()).batch(1)
    loop = iter(batches.loader())
    assert next(loop) and next(loop)
    with pytest.raises(wdsray.WdsrayError, match=r"sending a batch .* pickle"):
        next(loop)


def test_a_dataloaders_worker_reads_by_itself(folder):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (sample["cls"] for sample in wdsray.read(folder).decode())

    assert list(torch.utils.data.DataLoader(Stream(), None, num_workers=1)) == list(range(24))


def test_a_node_counts_as_started_only_while_its_cluster_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    assert not is_running()
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as head:
        (tmp_path / "ray" / "ray_current_cluster").write_text(f"127.0.0.1:{head.getsockname()[1]}")
        assert is_running()
    assert not is_running()


def test_shared_memory_is_reused_without_the_garbage_collectors_help(folder):
    batches = wdsray.read(folder).map(lambda _: np.zeros(1 << 20, np.uint8)).batch(1).repeat(10)
    process, counts = psutil.Process(), []
    gc.disable()
    try:
        for _ in batches.loader(format="numpy", prefetch_bytes=4 << 20):
            counts.append(process.num_fds())
    finally:
        gc.enable()
    assert max(counts) - counts[0] <= 12


def test_a_worker_is_not_stopped_by_a_property_that_another_thread_was_computing():
    entered, done = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            if threading.current_thread() is not threading.main_thread():
                entered.set()
                done.wait()
            return 7

    thread = threading.Thread(target=lambda: Slow().value)
    thread.start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(Slow().value))
    child.start()
    done.set()
    child.join(20)
    child.kill()
    assert child.exitcode == 7


def test_a_worker_does_not_collect_its_parents_garbage(tmp_path):
    class Cycle:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    pool = ProcessPool(1, pickle.dumps(None), may_fork=True)
    os.register_at_fork(after_in_child=lambda: [[] for _ in range(5000 * len(forking))])
    forking = [Cycle()]
    gc.collect()
    garbage = Cycle()
    garbage.itself = garbage
    del garbage
    with closing(pool):
        pool.start()
        pool.submit(str).result()
    assert {path.name for path in tmp_path.iterdir()} <= {str(os.getpid())}
    forking.clear()


def test_ranks_that_plan_at_once_share_the_cores_and_a_lone_one_has_all(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("loky.cpu_count", lambda: 12)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with size_for_planning() as first, size_for_planning() as second:
        assert (first, second) == (12, 3)
    with size_for_planning() as later:
        assert later == 12
