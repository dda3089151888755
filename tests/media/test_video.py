"""Frames that are found by seeking equal those of a full decode."""

import numpy as np
import pytest

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import assert_same, decode, saved
from tests.support.videos import all_frames, film
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.image import RandomResizedCrop
from wdsray.media.audio_video.decode_options import Video
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.segments import CHUNK_OF, CHUNK_START, CHUNK_STOP
from wdsray.media.audio_video.video import choose
from wdsray.media.decoder import Decoder
from wdsray.media.metadata import extract

FILMS = {
    "B-frames": {},
    "variable rate": {"variable": True},
    "open groups": {"options": {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0"}},
    "trimmed by an edit list": {"first": -5},
    "fragments": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "matroska": {"form": "matroska", "variable": True},
    "hevc": {"codec": "libx265", "options": {"x265-params": "keyint=20:log-level=0"}},
    "vp9": {"form": "webm", "codec": "libvpx-vp9", "options": {"g": "20"}},
    "avi": {"form": "avi", "codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "transport stream": {"form": "mpegts"},
}
OPTIONS = [Video(), Video(frames=5, stride=3, random=True), Video(random=True), Video(frames=None)]


@pytest.mark.parametrize("name", FILMS)
def test_frames_equal_a_full_decodes(name):
    data = film(**FILMS[name])
    whole, times = all_frames(data)
    assert len({frame.tobytes() for frame in whole}) >= 85
    for option in OPTIONS:
        for seed in range(4 if option.random else 1):
            found = decode("mp4", data, seed, video=option)
            assert_same(found, whole[choose(len(whole), option, seed)])
    facts = [extract("mp4", data, (fact,), Limits()) for fact in ("frames", "height", "width")]
    assert facts == list(whole.shape[:3])
    times = np.sort(times) - min(times)
    assert extract("mp4", data, ("duration",), Limits()) == pytest.approx(times[-1] + 0.04, abs=0.1)

    option = Video(frames=None, start="start", duration="duration")
    part, lazy = (
        Decoder(video=option).for_field("mp4"),
        LazyBytes(len(data), lambda a, b: data[a:b]),
    )
    inside = whole[(times > 2.11) & (times < 2.91)]
    assert_same(part(lazy, 0, {"start": 2.11, "duration": 0.8}), inside)
    assert_same(
        part(data, 0, {CHUNK_OF: "mp4.frames", CHUNK_START: 7, CHUNK_STOP: 31}), whole[7:31]
    )
    with pytest.raises(SampleError, match="end"):
        part(data, 0, {"start": 2, "duration": 20})


@pytest.mark.parametrize(("column", "size"), [("mp4.duration", 1.6), ("mp4.frames", 40)])
def test_chunks_of_a_video_make_it_up(tmp_path, column, size):
    data = film()
    stored = wdsray.read(write_shards(tmp_path, [{"__key__": "a", "mp4": data}], 1))
    chunks = stored.chunk(column, size).decode(video=Video(frames=None))
    assert_same([chunks[n]["mp4"] for n in range(3)], np.split(all_frames(data)[0], [40, 80]))


def test_frames_are_spread_or_strided():
    assert choose(15, Video(), 0).tolist() == [0, 2, 4, 6, 8, 10, 12, 14]
    assert choose(15, Video(frames=3, stride=2), 0).tolist() == [5, 7, 9]
    assert choose(3, Video(frames=4, stride=2), 0).tolist() == [0, 2, 2, 2]
    clips = np.array([choose(9, Video(frames=3, stride=2, random=True), s) for s in range(60)])
    assert set(clips[:, 0]) == set(range(5)) and (np.diff(clips) == 2).all()
    spread = np.array([choose(12, Video(frames=3, random=True), seed) for seed in range(60)])
    assert (spread // 4 == [0, 1, 2]).all() and len(set(spread.ravel())) == 12


def test_all_frames_get_one_crop():
    data, crop = film(3), RandomResizedCrop(16, flip=True, box=True)
    frames = all_frames(data)[0][[0, 0, 1, 2, 2]]
    for seed in range(4):
        pixels, box = decode("mp4", data, seed, video=Video(frames=5, image=crop))
        assert_same(pixels, np.stack([crop(saved(frame, "PNG"), seed) for frame in frames]))
        assert box.tolist() == list(crop.region(64, 48, seed)[:5])


@pytest.mark.parametrize("form", ["mp4", "faststart", "matroska", "avi"])
def test_a_video_cut_short_is_an_error(form):
    data = film(faststart=True) if form == "faststart" else film(form=form)
    for end in range(0, len(data) * 3 // 4, len(data) // 15):
        with pytest.raises(SampleError, match="cannot read"):
            decode("mp4", data[:end], video=Video())


def test_limits_cover_video():
    for name, amount in [("pixels", 3000), ("pixels", 20_000), ("unpacked_bytes", 70_000)]:
        with pytest.raises(SampleError, match=name):
            decode("mp4", film(9), video=Video(), limits=Limits(**{name: amount}))


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(film(9))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SampleError):
        decode("mp4", b"ffconcat version 1.0\nfile other.mp4\n", video=Video())


def test_video_stays_bytes_unless_asked_for():
    assert Decoder().for_field("mp4") is None
