"""Bad samples, bad shards and bad user code."""

import threading
import traceback
from pathlib import Path

import pytest

import wdsray
from tests.support.datasets import numbered, write_shards


def spoiled(folder, count, bad):
    samples = numbered(count)
    for number in bad:
        samples[number]["cls"] = b"spoiled"
    return write_shards(folder, samples, 2)


def labels(loader):
    return [(batch["cls"].tolist(), loader.info.padding) for batch in loader]


def fragile(sample):
    return {"share": 1 / (sample["cls"] - 5)}


def test_a_bad_sample_is_named_at_its_own_step(tmp_path, workers):
    batches = wdsray.read(spoiled(tmp_path, 8, [5])).decode().batch(2)
    loader, seen = batches.loader(), []
    place = r"^shard '.*part-001.tar', key 's00005', field 'cls': "
    with pytest.raises(wdsray.SampleError, match=place):
        seen.extend(batch["cls"].tolist() for batch in loader)
    assert seen == [[0, 1], [2, 3]]


def test_an_error_in_user_code_comes_without_the_pools_frames(tmp_path, workers):
    samples = wdsray.read(spoiled(tmp_path, 8, [])).decode()
    with pytest.raises(wdsray.SampleError, match=r"'s00005': map\(fragile\) raised Zero") as caught:
        list(samples.map(fragile))
    shown = "".join(traceback.format_exception(caught.value))
    assert '1 / (sample["cls"] - 5)' in shown
    assert "/ray/" not in shown and shown.count("\n") < 25
    with pytest.raises(wdsray.WdsrayError, match=r"collate, .*'s00000', raised TypeError"):
        list(samples.batch(2, collate=sum).loader())
    with pytest.raises(wdsray.WdsrayError, match="returned None"):
        list(samples.map(lambda sample: None))
    lock = threading.Lock()
    with pytest.raises(wdsray.WdsrayError, match="cannot be sent"):
        samples.map(lambda sample: lock).batch(1).loader()


def test_skipping_shrinks_batches_and_keeps_the_ranks_in_step(tmp_path):
    batches = wdsray.read(spoiled(tmp_path, 10, [0, 1, 2, 6, 7]), on_error="skip").decode().batch(2)
    first, second = batches.loader(0, 2, local=True), batches.loader(1, 2, local=True)
    assert labels(first) == [([3], True), ([4, 5], False), ([8, 9], False)]
    assert labels(second) == [([3], False), ([3], True), ([3], True)]
    assert [loader.stats()["skipped_samples"] for loader in (first, second)] == [2, 3]
    assert list(second.stats()["skip_reasons"].values()) == [3]
    assert labels(batches.loader(1, 2, "uneven", local=True)) == [([3], False)]


def test_warnings_and_handlers_run_in_the_trainers_process(tmp_path, workers):
    folder, errors = spoiled(tmp_path, 4, [1]), []
    with pytest.warns(UserWarning, match="skipped shard .* key 's00001'"):
        assert len(list(wdsray.read(folder, on_error="warn").decode())) == 3
    assert len(list(wdsray.read(folder, on_error=errors.append).decode())) == 3
    assert [(error.key, error.field) for error in errors] == [("s00001", "cls")]


def test_a_sample_with_a_bad_column_or_length_is_counted(tmp_path):
    folder = spoiled(tmp_path, 8, [1])
    with pytest.raises(wdsray.SampleError, match="key 's00001', field 'cls'"):
        len(wdsray.read(folder).batch_by("cls"))
    with pytest.raises(wdsray.SampleError, match=r"'s00007'.*longer than the whole budget"):
        len(wdsray.read(folder).where("__key__", "s00007").batch_by_length("cls", 6))
    loader = (
        wdsray.read(folder, on_error="skip").decode().batch_by_length("cls", 6).loader(local=True)
    )
    assert sorted(label for batch, _ in labels(loader) for label in batch) == [0, 2, 3, 4, 5, 6]
    assert loader.stats()["skipped_samples"] == 2


def test_a_run_that_skips_nearly_everything_stops(tmp_path):
    folder = spoiled(tmp_path, 200, [n for n in range(200) if n % 20])
    with pytest.raises(wdsray.WdsrayError, match=r"190 of 200 recent samples .*\(190\)"):
        list(wdsray.read(folder, on_error="skip").decode().batch(50).loader())
    assert len(list(wdsray.read(folder, on_error="skip", failure_budget=1).decode())) == 10
    with pytest.raises(wdsray.WdsrayError, match="nothing to train on"):
        list(wdsray.read(folder, on_error="skip").take(4).map(abs).batch(2).loader())


def test_damaged_shards_are_reported_and_their_whole_samples_kept(tmp_path, cluster):
    write_shards(tmp_path, numbered(12), 3)
    cut, page = tmp_path / "part-000.tar", tmp_path / "part-002.tar"
    cut.write_bytes(cut.read_bytes()[: 5 * 1024])
    page.write_bytes(b"<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(wdsray.ShardError, match=r"part-000\.tar"):
        len(wdsray.read(tmp_path))
    samples = wdsray.read(tmp_path, on_error="skip").decode()
    loader = samples.batch(12).loader()
    assert labels(loader) == [([0, 1, 4, 5, 6, 7], False)]
    assert loader.stats()["skipped_shards"] == 2
    assert sorted(row["cls"] for row in samples.to_ray().take_all()) == [0, 1, 4, 5, 6, 7]
    with pytest.raises(wdsray.WdsrayError, match=r"1 of 1 shards .* HTML"):
        len(wdsray.read(page, on_error="skip"))


def test_a_shard_rewritten_mid_run_never_gives_wrong_bytes(tmp_path):
    loader = wdsray.read(write_shards(tmp_path, numbered(4), 1)).batch(4).loader(local=True)
    path = Path(tmp_path, "part-000.tar")
    path.write_bytes(path.read_bytes().replace(b"text", b"TEXT"))
    with pytest.raises(wdsray.ShardError, match="has changed"):
        list(loader)


def test_what_the_plan_leaves_out_counts_only_if_it_was_wanted(tmp_path):
    folder = spoiled(tmp_path, 100, [1])
    assert len(wdsray.read(folder).where("__key__", lambda k: k != "s00001").batch_by("cls")) == 99
    with pytest.raises(wdsray.WdsrayError, match="of 100 samples were skipped"):
        len(wdsray.read(folder, on_error="skip").batch_by_length("cls", 3))


def test_listing_samples_tells_on_error_of_each_fault_once(tmp_path):
    folder, errors = spoiled(tmp_path, 6, [1]), []
    (tmp_path / "part-001.tar").write_bytes(b"<!DOCTYPE html>")
    samples = wdsray.read(folder, on_error=lambda error: errors.append(error)).where("cls", [0, 2])
    assert len(list(samples)) == 2
    assert [(type(e), e.key) for e in errors] == [
        (wdsray.ShardError, None),
        (wdsray.SampleError, "s00001"),
    ]
