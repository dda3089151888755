"""Any segment, clip or set of pieces of a video equals that part of a decode from the start."""

import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from tests.support.payloads import assert_same
from tests.support.videos import all_frames, film
from wdsray.common.limits import Limits
from wdsray.media.audio_video import video
from wdsray.media.audio_video.decode_options import Video
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.segments import Segment

X264 = ["bframes=3:b-adapt=0", "bframes=0", "open-gop=1:bframes=3:b-adapt=0", "intra-refresh=1"]
X265 = ["open-gop=1", "open-gop=0", "temporal-layers=3:b-adapt=0", "open-gop=0:radl=2"]
KINDS = [
    *((form, "libx264", one) for form in ("mp4", "matroska", "mpegts") for one in X264),
    *((form, "libx264", X264[0]) for form in ("fragments", "flv", "avi")),
    *(("mp4", "libx265", one) for one in X265),
    ("matroska", "libx265", X265[0]),
    *((form, codec, "") for form in ("mp4", "webm") for codec in ("libsvtav1", "libvpx-vp9")),
    ("webm", "libvpx", ""),
    *((form, "mpeg4", "") for form in ("mp4", "avi")),
    *((form, "mpeg2video", "") for form in ("mpegts", "mov")),
    ("asf", "wmv2", ""),
    ("flv", "flv", ""),
    ("mov", "mjpeg", ""),
    ("matroska", "ffv1", ""),
]


def any_film(rng, form, codec, layout):
    every = rng.choice([5, 12, 30])
    options = {
        "libx264": {"x264-params": f"keyint={every}:{layout}"},
        "libx265": {"x265-params": f"keyint={every}:min-keyint={every}:log-level=0:{layout}"},
        "libsvtav1": {"g": str(every), "preset": "11", "svtav1-params": "lp=1"},
        "libvpx": {"g": str(every), "auto-alt-ref": "1", "lag-in-frames": "16"},
        "libvpx-vp9": {"g": str(every), "cpu-used": "8"},
        "mpeg4": {"g": str(every), "bf": "2" if form == "mp4" else "0"},
        "mpeg2video": {"g": str(every), "bf": "2"},
    }.get(codec, {"g": str(every)})
    rates = [24, 25, Fraction(30000, 1001)] + [10, 12] * (codec != "mpeg2video")
    gaps = rng.choices(rng.choice([[1], [1], [1, 2, 3], [1] * 9 + [40]]), k=70)
    first = rng.choice([0, 0, 50, -4 * (form == "mp4")]) * (form not in ("avi", "asf"))
    flags = {"movflags": "frag_keyframe+empty_moov"} if form == "fragments" else None
    return film(
        form="mp4" if flags else form,
        codec=codec,
        options=options,
        rate=rng.choice(rates),
        times=first + np.cumsum(gaps) - gaps[0],
        lost=rng.choice([0, 0, 3]) * (codec == "libx264" and "refresh" not in layout),
        container_options=flags,
    )


def check(rng, data):
    whole, times = all_frames(data)
    lazy = LazyBytes(len(data), lambda start, stop: data[start:stop])

    def clip(segment, **options):
        option = Video(**{"frames": None, **options})
        return video.clip(lazy, option, rng.getrandbits(64), Limits(), segment, True)

    header = video.header(data, Limits())
    assert (header.frames, header.height, header.width) == whole.shape[:3]
    assert times[-1] < header.last_start < header.duration
    for _ in range(3):
        first, stop = sorted(rng.sample(range(len(whole)), 2))
        start, end = (round(times[n], 3) for n in (first, stop))  # As a manifest rounds them.
        segment = rng.choice([Segment(start, end - start), Segment(start, end=end)])
        assert_same(clip(segment).pixels, whole[first:stop])
        assert_same(clip(Segment(frames=(first, stop))).pixels, whole[first:stop])
        pace = rng.choice([{}, {"stride": 3}, {"fps": 7}])
        found = clip(segment, frames=rng.randint(1, 5), random=rng.random() < 0.5, **pace)
        numbers = np.abs(found.times[:, None] - times).argmin(1)
        np.testing.assert_allclose(found.times, times[numbers], atol=1e-6)
        assert first <= numbers[0] <= numbers[-1] < stop
        assert_same(found.pixels, whole[numbers])

    size = np.diff(times).max() * 2 + rng.uniform(0.3, 1)
    edges = [*np.arange(0, header.last_start, size), header.duration]
    pieces = [clip(Segment(seconds=bounds)).pixels for bounds in pairwise(edges)]
    assert_same(np.concatenate(pieces), whole)


@pytest.mark.parametrize("seed", range(len(KINDS)), ids=["-".join(kind) for kind in KINDS])
def test_parts_equal_a_decode_from_the_start(seed):
    rng = random.Random(seed)
    with ThreadPoolExecutor(1) as thread:  # SVT-AV1 gives its caller real-time priority for good.
        data = thread.submit(any_film, rng, *KINDS[seed]).result()
    check(rng, data)
