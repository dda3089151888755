"""Audio through PyAV: AAC, WebM and the like, and a video's own sound.

It is always decoded from the start. AAC makes some of its bands from a running random generator, so
a decoder that starts later gives other samples.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media.audio_video import demuxing
from wdsray.media.audio_video.lazy_bytes import Data
from wdsray.media.audio_video.recording import Blocks, Recording, shaped
from wdsray.media.audio_video.segments import Segment
from wdsray.media.values import damaged

_SIGNATURES = (
    rb"....(ftyp|moov|mdat|wide|free|skip|styp)",  # MP4 and MOV
    rb"\x1aE\xdf\xa3",  # Matroska and WebM
    rb"RIFF....AVI ",
    rb"0&\xb2u\x8ef",  # ASF
    rb"FLV\x01",
    rb"\0\0\x01\xba",  # MPEG program stream
    rb"(G.{187}){3}|(....G.{187}){3}",  # MPEG transport stream
    rb"\xff[\xf0\xf1\xf8\xf9]",  # AAC
    rb"\x0bw",  # AC-3
    rb"#!AMR",
)
_SIGNATURE = re.compile(b"|".join(_SIGNATURES), re.DOTALL)
_JITTER = 0.1  # Seconds. A frame that comes later than this follows a pause.


def recognises(head: bytes) -> bool:
    """Whether a file that begins so is in one of the formats that libsndfile lacks."""
    return bool(_SIGNATURE.match(head))


@contextmanager
def recording(data: Data) -> Iterator[Recording]:
    """The sound's frames, end to end."""
    with _decoding(data) as (_, head, frames):

        def blocks(first: int, stop: int | None) -> Blocks:
            at = 0
            for frame in frames:
                if at + frame.samples >= first:
                    yield at, _samples(frame)
                at += frame.samples
            yield at, shaped(0, head.layout.nb_channels)

        yield Recording(head.rate, head.layout.nb_channels, None, True, blocks)


def during(data: Data, origin: float, stretch: Segment, limits: Limits) -> tuple[np.ndarray, int]:
    """The samples and their rate, with silence wherever the track has none.

    Args:
        origin: The time on the container's clock from which `stretch` counts.
    """
    with _decoding(data) as (track, head, frames):
        rate, channels = head.rate, head.layout.nb_channels
        first, stop = stretch.wanted(rate)
        assert stop is not None
        limits.check("unpacked_bytes", 4 * (stop - first) * channels, "the sound's size in bytes")
        out = shaped(stop - first, channels)
        for at, frame in _placed(track, frames, origin):
            if at >= stop:
                break
            low, high = max(first, at), min(stop, at + frame.samples)
            if low < high:
                out[low - first : high - first] = _samples(frame)[low - at : high - at]
        return out, rate


def _placed(track: Any, frames: Iterator[Any], origin: float) -> Iterator[tuple[int, Any]]:
    """Each frame with its place in samples from `origin`. Stamps are too coarse to place all."""
    at = 0
    for number, frame in enumerate(frames):
        if frame.pts is not None:
            gap = frame.pts * float(track.time_base) - origin - at / frame.rate
            if number and demuxing.clock_restarts(track, gap + _JITTER):
                origin += gap
            elif not number or gap > _JITTER:
                at += round(gap * frame.rate)
        yield at, frame
        at += frame.samples


@contextmanager
def _decoding(data: Data) -> Iterator[tuple[Any, Any, Iterator[Any]]]:
    """The track, its first frame and all its frames. Only a frame tells the true rate."""
    with demuxing.opened(data, "audio") as container:
        track = demuxing.audio_track(container)
        packets = chain(demuxing.packets(track), [None])
        frames = chain.from_iterable(map(track.codec_context.decode, packets))
        if (head := next(frames, None)) is None or head.rate <= 0:
            raise damaged("audio", "no frame decodes")

        def alike() -> Iterator[Any]:
            form = head.rate, head.layout.nb_channels
            for frame in chain([head], frames):
                if (frame.rate, frame.layout.nb_channels) != form:
                    raise damaged("audio", "its rate or channels change partway")
                yield frame

        yield track, head, alike()


def _samples(frame: Any) -> np.ndarray:
    """float32 with full scale at 1: (frames,) or (frames, channels)."""
    stored = frame.to_ndarray()
    values = (stored.T if frame.format.is_planar else stored).astype(np.float32, order="C")
    if stored.dtype.kind != "f":
        values *= 2.0 ** (1 - 8 * stored.itemsize)
        values -= stored.dtype.kind == "u"
    channels = frame.layout.nb_channels
    return values.reshape(-1) if channels == 1 else values.reshape(-1, channels)
