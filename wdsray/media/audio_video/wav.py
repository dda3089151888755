"""PCM and float WAV, which need no extra, and whose segments are plain byte ranges."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from wdsray.media.audio_video.lazy_bytes import Data
from wdsray.media.values import damaged

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# (format, bytes per value): the stored dtype, with 24 bits widened to 32, and its full scale.
_ENCODINGS = {
    (_PCM, 1): ("u1", 2**7),
    (_PCM, 2): ("<i2", 2**15),
    (_PCM, 3): ("<i4", 2**31),
    (_PCM, 4): ("<i4", 2**31),
    (_FLOAT, 4): ("<f4", 1),
    (_FLOAT, 8): ("<f8", 1),
}


class Layout(NamedTuple):
    """How the samples are stored, and the byte at which they begin."""

    encoding: tuple[int, int]
    channels: int
    rate: int
    frames: int
    start: int

    def span(self, first: int, stop: int) -> slice:
        """The bytes of these frames."""
        frame = self.channels * self.encoding[1]
        return slice(self.start + first * frame, self.start + stop * frame)


def layout(data: Data) -> Layout | None:
    """That of a PCM or float WAV file; None for other audio. Any WAV must be whole."""
    if data[:4] not in (b"RIFF", b"RF64") or data[8:12] != b"WAVE":
        return None
    chunks: dict[bytes, slice] = {}
    at = 12
    while b"data" not in chunks or b"fmt " not in chunks:
        if at + 8 > len(data):
            raise damaged("WAV audio", "it ends before its samples begin")
        name, size = struct.unpack("<4sI", data[at : at + 8])
        at += 8
        if name == b"data" and b"ds64" in chunks:
            sizes = data[chunks[b"ds64"]]
            size = _true_size(_number(sizes[8:16]), _number(sizes[:8]), at, len(data))
        elif name == b"data":
            size = _true_size(size, _number(data[4:8]), at, len(data))
        if at + size > len(data):
            raise damaged("WAV audio", f"it is cut short at {len(data):,} of {at + size:,} bytes")
        chunks[name] = slice(at, at + size)
        at += size + size % 2
    form, body = data[chunks[b"fmt "]].ljust(26, b"\0"), chunks[b"data"]
    code, channels, rate, _, frame, bits, subformat = struct.unpack_from("<HHIIHH8xH", form)
    if not channels or not rate:
        raise damaged("WAV audio", f"it claims {channels} channels at {rate} Hz")
    encoding = (subformat if code == _EXTENSIBLE else code, -(-bits // 8))
    if encoding not in _ENCODINGS or frame != channels * encoding[1]:
        return None
    return Layout(encoding, channels, rate, (body.stop - body.start) // frame, body.start)


def samples(data: Data, form: Layout, first: int, stop: int) -> np.ndarray:
    """These frames as float32: (frames,) or (frames, channels)."""
    (dtype, full_scale), width = _ENCODINGS[form.encoding], form.encoding[1]
    whole = memoryview(data) if isinstance(data, bytes) else data
    body = np.frombuffer(whole[form.span(first, stop)], np.uint8)
    if width == 3:
        body = np.pad(body.reshape(-1, 3), ((0, 0), (1, 0))).ravel()
    values = body.view(dtype).astype(np.float32)
    if width == 1:
        values -= full_scale
    values *= 1 / full_scale
    return values if form.channels == 1 else values.reshape(-1, form.channels)


def encode(values: np.ndarray, rate: int) -> bytes:
    """Little-endian int16 or float32 (frames, channels)."""
    channels, width = values.shape[1], values.itemsize
    code, frame = _FLOAT if values.dtype.kind == "f" else _PCM, channels * width
    if max(36 + values.nbytes, rate * frame) >= 2**32:
        raise ValueError("a WAV file holds at most 4 GiB")
    form = struct.pack(
        "<4sIHHIIHH", b"fmt ", 16, code, channels, rate, rate * frame, frame, 8 * width
    )
    start = struct.pack("<4sI4s", b"RIFF", 36 + values.nbytes, b"WAVE")
    return start + form + struct.pack("<4sI", b"data", values.nbytes) + values.tobytes()


def _true_size(size: int, file_size: int, at: int, length: int) -> int:
    """The bytes of the samples that begin `at`, given the two sizes that a header states."""
    stated_end, rest = file_size + 8, length - at
    if size == 0:  # Truly empty if the file's own size is filled in and covers what follows.
        return 0 if stated_end == length else rest
    if size <= rest:
        return size
    # A program that writes to a pipe cannot fill in the size, and leaves nearly 2 or 4 GiB.
    if 0x7FFF0000 <= size <= 0x80000000 or 0xFFFF0000 <= size <= 0xFFFFFFFF or size == 2**64 - 1:
        return rest
    # A file that was cut has two sizes that agree. Others count the header in, in one or both.
    is_whole = stated_end == length or (file_size == length and at + size != stated_end)
    return rest if is_whole or (size == length and at + size != stated_end) else size


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
