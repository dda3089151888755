"""Audio, recognised by content.

PCM and float WAV need no extra. libsndfile reads FLAC, MP3, Vorbis, Opus and other plain files, and
PyAV the rest. A segment is the same part of a decode from the start.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import require
from wdsray.media.audio_video import mp3, ogg, sound_track, wav
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.lazy_bytes import Data, as_file
from wdsray.media.audio_video.recording import Blocks, Recording
from wdsray.media.audio_video.segments import Segment
from wdsray.media.values import damaged

_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's length for a file that states none
_PLAIN = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b".snd", b"caff", b"NIST", b"OggS")
# In these a frame does not depend on those before it, so a seek is exact.
_STATELESS = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "ALAC")
# These forget their past within a second or two. Decoding begins this many seconds early.
_FORGETFUL, _WARM_UP = ("MPEG", "VORBIS", "OPUS"), 5
_OGG_PAGE = 255 * 4096  # The most frames in a page of Vorbis.


class Waveform(NamedTuple):
    """float32 samples with full scale at 1, (frames,) or (frames, channels), and their rate."""

    samples: np.ndarray
    rate: int


def header(data: Data) -> tuple[int, int, int]:
    """Frames, channels and rate, without decoding the samples if they can be told otherwise."""
    if form := wav.layout(data):
        return form.frames, form.channels, form.rate
    with _recording(data) as recording:
        return recording.length(), recording.channels, recording.rate


def decode(data: Data, limits: Limits, segment: Segment) -> Waveform:
    """A segment of a recording. One that is shorter than its container says is an error."""
    if form := wav.layout(data):
        first, stop = segment.bounds(form.rate, form.frames)
        size = 4 * (stop - first) * form.channels
        limits.check("unpacked_bytes", size, "the audio's size in bytes")
        return Waveform(wav.samples(data, form, first, stop), form.rate)
    with _recording(data[:] if segment == Segment() else data) as recording:
        return Waveform(recording.take(segment, limits), recording.rate)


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


def _recording(data: Data) -> AbstractContextManager[Recording]:
    if len(data) < 12:
        raise damaged("audio", f"it has only {len(data)} bytes")
    start = mp3.tags_end(data)
    head = data[start : start + 1024]
    if head.startswith(b"OggS"):
        links = ogg.links(data[start:])
        return _ogg_link(links[0]) if len(links) == 1 else nullcontext(_chain(links))
    return sound_track.recording(data) if sound_track.recognises(head) else _plain(data)


def _ogg_link(data: bytes) -> AbstractContextManager[Recording]:
    return _plain(data) if ogg.is_vorbis_or_opus(data) else sound_track.recording(data)


def _chain(links: list[bytes]) -> Recording:
    """Ogg files, end to end. Only one is open at a time."""
    forms, ends = set(), [0]
    for link in links:
        with _ogg_link(link) as one:
            forms.add((one.rate, one.channels))
            ends.append(ends[-1] + one.length())
    if len(forms) > 1:
        raise damaged("Ogg audio", "its rate or channels change partway")

    def blocks(first: int, stop: int | None) -> Blocks:
        for link, (start, end) in zip(links, pairwise(ends), strict=True):
            if end >= first:
                with _ogg_link(link) as one:
                    for at, block in one.blocks(max(first - start, 0), None):
                        yield start + at, block
                if at + len(block) != end - start:
                    raise damaged("Ogg audio", "a part of it is not as long as it says")

    return Recording(*forms.pop(), ends[-1], True, blocks)


@contextmanager
def _plain(data: Data) -> Iterator[Recording]:
    """What libsndfile reads. A file that it does not know may be MP3 after other bytes."""
    soundfile = require("soundfile", "audio", "Audio other than PCM or float WAV")
    try:
        with ExitStack() as stack:

            def opened(content: Data) -> Any:
                source = stack.enter_context(as_file(content))
                return stack.enter_context(soundfile.SoundFile(source))

            try:
                file = opened(data)
            except soundfile.LibsndfileError:
                if data[:4] in _PLAIN or not mp3.has_frames(data[:]):
                    raise
                file = None
            lead, frames = 0, None
            if file is None or file.subtype.startswith("MPEG"):
                stream = mp3.counted(data[:])
                if file is None or stream.length is not None:
                    file, lead, frames = opened(stream.data), stream.lead, stream.length
            if frames is None and file.frames != _UNKNOWN_FRAMES:
                frames = file.frames
            lossy = file.subtype.startswith(_FORGETFUL)
            blocks = partial(_blocks, file, len(data), lead)
            yield Recording(file.samplerate, file.channels, frames, lossy, blocks)
    except soundfile.LibsndfileError as error:
        raise damaged("audio", error.error_string) from error


def _blocks(file: Any, size: int, lead: int, first: int, stop: int | None) -> Blocks:
    """`size` is the file's in bytes, and its first `lead` frames are no part of the recording."""
    if at := _place_to_seek(file, lead + first):
        file.seek(at)
    at -= lead
    file.seekable = lambda: False  # Or soundfile seeks after each read, which upsets a decoder.
    # Most recordings come in one block, but none takes far more memory than the file.
    most = max(min(16 * size, 1 << 28), 1 << 18) // file.channels
    while True:
        until = first if at < first else at + (1 << 16) if stop is None else stop
        count = min(until - at, 1 << 16 if at < first else most)
        block = file.read(count, dtype="float32")
        yield at, block
        if not len(block):
            return
        at += len(block)


def _place_to_seek(file: Any, frame: int) -> int:
    """The latest frame from which decoding gives the right samples at `frame`."""
    if not file.seekable() or file.frames == _UNKNOWN_FRAMES:
        return 0
    if file.subtype.startswith(_STATELESS):
        return frame if frame < file.frames else max(file.frames - 1, 0)
    if not file.subtype.startswith(_FORGETFUL):
        return 0
    if file.subtype == "VORBIS":  # libsndfile misses a place in the last page.
        frame = min(frame, file.frames - _OGG_PAGE)
    return max(frame - _WARM_UP * int(file.samplerate), 0)
