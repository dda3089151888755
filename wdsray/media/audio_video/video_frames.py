"""Two ways to a video's frames, which give the same frames at the same times.

`FromStart` decodes from the start, and so is right for any file. `BySeeking` takes the times from
the packets and decodes from the keyframe before each wanted frame. It checks what that assumes, and
raises `Untidy` where a check fails. `read` tries it first.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media.audio_video import demuxing
from wdsray.media.audio_video.lazy_bytes import Data
from wdsray.media.audio_video.timeline import CONTEXT, Timeline
from wdsray.media.values import damaged

T = TypeVar("T")

_INDEXED = ("mov", "matroska")
_TIMED = (*_INDEXED, "mpegts", "flv")  # Their packets say when each frame is shown.
# Whether a packet gives exactly one frame. VP8 has hidden frames, and MPEG-4 has empty ones.
_IS_ONE_FRAME: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("h264", "hevc", "av1", "vp9", "mpeg2video", "ffv1"), lambda packet: True),
    "vp8": lambda packet: bool(memoryview(packet)[0] & 0x10),
    "mpeg4": lambda packet: packet.size > 8,
}
# In these, a frame that says that no other refers to it can be left out. Not so in HEVC.
_SKIPPING = ("h264", "mpeg2video", "mpeg4")
_MOST_REORDERED = 16  # Frames.


class Untidy(Exception):
    """Seeking cannot be shown to give what a decode from the start gives."""


class FromStart:
    """Decodes once to learn the times up to `stop` seconds, and again for the wanted frames."""

    def __init__(self, data: Data, limits: Limits, stop: float) -> None:
        self._data, self._limits = data, limits
        with _track(data, limits) as track:
            self.size = track.width, track.height
            self.timeline = self._timeline(track, stop)

    def frames(self, numbers: Collection[int]) -> Iterator[tuple[int, Any]]:
        """These frames, each with its number."""
        last = max(numbers)
        with _track(self._data, self._limits) as track:
            for number, frame in enumerate(self._decoded(track)):
                if number in numbers:
                    if frame.is_corrupt:
                        raise damaged("video", f"frame {number:,} is corrupt")
                    yield number, frame
                if number == last:
                    return

    def _timeline(self, track: Any, stop: float) -> Timeline:
        tick, step = float(track.time_base), _usual_step(track)
        stamps: list[float] = []
        shift, duration, beyond = 0.0, None, 0
        for frame in self._decoded(track):
            expected = stamps[-1] + step if stamps else (track.start_time or 0) * tick
            stamp = expected if frame.pts is None else frame.pts * tick + shift
            if stamps and demuxing.clock_restarts(track, stamp - stamps[-1]):
                shift, stamp = shift + expected - stamp, expected
            if not stamps or stamp >= max(stamps[-_MOST_REORDERED:]):
                duration = frame.duration * tick
            stamps.append(stamp)
            beyond += stamp - stamps[0] > stop + CONTEXT
            if beyond > _MOST_REORDERED:
                duration = math.inf
                break
        if not stamps:
            raise damaged("video", "no frame decodes")
        # Some containers stamp frames in the order of decoding. They still come out as shown.
        origin = min(stamps)
        return _timeline(np.sort(stamps) - origin, origin, duration, step)

    @staticmethod
    def _decoded(track: Any) -> Iterator[Any]:
        from av import FFmpegError

        has_keyframe = False
        for packet in demuxing.packets(track):
            has_keyframe |= packet.is_keyframe
            try:
                yield from track.codec_context.decode(packet)
            except FFmpegError:  # A file that was cut out of a stream begins with orphans.
                if has_keyframe:
                    raise
        yield from track.codec_context.decode(None)


class BySeeking:
    """Reads the packets around `start` to `stop` seconds, and decodes as few as it can."""

    def __init__(self, track: Any, start: float, stop: float) -> None:
        self._codec, self.size = track.codec_context, (track.width, track.height)
        codec = self._codec.codec
        is_one_frame = _IS_ONE_FRAME.get(codec.canonical_name)
        _require(demuxing.format_of(track) in _TIMED and (is_one_frame or codec.intra_only))
        self._packets, origin, to_the_end = self._read(track, start, stop)
        _require(is_one_frame is None or all(map(is_one_frame, self._packets)))

        stamps = [packet.pts for packet in self._packets]
        self._is_reordered = stamps != sorted(stamps)
        shown = (place for place, packet in enumerate(self._packets) if not packet.is_discard)
        places = [place for place in shown if stamps[place] >= stamps[0]]
        self._places = sorted(places, key=stamps.__getitem__)  # Of each frame's packet.
        _require(places and len({stamps[place] for place in places}) == len(places))
        tick = float(track.time_base)
        times = np.array([stamps[place] - origin for place in self._places]) * tick
        if demuxing.format_of(track) not in _INDEXED:
            gaps = np.diff([packet.dts or 0 for packet in self._packets]) * tick
            extremes = gaps.min(initial=0), gaps.max(initial=0)
            _require(not any(demuxing.clock_restarts(track, gap) for gap in extremes))
        duration = (self._packets[self._places[-1]].duration or 0) * tick
        duration = duration if to_the_end else math.inf
        self.timeline = _timeline(times, origin * tick, duration, _usual_step(track))

    def _read(self, track: Any, start: float, stop: float) -> tuple[list[Any], int, bool]:
        """Packets from a keyframe on, the first frame's stamp, and whether they reach the end."""
        source = demuxing.packets(track)
        packets, origin = _opening(source)
        if start > CONTEXT and demuxing.format_of(track) in _INDEXED:
            packets, source = _seek(track, origin, origin + (start - CONTEXT) / track.time_base)
        late = origin + (stop + CONTEXT) / track.time_base
        for packet in source:
            _require(packet.pts is not None)
            packets.append(packet)
            if packet.dts is not None and packet.dts > late:
                return packets, origin, False
        return packets, origin, True

    def frames(self, numbers: Collection[int]) -> Iterator[tuple[int, Any]]:
        """These frames, each with its number."""
        from av import FFmpegError

        wanted = {self._packets[self._places[number]].pts: number for number in numbers}
        try:
            for run in self._runs([self._places[number] for number in numbers]):
                for frame in _checked(self._decoded(run, wanted), run[0]):
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), frame
        except FFmpegError:
            raise Untidy from None
        _require(not wanted)

    def _runs(self, places: list[int]) -> list[list[Any]]:
        """For each keyframe that is needed, the packets from it to the last wanted one."""
        keys = [place for place, packet in enumerate(self._packets) if packet.is_keyframe]
        stamps = [self._packets[place].pts for place in keys]
        _require(all(before < after for before, after in pairwise(stamps)))
        starts = (keys[bisect_right(stamps, self._packets[place].pts) - 1] for place in places)
        runs: list[list[int]] = []
        for first, last in sorted(zip(starts, places, strict=True)):
            if runs and first <= runs[-1][1] + 1:
                runs[-1][1] = max(runs[-1][1], last)
            else:
                runs.append([first, last])
        # If the stamps hide a reordering, the frame after the last wanted one gives that away.
        further = int(self._codec.has_b_frames and not self._is_reordered)
        return [self._packets[first : last + further + 1] for first, last in runs]

    def _decoded(self, run: list[Any], wanted: Collection[int]) -> Iterator[Any]:
        codec = self._codec
        skips = codec.name in _SKIPPING and (self._is_reordered or not codec.has_b_frames)
        if codec.is_open:
            codec.flush_buffers()
        for packet in run:
            codec.skip_frame = "NONREF" if skips and packet.pts not in wanted else "DEFAULT"
            yield from codec.decode(packet)
        yield from codec.decode(None)


Frames = FromStart | BySeeking


def read(
    data: Data, limits: Limits, interval: tuple[float, float], use: Callable[[Frames], T]
) -> T:
    """Call `use` with the frames around an interval, and a second time if seeking fails it."""
    with suppress(Untidy), _track(data, limits) as track:
        return use(BySeeking(track, *interval))
    return use(FromStart(data, limits, interval[1]))


@contextmanager
def _track(data: Data, limits: Limits) -> Iterator[Any]:
    with demuxing.opened(data, "video") as container:
        track = demuxing.video_track(container)
        limits.check("pixels", track.width * track.height, "a frame's pixel count")
        # The decoder refuses a larger frame, should the size change partway.
        most = min(limits.pixels + (1 << 20), 2**31 - 1)
        track.codec_context.options = {"max_pixels": str(most)}
        yield track


def _opening(source: Iterator[Any]) -> tuple[list[Any], int]:
    """The first packets, as many as tell the first frame's stamp, and that stamp."""
    packets: list[Any] = []
    origin = math.inf
    for packet in source:
        packets.append(packet)
        _require(packet.pts is not None and packets[0].is_keyframe)
        if not packet.is_discard:
            _require(packet.pts >= packets[0].pts)  # Only decoding tells if such a frame is whole.
            origin = min(origin, packet.pts)
        if packet.dts is not None and packet.dts >= origin:
            break
    _require(origin < math.inf)
    return packets, int(origin)


def _seek(track: Any, origin: int, stamp: float) -> tuple[list[Any], Iterator[Any]]:
    """A keyframe that is shown by `stamp`, and the packets after it.

    An index goes by when keyframes are decoded, so the one that it finds may be shown too late.
    """
    from av import FFmpegError

    for seconds in (0, 1, 10):
        try:
            track.container.seek(max(int(stamp - seconds / track.time_base), origin), stream=track)
        except (FFmpegError, OverflowError):
            break
        source = demuxing.packets(track)
        keyframe = next((packet for packet in source if packet.is_keyframe), None)
        if keyframe is not None and keyframe.pts is not None and keyframe.pts <= stamp:
            return [keyframe], source
    raise Untidy


def _checked(frames: Iterable[Any], keyframe: Any) -> Iterator[Any]:
    """The frames from a keyframe on, as long as the decoder agrees with the container."""
    from av.video.frame import PictureType

    last = None
    for frame in frames:
        _require(frame.pts is not None)
        if frame.pts < keyframe.pts:  # It refers to frames before the keyframe, and is not wanted.
            continue
        if last is None and not keyframe.is_discard:
            _require(frame.pts == keyframe.pts and frame.key_frame)
            _require(frame.pict_type not in (PictureType.P, PictureType.B))
        _require(last is None or frame.pts > last)
        _require(not frame.is_corrupt and not frame.interlaced_frame)  # A packet may be one field.
        last = frame.pts
        yield frame


def _timeline(times: np.ndarray, origin: float, duration: float | None, step: float) -> Timeline:
    """`duration` is the last frame's, if the container states it."""
    mean = np.ptp(times) / (len(times) - 1) if len(times) > 1 else step
    return Timeline(times, round(float(times[-1] + (duration or mean)), 9), origin)


def _usual_step(track: Any) -> float:
    return float(1 / (track.guessed_rate or 25))


def _require(condition: object) -> None:
    if not condition:
        raise Untidy
