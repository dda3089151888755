"""Opens a container with PyAV, and reads one track's packets. A file that is cut is an error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from wdsray.errors import SampleError, require
from wdsray.media.audio_video.lazy_bytes import Data, as_file
from wdsray.media.values import damaged

# FFmpeg's other formats include playlists, which would open the files and URLs that they name.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,aac,ac3,eac3,amr"
_BROADCAST = ("mpegts", "mpeg", "ogg")
_LONGEST_GAP = 10  # Seconds. In a broadcast, FFmpeg too takes a longer gap for a new clock.


class NoPicture(SampleError):
    """The file has no video track."""


class NoSound(SampleError):
    """The file has no audio track."""


@contextmanager
def opened(data: Data, what: Literal["audio", "video"]) -> Iterator[Any]:
    """The container. FFmpeg's errors inside the block become `SampleError`."""
    av = require("av", "video", "Video" if what == "video" else "Audio in this format")
    safe = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    with as_file(data) as file:
        try:
            with av.open(file, "r", container_options=safe, metadata_errors="ignore") as container:
                yield container
        except (av.FFmpegError, OSError) as error:
            raise damaged(what, error.strerror or error) from error


def video_track(container: Any) -> Any:
    """The track that a player shows: not a cover or a preview, and the default if there is one."""
    from av.stream import Disposition

    tracks = [t for t in container.streams.video if not t.disposition & Disposition.attached_pic]
    if not tracks:
        fix = "to read its sound, pass decode(audio=wdsray.Audio())"
        raise NoPicture("cannot read the video: it has no video track", fix)

    def rank(track: Any) -> tuple[bool, bool, int]:
        area = track.width * track.height if track.codec_context else 0
        return track.frames != 1, _is_default(track), area

    return _decodable(max(tracks, key=rank))


def audio_track(container: Any) -> Any:
    """The default track, or else the first."""
    if not container.streams.audio:
        raise NoSound(
            "cannot read the audio: it has no sound track",
            "leave the field out with select(), or such samples with where() on its `channels`",
        )
    return _decodable(max(container.streams.audio, key=_is_default))


def format_of(track: Any) -> str:
    """FFmpeg's name for the container: "mov" covers MP4, and "matroska" covers WebM."""
    return str(track.container.format.name).partition(",")[0]


def clock_restarts(track: Any, gap: float) -> bool:
    """Whether `gap` seconds between two frames mean that recordings were joined end to end."""
    return format_of(track) in _BROADCAST and not 0 <= gap <= _LONGEST_GAP


def packets(track: Any) -> Iterator[Any]:
    """The track's packets in decoding order, from where the container stands."""
    container, is_matroska, end = track.container, format_of(track) == "matroska", 0.0
    demuxed = container.demux() if is_matroska else container.demux(track)
    for packet in demuxed:
        if is_matroska and packet.pts is not None:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.size and packet.stream_index == track.index:
            if packet.is_corrupt:
                raise damaged(track.type, "it is cut short, or a packet is corrupt")
            yield packet
    # FFmpeg takes a file that is cut between two packets for a shorter one.
    if format_of(track) == "mov" and len(track.index_entries):
        last = track.index_entries[-1]
        if last.pos + last.size > container.size:
            raise damaged(track.type, f"it is cut short at {container.size:,} bytes")
    if 0 < end < (stated := (container.duration or 0) / 1e6) - 0.5:
        raise damaged(track.type, f"it is cut short at {end:,.1f} of {stated:,.1f} s")


def _is_default(track: Any) -> bool:
    from av.stream import Disposition

    return bool(track.disposition & Disposition.default)


def _decodable(track: Any) -> Any:
    if track.codec_context is None or not track.time_base:
        raise damaged(track.type, "its codec is unknown")
    track.codec_context.thread_count = 1
    return track
