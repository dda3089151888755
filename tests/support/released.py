"""Pipelines and writes whose results are pinned in stored/released.json.

A release's results never change. To pin a new case, add it here and run this file with that
release installed: it fills in the names that the JSON file lacks, and leaves the others alone.
"""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd

import wdsray
from wdsray.tools.reshard import reshard

STORED = Path(__file__).parents[1] / "stored"
PINNED = STORED / "released.json"


def digest(value):
    """Of a batch's structure, types and values. Where the shards lie does not count."""

    def plain(item):
        if isinstance(item, dict):
            return {name: plain(inner) for name, inner in item.items() if name != "__url__"}
        if isinstance(item, list | tuple):
            return [type(item).__name__, *map(plain, item)]
        if isinstance(item, np.ndarray):
            return [str(item.dtype), item.shape, item.tobytes().hex()]
        return repr(item)

    return hashlib.sha256(json.dumps(plain(value)).encode()).hexdigest()[:16]


def draw(sample):
    import torch

    draws = [random.random(), np.random.rand(), torch.rand(()).item()]
    return {"cls": sample["cls"], "draws": np.array(draws)}


def shuffled(samples):
    return wdsray.collate([samples[n] for n in np.random.permutation(len(samples))])


def pairs(frame):
    return np.random.permutation(len(frame))[:20].reshape(-1, 2)


def pipelines():
    shards = wdsray.read(STORED / "media")
    keys = [f"s{n:02d}" for n in range(36)]
    table = pd.DataFrame({"key": keys, "dose": np.arange(36) / 4, "arm": [*"abc"] * 12})
    small = shards.select("cls", "json").decode()
    drawn = small.map(draw)
    parts = drawn.split({"a": 2, "b": 1}, by="json.plate", seed=1)
    crop = wdsray.image.RandomResizedCrop((12, 16), flip=True)
    centre = wdsray.image.CenterCrop(12, resize=16)
    images = shards.select("jpg", "png").shuffle(seed=4)
    channels = wdsray.read(STORED / "channels.tar", channels=r"_w(\d)")
    batches = {"x": drawn.batch(4), "y": small.shuffle().batch_by("cls")}
    return {
        "everything decoded": shards.decode().batch(7),
        "shuffle": drawn.shuffle(seed=1).batch(5, collate=shuffled),
        "window": drawn.window(12, run=3).shuffle(seed=2).batch_by("cls", size=3),
        "groups": drawn.shuffle().batch_by(["json.plate", "cls"]),
        "lengths": shards.select("wav", "cls")
        .decode()
        .to_tuple("wav", "cls")
        .shuffle()
        .batch_by_length("wav.frames", 400, collate=wdsray.pad),
        "join": small.join(table, on="key").where("arm", ["a", "c"]).batch_by("arm", size=5),
        "draws": drawn.resample(seed=3, balance="cls").batch(4).with_epoch(5),
        "sampler": drawn.batch_with(pairs, seed=5),
        "mix": wdsray.mix(parts, {"a": 3, "b": 1}, "all_exhausted", seed=6).shuffle().batch(6),
        "mix of batches": wdsray.mix(batches, max_passes={"x": 1.5}).repeat(2).take(9),
        "random crops": images.decode(image=crop).batch(9),
        "crops after a map": images.map(dict).decode(image=crop).batch(9),
        "centre crops": images.rename(image="jpg").decode(image=centre).batch(9),
        "draft": images.decode(image=wdsray.image.CenterCrop(8, draft=True)).batch(9),
        "rgb": images.decode(image="rgb").batch(9),
        "gray": images.decode(image="gray").batch(9),
        "channels": channels.decode().batch(2),
        "cropped channels": channels.decode(image=crop).batch(2),
    }


def loaded(batches, **options):
    """Two epochs of rank 1 of 2: the batches with their `info`, and a state from the second."""
    steps, states = [], []
    with batches.loader(1, 2, format="numpy", **options) as loader:
        for _ in range(2):
            for batch in loader:
                info = loader.info
                steps.append([batch, info.epoch, info.step, info.keys, info.padding, info.passes])
                states.append(loader.state_dict())
    return {"batches": digest(steps), "state": states[-1]}


def iterated():
    return wdsray.read(STORED / "media").select("cls").decode().map(draw).repeat(2)


def writes():
    """Each takes the output folder. A command's output has the same identity on every machine."""
    samples = wdsray.read('pipe:cat "$WDSRAY_TEST_STORED"/media/0.tar', allow_pipe=True)
    crop = wdsray.image.RandomResizedCrop(8, flip=True)
    table = pd.DataFrame({"key": [f"s{n:02d}" for n in range(18)], "dose": np.arange(18) / 4})
    cropped = samples.rename(**{"image.npy": "jpg"}).select("image.npy").decode(image=crop)
    joined = samples.select("cls", "wav").decode().join(table, on="key").map(dict).shuffle()
    return {
        "copied": lambda out: wdsray.write(samples, out, max_samples=7),
        "cropped": lambda out: wdsray.write(cropped, out, max_bytes=10_000),
        "joined": lambda out: wdsray.write(joined, out, max_samples=10),
        "grouped": lambda out: reshard(samples, out, group_by=["cls"], resize=500, max_samples=9),
    }


def written(write, folder):
    """A digest of each shard."""
    write(str(folder))
    return {p.name: hashlib.sha256(p.read_bytes()).hexdigest()[:16] for p in folder.glob("*.tar")}


if __name__ == "__main__":
    import os
    import tempfile

    os.environ["WDSRAY_TEST_STORED"] = str(STORED)
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: loaded(batches) for name, batches in pipelines().items()}
        found["iterated"] = digest(list(iterated()))
        found |= {name: written(write, Path(scratch, name)) for name, write in writes().items()}
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    PINNED.write_text(json.dumps(found | pinned, indent=1) + "\n")
