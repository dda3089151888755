"""Multi-crop as in DINO and SwAV, and a few frames of a long video."""

from __future__ import annotations

import io
import math
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

import wdsray
from benchmarks import data, sides
from wdsray.media.decoder import Decoder

# Two large and six small views: the side of each, and its share of the image's area.
VIEWS = [(224, (0.4, 1.0))] * 2 + [(96, (0.05, 0.4))] * 6
_FRAMES = 1800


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


def video() -> dict[str, float]:
    """How many times faster 8 frames of a minute's H.264 come than all, on one thread each.

    The cost depends on the distance between keyframes: 2 s is usual in streaming, and 250 frames
    is the most that x264 allows by default. Evenly spread frames can fall luckily just after
    keyframes, so frames drawn at random are timed too.
    """
    figures = {}
    for interval in (60, 250):
        film, numbers = _film(interval), np.linspace(0, _FRAMES - 1, 8).round()
        even, drawn = (
            Decoder(video=wdsray.Video(random=r)).for_field("mp4") for r in (False, True)
        )
        full, wanted = _timed(_full_decode, film, set(numbers.tolist()))
        seconds, found = _timed(even, film, 0)
        np.testing.assert_array_equal(found.pixels, wanted)
        figures[f"even, keyframes {interval} apart"] = full / seconds
        seconds = np.mean([_timed(drawn, film, seed, runs=1)[0] for seed in range(8)])
        figures[f"random, keyframes {interval} apart"] = full / seconds
    return figures


def _timed(function: Callable[..., Any], *args: Any, runs: int = 2) -> tuple[float, Any]:
    """The least seconds of the runs, and the result."""
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def _full_decode(film: bytes, keep: set[int]) -> np.ndarray:
    import av
    from av.video.reformatter import VideoReformatter

    with av.open(io.BytesIO(film)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        scaler = VideoReformatter()
        frames = (
            scaler.reformat(one, format="rgb24", threads=1) for one in container.decode(video=0)
        )
        arrays = (frame.to_ndarray() for frame in frames)
        return np.stack([array for number, array in enumerate(arrays) if number in keep])


def _film(interval: int) -> bytes:
    """A camera that wanders over a photograph: 30 frames a second of 480 x 272."""
    import av
    import skimage.data

    path = data.ROOT / f"minute-{interval}.mp4"
    if not path.exists():
        scene, file = skimage.data.coffee(), io.BytesIO()
        with av.open(file, "w", "mp4") as container:
            options = {"g": str(interval), "preset": "veryfast"}
            stream = container.add_stream("libx264", 30, options, width=480, height=272)
            for number in range(_FRAMES):
                top, left = (round(60 + 60 * math.sin(number / pace)) for pace in (37, 53))
                pixels = scene[top : top + 272, left : left + 480].copy()
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        data.ROOT.mkdir(exist_ok=True)
        path.write_bytes(file.getvalue())
    return path.read_bytes()
