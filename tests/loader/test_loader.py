"""What each rank is given, and resuming. test_equivalence.py shows that Ray gives the same."""

import json
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter, UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import wdsray
from tests.support.datasets import EXPERIMENT_SIZES, numbered, screen, write_shards


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("wells"), screen(), 3)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(40), 2)


def augment(sample):
    return {**sample, "noise": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}


def epoch(loader):
    return [(batch, loader.info) for batch in loader]


def keys(loader):
    return [batch["__key__"] for batch in loader]


def planned(batches, epoch=0):
    return batches.plan(epoch).groupby("batch")["__key__"].apply(list).tolist()


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_each_experiment_arrives_whole_and_once(wells, ranks):
    batches = wdsray.read(wells).shuffle(seed=3).decode().batch_by("json.experiment")
    loaders = [batches.loader(rank, ranks, local=True) for rank in range(ranks)]
    orders = []
    for number in range(2):
        assert {len(loader) for loader in loaders} == {-(-13 // ranks)}
        steps = zip(*(epoch(loader) for loader in loaders), strict=True)
        real = [batch for step in steps for batch, info in step if not info.padding]
        assert [batch["__key__"] for batch in real] == planned(batches, number)
        experiments = [Counter(well["experiment"] for well in batch["json"]) for batch in real]
        assert sorted(map(dict, experiments), key=list) == [
            {f"e{n:02d}": size} for n, size in enumerate(EXPERIMENT_SIZES)
        ]
        assert all(batch["png"].shape == (len(batch["cls"]), 8, 8, 3) for batch in real)
        orders.append(experiments)
    assert orders[0] != orders[1]


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("pad", [[(0, False)], [(20, False)], [(0, True)]]),
        ("uneven", [[(0, False)], [(20, False)], []]),
    ],
)
def test_fewer_batches_than_ranks(numbers, tail, expected):
    batches = wdsray.read(numbers).decode().batch(20)
    for rank in range(3):
        loader = batches.loader(rank, 3, tail)
        assert len(loader) == len(expected[rank])
        assert [(int(b["cls"][0]), info.padding) for b, info in epoch(loader)] == expected[rank]
        assert loader.epoch == 1


@pytest.mark.parametrize("use", [len, lambda loader: next(iter(loader))])
def test_dropping_the_only_step_is_an_error(numbers, use):
    with pytest.raises(wdsray.WdsrayError, match="tail='drop' leaves epoch 0 empty"):
        use(wdsray.read(numbers).batch(20).loader(0, 3, "drop"))


def test_augmentations_repeat_on_any_ranks_and_differ_by_place(numbers):
    batches = wdsray.read(numbers).shuffle().decode().map(augment).batch(5)
    alone = batches.loader(local=True)
    first, second = (torch.cat([batch["noise"] for batch in alone]) for _ in range(2))
    assert len(torch.cat([first, second]).unique()) == 2 * 40 * 3
    shared = zip(batches.loader(0, 2, local=True), batches.loader(1, 2, local=True), strict=True)
    assert torch.equal(torch.cat([batch["noise"] for step in shared for batch in step]), first)


def test_a_state_resumes_at_every_step_after_the_shards_have_moved(numbers, tmp_path):
    def pipeline(folder):
        return wdsray.read(folder).shuffle().decode().map(augment).batch(14)

    loader = pipeline(numbers).loader(format="numpy", local=True)
    loader.set_epoch(7)
    states, noise = [loader.state_dict()], []
    for batch in loader:
        states.append(json.loads(json.dumps(loader.state_dict())))
        noise.append(batch["noise"].tolist())
    moved = pipeline(shutil.copytree(numbers, tmp_path / "moved"))
    for step, state in enumerate(states):
        resumed = moved.loader(format="numpy", local=True)
        resumed.load_state_dict(state)
        resumed.set_epoch(7)
        assert len(resumed) == 3
        assert [batch["noise"].tolist() for batch in resumed] == noise[step:]
        assert resumed.epoch == 8


def test_a_state_is_small_shared_and_good_for_other_ranks(numbers):
    sources = {f"source number {n}": wdsray.read(numbers).shuffle(seed=n) for n in range(30)}
    batches = wdsray.mix(sources).take(45).batch(5)
    states = []
    for rank in range(2):
        loader = batches.loader(rank, 2, local=True)
        next(iter(loader))
        states.append(loader.state_dict())
    assert states[0] == states[1]
    assert len(json.dumps(states[0])) < 4000
    for rank in range(3):
        loader = batches.loader(rank, 3, "uneven", local=True)
        loader.load_state_dict(states[0])
        assert keys(loader) == planned(batches)[2 + rank :: 3]


def test_a_state_from_something_else_is_refused_with_what_differs(numbers, wells):
    def load(batches, state):
        batches.loader(local=True).load_state_dict(state)

    samples = wdsray.read(numbers)
    state = samples.shuffle(seed=1).batch(4).loader(local=True).state_dict()
    with pytest.raises(wdsray.WdsrayError, match=r"shuffle\(seed=1\) where .* shuffle\(seed=2\)"):
        load(samples.shuffle(seed=2).batch(4), state)
    with pytest.raises(wdsray.WdsrayError, match=r"2 shards of 40 samples, and .* 3 shards of 99"):
        load(wdsray.read(wells).shuffle(seed=1).batch(4), state)
    with pytest.raises(wdsray.WdsrayError, match="format 99"):
        load(samples.shuffle(seed=1).batch(4), {**state, "format": 99})
    with pytest.raises(wdsray.WdsrayError, match="damaged"):
        load(samples.shuffle(seed=1).batch(4), {**state, "batch": -1})
    with pytest.raises(wdsray.WdsrayError, match="a sampler"):
        load(
            samples.batch_with([[1, 0]]),
            samples.batch_with([[0, 1]]).loader(local=True).state_dict(),
        )


def test_a_loop_goes_on_after_break_until_the_epoch_is_set(numbers, workers):
    batches = wdsray.read(numbers).shuffle().batch(10)
    loader = batches.loader()
    assert next(iter(loader))["__key__"] == planned(batches)[0]
    assert keys(loader) == planned(batches)[1:]
    next(iter(loader))
    loader.set_epoch(1)
    assert keys(loader) == planned(batches, 1)


def test_a_sampler_leaves_the_trainers_generators_alone(numbers, workers):
    sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(40)), 8, False)
    batches = wdsray.read(numbers).batch_with(sampler)
    loader, before = batches.loader(), torch.get_rng_state()
    assert [keys(loader), keys(loader)] == [planned(batches, 0), planned(batches, 1)]
    assert torch.equal(torch.get_rng_state(), before)


def test_sources_keep_their_own_fields_and_steps(numbers, wells):
    images = wdsray.read(wells).decode().select("png", "cls")
    mixed = wdsray.mix({"text": wdsray.read(numbers).decode(), "images": images})
    loader = mixed.batch(1).loader(local=True)
    (text, _), (image, _), *_, (_, last) = epoch(loader)
    assert (text["__source__"], text["txt"], text["png"]) == (["text"], ["text 0"], [None])
    assert (image["txt"], image["png"].shape) == ([None], (1, 8, 8, 3))
    assert last.passes == {"text": 1, "images": pytest.approx(39 / 99)}


def test_an_endless_stream_has_no_len_and_does_not_stop(numbers):
    loader = wdsray.read(numbers).resample().decode().to_tuple("txt", "cls").batch(50).loader()
    with pytest.raises(TypeError, match="with_epoch"):
        len(loader)
    for _, (text, labels) in zip(range(200), loader, strict=False):
        assert text == [f"text {label}" for label in labels.tolist()]
    assert loader.info.passes == {"default": 250}


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_large_arrays_are_the_trainers_to_edit(numbers, format, workers):
    large = lambda sample: {name: np.zeros(100_000, np.float32) for name in "abcdef"}  # noqa: E731
    for batch in wdsray.read(numbers).take(4).map(large).batch(2).loader(format=format):
        for name in "abcdef":
            batch[name] += 1
            assert float(batch[name].sum()) == 200_000


def test_tensors_go_to_the_device(numbers):
    device = "cuda" if torch.cuda.is_available() else "meta"
    batches = wdsray.read(numbers).decode().batch(40)
    [batch] = batches.loader(device=device, pin_memory=True, local=True)
    assert (batch["cls"].device.type, batch["cls"].dtype) == (device, torch.int64)


def test_a_pipeline_survives_pickling_and_numpy_needs_no_torch(numbers):
    program = (
        "import pickle, sys, wdsray\n"
        "batches = pickle.loads(sys.stdin.buffer.read())\n"
        "print(sum(int(b['cls'].sum()) for b in batches.loader(format='numpy')))\n"
        "print('torch' in sys.modules)"
    )
    batches = wdsray.read(numbers, readers=wdsray.Readers(num_cpus=2)).shuffle().decode().batch(4)
    len(batches)
    run = [sys.executable, "-c", program]
    done = subprocess.run(run, input=pickle.dumps(batches), capture_output=True, timeout=120)
    assert (done.stdout.decode().split(), done.returncode) == (["780", "False"], 0)
    assert len(done.stderr.splitlines()) <= 1, done.stderr.decode()


def test_arrays_become_tensors_inside_a_collates_own_containers(numbers):
    @dataclass(frozen=True)
    class Pair:
        labels: np.ndarray
        more: UserDict

    def collate(samples):
        labels = wdsray.collate(samples)["cls"]
        return Pair(labels, UserDict(twice=2 * labels, keys=[s["__key__"] for s in samples]))

    [batch] = wdsray.read(numbers).take(3).decode().batch(3, collate=collate).loader()
    assert type(batch) is Pair and type(batch.more) is UserDict
    assert torch.equal(batch.labels, torch.tensor([0, 1, 2]))
    assert torch.equal(batch.more["twice"], torch.tensor([0, 2, 4]))
    assert batch.more["keys"] == ["s00000", "s00001", "s00002"]
