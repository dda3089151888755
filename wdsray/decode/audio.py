"""Audio, recognised by content. PCM and float WAV need no extra; the rest uses soundfile."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from wdsray.decode import mp3
from wdsray.decode.values import damaged
from wdsray.errors import require
from wdsray.limits import Limits

PCM, FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# (format, bytes per value): the stored dtype, with 24 bits widened to 32, and its full scale.
_ENCODINGS = {
    (PCM, 1): ("u1", 2**7),
    (PCM, 2): ("<i2", 2**15),
    (PCM, 3): ("<i4", 2**31),
    (PCM, 4): ("<i4", 2**31),
    (FLOAT, 4): ("<f4", 1),
    (FLOAT, 8): ("<f8", 1),
}
# A program that writes to a pipe cannot go back to fill in the size, and leaves one of these.
_UNKNOWN_SIZES = (0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000)
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's word for the same, as in a FLAC


class Audio(NamedTuple):
    """float32 samples with full scale at 1, (frames,) or (frames, channels), and their rate."""

    samples: np.ndarray
    rate: int


class _Wav(NamedTuple):
    encoding: tuple[int, int]
    channels: int
    rate: int
    body: memoryview


def header(data: bytes) -> tuple[int, int, int]:
    """Frames, channels and rate, without decoding the samples if they can be told otherwise."""
    if wav := _plain_wav(data):
        return len(wav.body) // (wav.channels * wav.encoding[1]), wav.channels, wav.rate
    with _recording(data) as (file, _, frames):
        frames = sum(map(len, _blocks(file))) if frames is None else frames
        return frames, file.channels, file.samplerate


def decode(data: bytes, limits: Limits) -> Audio:
    """The whole recording. One that is shorter than its container says is an error."""
    if wav := _plain_wav(data):
        return _decode_wav(wav, limits)
    with _recording(data) as (file, lead, frames):
        if frames is None:
            blocks, size = [], 0
            for block in _blocks(file):
                blocks.append(block)
                size += block.nbytes
                limits.check("unpacked_bytes", size, "the size decoded so far")
            return Audio(np.concatenate(blocks), file.samplerate)
        limits.check("unpacked_bytes", 4 * frames * file.channels, "the audio's size in bytes")
        samples = file.read(lead + frames, dtype="float32")[lead:]
        if len(samples) < frames:
            raise damaged("audio", f"it is cut short at {len(samples):,} of {frames:,} frames")
        return Audio(samples, file.samplerate)


def _decode_wav(wav: _Wav, limits: Limits) -> Audio:
    dtype, full_scale = _ENCODINGS[wav.encoding]
    width, body = wav.encoding[1], np.frombuffer(wav.body, np.uint8)
    limits.check("unpacked_bytes", 4 * len(body) // width, "the audio's size in bytes")
    if width == 3:
        body = np.pad(body.reshape(-1, 3), ((0, 0), (1, 0))).ravel()
    samples = body.view(dtype).astype(np.float32)
    if width == 1:
        samples -= full_scale
    samples *= 1 / full_scale
    return Audio(samples if wav.channels == 1 else samples.reshape(-1, wav.channels), wav.rate)


def _plain_wav(data: bytes) -> _Wav | None:
    """The parts of a PCM or float WAV file; None for other audio. Any WAV must be whole."""
    if data[:4] not in (b"RIFF", b"RF64") or data[8:12] != b"WAVE":
        return None
    chunks: dict[bytes, memoryview] = {}
    at = 12
    while b"data" not in chunks or b"fmt " not in chunks:
        if at + 8 > len(data):
            raise damaged("WAV audio", "it ends before its samples begin")
        name, size = struct.unpack_from("<4sI", data, at)
        at += 8
        if name == b"data" and b"ds64" in chunks:
            size = int.from_bytes(chunks[b"ds64"][8:16], "little")
        elif name == b"data" and _unsized(size, at, data):
            size = len(data) - at
        if at + size > len(data):
            raise damaged("WAV audio", f"it is cut short at {len(data):,} of {at + size:,} bytes")
        chunks[name] = memoryview(data)[at : at + size]
        at += size + size % 2
    form, body = bytes(chunks[b"fmt "]).ljust(26, b"\0"), chunks[b"data"]
    code, channels, rate, _, frame, bits, subformat = struct.unpack_from("<HHIIHH8xH", form)
    if not channels or not rate:
        raise damaged("WAV audio", f"it claims {channels} channels at {rate} Hz")
    encoding = (subformat if code == _EXTENSIBLE else code, -(-bits // 8))
    if encoding not in _ENCODINGS or frame != channels * encoding[1]:
        return None
    return _Wav(encoding, channels, rate, body[: len(body) - len(body) % frame])


def _unsized(size: int, at: int, data: bytes) -> bool:
    if size == 0:  # truly empty if the file's own size is filled in and covers what follows
        return int.from_bytes(data[4:8], "little") + 8 != len(data)
    return size in _UNKNOWN_SIZES and at + size > len(data)


def ogg_pages(data: bytes) -> Iterator[slice]:
    """Where each page of an Ogg stream lies, according to its header."""
    at = 0
    while data[at : at + 4] == b"OggS" and at + 27 <= len(data):
        body = at + 27 + data[at + 26]
        page = slice(at, body + sum(data[at + 27 : body]))
        yield page
        at = page.stop


def _blocks(file: Any) -> Iterator[np.ndarray]:
    """The samples of a file of unknown length. The last block is empty."""
    file.seekable = lambda: False  # soundfile seeks after each read, which fails at such an end
    while len(block := file.read(1 << 16, dtype="float32")):
        yield block
    yield block


@contextmanager
def _recording(data: bytes) -> Iterator[tuple[Any, int, int | None]]:
    """The open file, the frames to drop from its start, and how many follow, if that is known."""
    with _sound_file(data) as file:
        if file.subtype.startswith("MPEG") and (stream := mp3.counted(data)):
            with _sound_file(stream.data) as whole:
                yield whole, stream.lead, stream.length
        else:
            yield file, 0, None if file.frames == _UNKNOWN_FRAMES else file.frames


@contextmanager
def _sound_file(data: bytes) -> Iterator[Any]:
    if len(data) < 12:
        raise damaged("audio", f"it has only {len(data)} bytes")
    if data.startswith(b"OggS"):  # libsndfile takes a cut stream for a shorter recording
        last = list(ogg_pages(data))[-1:]
        if not last or last[0].stop > len(data) or not data[last[0].start + 5] & 4:
            raise damaged("Ogg audio", "it is cut short before its last page")
    soundfile = require("soundfile", "audio", "Audio other than PCM or float WAV")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise damaged("audio", error.error_string) from error
