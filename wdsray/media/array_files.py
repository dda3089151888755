"""Decoders for files of arrays, which come back writable and in native byte order."""

from __future__ import annotations

import functools
import io
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media.values import damaged, needs_pickle

NPY_MAGIC = b"\x93NUMPY"
# NumPy parses a header as Python source, which costs far more than copying a small array.
_USUAL_HEADER = re.compile(
    rb"\{'descr': '(\|[biu]1|[<>](?:[iuf][248]))', 'fortran_order': False, "
    rb"'shape': \((\d{1,18},|\d{1,18}(?:, \d{1,18}){1,7}|)\), } {0,200}\n"
)
TEN_MAGIC = b"~TenBin~"
TEN_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_MOST_EXPANDED = 128 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError)


def image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The height and width of an array that is taken for an image."""
    if len(shape) == 3 and shape[2] > 4 and 4 * shape[0] <= min(shape[1:]):
        raise SampleError(
            f"an array of shape {shape} seems to have its channels first",
            "store it as (H, W, channels), or as a TIFF with a page for each channel",
        )
    return shape[:2]


def npy_header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """An npy file's shape, whether it is in Fortran order, its dtype and where its values start."""
    if not data.startswith(NPY_MAGIC):
        raise damaged("npy array", f"it starts with {data[:16]!r}")
    width = 2 if data[6:7] == b"\x01" else 4
    start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
    if usual := _USUAL_HEADER.fullmatch(data, 8 + width, start):
        return tuple(map(int, usual[2].replace(b",", b" ").split())), False, _dtype(usual[1]), start
    return (*_parse_npy_header(data[:start]), start)


@functools.cache
def _dtype(code: bytes) -> np.dtype:
    return np.dtype(code.decode())


@functools.lru_cache(maxsize=256)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream, npy = io.BytesIO(header), np.lib.format
    try:
        first = npy.read_magic(stream) == (1, 0)
        parsed = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    except Exception as error:  # the parser lets tokenizer and syntax errors through
        raise damaged("npy header", error) from error
    if any(side < 0 for side in parsed[0]):
        raise damaged("npy header", f"its shape is {parsed[0]}")
    return parsed


def from_npy(data: bytes, limits: Limits, allow_pickle: bool) -> np.ndarray:
    """One array, whose header must agree with the bytes that follow it."""
    shape, fortran, dtype, start = npy_header(data)
    size = math.prod(shape) * (dtype.itemsize or 1)
    limits.check("unpacked_bytes", size, "the array's size in bytes")
    if dtype.hasobject:
        if not allow_pickle:
            raise needs_pickle("the array holds pickled Python objects")
        return np.load(io.BytesIO(data), allow_pickle=True)
    if size > len(data) - start or data[start + size :].strip(b"\0\r\n "):  # Padding is no loss.
        raise damaged("npy array", f"its header promises {size:,} bytes, not {len(data) - start:,}")
    if data[6] >= 3:  # field names in UTF-8, which NumPy's public header parsers misread
        array = np.load(io.BytesIO(data))
    else:
        array = np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")
    return array.astype(array.dtype.newbyteorder("="), order="C")


def from_npz(data: bytes, limits: Limits, allow_pickle: bool) -> dict[str, np.ndarray]:
    """A dict of arrays."""
    try:
        archive = _open_zip(data, limits)
        # Reading by the declared size keeps a member that lies about it within the limit.
        files = {i.filename: archive.open(i).read(i.file_size) for i in archive.infolist()}
    except _ZIP_ERRORS as error:
        raise damaged("npz archive", error) from error
    return {
        name.removesuffix(".npy"): from_npy(content, limits, allow_pickle)
        for name, content in files.items()
    }


def from_ten(data: bytes) -> list[np.ndarray]:
    """The list of arrays in webdataset's tensor format."""
    arrays, chunks = [], _ten_chunks(data)
    try:
        for header, body in zip(chunks, chunks, strict=True):
            code, _name, rank = struct.unpack_from("<8s8sq", header)
            dtype = code.rstrip(b"\0").decode()
            shape = struct.unpack_from(f"<{rank}q", header, 24)
            if dtype not in TEN_TYPES or any(side < 0 for side in shape):
                raise ValueError(f"an array has type {dtype!r} and shape {shape}")
            arrays.append(np.frombuffer(body, "<" + dtype).reshape(shape).astype(dtype))
    except (ValueError, struct.error) as error:
        raise damaged("ten data", error) from error
    if not arrays:
        raise damaged("ten data", "it is empty")
    return arrays


def _ten_chunks(data: bytes) -> Iterator[memoryview]:
    at = 0
    while at < len(data):
        magic, size = struct.unpack_from("<8sQ", data, at)
        at += 16
        if magic != TEN_MAGIC or at + size > len(data):
            raise ValueError(f"the chunk at byte {at - 16:,} is damaged or cut short")
        yield memoryview(data)[at : at + size]
        at += size + -size % 64


def from_safetensors(data: bytes) -> dict[str, Any]:
    """A dict of arrays, by name; or of tensors, if one has a dtype that NumPy lacks."""
    import safetensors.numpy

    try:
        try:
            found: dict[str, Any] = safetensors.numpy.load(data)
        except (KeyError, TypeError):
            from safetensors.torch import load

            found = load(data)
    except safetensors.SafetensorError as error:
        raise damaged("safetensors file", error) from error
    return dict(sorted(found.items()))  # The library's order differs from run to run.


def from_pth(data: bytes, limits: Limits, allow_pickle: bool) -> Any:
    """What `torch.save` wrote, on the CPU. Only tensors and plain values unless opted in."""
    import torch

    try:
        if data.startswith(b"PK"):
            _open_zip(data, limits)
        loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise damaged("torch file", error) from error
        raise needs_pickle("the file holds more than tensors and plain values") from error
    except _ZIP_ERRORS as error:
        raise damaged("torch file", str(error) or "it is cut short") from error
    # An expanded tensor stores each value once, and takes its full size when a batch is stacked.
    for tensor in _tensors(loaded, torch, set()):
        size = tensor.numel() * tensor.element_size()
        limits.check("unpacked_bytes", size, "a tensor's size in bytes")
        if size > _MOST_EXPANDED + tensor.untyped_storage().nbytes():
            raise damaged("torch file", f"{len(data):,} bytes declare a tensor of {size:,}")
    return loaded


def _tensors(value: Any, torch: Any, seen: set[int]) -> Iterator[Any]:
    """The dense tensors in nested containers."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            yield value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _tensors(inner, torch, seen)


def _open_zip(data: bytes, limits: Limits) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    size = sum(info.file_size for info in archive.infolist())
    limits.check("unpacked_bytes", size, "the archive's unpacked size")
    return archive
