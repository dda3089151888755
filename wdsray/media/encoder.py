"""Turns a value into the bytes that its field's extension calls for."""

from __future__ import annotations

import gzip
import io
import json
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media import array_files, values
from wdsray.media.audio_video.audio import Waveform
from wdsray.media.audio_video.audio_encoding import WRITTEN, encode_audio
from wdsray.media.imaging.image_encoding import encode_image


def encode(field: str, value: Any, *, rate: int | None = None) -> bytes:
    """Bytes that decode to `value`, and are the same on every call.

    Bytes pass through untouched, except that under `.gz` they are compressed unless they already
    are. A value that would not read back raises `SampleError`. Audio needs a `rate`, unless it
    is a `Waveform`.
    """
    stem, _, extension = field.lower().rpartition(".")
    if isinstance(value, bytes | bytearray | memoryview):
        value = bytes(value)
        if extension != "gz" or value.startswith(values.GZIP_MAGIC):
            return value
    if extension == "gz":
        out = io.BytesIO()
        with gzip.GzipFile(fileobj=out, mode="wb", compresslevel=6, mtime=0) as stream:
            stream.write(encode(stem, value, rate=rate))
        return out.getvalue()
    kind = values.KINDS.get(extension)
    if kind in (None, "video") and isinstance(value, str):
        kind = "text"
    if kind is None or kind == "video":
        raise SampleError(
            f"no encoder is known for a {type(value).__name__} under the extension {extension!r}",
            f"encode it to bytes in map(), or rename the field, as in {field + '.json'!r}",
        )
    try:
        if kind == "image":
            return encode_image(extension, value if _is_pil(value) else _array(value))
        if kind == "audio":
            samples, rate = value if isinstance(value, Waveform) else (value, rate)
            return encode_audio(extension, _array(samples), rate)
        return _ENCODERS[kind](value)
    except (TypeError, ValueError, OverflowError, RecursionError, pickle.PicklingError) as error:
        raise SampleError(
            f"this {type(value).__name__} would not read back from .{extension}: {error}",
            "convert the value in map(), or rename the field to an extension that can hold it",
        ) from error


def needs_other_extension(field: str, value: Any, rate: int | None) -> bool:
    """Whether it is sound from a format that is only read, or a value under "ts", a timestamp."""
    extension = field.lower().rpartition(".")[2]
    if isinstance(value, bytes | bytearray | memoryview) or extension in WRITTEN:
        return False
    is_media = values.KINDS.get(extension) in ("audio", "video")
    return (is_media and rate is not None) or extension == "ts"


def _is_pil(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value.numpy(force=True) if _is_tensor(value) else value)
    if array.dtype.hasobject:
        raise TypeError("it is not an array of numbers or text")
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _plain(value: Any) -> Any:
    """NumPy and torch values as Python's own."""
    if isinstance(value, np.ndarray | np.generic) or _is_tensor(value):
        return value.tolist()
    raise TypeError(f"the format has no {type(value).__name__}")


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError("it is not a str")
    return value.encode()


def _label(value: Any) -> bytes:
    if isinstance(value, str):
        value = values.label(value.encode())
    if not isinstance(value, int) and not isinstance(value := _plain(value), int):
        raise TypeError("it is not one integer")
    return b"%d" % value


def _json(value: Any) -> bytes:
    encoded, pending = json.dumps(value, default=_plain).encode(), [value]
    for item in pending:
        if isinstance(item, dict):
            if not all(isinstance(key, str) for key in item):
                raise TypeError("JSON would turn its keys into text")
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
    return encoded


def _safetensors(value: Any) -> bytes:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError("it is not a dict from names to arrays")
    import safetensors.numpy

    try:
        if value and all(map(_is_tensor, value.values())):
            from safetensors.torch import save

            return save(
                {name: one.detach().cpu().contiguous().clone() for name, one in value.items()}
            )
        return safetensors.numpy.save({name: _array(one) for name, one in value.items()})
    except safetensors.SafetensorError as error:
        raise TypeError(error) from error


def _msgpack(value: Any) -> bytes:
    import msgpack

    encoded = msgpack.packb(value, default=_plain)
    msgpack.unpackb(encoded, strict_map_key=False)  # tuples as keys can be written but not read
    return encoded


def _npy(value: Any) -> bytes:
    out = io.BytesIO()
    np.save(out, _array(value), allow_pickle=False)
    return out.getvalue()


def _npz(value: Any) -> bytes:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError("it is not a dict from names to arrays")
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, array in value.items():  # a bare ZipInfo has a fixed date
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array), zipfile.ZIP_DEFLATED)
    return out.getvalue()


def _ten(value: Any) -> bytes:
    pieces = []
    for array in map(_array, value if isinstance(value, list | tuple) else [value]):
        code = array.dtype.str[1:]
        # The webdataset package cannot read uint32, or an array with no axes, from this format.
        if code not in array_files.TEN_TYPES or code == "u4" or not array.ndim:
            raise TypeError(f"the format has no {array.dtype} arrays of shape {array.shape}")
        header = struct.pack(f"<8s8xq{array.ndim}q", code.encode(), array.ndim, *array.shape)
        for chunk in (header, array.astype("<" + code, copy=False).tobytes()):
            size = len(chunk)
            pieces += [array_files.TEN_MAGIC, struct.pack("<q", size), chunk, bytes(-size % 64)]
    if not pieces:
        raise ValueError("the list is empty")
    return b"".join(pieces)


def _pth(value: Any) -> bytes:
    import torch

    def own(item: Any) -> Any:
        """Tensors with storage of their own: a view would be saved with all that it is part of."""
        if isinstance(item, np.ndarray):
            return torch.tensor(_array(item))
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, torch.Tensor):
            return item.detach().cpu().clone()
        if isinstance(item, Mapping):
            return {key: own(inner) for key, inner in item.items()}
        return type(item)(map(own, item)) if type(item) in (list, tuple) else item

    out = io.BytesIO()
    torch.save(own(value), out)
    try:
        array_files.from_pth(out.getvalue(), Limits(unpacked_bytes=sys.maxsize), allow_pickle=False)
    except SampleError as error:
        raise TypeError("it holds more than tensors and plain values") from error
    return out.getvalue()


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "text": _text,
    "label": _label,
    "json": _json,
    "safetensors": _safetensors,
    "msgpack": _msgpack,
    "pickle": lambda value: pickle.dumps(value, protocol=4),
    "npy": _npy,
    "npz": _npz,
    "ten": _ten,
    "pth": _pth,
}
