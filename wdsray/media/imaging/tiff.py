"""TIFF files that Pillow would misread or refuse, through tifffile.

tifffile gives samples as they are stored. They are then interpreted as Pillow interprets a plain
picture, so that no pixel depends on which of the two has read it.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import DataError, SampleError, WdsrayError, require
from wdsray.media.imaging import orientation, tiff_structure
from wdsray.media.imaging.pixels import PIXELS_PER_BYTE, check_depth, check_size, to_eight_bits
from wdsray.media.imaging.tiff_structure import FAXES, MAGICS
from wdsray.media.notices import notice
from wdsray.media.values import damaged

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.TiffImagePlugin import TiffImageFile

_BITS, _PHOTOMETRIC, _DESCRIPTION, _XMP, _DEPTH = 258, 262, 270, 700, 32997
_OFFSETS = (273, 324)  # Of strips and of tiles. A sparse file gives 0 for one that it omits.
_SAMPLES, _PLANAR, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 277, 284, 338, 339
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_PREMULTIPLIED, _STRAIGHT = 1, 2  # The kinds of alpha.
_JPEGS = (6, 7, 33007, 34892)  # These compressions give RGB for YCbCr.
_MODES = {_RGB: "RGB", _PALETTE: "RGB", _YCBCR: "RGB", _CMYK: "CMYK", _LAB: "LAB"}
# MetaMorph, Zeiss LSM, NIH Image, ImageJ and Micro-Manager; then ImageJ, OME and MetaSeries.
_MICROSCOPE_TAGS = (33628, 34412, 43314, 50839, 51123)
_MICROSCOPE_WORDS = ("ImageJ=", "OME>", "<MetaData>")
_OME_PLANES = re.compile(rb'Size[ZCT]="(\d{1,18})"')
_OME_FILES = re.compile(rb'<(?:\w+:)?UUID[^<>]* FileName="([^"]*)"')
_PURPOSE = "A TIFF with several pages, extra channels, an unusual depth or an orientation"


def is_scientific(data: bytes) -> bool:
    return data.startswith(MAGICS) and plain(data) is None


def plain(data: bytes) -> TiffImageFile | None:
    """The TIFF as Pillow opens it, if it is one picture that Pillow reads correctly.

    The answer depends on the file alone, so installing the extra changes no result.
    """
    from PIL import Image, TiffImagePlugin

    if not tiff_structure.check(data):  # Pillow would skip the tags after a broken one.
        return None
    try:
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
        tags, bands = image.tag_v2, len(image.getbands())
        depth = (max(tags.get(_BITS, (1,))), max(tags.get(_SAMPLE_FORMAT, (1,))))
        model, description = tags.get(_PHOTOMETRIC), str(tags.get(_DESCRIPTION))
        reads_correctly = (
            (depth in ((1, 1), (8, 1)) or (bands == 1 and depth in ((16, 1), (32, 3))))
            and (model, depth[0]) not in ((_WHITE_IS_ZERO, 16), (None, 8))
            and not (model == _PALETTE and _is_microscopy(tags, description))
            and not image.is_animated
            and not any(0 in tags.get(tag, ()) for tag in _OFFSETS)
            and tags.get(_DEPTH, 1) in (1, (1,))
            and tags.get(_SAMPLES, 1) == bands
            and (bands == 1 or tags.get(_PLANAR, 1) == 1)
            and tags.get(_EXTRA_SAMPLES, ()) in ((), (_STRAIGHT,))
            # Pillow would turn it as either of these says, asked or not.
            and tags.get(orientation.TAG, 1) == 1
            and (_XMP not in tags or image.getexif().get(orientation.TAG, 1) == 1)
            and "images=" not in description.replace("images=1\n", "")  # ImageJ
            and image.width * image.height <= (Image.MAX_IMAGE_PIXELS or math.inf)
        )
    except Exception:  # whatever Pillow cannot parse, tifffile reads or explains
        return None
    return image if reads_correctly else None


def is_one_bit(data: bytes) -> bool:
    with _series(data) as (first, *_):
        return _bits(first.keyframe) == 1 and _model(first.keyframe) != _PALETTE


def header(data: bytes, upright: bool) -> tuple[int, int, int]:
    """Width, height and channels."""
    with _series(data) as (first, *_):
        sides = dict(zip(first.axes, first.shape, strict=True))
        samples = sides.get("S", 1) + 2 * (_model(first.keyframe) == _PALETTE)
        size = orientation.size(sides["X"], sides["Y"], _orientation(first.keyframe, upright))
        return *size, sides.get("C", 1) * samples


def decode(data: bytes, limits: Limits, *, indexes: bool, upright: bool) -> np.ndarray:
    """All pages, in the file's dtype. Axes that the file marks as channels come last."""
    with _series(data) as series:
        first = series[0]
        if any((one.shape, one.dtype) != (first.shape, first.dtype) for one in series):
            raise SampleError(
                "the TIFF's pages differ in shape or type, so they do not form one array",
                "choose the pages in a function of your own: decode(codecs={'tif': function})",
            )
        _check(first.keyframe, len(series) * math.prod(first.shape), data, limits)
        arrays = [_values(one, one.keyframe, upright, indexes) for one in series]
        return np.stack(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])


def picture(data: bytes, limits: Limits, *, deep: bool, any_depth: bool, upright: bool) -> Image:
    """The first page in 8 bits; with `deep`, a grey one in its own depth if Pillow has that.

    With `any_depth`, it is cut to 8 bits even if little of it is left.
    """
    from PIL import Image

    with _series(data) as series:
        first, page = series[0], series[0].keyframe
        mode = _MODES.get(model := _model(page), "L")
        stacked = len(series) > 1 or math.prod(first.shape) > math.prod(page.shape)
        alpha = next(iter(page.extrasamples), _STRAIGHT if mode == "RGB" else None)
        extra = page.samplesperpixel - (1 if model == _PALETTE else len(mode))
        has_alpha = extra > 0 and alpha in (_PREMULTIPLIED, _STRAIGHT)
        # Grey planes that a file declares to be one array may well be channels.
        if (
            model not in (_WHITE_IS_ZERO, _GREY, *_MODES)
            or extra < 0
            or page.imagedepth > 1
            or (mode == "L" and (extra > has_alpha or (stacked and _is_array(page))))
        ):
            raise SampleError(
                f"a TIFF of shape {first.shape} is not one grey or colour picture",
                "use decode(image='native') or a transform with depth='keep', and choose the "
                "channels in map()",
            )
        if stacked:
            notice("Only the first page of a TIFF is used. decode(image='native') keeps them all")
        _check(page, math.prod(page.shape), data, limits)
        mode += "A" if has_alpha and mode in ("L", "RGB") else ""
        values = np.atleast_3d(_values(page, page, upright))
        values = values[..., : 3 if mode == "LAB" else len(mode)]
        if deep and mode == "L" and values.dtype in (np.uint16, np.int32, np.float32):
            return Image.fromarray(values[..., 0])
        depth = 8 if model == _PALETTE or _bits(page) == 1 else _bits(page)
        if not any_depth and mode != "CMYK":
            check_depth(values, depth)
        pixels, size = to_eight_bits(values, depth).tobytes(), values.shape[1::-1]
        if alpha == _PREMULTIPLIED and mode in ("LA", "RGBA"):
            return Image.frombytes(mode[:-1] + "a", size, pixels).convert(mode)
        return Image.frombytes(mode, size, pixels)


def _is_microscopy(tags: Container[int], description: str) -> bool:
    words = any(word in description for word in _MICROSCOPE_WORDS)
    return words or any(tag in tags for tag in _MICROSCOPE_TAGS)


def _is_array(page: Any) -> bool:
    return page.is_shaped or _is_microscopy(page.tags, page.description)


def _bits(page: Any) -> int:
    return 8 * page.dtype.itemsize if isinstance(page.bitspersample, tuple) else page.bitspersample


def _model(page: Any) -> int:
    """What the samples mean. A microscope's palette only says how to display its intensities."""
    if _PHOTOMETRIC not in page.tags:
        return _WHITE_IS_ZERO if _bits(page) == 1 else _GREY
    if page.photometric == _PALETTE:
        displays = _is_microscopy(page.tags, page.description) or _bits(page) > 8
        return _GREY if displays or page.colormap is None else _PALETTE
    return int(page.photometric)


def _orientation(page: Any, upright: bool) -> int:
    found = page.tags.valueof(orientation.TAG) if upright else 1
    return int(found) if found in range(1, 9) else 1


def _check(page: Any, count: int, data: bytes, limits: Limits) -> None:
    size = count * page.dtype.itemsize * (3 if _model(page) == _PALETTE else 1)
    per_byte = PIXELS_PER_BYTE if page.compression in FAXES else PIXELS_PER_BYTE // 4
    check_size(count // page.samplesperpixel, size, len(data), limits, per_byte)
    if page.compression != 1 or _bits(page) not in (1, 8, 16, 32, 64):
        require("imagecodecs", "microscopy", "A compressed or bit-packed scientific TIFF")


def _values(source: Any, page: Any, upright: bool, indexes: bool = False) -> np.ndarray:
    """The pixels of a series or a page, whose tags are those of `page`."""
    order = sorted(range(source.ndim), key=lambda axis: source.axes[axis] in "CS")
    values, model = source.asarray(maxworkers=1).transpose(order), _model(page)
    if (turned := _orientation(page, upright)) > 1:
        values = orientation.turn(
            values, turned, *(order.index(source.axes.index(n)) for n in "YX")
        )
    if model == _PALETTE:
        values = values.astype(np.uint8, copy=False)
        values = values if "S" in source.axes else values[..., None]
        if indexes:
            return values[..., 0]
        colours = (page.colormap >> 8).astype(np.uint8).T[values[..., 0]]
        return np.concatenate([colours, values[..., 1:]], axis=-1)
    if model == _WHITE_IS_ZERO and values.dtype.kind != "f":
        grey = values[..., 0] if page.extrasamples and page.extrasamples[0] else values
        grey ^= values.dtype.type(-1 if values.dtype.kind == "i" else 2 ** _bits(page) - 1)
    if model == _YCBCR and page.compression not in _JPEGS and values.shape[-1] == 3:
        from PIL.Image import frombytes

        row = frombytes("YCbCr", (values.size // 3, 1), to_eight_bits(values).tobytes())
        return np.array(row.convert("RGB")).reshape(values.shape)
    return values * np.uint8(255) if values.dtype == bool else values


@contextmanager
def _series(data: bytes) -> Iterator[list[Any]]:
    """The file's images without their thumbnails. A file that is cut short is an error."""
    tifffile = require("tifffile", "microscopy", _PURPOSE)
    try:
        with tifffile.TiffFile(io.BytesIO(data), **_ome_options(data)) as file:
            _check_planes(file, len(data))
            if not file.series or not all(math.prod(one.shape) for one in file.series):
                raise ValueError("it has no pixels")
            yield [one for one in file.series if not one.keyframe.is_reduced] or file.series
    except (DataError, WdsrayError):
        raise
    except Exception as error:  # each compression has an exception of its own
        raise damaged("TIFF image", error) from error


def _ome_options(data: bytes) -> dict[str, bool]:
    """One file of an OME set is read for its own pages. tifffile would add the others as zeros."""
    if (start := data.find(b"<OME")) < 0:
        return {}
    xml = data[start : data.find(b"\0", start)]
    if len(set(_OME_FILES.findall(xml))) > 1:
        return {"is_ome": False}
    for image in xml.split(b"DimensionOrder"):  # tifffile makes a list with a place for each plane.
        if (planes := math.prod(map(int, _OME_PLANES.findall(image)[:3]))) > len(data):
            raise ValueError(f"its description declares {planes:,} planes")
    return {}


def _check_planes(file: Any, file_bytes: int) -> None:
    """Refuse a stack that lacks planes which its description declares."""
    if any(page is None for one in file.series if one.kind == "ome" for page in one):
        raise ValueError("it lacks planes that its description declares")
    # A long stack may have a directory only for its first plane, which the others follow.
    first = file.pages.first
    if len(file.pages) == 1 and first.is_contiguous and first.offset < first.dataoffsets[0]:
        planes = (file.imagej_metadata or {}).get("images", 1)
        present = (file_bytes - first.dataoffsets[0]) / first.nbytes
        if 1.1 < present < planes:  # A lone plane may have kept the description of its stack.
            raise ValueError("it is cut short")
