"""Multi-crop as in DINO and SwAV, and a few frames of a long video."""

from __future__ import annotations

import io
import math
import random
from typing import Any

import numpy as np
from PIL import Image

import wdsray
from benchmarks import data, sides

# Two large and six small views: the side of each, and its share of the image's area.
VIEWS = [(224, (0.4, 1.0))] * 2 + [(96, (0.05, 0.4))] * 6


def wdsray_views() -> sides.Epoch:
    views = [wdsray.image.RandomResizedCrop(side, scale=scale, flip=True) for side, scale in VIEWS]
    samples = wdsray.read(data.images()).shuffle().decode(image=views).to_tuple("jpg", "cls")
    loader = samples.batch(sides.IMAGE_BATCH).loader()
    return lambda: (labels for _, labels in loader)


def webdataset_views() -> sides.Epoch:
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(data.shards(data.images()), shardshuffle=100)
    batches = samples.shuffle(sides.BUFFER).map(_views).batched(sides.IMAGE_BATCH)
    loader = DataLoader(batches, None, num_workers=2, persistent_workers=True)
    return lambda: (batch[-1] for batch in loader)


def _views(sample: dict[str, Any]) -> tuple[Any, ...]:
    """Pillow also decodes once, and crops and resizes in one call."""
    image = Image.open(io.BytesIO(sample["jpg"]))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return *(_view(image, side, scale) for side, scale in VIEWS), int(sample["cls"])


def _view(image: Image.Image, side: int, scale: tuple[float, float]) -> np.ndarray:
    width, height = image.size
    box = (0, 0, width, height)
    for _ in range(10):
        area = width * height * random.uniform(*scale)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            box = (left, top, left + w, top + h)
            break
    view = image.resize((side, side), Image.Resampling.BILINEAR, box)
    if random.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(view)
