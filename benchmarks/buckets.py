"""JPEGs of many proportions, cropped to their buckets' shapes or all to one square."""

from __future__ import annotations

import time

import wdsray
from benchmarks import data, sides
from benchmarks.epochs import EPOCHS, check
from benchmarks.measure import Figures

_SIDE = 256


def pixels_a_second(in_buckets: bool) -> Figures:
    """A whole job, so buckets also pay for reading every image's header."""
    import torch  # noqa: F401  Every trainer has paid for this before it loads anything.

    began, pixels = time.perf_counter(), 0
    crop = wdsray.image.RandomResizedCrop(None if in_buckets else _SIDE, flip=True)
    samples = sides.shuffled(data.proportions()).decode(image=crop).to_tuple("jpg", "cls")
    if in_buckets:
        loader = samples.batch_by_shape("jpg", sides.IMAGE_BATCH, _SIDE * _SIDE).loader()
    else:
        loader = samples.batch(sides.IMAGE_BATCH).loader()
    for _ in range(EPOCHS):
        delivered = []
        for images, labels in loader:
            pixels += images[..., 0].numel()
            delivered.append(labels.tolist())
        check(delivered, data.IMAGES)
    return {"megapixels": pixels / 1e6 / (time.perf_counter() - began)}
