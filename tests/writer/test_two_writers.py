"""Of two writes to one pattern, one succeeds and the other changes nothing. Also a full disk."""

import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import wdsray
from wdsray.errors import WdsrayError
from wdsray.writer import tar
from wdsray.writer.lock import OutputLock
from wdsray.writer.output import Output


def lock_of(folder, job, overwrite=False, repeatable=True):
    return OutputLock(Output.parse(folder), job, overwrite, repeatable)


def put(lock, text, number=0):
    lock.acquire()
    lock.output.put(number, [tar.entries([("key", "txt", text.encode())]), tar.END], {"n": number})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("jobs", "repeatable"), [("ab", True), ("dd", False)])
def test_the_one_that_comes_second_changes_nothing(tmp_path, jobs, repeatable, overwrite):
    first, second = (lock_of(tmp_path, job, overwrite, repeatable) for job in jobs)
    with first:
        put(first, "first")
    before = contents(tmp_path)
    with pytest.raises(WdsrayError, match="another write has written"), second:
        put(second, "second")
    assert contents(tmp_path) == before and len(before) == 3


@pytest.mark.parametrize("turn", range(5))
def test_of_writes_that_start_at_one_moment_exactly_one_succeeds(tmp_path, turn):
    locks, barrier = [lock_of(tmp_path, job) for job in "abc"], threading.Barrier(3)

    def write(lock):
        barrier.wait()
        with lock:
            for number in range(2):
                put(lock, f"text of {lock.output.job}", number)

    with ThreadPoolExecutor(3) as pool:
        errors = [future.exception() for future in [pool.submit(write, c) for c in locks]]
    [winner] = [job for job, error in zip("abc", errors, strict=True) if error is None]
    assert all("another write" in str(error) for error in errors if error)
    assert [job for job in "abc" if lock_of(tmp_path, job).resumed] == [winner]
    assert all(f"text of {winner}".encode() in path.read_bytes() for path in tmp_path.glob("*.tar"))


def test_a_write_that_has_no_shard_yet_is_displaced_only_by_overwrite(tmp_path):
    first = lock_of(tmp_path, "a")
    first.acquire()
    with pytest.raises(WdsrayError, match="has begun there"), lock_of(tmp_path, "b") as second:
        put(second, "b")
    with lock_of(tmp_path, "b", overwrite=True) as second:
        put(second, "b")
    before = contents(tmp_path)
    with pytest.raises(WdsrayError, match="taken this one's place"), first:
        put(first, "a", 1)
    assert contents(tmp_path) == before and len(before) == 3


def test_runs_of_one_job_write_side_by_side(tmp_path):
    with lock_of(tmp_path, "a") as first, lock_of(tmp_path, "a") as second:
        put(first, "a")
        put(second, "a", 1)
        put(second, "a")
    assert list(lock_of(tmp_path, "a").output.finished([0, 1])) == [0, 1]


def test_a_shard_that_another_job_left_is_not_taken_for_finished(tmp_path):
    with lock_of(tmp_path, "a") as lock:
        put(lock, "a")
    assert (list(lock.output.finished([0])), lock_of(tmp_path, "b").output.finished([0])) == (
        [0],
        {},
    )


def test_the_refused_one_of_two_writes_stays_refused(tmp_path):
    def rows(text, meanwhile=lambda: None):
        meanwhile()
        yield {"__key__": "a", "txt": text}

    with pytest.raises(WdsrayError, match="another write has written"):
        wdsray.write(rows("late", lambda: wdsray.write(rows("early"), tmp_path)), tmp_path)
    with pytest.raises(WdsrayError, match="overwrite=True"):
        wdsray.write(rows("late"), tmp_path)
    assert wdsray.read(tmp_path)[0]["txt"] == b"early"


def test_a_full_disk_is_named_and_the_next_run_does_the_rest(tmp_path):
    rows = [{"__key__": f"k{size}", "bin": bytes([7]) * size} for size in (10, 20, 1 << 20, 30)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
    try:
        with pytest.raises(
            WdsrayError, match=r"(?s)000002.tar' cannot be written.*free some space"
        ):
            wdsray.write(rows, tmp_path, max_samples=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("*2.tar*")) + list(tmp_path.glob(".wdsray-run*"))
    samples = wdsray.read(wdsray.write(rows, tmp_path, max_samples=1))
    assert [samples[n]["bin"] for n in range(len(samples))] == [row["bin"] for row in rows]
