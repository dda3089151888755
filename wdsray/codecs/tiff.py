"""TIFF files that Pillow would misread or refuse, through tifffile."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from wdsray.codecs.values import damaged
from wdsray.errors import DataError, SampleError, WdsrayError, require
from wdsray.limits import Limits

_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS, _DESCRIPTION, _ORIENTATION, _SAMPLES, _PLANAR = 258, 270, 274, 277, 284
_EXTRA_SAMPLES, _SAMPLE_FORMAT = 338, 339
_PURPOSE = "A TIFF with several pages, extra channels, deep colour or an orientation"


def is_scientific(data: bytes) -> bool:
    """Whether this is a TIFF other than one plain picture that Pillow reads as stored.

    The answer depends on the file alone, so installing the extra changes no result.
    """
    if not data.startswith(_MAGICS):
        return False
    from PIL import Image, TiffImagePlugin

    try:
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
        tags, bands = image.tag_v2, len(image.getbands())
        depth = (max(tags.get(_BITS, (1,))), max(tags.get(_SAMPLE_FORMAT, (1,))))
        return not (
            (depth in ((1, 1), (8, 1)) or (bands == 1 and depth in ((16, 1), (32, 3))))
            and not image.is_animated
            and tags.get(_SAMPLES, 1) == bands
            and (bands == 1 or tags.get(_PLANAR, 1) == 1)
            and tags.get(_EXTRA_SAMPLES, ()) in ((), (2,))  # none, or straight alpha
            and tags.get(_ORIENTATION, 1) == 1
            and "images=" not in str(tags.get(_DESCRIPTION)).replace("images=1\n", "")  # ImageJ
            and image.width * image.height <= (Image.MAX_IMAGE_PIXELS or math.inf)
        )
    except Exception:  # whatever Pillow cannot parse, tifffile reads or explains
        return True


def bits(data: bytes) -> int:
    """The bits in a channel; 0 if this is no TIFF."""
    if not data.startswith(_MAGICS):
        return 0
    if is_scientific(data):
        with _series(data) as (first, *_):
            return int(np.max(first.keyframe.bitspersample))
    from PIL.TiffImagePlugin import TiffImageFile

    return int(max(TiffImageFile(io.BytesIO(data)).tag_v2.get(_BITS, (1,))))


def header(data: bytes) -> tuple[int, int, int]:
    """Width, height and channels."""
    with _series(data) as (first, *_):
        sides = dict(zip(first.axes, first.shape, strict=True))
        return sides["X"], sides["Y"], sides.get("C", 1) * sides.get("S", 1)


def decode(data: bytes, limits: Limits) -> np.ndarray:
    """All pages, in the file's dtype. Axes that the file marks as channels come last."""
    with _series(data) as series:
        return _read(series, limits)


def picture(data: bytes, limits: Limits) -> np.ndarray:
    """The pixels of a file that holds one grey or RGB picture; anything else is refused."""
    with _series(data) as series:
        values, page = _read(series, limits), series[0].keyframe
        model = page.photometric.name
        grey = model == "MINISBLACK" and values.ndim == 2
        colour = model == "RGB" and values.ndim == 3 and values.shape[2] in (3, 4)
        if not (grey or colour):
            raise SampleError(
                f"a {model} TIFF of shape {values.shape} is not one grey or colour picture",
                "use decode(image='native'), and choose the channels in map()",
            )
        return values


def _read(series: list[Any], limits: Limits) -> np.ndarray:
    first = series[0]
    if any((one.shape, one.dtype) != (first.shape, first.dtype) for one in series):
        raise SampleError(
            "the TIFF's pages differ in shape or type, so they do not form one array",
            "choose the pages in a function of your own: decode(codecs={'tif': function})",
        )
    count = len(series) * math.prod(first.shape)
    limits.check("pixels", count // first.keyframe.samplesperpixel, "the image's pixel count")
    limits.check("unpacked_bytes", count * first.dtype.itemsize, "the image's size in bytes")
    if first.keyframe.compression != 1:
        require("imagecodecs", "microscopy", "A compressed scientific TIFF")
    order = sorted(range(first.ndim), key=lambda axis: first.axes[axis] in "CS")
    arrays = [one.asarray(maxworkers=1).transpose(order) for one in series]
    return np.stack(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])


@contextmanager
def _series(data: bytes) -> Iterator[list[Any]]:
    """The file's images without their thumbnails, once the file is known to be whole."""
    tifffile = require("tifffile", "microscopy", _PURPOSE)
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            # tifffile only logs a broken chain of pages, and goes on with those it found.
            ends = [
                start + size
                for page in file.pages
                for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)
            ]
            link, width = file.pages.next_page_offset, file.tiff.offsetsize
            if not ends or max(ends) > len(data) or data[link : link + width] != bytes(width):
                raise ValueError("it is cut short")
            if not all(math.prod(one.shape) for one in file.series):
                raise ValueError("it has no pixels")
            yield [one for one in file.series if not one.keyframe.is_reduced] or file.series
    except (DataError, WdsrayError):
        raise
    except Exception as error:  # each compression has an exception of its own
        raise damaged("TIFF image", error) from error
