"""Images, recognised by content. They come upright, unless `upright` is False."""

from __future__ import annotations

import importlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, require
from wdsray.media.imaging import containers, jpeg, orientation, png, tiff
from wdsray.media.imaging.pixels import (
    PIXELS_PER_BYTE,
    check_depth,
    check_size,
    is_animated,
    native_mode,
    to_eight_bits,
)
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
_PIXELS_PER_BYTE = {"JPEG": 512, "PNG": 1 << 14, "TIFF": PIXELS_PER_BYTE}  # Of a blank image.
_BAD_DATA = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    RuntimeError,
    struct.error,
    zlib.error,
)


def header(data: bytes, upright: bool = True) -> tuple[int, int, int]:
    """The width, height and channels of `native`'s result, without decoding it."""
    if frame := jpeg.frame(data):
        turned = frame.orientation if upright else 1
        return *orientation.size(frame.width, frame.height, turned), frame.channels
    with _open(data) as image:
        if image is None:
            return tiff.header(data, upright)
        from PIL.Image import getmodebands

        _, channels = containers.depth(data) or (8, getmodebands(native_mode(image)))
        turned = orientation_of(data, image) if upright else 1
        return *orientation.size(image.width, image.height, turned), channels


def orientation_of(data: bytes, image: Image | None = None) -> int:
    """How a file other than a TIFF is to be turned. An AVIF must be given as an opened `image`."""
    if image is not None and image.format == "AVIF":  # Pillow restates its rotation as EXIF.
        return orientation.of_exif(image.info.get("exif", b""))
    return orientation.of_file(data)


def native(
    data: bytes, limits: Limits, *, indexes: bool = False, upright: bool = True
) -> np.ndarray:
    """Every bit, channel and frame: (H, W) or (H, W, C), after an axis of frames if several.

    With `indexes`, a still image with a palette gives those, and not its colours.
    """

    def turned(pixels: np.ndarray, image: Image | None = None) -> np.ndarray:
        return _turned(pixels, orientation_of(data, image)) if upright else pixels

    if (pixels := _fast_jpeg(data, None, limits, upright)) is not None:
        return pixels
    if (pixels := png.decode(data, limits)) is not None:
        return turned(pixels)
    with _open(data) as image:
        if image is None:
            return tiff.decode(data, limits, indexes=indexes, upright=upright)
        count = getattr(image, "n_frames", 1)
        _check(image, count, data, limits)
        # Pillow keeps only 8 bits of deep colour, and stretches other depths than 8 and 16.
        if (depth := containers.depth(data)) and depth != (16, 1):
            imagecodecs = require("imagecodecs", "microscopy", f"A {image.format} of this depth")
            if image.format != "PNG":
                return imagecodecs.jpeg2k_decode(data)
            # A transparent key colour would add a channel, which it does not at 8 bits.
            return turned(
                imagecodecs.png_decode(containers.without_metadata(data))[..., : depth[1]]
            )
        if match := _NETPBM.match(data):
            return _netpbm(data, match)
        if count == 1:
            mode = image.mode if indexes and image.mode in ("P", "L") else native_mode(image)
            return turned(_array(_load(image, data), mode), image)
        frames, mode = [], native_mode(image)
        for number in range(count):
            image.seek(number)
            _check(image, count, data, limits)  # a GIF's canvas can grow
            frames.append(turned(_array(image, mode), image))
        return np.stack(frames)


def mask(data: bytes, limits: Limits, *, upright: bool = True) -> np.ndarray:
    """A mask's class ids as (H, W), after an axis of pages if there are several."""
    ids = native(data, limits, indexes=True, upright=upright)
    width, height, channels = header(data, upright)
    if channels > 1 and ids.shape[-3:] == (height, width, channels):
        colours = ids[..., : 1 if channels == 2 else 3]
        if channels > 4 or (colours != colours[..., :1]).any():
            raise SampleError(
                "the image is in colour and has no palette, so it holds no class ids",
                "name only the masks, as in decode(image={'mask.png': 'mask'}). If this is one, "
                "decode it as 'rgb' and look its colours up in map()",
            )
        return np.ascontiguousarray(ids[..., 0])
    if data.startswith(containers.PNG) and data[24] < 8 and data[25] == 0:
        return ids // (255 // (2 ** data[24] - 1))  # Pillow stretches grey of 1, 2 or 4 bits.
    with _open(data) as image:
        is_one_bit = tiff.is_one_bit(data) if image is None else image.mode == "1"
    return ids // 255 if is_one_bit else ids


def eight_bit(
    data: bytes, mode: str, limits: Limits, *, any_depth: bool = False, upright: bool = True
) -> np.ndarray:
    """The first frame as uint8: (H, W, 3) for mode "RGB", (H, W) for "L". Alpha is dropped.

    An image of which 8 bits would leave little is refused, except with `any_depth`.
    """
    if (pixels := _fast_jpeg(data, 3, limits, upright)) is not None:
        return pixels if mode == "RGB" else _array(_from_array(pixels), mode)
    image = _loaded(containers.without_metadata(data), limits, any_depth=any_depth, upright=upright)
    is_netpbm = image.format == "PPM"
    image = orientation.turn_image(image, orientation_of(data, image) if upright else 1)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, np.uint16 if is_netpbm else None)
        if not any_depth:
            check_depth(values)
        image = _from_array(to_eight_bits(values))
    elif image.mode in ("P", "PA"):
        image = image.convert("RGBA")  # going straight to RGB warns about transparency
    elif image.mode in ("LAB", "YCbCr"):
        image = image.convert("RGB")
    return _array(image, mode)


def pil(data: bytes, limits: Limits, *, any_depth: bool = False, upright: bool = True) -> Image:
    """A loaded Pillow image in the file's own mode, with its metadata if Pillow accepts that."""
    try:
        image = _loaded(data, limits, deep=True, any_depth=any_depth, upright=upright)
    except SampleError:
        if (bare := containers.without_metadata(data)) is data:
            raise
        image = _loaded(bare, limits, any_depth=any_depth)
    turned = orientation_of(data, image) if upright else 1
    if turned > 1 and is_animated(image):
        raise SampleError(
            "the animation is stored turned, and Pillow can turn only one frame",
            "use decode(image='native') for upright frames, or upright=False for the stored ones",
        )
    return orientation.turn_image(image, turned)


def _fast_jpeg(
    data: bytes, channels: int | None, limits: Limits, upright: bool
) -> np.ndarray | None:
    if not (frame := jpeg.frame(data)):
        return None
    channels = channels or frame.channels
    jpeg.check(data, frame, channels, limits)
    if (pixels := jpeg.decode(data, "GRAY" if channels == 1 else "RGB")) is None:
        return None
    return _turned(pixels[..., 0] if channels == 1 else pixels, frame.orientation if upright else 1)


def _turned(pixels: np.ndarray, turned: int) -> np.ndarray:
    if turned == 1 or pixels.ndim == 2:
        return np.ascontiguousarray(orientation.turn(pixels, turned))
    out = np.empty(orientation.turn(pixels, turned).shape, pixels.dtype)
    orientation.copy_turned(pixels, turned, out)
    return out


def _loaded(
    data: bytes,
    limits: Limits,
    *,
    deep: bool = False,
    any_depth: bool = False,
    upright: bool = True,
) -> Image:
    """The first frame. Only a TIFF is turned here; the others are as stored."""
    with _open(data, metadata=True) as image:
        if image is None:
            return tiff.picture(data, limits, deep=deep, any_depth=any_depth, upright=upright)
        _check(image, 1, data, limits)
        if (pixels := _fast_jpeg(data, None, limits, upright=False)) is not None:
            decoded = _from_array(pixels)  # Pillow's own decoder would fill lost rows with grey
            decoded.info, decoded.format = image.info, image.format
            return decoded
        _load(image, data)
    # Of deep colour, Pillow keeps only the high bytes. If they are dark, the low ones may matter.
    is_cut = image.mode in ("LA", "RGB", "RGBA") and _bits(data) == 16
    if is_cut and not any_depth and np.asarray(image.convert("RGB")).max() < 64:
        check_depth(native(data, limits))
    return image


def _bits(data: bytes) -> int:
    """The bits in a channel of a PNG, JPEG 2000 or Netpbm file."""
    if match := _NETPBM.match(data):
        return int(match[4]).bit_length()
    bits, _ = containers.depth(data) or (8, 0)
    return bits


def _load(image: Image, data: bytes) -> Image:
    """Decode the pixels, and notice the missing rows that Pillow fills in."""
    if image.format == "JPEG" and image.mode == "CMYK":
        jpeg.decode(data, "CMYK")
    image.load()
    if image.format == "PNG":
        ends = [
            image.crop((0, y - 1, image.width, y)) for y in (image.height - 1 or 1, image.height)
        ]
        if not all(row.tobytes().strip(b"\0") for row in ends):  # Interlacing may end on either.
            containers.check_png_rows(data)
    return image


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


def _check(image: Image, frames: int, data: bytes, limits: Limits) -> None:
    depth = 2 if image.mode.startswith("I;16") else 4 if image.mode in ("I", "F", "P") else 1
    pixels = image.width * image.height
    nbytes = pixels * len(image.getbands()) * depth
    check_size(pixels * frames, nbytes * frames, len(data), limits)
    # Frames that repeat take no room, but the first must be in the file.
    check_size(pixels, nbytes, len(data), limits, _PIXELS_PER_BYTE.get(str(image.format), 4096))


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
