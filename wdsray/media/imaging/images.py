"""Images, recognised by content. Pixels come as stored: EXIF orientation is never applied."""

from __future__ import annotations

import importlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, require
from wdsray.media.imaging import containers, jpeg, png, tiff
from wdsray.media.imaging.pixels import check_size, native_mode, to_eight_bits
from wdsray.media.values import damaged

if TYPE_CHECKING:
    from PIL.Image import Image

# The group names are Pillow's plugins. Opening through them, and not `Image.open`, keeps out
# formats that run other programs, and leaves the ceiling on pixels to `Limits`.
_FORMATS = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG)|(?P<WebP>RIFF....WEBP)|(?P<Gif>GIF8)|(?P<Bmp>BM)"
    rb"|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Ppm>P[1-6]\s)|(?P<Avif>....ftypavi[fs])"
    rb"|(?P<Jpeg2K>\0\0\0\x0cjP  |\xff\x4f\xff\x51)"
    rb"|(?P<Tga>.[\0\1][\1-\3\x09-\x0b].{13}[\1\x08\x0f\x10\x18\x20])",  # It has no signature.
    re.DOTALL,
)
_NETPBM = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"\s")
_BAD_DATA = (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError, struct.error)


def header(data: bytes) -> tuple[int, int, int]:
    """The width, height and channels of `native`'s result, without decoding it."""
    if frame := jpeg.frame(data):
        return frame.width, frame.height, frame.channels
    with _open(data) as image:
        if image is None:
            return tiff.header(data)
        from PIL.Image import getmodebands

        _, channels = containers.depth(data) or (8, getmodebands(native_mode(image)))
        return image.width, image.height, channels


def native(data: bytes, limits: Limits, *, indexes: bool = False) -> np.ndarray:
    """Every bit, channel and frame: (H, W) or (H, W, C), after an axis of frames if several.

    With `indexes`, a still image with a palette gives those, and not its colours.
    """
    if (pixels := _fast_jpeg(data, None, limits)) is not None:
        return pixels
    if (pixels := png.decode(data, limits)) is not None:
        return pixels
    with _open(data) as image:
        if image is None:
            return tiff.decode(data, limits, indexes)
        count = getattr(image, "n_frames", 1)
        _check(image, count, limits)
        # Pillow keeps only 8 bits of deep colour, and stretches other depths than 8 and 16.
        if containers.depth(data) not in (None, (16, 1)):
            imagecodecs = require("imagecodecs", "microscopy", f"A {image.format} of this depth")
            is_png = image.format == "PNG"
            decode = imagecodecs.png_decode if is_png else imagecodecs.jpeg2k_decode
            return decode(containers.without_metadata(data))
        if match := _NETPBM.match(data):
            return _netpbm(data, match)
        if count == 1:
            stored = indexes and image.mode in ("P", "L")
            return _array(image, image.mode if stored else native_mode(image))
        frames, mode = [], native_mode(image)
        for number in range(count):
            image.seek(number)
            _check(image, count, limits)  # a GIF's canvas can grow
            frames.append(_array(image, mode))
        return np.stack(frames)


def eight_bit(data: bytes, mode: str, limits: Limits) -> np.ndarray:
    """The first frame as uint8: (H, W, 3) for mode "RGB", (H, W) for "L". Alpha is dropped."""
    if (pixels := _fast_jpeg(data, 3, limits)) is not None:
        return pixels if mode == "RGB" else _array(_from_array(pixels), mode)
    image = _loaded(containers.without_metadata(data), limits)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.format == "PPM":
            values = values.astype(np.uint16)
        image = _from_array(to_eight_bits(values))
    elif image.mode in ("P", "PA"):
        image = image.convert("RGBA")  # going straight to RGB warns about transparency
    elif image.mode in ("LAB", "YCbCr"):
        image = image.convert("RGB")
    return _array(image, mode)


def pil(data: bytes, limits: Limits) -> Image:
    """A loaded Pillow image in the file's own mode, with its metadata if Pillow accepts that."""
    try:
        return _loaded(data, limits, deep=True)
    except SampleError:
        if (bare := containers.without_metadata(data)) is data:
            raise
        return _loaded(bare, limits)


def is_deep(data: bytes) -> bool:
    """Whether an undamaged image has more than 8 bits in a channel."""
    if match := _NETPBM.match(data):
        return int(match[4]) > 255
    bits, _ = containers.depth(data) or (tiff.bits(data), 0)
    return bits > 8


def _fast_jpeg(data: bytes, channels: int | None, limits: Limits) -> np.ndarray | None:
    if not (frame := jpeg.frame(data)):
        return None
    channels = channels or frame.channels
    check_size(frame.width, frame.height, channels, limits)
    pixels = jpeg.decode(data, "GRAY" if channels == 1 else "RGB")
    return pixels[..., 0] if pixels is not None and channels == 1 else pixels


def _loaded(data: bytes, limits: Limits, *, deep: bool = False) -> Image:
    with _open(data, metadata=True) as image:
        if image is None:
            return tiff.picture(data, limits, deep=deep)
        _check(image, 1, limits)
        if (pixels := _fast_jpeg(data, None, limits)) is None:
            image.load()
            return image
        decoded = _from_array(pixels)  # Pillow's own decoder would fill lost rows with grey
        decoded.info, decoded.format = image.info, image.format
        return decoded


@contextmanager
def _open(data: bytes, *, metadata: bool = False) -> Iterator[Any]:
    """The file as Pillow opens it, or None for a TIFF that tifffile must read."""
    from PIL.Image import DecompressionBombError

    match = _FORMATS.match(data)
    if not match:
        raise damaged("image", f"no known format starts with {data[:16]!r}")
    name = str(match.lastgroup)
    if name == "Gif":
        containers.check_gif(data)
    data = data if metadata else containers.without_metadata(data)
    plugin = importlib.import_module(f"PIL.{name}ImagePlugin")
    try:
        if name == "Tiff":
            yield tiff.plain(data)
        else:
            yield getattr(plugin, f"{name}ImageFile")(io.BytesIO(data))
    except DecompressionBombError as error:  # Pillow checks a few formats as it opens them
        raise SampleError(str(error), "raise PIL.Image.MAX_IMAGE_PIXELS on the workers") from error
    except _BAD_DATA as error:
        raise damaged(f"{name.upper()} image", error) from error


def _check(image: Image, frames: int, limits: Limits) -> None:
    depth = 2 if image.mode.startswith("I;16") else 4 if image.mode in ("I", "F", "P") else 1
    check_size(image.width, image.height * frames, len(image.getbands()) * depth, limits)


def _array(image: Image, mode: str) -> np.ndarray:
    values = np.asarray(image if image.mode == mode else image.convert(mode))
    return values.astype(values.dtype.newbyteorder("="))


def _netpbm(data: bytes, match: re.Match[bytes]) -> np.ndarray:
    """Stored values, which Pillow would stretch to the full range or cut to 8 bits."""
    kind, width, height, largest = map(int, match.groups())
    shape = (height, width, 3) if kind in (3, 6) else (height, width)
    dtype = "u1" if largest < 256 else "u2"
    if kind in (2, 3):
        words = re.sub(rb"#[^\r\n]*", b"", data[match.end() :]).split()
        return np.array(words).astype(dtype).reshape(shape)
    count = int(np.prod(shape))
    return np.frombuffer(data, ">" + dtype, count, match.end()).astype(dtype).reshape(shape)


def _from_array(values: np.ndarray) -> Image:
    from PIL.Image import fromarray

    return fromarray(values)
