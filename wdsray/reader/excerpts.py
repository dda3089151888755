"""Fetches long recordings and videos in part, for samples that are segments of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsray.errors import DataError, ShardError
from wdsray.media.audio_video import wav
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.segments import Segment, segment_of

LONG = 128 << 10  # A shorter file costs less whole than in two requests.
_HEAD = 4096

# From the shards' numbers, the offsets and the sizes of some ranges to their bytes.
FetchRanges = Callable[[np.ndarray, np.ndarray, np.ndarray], list[bytes | ShardError]]


class Member(NamedTuple):
    """Where a file lies, and the joined values of the sample that is a segment of it."""

    shard: int
    offset: int
    size: int
    joined: dict[str, Any]


def excerpts(
    members: Sequence[Member], audio: Audio, fetch: FetchRanges
) -> tuple[list[LazyBytes | ShardError], int]:
    """Each file, and the bytes fetched so far.

    All the headers come together, and then all the segments of WAV files. In other formats only
    the decoder can find a segment, so it fetches as it reads.
    """
    places = list(dict.fromkeys((one.shard, one.offset, _HEAD) for one in members))
    heads = dict(zip(places, fetch(*np.array(places).T) if places else [], strict=True))
    files, spans = list[Any](), {}
    for number, member in enumerate(members):
        if isinstance(head := heads[member.shard, member.offset, _HEAD], ShardError):
            files.append(head)
            continue
        files.append(file := LazyBytes(member.size, partial(_range, fetch, member)))
        file.keep(0, head)
        with suppress(DataError):  # The decoder meets the same fault, and names it.
            segment = segment_of(audio, member.joined)
            if segment != Segment() and (form := wav.layout(file)):
                span = form.span(*segment.bounds(form.rate, form.frames))
                if span.stop > span.start:
                    spans[number] = member.shard, member.offset + span.start, span.stop - span.start
    bodies = fetch(*np.array(list(spans.values())).T) if spans else []
    for (number, (_, offset, _)), body in zip(spans.items(), bodies, strict=True):
        if isinstance(body, ShardError):
            files[number] = body
        else:
            files[number].keep(offset - members[number].offset, body)
    return files, sum(size for _, _, size in [*places, *spans.values()])


def _range(fetch: FetchRanges, member: Member, start: int, stop: int) -> bytes:
    [data] = fetch(*np.array([[member.shard], [member.offset + start], [stop - start]]))
    if isinstance(data, ShardError):
        raise data
    return data
