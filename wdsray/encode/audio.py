"""Audio encoders. WAV keeps every float32 value and FLAC up to 24 bits; the others are lossy."""

from __future__ import annotations

import io
import struct
import zlib

import numpy as np

from wdsray.decode.audio import FLOAT, PCM, ogg_pages
from wdsray.errors import SampleError, require

_LOSSY = {"mp3": ("MP3", "MPEG_LAYER_III"), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}
_BLOCK = 1 << 16  # libvorbis takes stack space in proportion to one write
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
            for start in range(0, len(samples), _BLOCK):
                file.write(samples[start : start + _BLOCK])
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
