"""The fast path for ordinary JPEG files, on libjpeg-turbo. Its pixels equal Pillow's."""

from __future__ import annotations

import struct
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import simplejpeg

from wdsray.common.limits import Limits
from wdsray.media.imaging import containers, orientation
from wdsray.media.imaging.pixels import check_size
from wdsray.media.values import damaged

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTART_INTERVAL = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD
_APP1 = 0xE1
_END = b"\xff\xd9"
_CONTEXT = 2  # Rows to decode below the last one wanted, as chroma is interpolated from them.
# libjpeg's warnings that mean lost pixels. Its others are about harmless oddities.
_LOSSES = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
# The extension relies on libjpeg-turbo's internals, so run `make fuzz` before adding a version.
_TESTED_VERSIONS = ("3.1.", "3.2.")
_SUBSAMPLINGS = ("444", "422", "440", "420")

Window = tuple[int, int, int, int]  # Left, top, right and bottom.


class Frame(NamedTuple):
    """A JPEG's stored size. `height_at` is the height's offset, or 0 if all rows must be read."""

    width: int
    height: int
    channels: int
    height_at: int
    one_scan: bool
    orientation: int


def frame(data: bytes) -> Frame | None:
    """The header of an 8-bit grey or colour JPEG; None for any other bytes."""
    if not data.startswith(containers.JPEG):
        return None
    at, found, markers, exif = 2, 0, set(), b""
    try:
        while True:
            start, marker, size = struct.unpack_from(">BBH", data, at)
            if start != 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                found = at + 4
            elif marker == _APP1 and not exif and data.startswith(containers.EXIF, at + 4):
                exif = data[at + 4 : at + 2 + size]
            markers.add(marker)
            at += 2 + size
        bits, height, width, channels = struct.unpack_from(">BHHB", data, found)
    except struct.error:
        return None
    if not (found and width and height) or bits != 8 or channels not in (1, 3):
        return None
    can_stop = markers.isdisjoint((_PROGRESSIVE, _RESTART_INTERVAL))
    one_scan = _PROGRESSIVE not in markers and size == 6 + 2 * channels
    turned = orientation.of_exif(exif) if exif else 1
    return Frame(width, height, channels, found + 1 if can_stop else 0, one_scan, turned)


def check(data: bytes, header: Frame, channels: int, limits: Limits) -> None:
    """Refuse a size that is over a limit, or that the file cannot hold: a block takes a bit."""
    pixels = header.width * header.height
    check_size(pixels, pixels * channels, len(data), limits)
    if pixels > 8 * 64 * len(data):
        size = f"{header.width:,} x {header.height:,}"
        raise damaged("JPEG image", f"{len(data):,} bytes do not hold {size} pixels")


def decode(
    data: bytes, colorspace: str, shrink: int = 1, buffer: np.ndarray | None = None
) -> np.ndarray | None:
    """Pixels as HWC, 1, 2, 4 or 8 times smaller; None if the file is odd enough to need Pillow."""
    try:
        return _decode(data, colorspace, shrink, buffer)
    except ValueError as error:
        if not any(loss in str(error).lower() for loss in _LOSSES):
            return None
        # A file of one scan may lack only its end marker. With several, a scan might be missing.
        if "end of JPEG file" in str(error) and (header := frame(data)) and header.one_scan:
            with suppress(ValueError):
                return _decode(data + _END, colorspace, shrink, buffer)
        raise damaged("JPEG image", error) from error


def _decode(data: bytes, colorspace: str, shrink: int, buffer: np.ndarray | None) -> np.ndarray:
    height = width = 0
    if shrink > 1:
        sides = simplejpeg.decode_jpeg_header(data)[:2]
        height, width = (-(-int(side) // shrink) for side in sides)
    return simplejpeg.decode_jpeg(
        data, colorspace, min_height=height, min_width=width, buffer=buffer
    )


def decode_window(
    data: bytes, header: Frame, window: Window, colorspace: str, buffer: np.ndarray, shrink: int = 1
) -> np.ndarray | None:
    """Like `decode`, but only the pixels in `window`. They may be a view of `buffer`."""
    left, top, right, bottom = window
    # For the tiniest images, simplejpeg finds another scale that gives the same size.
    if (native := extension()) and (shrink == 1 or header.width > 8):
        # Read as many rows as the fallback below does, so that both notice the same damage.
        rows = bottom + _CONTEXT if header.height_at and shrink == 1 else header.height
        channels = 1 if colorspace == "GRAY" else 3
        if part := native.decode(data, window, shrink, rows, channels, colorspace == "BGR"):
            return np.ndarray((bottom - top, right - left, channels), np.uint8, part)
    if shrink == 1:
        pixels = _decode_top(data, header, bottom, colorspace, buffer)
    else:
        pixels = decode(data, colorspace, shrink, buffer)
    return None if pixels is None else pixels[top:bottom, left:right]


def _decode_top(
    data: bytes, header: Frame, rows: int, colorspace: str, buffer: np.ndarray
) -> np.ndarray | None:
    """Like `decode` into `buffer`, but only the first `rows` rows are sure to be there.

    Most of the time goes into entropy decoding, which runs from top to bottom. Given a header
    with a lower height, libjpeg stops there and merely looks for the end marker, so a file that
    is cut short is still noticed.
    """
    height, at = rows + _CONTEXT, header.height_at
    if at and height < header.height:
        view = memoryview(data)
        shorter = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
        try:
            return simplejpeg.decode_jpeg(shorter, colorspace, buffer=buffer)
        except ValueError as error:
            # Only the first warning is reported, and this one comes after the last row is written.
            if str(error).endswith("extraneous bytes before marker 0xd9"):
                channels = 1 if colorspace == "GRAY" else 3
                return np.ndarray((height, header.width, channels), np.uint8, buffer)
    return decode(data, colorspace, buffer=buffer)


@cache
def extension() -> ModuleType | None:
    """`_jpeg_window`, if it is built and safe to use with the libjpeg-turbo in Pillow's wheel."""
    from PIL import Image, features

    try:
        native = import_module("wdsray.media._jpeg_window")
    except ImportError:
        return None
    # Pillow reports the version that it was built with. Only its bundled copy is surely that one.
    bundled = Path(Image.__file__).parents[1].glob("pillow.libs/libjpeg-*")
    if not (features.version("libjpeg_turbo") or "").startswith(_TESTED_VERSIONS):
        return None
    with suppress(TypeError):  # From a build of older source, in an editable install.
        if any(native.bind(bytes(path)) for path in bundled) and _agrees(native):
            return native
    return None


def _agrees(native: ModuleType) -> bool:
    """Whether it gives simplejpeg's pixels for a sample of each subsampling."""
    noise = np.random.default_rng(0).integers(256, size=(56, 56, 3), dtype=np.uint8)
    files = [simplejpeg.encode_jpeg(noise, colorsubsampling=kind) for kind in _SUBSAMPLINGS]
    return all(
        native.decode(data, (21, 19, 39, 35), 1, 56, 3, False)
        == simplejpeg.decode_jpeg(data)[19:35, 21:39].tobytes()
        for data in files
    )
