"""Reading in the calling process: local loaders, lookups, seeds and what a notebook shows."""

import os
import pickle
import random
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import wdsray
from tests.support.datasets import image_bytes, numbered, screen, write_shards

MODULE_RNG = np.random.default_rng()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(64), 2)


@pytest.fixture(scope="module")
def samples(folder):
    return wdsray.read(folder).decode()


def epoch(batches):
    return list(batches.loader(format="numpy", local=True))


def noise(sample):
    return {"noise": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}


class Augment:
    def __init__(self):
        self.inner = [np.random.default_rng(), np.random.RandomState(), random.Random()]
        self.torch = torch.Generator()

    def __call__(self, sample):
        drawn = torch.rand((), generator=self.torch, dtype=torch.float64).item()
        return {"noise": np.array([drawn, MODULE_RNG.random(), *(g.random() for g in self.inner)])}


def test_nothing_here_imports_ray(folder, tmp_path):
    program = f"""
import sys, wdsray
urls = wdsray.write([{{"cls": n}} for n in range(5)], {str(tmp_path)!r})
samples = wdsray.read(urls).decode()
assert len(samples) == len(samples.metadata("cls")) == 5 and samples[-1]["cls"] == 4
batches = samples.batch_by("cls")
assert len(batches.plan()) == len(list(batches.loader(format="numpy", local=True))) == 5
print("ray" in sys.modules)
"""
    variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert output == "False\n"


def test_a_local_map_runs_in_the_callers_thread_when_its_batch_is_asked_for(samples):
    calls, lock = [], threading.Lock()  # Which could not be sent to a worker.

    def note(sample):
        with lock:
            calls.append(threading.current_thread())
        return sample

    loop = iter(samples.map(note).batch(4).loader(local=True))
    next(loop), next(loop), next(loop)
    assert calls == [threading.current_thread()] * 12


def test_the_callers_generators_do_not_notice(samples):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item(), augment.inner[0].random()

    def start():
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        augment.inner[0].bit_generator.state = np.random.PCG64(4).state

    augment = Augment()
    mapped = samples.map(noise).map(augment)
    start()
    expected = [draws() for _ in range(4)]
    start()
    mapped[3], mapped.batch(2)[1]
    assert [draws() for _ in mapped.batch(16).map_batches(noise).loader(local=True)] == expected


def test_generators_that_a_function_holds_are_seeded_by_place(samples):
    [first], [second] = (epoch(samples.map(Augment()).batch(64)) for _ in range(2))
    np.testing.assert_array_equal(first["noise"], second["noise"])
    assert len(np.unique(first["noise"])) == 64 * 5


def test_a_random_codec_is_seeded_and_leaves_the_draws_of_map_alone(folder):
    def run(**options):
        mapped = wdsray.read(folder).decode(**options).map(lambda s: {**s, "own": random.random()})
        return epoch(mapped.batch(64))[0]

    first, second = (run(codecs={"txt": lambda _: random.random()}) for _ in range(2))
    assert first["txt"].tolist() == second["txt"].tolist()
    assert len({*first["txt"], *first["own"]}) == 128
    assert first["own"].tolist() == run()["own"].tolist()


def test_a_transform_called_without_a_seed_draws_from_the_seeded_generators(samples):
    png = image_bytes(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    crop = wdsray.image.RandomResizedCrop(8)
    [first], [second] = (epoch(samples.map(lambda _: crop(png)).take(8).batch(8)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first, axis=0)) == 8


def test_lookups_give_what_iterating_gives(samples):
    shuffled = samples.shuffle().map(noise)
    batches = shuffled.batch(32)
    loaded = list(batches.loader(local=True))
    assert torch.equal(batches[1]["noise"], loaded[1]["noise"])
    assert batches[-2]["__key__"] == loaded[0]["__key__"]
    for found in (shuffled[37], shuffled[-27], shuffled.get(loaded[1]["__key__"][5])):
        assert found["noise"].tolist() == loaded[1]["noise"][5].tolist()
    assert pickle.loads(pickle.dumps(shuffled))[37]["__key__"] == shuffled[37]["__key__"]
    assert samples.repeat()[64 * 1000]["cls"] in range(64)
    with pytest.raises(IndexError):
        samples[64]
    with pytest.raises(KeyError, match="look like 's00000'"):
        samples.get("s1")
    with pytest.raises(TypeError, match="get"):
        samples["s00001"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_torch_dataloader_draws_anew_in_each_epoch(samples, workers):
    def two_epochs():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(samples.map(noise), 16, num_workers=workers)
        return [batch for _ in range(2) for batch in loader]

    batches = two_epochs()
    assert [key for b in batches[4:] for key in b["__key__"]] == [f"s{n:05d}" for n in range(64)]
    drawn = torch.cat([batch["noise"] for batch in batches])
    assert len(drawn.unique()) == 2 * 64 * 3
    assert torch.equal(drawn, torch.cat([batch["noise"] for batch in two_epochs()]))


def test_a_lookup_of_a_bad_sample_raises_and_a_dataloader_follows_on_error(folder):
    fragile = wdsray.read(folder, on_error="skip").decode().map(lambda s: 1 / s["cls"])
    with pytest.raises(wdsray.SampleError, match="'s00000'"):
        fragile[0]
    assert [len(batch) for batch in torch.utils.data.DataLoader(fragile, 32)] == [31, 32]


def test_filter_shrinks_batches_and_is_counted_apart_from_errors(samples):
    loader = samples.take(12).filter(lambda s: s["cls"] in (1, 2, 9)).batch(4).loader(local=True)
    steps = [(batch["cls"].tolist(), loader.info.padding) for batch in loader]
    assert steps == [([1, 2], False), ([1, 2], True), ([9], False)]
    assert (loader.stats()["filtered_samples"], loader.stats()["skipped_samples"]) == (9, 0)
    with pytest.raises(wdsray.WdsrayError, match="not True or False"):
        samples.filter(lambda sample: None)[0]


def test_map_batches_gets_only_its_own_sources_batches_in_the_order_written(samples):
    def tag(name):
        return lambda batch: {**batch, "tags": [*batch.get("tags", []), name]}

    sources = {"a": samples.batch(32).map_batches(tag("a")), "b": samples.batch(32)}
    mixed = wdsray.mix(sources, stop="all_exhausted").map_batches(tag("all"))
    assert [batch["tags"] for batch in epoch(mixed)] == [["a", "all"], ["all"]] * 2
    with pytest.raises(wdsray.WdsrayError, match=r"map_batches\(<lambda>\), .* 's00000', raised"):
        epoch(samples.batch(4).map_batches(lambda batch: 1 / 0))


@pytest.mark.parametrize("kind", [MemoryError, ImportError])
def test_what_says_nothing_of_the_sample_is_never_skipped(folder, kind):
    def fail(sample):
        raise kind("no")

    with pytest.raises(wdsray.WdsrayError, match=kind.__name__) as caught:
        epoch(wdsray.read(folder, on_error="skip", failure_budget=1).map(fail).batch(4))
    assert not isinstance(caught.value, wdsray.DataError)


def test_skipped_samples_are_reported_where_the_launcher_has_silenced_warnings(folder):
    program = f"""
import wdsray
samples = wdsray.read({folder!r}, on_error="warn").decode().map(lambda s: 1 / s["cls"])
list(samples.batch(8).loader(format="numpy", local=True))
"""
    variables = {**os.environ, "PYTHONWARNINGS": "ignore"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert re.search(rb"skipped shard .* key 's00000'", done.stderr)


def test_repr_shows_the_source_and_the_steps_without_secrets():
    remote = wdsray.read("https://user:secret@127.0.0.1/a.tar").decode().shuffle()
    assert "secret" not in repr(remote) + remote._repr_html_()
    text = repr(wdsray.mix({"a": remote, "b": wdsray.read("/b")}).batch(2))
    assert re.fullmatch(
        r"<Batches: mix\(\{'a': read\('https.*a.tar'\).decode\(\).shuffle\(seed=0\), "
        r"'b': read\('/b'\)\}, .*\).batch\(2\)>",
        text,
    )


def test_a_notebook_shows_pictures_and_keeps_text_as_text(tmp_path):
    wells = [{**well, "txt": b"<script>"} for well in screen()]
    samples = wdsray.read(write_shards(tmp_path, wells, 3))
    for shown in (samples, samples.decode().batch(4)):
        page = shown._repr_html_()
        assert page.count('<img src="data:image/png') == 6
        assert "&lt;script&gt;" in page and "<script>" not in page
