"""Counts the frames of MPEG audio.

libsndfile does the decoding. But where a file states no length, it estimates one and silently stops
there, which loses the end of a file whose bit rate varies, or of two that were joined.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from wdsray.media.audio_video.lazy_bytes import Data
from wdsray.media.notices import notice
from wdsray.media.values import damaged

_START = re.compile(rb"\xff[\xe2-\xff]|ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
_RATES = (44100, 48000, 32000)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the bits for MPEG-1, 2 and 2.5
# kbit/s, by whether it is MPEG-1, and by layer.
_LOW = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BITRATES = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW,
    (False, 3): _LOW,
}


class Counted(NamedTuple):
    """A stream whose first `lead` samples are to be dropped, and the `length` of the rest.

    The length is None if the stream states it.
    """

    data: bytes
    lead: int
    length: int | None


class _Header(NamedTuple):
    size: int
    samples: int
    tag_at: int  # Where a Xing or Info header would be.
    kind: tuple[int, int, bool]  # Layer, rate, and whether it is mono.


def tags_end(data: Data) -> int:
    """Where a file goes on after the ID3 tags at its start, which any format may have."""
    at = 0
    while (head := data[at : at + 10]).startswith(b"ID3") and _START.match(head):
        at += _tag_size(head)
    return at


def has_frames(data: bytes) -> bool:
    """Whether most of it, tags and padding aside, is MPEG audio."""
    size = sum(header.size for _, header in _frames(data))
    return 2 * size > len(data[tags_end(data) :].strip(b"\0"))


def counted(data: bytes) -> Counted:
    """The stream from its first frame, in a form that libsndfile reads to its end."""
    found = list(_frames(data))
    is_cut = bool(found) and found[-1][0] + found[-1][1].size > len(data)
    if is_cut:
        del found[-1]
    if not found:
        raise damaged("MP3 audio", "it has no frames of a standard bit rate")
    if len({header.kind for _, header in found}) > 1:
        raise damaged("MP3 audio", "its layer, rate or channels change partway")
    frames, first = [data[at : at + header.size] for at, header in found], found[0][1]
    head, tag = frames[0], frames[0][first.tag_at :][:12]
    if tag[:4] in (b"Xing", b"Info"):
        del frames[0]
        # Files that were joined end to end keep the first one's count.
        if int.from_bytes(tag[4:8]) & 1 and int.from_bytes(tag[8:]) >= len(frames):
            if is_cut and int.from_bytes(tag[8:]) > len(frames):
                raise damaged("MP3 audio", "it is cut short inside a frame")
            return Counted(data[found[0][0] :], 0, None)
    if is_cut:
        notice(
            "An MP3 file that states no length ends inside a frame, and is read up to there. "
            "Recordings of streams do that, but so do files that were cut short"
        )
    # Reading stops at the file's size over its first frame's, so begin with the smallest there is.
    silent = bytes([0xFF, head[1] | 1, 0x10 | head[2] & 0x0C, head[3]])
    smallest = _header(silent)
    assert smallest is not None
    stream = b"".join([silent.ljust(smallest.size, b"\0"), *frames])
    return Counted(stream, first.samples, first.samples * len(frames))


def _frames(data: bytes) -> Iterator[tuple[int, _Header]]:
    """Each frame's place and header. Tags and other bytes between frames are passed over."""
    at = 0
    while match := _START.search(data, at):
        at = match.start()
        if match[0].startswith(b"ID3"):
            at += _tag_size(match[0])
        elif not _begins_run(data, at):
            at += 1
        else:
            while header := _header(data[at : at + 4]):
                yield at, header
                at += header.size


def _tag_size(head: bytes) -> int:
    return 10 + sum(byte << 7 * n for n, byte in enumerate(head[:5:-1]))


def _begins_run(data: bytes, at: int) -> bool:
    """Any bytes may look like one header, so ask for three alike, or for the stream's end."""
    kinds: set[tuple[int, int, bool]] = set()
    for _ in range(3):
        if not (header := _header(data[at : at + 4])):
            return len(kinds) == 1 and (at == len(data) or data[at : at + 3] == b"TAG")
        kinds.add(header.kind)
        at += header.size
    return len(kinds) == 1


@lru_cache(1024)
def _header(head: bytes) -> _Header | None:
    bits = int.from_bytes(head)
    version, layer = bits >> 19 & 3, 4 - (bits >> 17 & 3)
    bitrate, rate, padding, mono = bits >> 12 & 15, bits >> 10 & 3, bits >> 9 & 1, bits & 192 == 192
    if bits >> 21 != 0x7FF or version == 1 or layer == 4 or bitrate in (0, 15) or rate == 3:
        return None
    mpeg1, rate = version == 3, _RATES[rate] // _RATE_DIVISORS[version]
    samples = 384 if layer == 1 else 1152 if mpeg1 or layer == 2 else 576
    slot = 4 if layer == 1 else 1
    slots = samples * 125 * _BITRATES[mpeg1, layer][bitrate - 1] // (rate * slot) + padding
    side = (17 if mono else 32) if mpeg1 else (9 if mono else 17)
    return _Header(slots * slot, samples, 4 + side, (layer, rate, mono))
