"""Each side of a comparison: a function that returns how to make one epoch's labels.

Every side hands the consumer torch tensors, and may use both cores.
"""

from __future__ import annotations

import io
import json
import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

import wdsray
from benchmarks import data

Epoch = Callable[[], Iterable[Any]]
SIZE, IMAGE_BATCH, TEXT_BATCH, BUFFER = 224, 64, 256, 1000


def crop(jpeg: bytes) -> np.ndarray:
    """The usual random resized crop and flip, with Pillow."""
    image = Image.open(io.BytesIO(jpeg))
    width, height = image.size
    box = (0, 0, width, height)
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            box = (left, top, left + w, top + h)
            break
    image = image if image.mode == "RGB" else image.convert("RGB")
    image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image)


def image_sample(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    return crop(sample["jpg"]), int(sample["cls"])


def text_sample(sample: dict[str, Any]) -> tuple[str, int]:
    return sample["txt"].decode(), int(sample["cls"])


def fused(samples: wdsray.Samples) -> wdsray.Samples:
    transform = wdsray.image.RandomResizedCrop(SIZE, flip=True)
    return samples.decode(image=transform).to_tuple("jpg", "cls")


def _ours(batches: wdsray.Batches) -> Epoch:
    loader = batches.loader()
    return lambda: (labels for _, labels in loader)


def wdsray_fused() -> Epoch:
    return _ours(fused(wdsray.read(data.images()).shuffle()).batch(IMAGE_BATCH))


def wdsray_pillow() -> Epoch:
    return _ours(wdsray.read(data.images()).shuffle().map(image_sample).batch(IMAGE_BATCH))


def wdsray_text() -> Epoch:
    samples = wdsray.read(data.texts()).shuffle().decode().to_tuple("txt", "cls")
    return _ours(samples.batch(TEXT_BATCH))


def wdsray_groups() -> Epoch:
    return _ours(fused(wdsray.read(data.images()).shuffle()).batch_by("json.experiment"))


def _webdataset(shards: list[str], work: Callable[[Any], Any], batch: int) -> Epoch:
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(shards, shardshuffle=100).shuffle(BUFFER).map(work)
    loader = DataLoader(samples.batched(batch), None, num_workers=2, persistent_workers=True)
    return lambda: (labels for _, labels in loader)


def webdataset_images() -> Epoch:
    return _webdataset(data.shards(data.images()), image_sample, IMAGE_BATCH)


def webdataset_text() -> Epoch:
    return _webdataset(data.shards(data.texts()), text_sample, TEXT_BATCH)


def _read_webdataset(shards: list[str], **options: Any) -> Any:
    import ray.data

    ray.init(include_dashboard=False, ignore_reinit_error=True)
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray.data.read_webdataset(shards, shuffle="files", **options)


def _crop_rows(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    labels = np.array([int(label) for label in rows["cls"]])
    return {"jpg": np.stack([crop(jpeg) for jpeg in rows["jpg"]]), "cls": labels}


def ray_images() -> Epoch:
    rows = _read_webdataset(data.shards(data.images()), decoder=None, suffixes=["jpg", "cls"])
    rows = rows.map_batches(_crop_rows, batch_size=IMAGE_BATCH)
    options = {"batch_size": IMAGE_BATCH, "local_shuffle_buffer_size": BUFFER}
    return lambda: (batch["cls"] for batch in rows.iter_torch_batches(**options))


def ray_text() -> Epoch:
    import torch

    rows = _read_webdataset(data.shards(data.texts()))
    options = {"batch_size": TEXT_BATCH, "local_shuffle_buffer_size": BUFFER}
    return lambda: (torch.tensor(batch["cls"]) for batch in rows.iter_batches(**options))


def _with_experiment(sample: dict[str, Any]) -> dict[str, Any]:
    experiment = json.loads(sample["json"])["experiment"]
    return {"jpg": sample["jpg"], "cls": sample["cls"], "experiment": experiment}


def ray_groups() -> Epoch:
    """Groups the JPEGs and then decodes them, which moves fewer bytes than the other way round."""
    rows = _read_webdataset(data.shards(data.images()), decoder=_with_experiment)
    groups = rows.groupby("experiment", num_partitions=8).map_groups(
        _crop_rows, batch_format="numpy"
    )
    return lambda: (batch["cls"] for batch in groups.iter_torch_batches(batch_size=IMAGE_BATCH))
