"""Fuzz the resizing extension: whatever the sizes, it must give the pixels of cykooz-resizer.

    python -m tests.support.fuzz_resize SECONDS [SEED]

`make fuzz` runs this with the sanitizers.
"""

import math
import random
from collections import Counter
from unittest import mock

import numpy as np

from tests.support import fuzzing
from wdsray.media.crops import resize
from wdsray.media.crops.resize import Region
from wdsray.media.crops.transforms import CenterCrop


def any_shape(rng: random.Random) -> tuple[int, int]:
    """From one pixel up. Some are strips, which take thousands of weights for a pixel."""
    most = rng.choice([(3, 14), (40, 40), (150, 150), (2, 5000), (5000, 14)])
    return rng.randint(1, most[0]), rng.randint(1, most[1])


def any_pixels(rng: random.Random, height: int, width: int) -> np.ndarray:
    """RGB in any layout. Its memory ends where it does, so a sanitizer sees a read past it."""
    pixel, channel = rng.choice([(3, 1)] * 8 + [(4, 1), (6, 2)])
    row = rng.choice([width * pixel, width * pixel + rng.randint(1, 40), 0])
    size = (height - 1) * row + (width - 1) * pixel + 2 * channel + 1
    memory = np.frombuffer(rng.randbytes(size), np.uint8).copy()
    if rng.random() < 0.3:  # Black and white make bicubic overshoot.
        memory = memory // 128 * 255
    pixels = np.ndarray((height, width, 3), np.uint8, memory, strides=(row, pixel, channel))
    return pixels[:: rng.choice([1, 1, -1]), :: rng.choice([1] * 9 + [-1])]


def any_span(rng: random.Random, side: int) -> list[float]:
    """Two edges within a side: whole pixels, eighths as `draft` gives, or any fraction."""
    parts = rng.choice([1, 8, 999_983])
    start, stop = sorted(rng.sample(range(side * parts + 1), 2))
    return [rng.choice([0, start / parts]), rng.choice([side, stop / parts])]


def resized(native, pixels: np.ndarray, transform: CenterCrop, region: Region) -> bytes:
    out = np.zeros((*transform.shape, 3), np.uint8)
    with mock.patch.object(resize, "extension", lambda: native):
        resizer = resize.Resizer(transform.shape, transform.interpolation, 3)
        cut = resizer.cut(region, pixels.shape[1], pixels.shape[0])
        left, top, right, bottom = cut.window
        resizer.fill(pixels[top:bottom, left:right], cut, out)
    return out.tobytes()


def fuzz(native, seed: int) -> Counter:
    """Resize one image in many ways. Returns how often each thing came of it."""
    rng, seen = random.Random(seed), Counter()
    height, width = any_shape(rng)
    pixels = any_pixels(rng, height, width)
    for _ in range(10):
        (left, right), (top, bottom) = any_span(rng, width), any_span(rng, height)
        bicubic, flip, blend = (rng.random() < 0.5 for _ in range(3))
        size = rng.choice([any_shape(rng), (math.ceil(bottom - top), math.ceil(right - left))])
        transform = CenterCrop(size, interpolation="bicubic" if bicubic else "bilinear")
        request = pixels, transform, Region(left, top, right, bottom, flip, blend)
        assert resized(native, *request) == resized(None, *request), f"seed {seed}"
        seen["compared"] += 1

        # The extension must also stand the boxes and arrays that resize.py keeps from it.
        box = [left, top, right - left, bottom - top]
        at, odd = rng.randrange(4), [0, -1, 5e-324, 1e300, math.inf, math.nan]
        box[at] = rng.choice([*odd, *(box[at] + rng.random() for _ in odd)])
        source = rng.choice([pixels] * 6 + [pixels[:0], pixels[..., 0], pixels[..., :2]])
        taken = native.rgb(source, box, bicubic, flip, any_pixels(rng, *size))
        seen["odd, filled" if taken else "odd, refused"] += 1
    return seen


if __name__ == "__main__":
    fuzzing.run(fuzz, resize.extension())
