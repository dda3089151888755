"""JPEG files of many kinds, damage for them, and their windows with and without the extension."""

import math
import random
from typing import NamedTuple
from unittest import mock

import numpy as np
import simplejpeg
from PIL import Image

from tests.support.payloads import noise, picture, saved
from wdsray.common.limits import Limits
from wdsray.errors import WdsrayError
from wdsray.media.imaging import images, jpeg

ORDINARY = ("grey", "444", "422", "440", "420", "rgb")
KINDS = (*ORDINARY, "411", "progressive")


def any_jpeg(rng: random.Random, kind: str) -> bytes:
    """From one pixel up, flat or noisy, with any quality, Huffman tables and restart interval."""
    width, height = (rng.randint(1, rng.choice([6, 40, 150])) for _ in range(2))
    seed, quality = rng.getrandbits(32), rng.choice([5, 50, 75, 95, 100])
    image = rng.choice(
        [
            lambda: picture(width, height, seed),
            lambda: Image.fromarray(noise(height, width, 3, seed=seed) // 128 * 255),
            lambda: Image.fromarray(noise(2, 2, 3, seed=seed)).resize((width, height)),
        ]
    )()
    if kind in ("440", "411"):  # Which Pillow does not write.
        return simplejpeg.encode_jpeg(np.array(image), quality, colorsubsampling=kind)
    options = {
        "grey": {},
        "rgb": {"keep_rgb": True},
        "progressive": {"progressive": True},
    }.get(kind, {"subsampling": ":".join(kind)})
    restarts = rng.choice([0, 0, 0, 1, 3, 10])
    options |= {"optimize": rng.random() < 0.5, "restart_marker_blocks": restarts}
    with mock.patch("PIL.ImageFile.MAXBLOCK", 1 << 20):  # Too small to optimize noise otherwise.
        return saved(
            image.convert("L" if kind == "grey" else "RGB"), "JPEG", quality=quality, **options
        )


class Request(NamedTuple):
    window: jpeg.Window
    colorspace: str
    shrink: int


def any_request(rng: random.Random, frame: jpeg.Frame) -> Request:
    shrink = rng.choice([1, 1, 1, 2, 4, 8])
    sides = (math.ceil(side / shrink) for side in (frame.width, frame.height))
    (left, right), (top, bottom) = (sorted(rng.sample(range(side + 1), 2)) for side in sides)
    colorspace = rng.choice(["RGB", "BGR"] + ["GRAY"] * (frame.channels == 1))
    return Request((left, top, right, bottom), colorspace, shrink)


def damage(rng: random.Random, data: bytes) -> bytes:
    """One edit: in the scan, in a segment of the header, or at the end."""
    starts = [at for at in range(min(len(data), 700)) if data[at] == 0xFF] or [0]
    at = rng.choice(
        [
            rng.randint(max(data.find(b"\xff\xda"), 0), len(data)),
            rng.choice(starts) + rng.randrange(rng.choice([4, 20, 180])),
            max(len(data) - rng.randrange(6), 0),
        ]
    )
    head, tail, some = data[:at], data[at:], rng.randint(1, rng.choice([2, 60]))
    marker = bytes([0xFF, rng.choice([0, 0xFF, 0xD9, 0xDA, 0xC4, 0xFE, rng.randint(0xD0, 0xD7)])])
    return head + rng.choice(
        [
            bytes(byte ^ 1 << rng.randrange(8) for byte in tail[:1]) + tail[1:],
            bytes([rng.choice([0, 1, 2, 0x11, 0x12, 0x21, 0x22, 0xF0, 0xFF])]) + tail[1:],
            rng.randbytes(some) + tail[some:],
            rng.choice([b"\0", b"\xff\0"]) * some + tail,
            marker + tail,
            tail[some:],
            b"\xff\xd9",
            b"",
        ]
    )


def outcome(native, data: bytes, request: Request) -> bytes | str:
    """The window's pixels or the error, as a transform would find them with this extension."""
    frame, (window, colorspace, shrink) = jpeg.frame(data), request
    buffer = np.empty(frame.width * frame.height * 3, np.uint8)
    try:
        with mock.patch.object(jpeg, "extension", lambda: native):
            pixels = jpeg.decode_window(data, frame, window, colorspace, buffer, shrink)
        if pixels is None:
            pixels = cut(images.eight_bit(data, "RGB", Limits()), request)  # Never shrunk.
    except WdsrayError as error:
        return str(error).partition(" at 0x")[0]
    return pixels.tobytes()


def cut(rgb: np.ndarray, request: Request) -> np.ndarray:
    left, top, right, bottom = request.window
    order = {"RGB": [0, 1, 2], "BGR": [2, 1, 0], "GRAY": [0]}[request.colorspace]
    return rgb[top:bottom, left:right, order]
