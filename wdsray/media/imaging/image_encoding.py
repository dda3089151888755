"""Encodes images. JPEG and AVIF are written at quality 95; every other format keeps each value."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import require
from wdsray.media.imaging.images import native
from wdsray.media.imaging.pixels import is_animated, native_mode

if TYPE_CHECKING:
    from PIL.Image import Image


# Pillow's name for the format, its options, and the modes that it stores without converting.
_WRITABLE: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    **dict.fromkeys(
        ("jpg", "jpeg", "jpe", "jfif"), ("JPEG", {"quality": 95}, ("L", "RGB", "CMYK"))
    ),
    **dict.fromkeys(("tif", "tiff"), ("TIFF", {}, ("1", "L", "P", "RGB", "RGBA", "CMYK", "I;16"))),
    **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), ("PPM", {}, ("1", "L", "RGB"))),
    **dict.fromkeys(("png", "apng"), ("PNG", {}, ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"))),
    "jp2": ("JPEG2000", {}, ("L", "LA", "RGB", "RGBA", "I;16")),
    "tga": ("TGA", {}, ("L", "LA", "P", "RGB", "RGBA")),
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
        if name == "JPEG2000" and channels in ((2,), (3,), (4,)):
            imagecodecs = require("imagecodecs", "microscopy", "A 16-bit colour JPEG 2000")
            return bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(array), reversible=True))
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
