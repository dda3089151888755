"""The fast path for 16-bit grey PNG files, as microscopes write them. Its pixels equal Pillow's."""

from __future__ import annotations

import struct
import zlib
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media.imaging import containers

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_END = b"\0\0\0\0IEND"
_PLAIN = bytes([16, 0, 0, 0, 0])  # 16 bits, grey, and not interlaced.
_BEST_RATIO = 1032  # Of Deflate.


def decode(data: bytes, limits: Limits) -> np.ndarray | None:
    """uint16 (H, W); None for any other file, and for one that is damaged or odd."""
    if not data.startswith(_START) or data[24:29] != _PLAIN:
        return None
    if not ((native := extension()) and (imagecodecs := _libdeflate())):
        return None
    width, height = struct.unpack_from(">II", data, 16)
    intact = zlib.crc32(data[12:29]).to_bytes(4) == data[29:33]
    if not intact or not 0 < width * height <= min(limits.pixels, limits.unpacked_bytes // 2):
        return None
    if 2 * width * height > _BEST_RATIO * len(data):
        return None
    chunks = list(containers.png_chunks(data))
    names = {name for name, _, _ in chunks[1:] if not containers.is_png_metadata(name)}
    if names != {b"IDAT"} or not data.startswith(_END, chunks[-1][2]):
        return None
    view = memoryview(data)
    stream = b"".join(view[start + 8 : end - 4] for name, start, end in chunks if name == b"IDAT")
    try:
        rows = imagecodecs.deflate_decode(stream, out=np.empty(height * (1 + 2 * width), np.uint8))
    except imagecodecs.DeflateError:
        return None
    pixels = np.empty((height, width), np.uint16)
    return pixels if native.unfilter(rows, width, pixels) else None


@cache
def extension() -> ModuleType | None:
    """`_png`, if it is built."""
    try:
        return import_module("wdsray.media._png")
    except ImportError:
        return None


@cache
def _libdeflate() -> ModuleType | None:
    """imagecodecs, if it is installed and has libdeflate, which is faster than zlib."""
    try:
        imagecodecs = import_module("imagecodecs")
    except ImportError:
        return None
    return imagecodecs if imagecodecs.DEFLATE.available else None
