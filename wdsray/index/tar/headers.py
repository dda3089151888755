"""The pieces of a tar header: its layout, numbers, checksum and pax records."""

from __future__ import annotations

import re
import struct
import tarfile
from array import array
from zlib import adler32

BLOCK = 512
# Name, size, the size's last byte, checksum, type, and the first byte of the ustar prefix.
HEADER = struct.Struct("100s24x11sB12x8sB188xB")
# One to three pax records of times. Each starts with its own length.
TIMES = re.compile(
    b"(?:%b){1,3}" % b"|".join(b"%d [acm]time=[.0-9]{%d}\n" % (n, n - 10) for n in range(11, 31))
)

_LOOKALIKES = {
    b"version https://git-lfs": ("a Git LFS pointer", "run `git lfs pull` to fetch the real file"),
    b"/annex/objects/": ("a git-annex pointer", "run `git annex get` to fetch the real file"),
    b"<!doctype html": ("an HTML page", "download it again; the server sent a page instead"),
    b"<html": ("an HTML page", "download it again; the server sent a page instead"),
    b"<": ("an HTML or XML reply", "download it again; the server may have sent an error"),
    b"{": ("JSON", "check the URL; it names a JSON file, or the server sent an error"),
    b"pk\x03\x04": ("a zip archive", "unpack it and pack the files as a tar"),
    b"pk\x05\x06": ("a zip archive", "unpack it and pack the files as a tar"),
    b"par1": ("a Parquet file", "pass tar shards to read(), and tables to join()"),
    b"\x1f\x8b": ("gzip data", "if it was compressed twice, unpack it once"),
}


def written_header(name: str, size: int) -> bytes:
    """The header blocks that `write` gives a file. They depend on nothing else."""
    header = tarfile.TarInfo(name)
    header.size = size
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8")


def number(field: bytes) -> int:
    """The value of an octal or base-256 field. Raises ValueError if it is neither, or negative."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits and not digits.isdigit():
        raise ValueError(f"{field!r} is not a number")
    return int(digits or b"0", 8)


def checksum_holds(header: bytes) -> bool:
    """Whether the block sums to its checksum, as unsigned bytes or, like old Sun tars, signed."""
    blanked = header[:148] + b" " * 8 + header[156:]
    try:
        stored = number(header[148:156])
    except ValueError:
        return False
    # Started at 0, the low half of Adler-32 is the exact sum of up to 256 bytes.
    total = (adler32(blanked[:256], 0) & 0xFFFF) + (adler32(blanked[256:], 0) & 0xFFFF)
    return stored == total or stored == sum(array("b", blanked))


def pax_records(data: bytes) -> dict[bytes, bytes]:
    """The `length keyword=value` lines of a pax header. Raises ValueError if one is malformed."""
    records, start = {}, 0
    while start < len(data):
        space = data.index(b" ", start, start + 20)
        end = start + int(data[start:space])
        keyword, equals, value = data[space + 1 : end - 1].partition(b"=")
        if not (equals and space < end <= len(data) and data[end - 1] == 0x0A):
            raise ValueError("malformed pax record")
        records[keyword] = value
        start = end
    return records


def text(name: bytes) -> str:
    r"""A name as valid Unicode. Bytes that are not UTF-8 stay distinct, spelled like `\xe9`."""
    return name.partition(b"\0")[0].decode("utf-8", "backslashreplace")


def lookalike(start: bytes) -> tuple[str, str] | None:
    """What a file that begins this way seems to be instead of a tar, and what to do about it."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((kind for magic, kind in _LOOKALIKES.items() if start.startswith(magic)), None)
