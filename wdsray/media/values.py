"""Decoders for text, labels, JSON, MessagePack and pickles, and for the gzip wrapper."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import pickle
import zlib
from typing import Any

from wdsray.common.limits import Limits
from wdsray.errors import SampleError

GZIP_MAGIC = b"\x1f\x8b"

# The kind of payload that each extension stands for.
KINDS = {
    extension: kind
    for kind, extensions in {
        "text": "txt text transcript",
        "label": "cls cls2 index inx",
        "json": "json jsn",
        "msgpack": "mp msg msgpack",
        "pickle": "pkl pickle pyd",
        "npy": "npy",
        "npz": "npz",
        "ten": "ten tb tenbin",
        "safetensors": "safetensors",
        "pth": "pth pt",
        "image": "jpg jpeg jpe jfif jp2 png apng webp tif tiff ppm pgm pbm pnm bmp tga gif avif",
        "audio": "wav flac mp3 ogg oga opus m4a m4b aac mka weba wma aif aiff caf ac3",
        "video": "mp4 m4v mov 3gp 3g2 mkv webm avi mpg mpeg vob ts mts m2ts flv wmv asf ogv",
    }.items()
    for extension in extensions.split()
}


class NeedsPickle(SampleError):
    """A payload was refused without being read, so it is not known to be damaged."""


def kind_of(field: str) -> str | None:
    """The kind of a field's payload once it is unpacked; None if its extension is unknown."""
    return KINDS.get(field.lower().removesuffix(".gz").rpartition(".")[2])


def damaged(what: str, reason: object) -> SampleError:
    """The error for bytes that are not a whole, valid `what`."""
    return SampleError(
        f"cannot read the {what}: {reason}",
        "replace the file, or pass read(..., on_error='skip') to leave such samples out",
    )


def needs_pickle(what: str) -> SampleError:
    """The error for a payload that only unpickling could load."""
    return NeedsPickle(
        f"{what}, and unpickling can run any code",
        "if you trust these shards, pass decode(allow_pickle=True)",
    )


def gunzip(data: bytes, limits: Limits) -> bytes:
    """Every member of a gzip stream. Stops as soon as the output passes the limit."""
    if not data.startswith(GZIP_MAGIC):
        raise damaged("gzip data", f"it starts with {data[:16]!r}")
    out = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while piece := stream.read(1 << 16):
                out.write(piece)
                limits.check("unpacked_bytes", out.tell(), "the size unpacked so far")
    except (OSError, EOFError, zlib.error) as error:
        raise damaged("gzip data", error) from error
    return out.getvalue()


# `text` and `label` take the unused arguments themselves: a wrapper would double their cost.
def text(data: bytes, seed: int = 0, joined: Any = None) -> str:
    """UTF-8 text, as written."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise SampleError(
            f"the text is not UTF-8: {error}",
            "name its encoding, as in decode(codecs={'txt': lambda data: data.decode('cp1252')})",
        ) from error


def label(data: bytes, seed: int = 0, joined: Any = None) -> int:
    """One decimal integer, with any spaces, line ends or byte-order mark around it."""
    try:
        if data.isdigit():
            return int(data)
        if b"_" not in data:  # int() would read "1_2" as 12
            return int(data.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        pass
    raise SampleError(
        f"the label {data[:40]!r} is not an integer",
        "to read labels as text, pass decode(codecs={'cls': bytes.decode})",
    )


def from_json(data: bytes, limits: Limits) -> Any:
    """A JSON value in UTF-8, -16 or -32. NaN and a byte-order mark are accepted."""
    try:
        value = json.loads(data)
    except RecursionError as error:
        raise damaged("JSON", "its nesting is past json_depth or Python's own limit") from error
    except ValueError as error:
        raise damaged("JSON", error) from error
    if len(data) > limits.json_depth and data.count(b"[") + data.count(b"{") > limits.json_depth:
        _check_depth(value, limits)
    return value


def from_msgpack(data: bytes, limits: Limits) -> Any:
    """One MessagePack value. Maps may have integer keys."""
    import msgpack

    try:
        value = msgpack.unpackb(data, strict_map_key=False)
    except msgpack.StackError as error:
        raise damaged("MessagePack", "its nesting is past json_depth or msgpack's limit") from error
    except (ValueError, TypeError) as error:
        raise damaged("MessagePack", str(error) or type(error).__name__) from error
    if len(data) > limits.json_depth:
        _check_depth(value, limits)
    return value


def from_pickle(data: bytes, allow_pickle: bool) -> Any:
    """Any Python object, if the user has opted in."""
    if not allow_pickle:
        raise needs_pickle("the field is a pickle")
    try:
        return pickle.loads(data)
    except (pickle.UnpicklingError, EOFError) as error:
        raise damaged("pickle", error) from error


def _check_depth(value: Any, limits: Limits) -> None:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    limits.check("json_depth", depth, "the depth of nesting")
