"""Audio, recognised by content. PCM and float WAV need no extra; the rest uses soundfile."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, require
from wdsray.media.audio_video import mp3, wav
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.lazy_bytes import Data, as_file
from wdsray.media.audio_video.segments import Segment
from wdsray.media.values import damaged

_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's length for a file that states none
_WARM_UP = 1 << 14  # Frames. After a seek, a lossy decoder takes some to settle.


class Waveform(NamedTuple):
    """float32 samples with full scale at 1, (frames,) or (frames, channels), and their rate."""

    samples: np.ndarray
    rate: int


def header(data: bytes) -> tuple[int, int, int]:
    """Frames, channels and rate, without decoding the samples if they can be told otherwise."""
    if form := wav.layout(data):
        return form.frames, form.channels, form.rate
    with _recording(data) as (file, _, frames):
        frames = sum(map(len, _blocks(file))) if frames is None else frames
        return frames, file.channels, file.samplerate


def decode(data: Data, limits: Limits, segment: Segment | None = None) -> Waveform:
    """A recording, or a segment of it. One that is shorter than its container says is an error."""

    def bounds(rate: int, frames: int, channels: int) -> tuple[int, int]:
        first, stop = segment.bounds(rate, frames) if segment else (0, frames)
        limits.check("unpacked_bytes", 4 * (stop - first) * channels, "the audio's size in bytes")
        return first, stop

    if form := wav.layout(data):
        first, stop = bounds(form.rate, form.frames, form.channels)
        return Waveform(wav.samples(data, form, first, stop), form.rate)
    with _recording(data if segment else data[:]) as (file, lead, frames):
        if frames is None:
            whole = _to_the_end(file, limits)
            first, stop = bounds(file.samplerate, len(whole), file.channels)
            return Waveform(whole[first:stop].copy() if segment else whole, file.samplerate)
        first, stop = bounds(file.samplerate, frames, file.channels)
        early = min(lead + first, 0 if file.subtype.startswith("PCM") else _WARM_UP)
        if not file.seekable():  # as with GSM
            early = lead + first
        if lead + first > early:
            file.seek(lead + first - early)
        samples = file.read(early + stop - first, dtype="float32")[early:]
        if (end := first + len(samples)) < stop:
            raise damaged("audio", f"it is cut short at {end:,} of {frames:,} frames")
        return Waveform(samples, file.samplerate)


def converted(waveform: Waveform, option: Audio, limits: Limits) -> Waveform:
    """Mixed down and resampled, as far as `option` asks."""
    samples, rate = waveform
    if option.mono and samples.ndim > 1:
        samples = samples.mean(axis=tuple(range(1, samples.ndim)))
    if option.rate is None or option.rate == rate:
        return Waveform(samples, rate)
    limits.check("unpacked_bytes", samples.nbytes * option.rate // rate, "the resampled size")
    resampled = require("soxr", "audio", "Resampling").resample(samples, rate, option.rate)
    return Waveform(resampled, option.rate)


def ogg_pages(data: bytes) -> Iterator[slice]:
    """Where each page of an Ogg stream lies, according to its header."""
    at = 0
    while data[at : at + 4] == b"OggS" and at + 27 <= len(data):
        body = at + 27 + data[at + 26]
        page = slice(at, body + sum(data[at + 27 : body]))
        yield page
        at = page.stop


def _to_the_end(file: Any, limits: Limits) -> np.ndarray:
    blocks, size = [], 0
    for block in _blocks(file):
        blocks.append(block)
        size += block.nbytes
        limits.check("unpacked_bytes", size, "the size decoded so far")
    return np.concatenate(blocks)


def _blocks(file: Any) -> Iterator[np.ndarray]:
    """The samples of a file of unknown length. The last block is empty."""
    file.seekable = lambda: False  # soundfile seeks after each read, which fails at such an end
    while len(block := file.read(1 << 16, dtype="float32")):
        yield block
    yield block


@contextmanager
def _recording(data: Data) -> Iterator[tuple[Any, int, int | None]]:
    """The open file, the frames to drop from its start, and how many follow, if that is known."""
    with _sound_file(data) as file:
        if file.subtype.startswith("MPEG") and (stream := mp3.counted(data[:])):
            with _sound_file(stream.data) as whole:
                yield whole, stream.lead, stream.length
        else:
            yield file, 0, None if file.frames == _UNKNOWN_FRAMES else file.frames


@contextmanager
def _sound_file(data: Data) -> Iterator[Any]:
    if len(data) < 12:
        raise damaged("audio", f"it has only {len(data)} bytes")
    # libsndfile takes a cut stream for a shorter recording. Recorders often leave out the flag
    # that marks the last page, so only a page that is cut can tell.
    if isinstance(data, bytes) and data.startswith(b"OggS"):
        end = max((page.stop for page in ogg_pages(data)), default=0)
        if end > len(data) or (end < len(data) and b"OggS".startswith(data[end : end + 4])):
            raise damaged("Ogg audio", "it is cut short inside a page")
    soundfile = require("soundfile", "audio", "Audio other than PCM or float WAV")
    try:
        with as_file(data) as source, soundfile.SoundFile(source) as file:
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
        return wav.encode(pcm if short else samples, int(rate))
    if not samples.size or not np.isfinite(samples).all():
        raise ValueError("the recording is empty or not finite")
    if extension == "flac" and np.abs(samples).max() > 1:
        raise ValueError("values beyond -1 and 1 would be clipped")
    form, subtype = _LOSSY.get(extension, ("FLAC", "PCM_16" if short else "PCM_24"))
    data = _compress(pcm if subtype == "PCM_16" else samples, int(rate), form, subtype)
    return _with_fixed_serial(data) if form == "OGG" else data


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
