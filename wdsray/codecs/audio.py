"""Audio, recognised by content. PCM and float WAV need no extra; the rest uses soundfile."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from wdsray.codecs import mp3
from wdsray.codecs.values import damaged
from wdsray.errors import SampleError, require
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


class Waveform(NamedTuple):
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


def decode(data: bytes, limits: Limits) -> Waveform:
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
            return Waveform(np.concatenate(blocks), file.samplerate)
        limits.check("unpacked_bytes", 4 * frames * file.channels, "the audio's size in bytes")
        samples = file.read(lead + frames, dtype="float32")[lead:]
        if len(samples) < frames:
            raise damaged("audio", f"it is cut short at {len(samples):,} of {frames:,} frames")
        return Waveform(samples, file.samplerate)


def _decode_wav(wav: _Wav, limits: Limits) -> Waveform:
    dtype, full_scale = _ENCODINGS[wav.encoding]
    width, body = wav.encoding[1], np.frombuffer(wav.body, np.uint8)
    limits.check("unpacked_bytes", 4 * len(body) // width, "the audio's size in bytes")
    if width == 3:
        body = np.pad(body.reshape(-1, 3), ((0, 0), (1, 0))).ravel()
    samples = body.view(dtype).astype(np.float32)
    if width == 1:
        samples -= full_scale
    samples *= 1 / full_scale
    return Waveform(samples if wav.channels == 1 else samples.reshape(-1, wav.channels), wav.rate)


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
    soundfile = require("soundfile", "audio", "Waveform other than PCM or float WAV")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise damaged("audio", error.error_string) from error


# Encoding. WAV keeps every float32 value and FLAC up to 24 bits; the others are lossy.

_LOSSY = {"mp3": ("MP3", "MPEG_LAYER_III"), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}
_WRITE_FRAMES = 1 << 16  # libvorbis takes stack space in proportion to one write
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def encode_audio(extension: str, samples: np.ndarray, rate: int | None) -> bytes:
    """Float or int16 samples, (frames,) or (frames, channels). ValueError if they cannot fit."""
    if rate is None or not 0 < rate < 2**31 or rate != int(rate):
        raise SampleError(
            f"audio needs a sample rate, not {rate!r}",
            "give the sample a whole number of Hz in a field named '<field>.rate'",
        )
    if samples.dtype == np.int16:
        samples = samples / np.float32(2**15)
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.dtype.kind != "f" or samples.ndim != 2 or not 0 < samples.shape[1] <= 255:
        raise ValueError(
            f"audio is float or int16, (frames,) or (frames, channels), "
            f"not {samples.dtype} {samples.shape}"
        )
    samples = samples.astype("<f4")
    pcm = np.nan_to_num(samples.clip(-1, 1 - 2**-15) * 2**15).astype("<i2")
    short = np.array_equal(pcm / np.float32(2**15), samples)
    if extension == "wav":
        return _wav(pcm if short else samples, int(rate))
    if not samples.size or not np.isfinite(samples).all():
        raise ValueError("the recording is empty or not finite")
    if extension == "flac" and np.abs(samples).max() > 1:
        raise ValueError("values beyond -1 and 1 would be clipped")
    form, subtype = _LOSSY.get(extension, ("FLAC", "PCM_16" if short else "PCM_24"))
    data = _compress(pcm if subtype == "PCM_16" else samples, int(rate), form, subtype)
    return _with_fixed_serial(data) if form == "OGG" else data


def _wav(samples: np.ndarray, rate: int) -> bytes:
    channels, width = samples.shape[1], samples.itemsize
    code, frame = FLOAT if samples.dtype.kind == "f" else PCM, channels * width
    if max(36 + samples.nbytes, rate * frame) >= 2**32:
        raise ValueError("a WAV file holds at most 4 GiB")
    form = struct.pack(
        "<4sIHHIIHH", b"fmt ", 16, code, channels, rate, rate * frame, frame, 8 * width
    )
    start = struct.pack("<4sI4s", b"RIFF", 36 + samples.nbytes, b"WAVE")
    return start + form + struct.pack("<4sI", b"data", samples.nbytes) + samples.tobytes()


def _compress(samples: np.ndarray, rate: int, form: str, subtype: str) -> bytes:
    soundfile, out = require("soundfile", "audio", f"Writing {form}"), io.BytesIO()
    try:
        with soundfile.SoundFile(out, "w", rate, samples.shape[1], subtype, format=form) as file:
            for start in range(0, len(samples), _WRITE_FRAMES):
                file.write(samples[start : start + _WRITE_FRAMES])
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from error
    return out.getvalue()


def _with_fixed_serial(data: bytes) -> bytes:
    """Replace the stream's serial number, which libsndfile draws at random."""
    pages = [bytearray(data[where]) for where in ogg_pages(data)]
    for page in pages:
        page[14:18] = page[22:26] = bytes(4)
        # Ogg's checksum is zlib's with the bits in the other order and no inversions.
        checksum = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
        page[22:26] = checksum.to_bytes(4, "big").translate(_MIRRORED)
    return b"".join(pages)
