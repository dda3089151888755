"""Images, recognised by content. Pixels come as stored: EXIF orientation is never applied."""

from __future__ import annotations

import importlib
import io
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.codecs import jpeg, tiff
from wdsray.codecs.values import damaged
from wdsray.errors import SampleError, require
from wdsray.limits import Limits

if TYPE_CHECKING:
    from PIL.Image import Image

# The group names are Pillow's plugins. Opening through them, and not `Image.open`, keeps out
# formats that run other programs, and leaves the ceiling on pixels to `Limits`.
_FORMATS = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG)|(?P<WebP>RIFF....WEBP)|(?P<Gif>GIF8)|(?P<Bmp>BM)"
    rb"|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Ppm>P[1-6]\s)|(?P<Avif>....ftypavi[fs])",
    re.DOTALL,
)
_NETPBM = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"\s")
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type; Pillow keeps only 8 bits of these
_BAD_DATA = (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError, struct.error)


def header(data: bytes) -> tuple[int, int, int]:
    """The width, height and channels of `native`'s result, without decoding it."""
    if frame := jpeg.frame(data):
        return frame.width, frame.height, frame.channels
    if tiff.is_scientific(data):
        return tiff.header(data)
    with _open(data) as image:
        from PIL.Image import getmodebands

        return image.width, image.height, _deep_png(data) or getmodebands(native_mode(image))


def native(data: bytes, limits: Limits, *, indexes: bool = False) -> np.ndarray:
    """Every bit, channel and frame: (H, W) or (H, W, C), after an axis of frames if several.

    With `indexes`, a still image with a palette gives those, and not its colours.
    """
    if (pixels := _plain_jpeg(data, None, limits)) is not None:
        return pixels
    if tiff.is_scientific(data):
        return tiff.decode(data, limits)
    with _open(data) as image:
        count = getattr(image, "n_frames", 1)
        _check(image, count, limits)
        if _deep_png(data):
            return require("imagecodecs", "microscopy", "A 16-bit colour PNG").png_decode(data)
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
    if (pixels := _plain_jpeg(data, 3, limits)) is not None:
        return pixels if mode == "RGB" else _array(_from_array(pixels), mode)
    image = pil(data, limits)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.format == "PPM":
            values = values.astype(np.uint16)
        image = _from_array(_high_byte(values))
    elif image.mode == "P":
        image = image.convert("RGBA")  # going straight to RGB warns about transparency
    return _array(image, mode)


def pil(data: bytes, limits: Limits) -> Image:
    """A loaded Pillow image in the file's own mode."""
    if tiff.is_scientific(data):
        return _from_array(tiff.picture(data, limits))
    with _open(data) as image:
        _check(image, 1, limits)
        if (pixels := _plain_jpeg(data, None, limits)) is None:
            image.load()
            return image
        decoded = _from_array(pixels)  # Pillow's own decoder would fill lost rows with grey
        decoded.info, decoded.format = image.info, image.format
        return decoded


def is_deep(data: bytes) -> bool:
    """Whether a sound image has more than 8 bits in a channel."""
    if match := _NETPBM.match(data):
        return int(match[4]) > 255
    return data[24] == 16 if data.startswith(b"\x89PNG") else tiff.bits(data) > 8


def check_size(width: int, height: int, channels: int, limits: Limits) -> None:
    """Refuse an 8-bit image that is over either limit."""
    limits.check("pixels", width * height, "the image's pixel count")
    limits.check("unpacked_bytes", width * height * channels, "the image's size in bytes")


def _plain_jpeg(data: bytes, channels: int | None, limits: Limits) -> np.ndarray | None:
    if not (frame := jpeg.frame(data)):
        return None
    channels = channels or frame.channels
    check_size(frame.width, frame.height, channels, limits)
    pixels = jpeg.decode(data, "GRAY" if channels == 1 else "RGB")
    return pixels[..., 0] if pixels is not None and channels == 1 else pixels


@contextmanager
def _open(data: bytes) -> Iterator[Any]:
    from PIL.Image import DecompressionBombError

    match = _FORMATS.match(data)
    if not match:
        raise damaged("image", f"no known format starts with {data[:16]!r}")
    name = str(match.lastgroup)
    if name == "Gif" and not data.rstrip(b"\0\r\n").endswith(b"\0;"):
        raise damaged("GIF image", "it is cut short")  # Pillow would just give fewer frames
    plugin = importlib.import_module(f"PIL.{name}ImagePlugin")
    try:
        yield getattr(plugin, f"{name}ImageFile")(io.BytesIO(data))
    except DecompressionBombError as error:  # Pillow checks a few formats as it opens them
        raise SampleError(str(error), "raise PIL.Image.MAX_IMAGE_PIXELS on the workers") from error
    except _BAD_DATA as error:
        raise damaged(f"{name.upper()} image", error) from error


def _check(image: Image, frames: int, limits: Limits) -> None:
    depth = 2 if image.mode.startswith("I;16") else 4 if image.mode in ("I", "F", "P") else 1
    check_size(image.width, image.height * frames, len(image.getbands()) * depth, limits)


def _deep_png(data: bytes) -> int:
    """The channels of a 16-bit PNG that has more than one; otherwise 0."""
    return _PNG_CHANNELS.get(data[25], 0) if data[:4] == b"\x89PNG" and data[24] == 16 else 0


def is_animated(image: Image) -> bool:
    """Whether it has several frames. A camera's JPEG may carry previews, which are none."""
    return getattr(image, "n_frames", 1) > 1 and image.format != "MPO"


def native_mode(image: Image) -> str:
    """The Pillow mode of `native`'s result."""
    if image.mode in ("P", "PA") or image.format == "GIF":
        return "RGBA" if image.has_transparency_data else "RGB"
    return "L" if image.mode == "1" else image.mode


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


def _high_byte(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "u" or values.itemsize > 2:
        raise SampleError(
            f"an image of {values.dtype} values has no one right 8-bit form",
            "use decode(image='native'), and scale it in map()",
        )
    return (values >> 8).astype(np.uint8) if values.itemsize == 2 else values


def _from_array(values: np.ndarray) -> Image:
    from PIL.Image import fromarray

    fits = values.ndim == 2 and values.dtype in (np.uint16, np.int32, np.float32)
    return fromarray(values if fits else _high_byte(values))


# Encoding. JPEG and AVIF are written at quality 95; every other format keeps each value.

# Pillow's name for the format, its options, and the modes that it stores without converting.
_WRITABLE: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    **dict.fromkeys(("jpg", "jpeg"), ("JPEG", {"quality": 95}, ("L", "RGB", "CMYK"))),
    **dict.fromkeys(("tif", "tiff"), ("TIFF", {}, ("1", "L", "P", "RGB", "RGBA", "CMYK", "I;16"))),
    **dict.fromkeys(("ppm", "pgm", "pbm"), ("PPM", {}, ("1", "L", "RGB"))),
    "png": ("PNG", {}, ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    "webp": ("WEBP", {"lossless": True, "exact": True}, ("RGB", "RGBA")),
    "avif": ("AVIF", {"quality": 95, "max_threads": 1}, ("RGB", "RGBA")),
    "bmp": ("BMP", {}, ("1", "L", "P", "RGB")),
    "gif": ("GIF", {}, ("P", "RGB", "RGBA")),
}
_MODES: dict[tuple[Any, ...], str] = {
    ("bool",): "1",
    ("uint8",): "L",
    ("uint8", 2): "LA",
    ("uint8", 3): "RGB",
    ("uint8", 4): "RGBA",
    ("uint16",): "I;16",
}
_ANIMATED = ("PNG", "WEBP", "GIF")
_NO_LIMITS = Limits(pixels=sys.maxsize, unpacked_bytes=sys.maxsize)


def encode_image(extension: str, image: Image | np.ndarray) -> bytes:
    """A Pillow image, or an array laid out as `native` gives it. ValueError if it cannot fit."""
    from PIL.Image import fromarray

    name, _, modes = _WRITABLE[extension]
    if not isinstance(image, np.ndarray):
        if is_animated(image):
            return _animation(extension, image)
        if image.mode in modes:
            return _save(extension, [image])
        if image.mode not in ("L", "LA", "RGB", "RGBA", "F", "I", "I;16", "I;16B", "I;16L"):
            raise ValueError(f"the format has no mode {image.mode}; use image.convert()")
        image = np.asarray(image)
        image = image.astype(image.dtype.newbyteorder("="))
    array = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
    if array.ndim < 2 or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(f"{array.dtype} of shape {array.shape} is not an image")
    animated = array.ndim == 4 and name in _ANIMATED
    frames = list(array) if animated else [array]
    channels = frames[0].shape[2:]
    mode = _MODES.get((array.dtype.name, *channels))
    if mode in modes:
        return _save(extension, [fromarray(frame) for frame in frames])
    if name == "TIFF":
        return _tiff(array)
    if array.dtype == np.uint16 and not animated:
        if name == "PNG" and channels in ((2,), (3,), (4,)):
            imagecodecs = require("imagecodecs", "microscopy", "A 16-bit colour PNG")
            return bytes(imagecodecs.png_encode(np.ascontiguousarray(array)))
        if name == "PPM" and channels in ((), (3,)):
            header = b"P%d %d %d 65535\n" % (6 if channels else 5, array.shape[1], array.shape[0])
            return header + array.astype(">u2").tobytes()
    raise ValueError(
        f"the format has no {array.dtype} images of shape {array.shape}. Channels come last; "
        "png holds 8 or 16 bits, and tif and npy hold any array"
    )


def _animation(extension: str, image: Image) -> bytes:
    """Every frame of an opened file, with its timing."""
    from PIL.ImageSequence import Iterator

    name, _, modes = _WRITABLE[extension]
    mode, at, shown = native_mode(image), image.tell(), image.convert("RGBA")
    fix = "image.copy() gives the current frame alone"
    if name not in _ANIMATED or mode not in modes:
        raise ValueError(f"the format has no animations of mode {mode}; {fix}")
    frames = [frame.convert(mode) for frame in Iterator(image)]
    image.seek(at)
    if image.convert("RGBA").tobytes() != shown.tobytes():
        raise ValueError(f"one frame of an animation was changed in place; {fix}")
    timing = {"loop": image.info["loop"]} if "loop" in image.info else {}
    return _save(extension, frames, duration=[f.info.get("duration", 0) for f in frames], **timing)


def _save(extension: str, frames: list[Image], **timing: Any) -> bytes:
    name, options, _ = _WRITABLE[extension]
    first, out = frames[0].copy(), io.BytesIO()
    first.info.pop("compression", None)  # Pillow would reuse the source's, even a lossy one
    if len(frames) > 1:
        options = {**options, **timing, "save_all": True, "append_images": frames[1:]}
    try:
        first.save(out, name, **options)
    except OSError as error:  # such as a side that is too long for the format
        raise ValueError(error) from error
    if len(frames) > 1 or (name == "GIF" and first.mode != "P"):
        # Pillow reduces colours and merges equal frames without a word.
        wanted = np.array(frames if len(frames) > 1 else first)
        if not np.array_equal(native(out.getvalue(), _NO_LIMITS), wanted):
            raise ValueError("the format would change its colours or merge its frames")
    return out.getvalue()


def _tiff(array: np.ndarray) -> bytes:
    tifffile = require("tifffile", "microscopy", f"A TIFF of {array.dtype} {array.shape}")
    # A short last axis is channels; a long one is the width of a stack of pages.
    channels = array.shape[-1] if array.ndim > 2 and 1 < array.shape[-1] <= 16 else 1
    out = io.BytesIO()
    tifffile.imwrite(
        out,
        array,
        photometric="rgb" if channels == 3 else "minisblack",
        planarconfig="contig" if channels > 1 else None,
    )
    return out.getvalue()
