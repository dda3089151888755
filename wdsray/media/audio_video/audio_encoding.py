"""Writes audio. WAV keeps every float32 value and FLAC up to 24 bits; the others are lossy."""

from __future__ import annotations

import io

import numpy as np

from wdsray.errors import SampleError, require
from wdsray.media.audio_video import ogg, wav

_LOSSY = {"mp3": ("MP3", "MPEG_LAYER_III"), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}
WRITTEN = ("wav", "flac", *_LOSSY)
_WRITE_FRAMES = 1 << 16  # libvorbis takes stack space in proportion to one write


def encode_audio(extension: str, samples: np.ndarray, rate: int | None) -> bytes:
    """Float or int16 samples, (frames,) or (frames, channels). ValueError if they cannot fit."""
    if extension not in WRITTEN:
        raise ValueError("audio is written only as wav, flac, mp3, ogg or opus")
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
    return ogg.with_fixed_serial(data) if form == "OGG" else data


def _compress(samples: np.ndarray, rate: int, form: str, subtype: str) -> bytes:
    soundfile, out = require("soundfile", "audio", f"Writing {form}"), io.BytesIO()
    try:
        with soundfile.SoundFile(out, "w", rate, samples.shape[1], subtype, format=form) as file:
            for start in range(0, len(samples), _WRITE_FRAMES):
                file.write(samples[start : start + _WRITE_FRAMES])
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from error
    return out.getvalue()
