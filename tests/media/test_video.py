"""Videos as users have them, through the public API."""

import gc
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
import soundfile

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import assert_same, decode, noise, saved, tone, written
from tests.support.videos import all_frames, film, muxer
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.image import CenterCrop, RandomResizedCrop
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.timeline import choose
from wdsray.media.decoder import Decoder

ALL = Video(frames=None)
FASTSTART = {"movflags": "faststart"}


def teardown_module():
    gc.collect()  # PyAV's resamplers own threads, and a forked child hangs if it collects one.


@pytest.fixture
def stored(tmp_path_factory):
    """Makes `Samples` of one sample with these fields."""

    def read(**fields):
        folder = tmp_path_factory.mktemp("shards")
        return wdsray.read(write_shards(folder, [{"__key__": "a", **fields}], 1))

    return read


def each(samples, field):
    return [samples[number][field] for number in range(len(samples))]


def facts(samples, field, *names):
    return samples.metadata(*(f"{field}.{name}" for name in names)).iloc[0, -len(names) :].tolist()


def segments(samples, **columns):
    table = pd.DataFrame({"key": "a", **columns})
    return samples.join(table, on="key", duplicates="expand")


def wav(samples, rate=16000):
    return written(soundfile.write, samples, rate, "FLOAT", format="WAV")


@pytest.mark.parametrize(
    ("field", "form", "codec"),
    [
        ("mpg", "mpeg", "mpeg2video"),
        ("ts", "mpegts", "libx264"),
        ("flv", "flv", "libx264"),
        ("wmv", "asf", "wmv2"),
        ("3gp", "3gp", "mpeg4"),
    ],
)
def test_other_containers_are_decoded_and_have_columns(stored, field, form, codec):
    data = film(25, form, codec)
    samples = stored(**{field: data})
    assert_same(samples.decode(video=ALL)[0][field], all_frames(data)[0])
    assert facts(samples, field, "duration", "frames", "width") == pytest.approx([1, 25, 64])


def test_a_timestamp_named_ts_is_no_video(stored, tmp_path):
    assert stored(ts=b"1700000000").decode(video=ALL, audio=Audio())[0]["ts"] == b"1700000000"
    sound = stored(mov=film(3, "mov", sound=tone(99))).decode(audio=Audio())[0]
    wdsray.write([{**sound, "ts": 1700000000}], tmp_path)
    again = wdsray.read(tmp_path).decode()[0]
    assert_same((again["mov.wav"], again["ts.json"]), (tone(99), 1700000000))


def test_a_segment_of_tidy_h264_is_found_by_seeking():
    data, fetched = film(3000, options={"g": "25", "preset": "ultrafast", "crf": "5"}), []

    def fetch(start, stop):
        fetched.append(stop - start)
        return data[start:stop]

    part = Decoder(video=Video(frames=None, start="start", duration="duration")).for_field("mp4")
    found = part(LazyBytes(len(data), fetch), 0, {"start": 100, "duration": 1})
    np.testing.assert_allclose(found.times, np.arange(2500, 2525) / 25)
    assert sum(fetched) < len(data) / 4
    for start, duration in [(119, 2), (121, None)]:
        with pytest.raises(SampleError, match="passes the file's end"):
            part(data, 0, {"start": start, "duration": duration})


def test_dropped_frames_keep_their_time(stored):
    data = film(form="avi", codec="mpeg4", rate=10, times=[*range(10), *range(30, 50)])
    whole, samples = all_frames(data)[0], stored(avi=data)
    assert facts(samples, "avi", "duration", "frames") == [5, 30]
    parts = segments(samples, start=[3.0, 0.0, 1.5], end=[4.0, 1.5, 2.5])
    found = each(parts.decode(video=Video(frames=None, start="start", end="end")), "avi")
    assert_same(found, [whole[10:20], whole[:10], whole[9:10]])


def test_times_go_to_the_nearest_frame(stored):
    data = film(30, "webm", "libvpx", rate=30)
    parts = segments(stored(webm=data), start=np.arange(30) / 30, duration=1 / 30)
    found = parts.decode(video=Video(frames=None, start="start", duration="duration"))
    assert_same(each(found, "webm"), np.split(all_frames(data)[0], 30))


@pytest.mark.parametrize(
    ("options", "column", "size", "cuts"),
    [
        ({}, "duration", 1.6, [40, 80]),
        ({}, "frames", 40, [40, 80]),
        ({"count": 120, "rate": Fraction(30000, 1001)}, "duration", 2, [60]),
        ({"lost": 7}, "duration", 2, [50]),
    ],
)
def test_chunks_of_a_video_make_it_up(stored, options, column, size, cuts):
    data = film(**options)
    chunks = stored(mp4=data).rename(v="mp4").chunk(f"v.{column}", size).decode(video=ALL)
    assert_same(each(chunks, "v"), np.split(all_frames(data)[0], cuts))


def test_a_chunk_of_frames_cuts_the_other_fields_at_the_same_times(stored):
    data, sound = film(times=[*range(30), *range(30, 90, 2)]), tone(57600)
    samples = stored(mp4=data, wav=wav(sound), flac=wav(sound[::2], 8000))
    chunks = samples.chunk("mp4.frames", 20).decode(video=ALL).select("wav")
    found = each(chunks, "wav")
    assert_same(found[:2], np.split(sound, [12800, 32000])[:2])
    assert_same(found[2][:24000], sound[32000:56000])
    chunks = samples.chunk("wav.frames", 32000).decode(video=ALL)
    assert_same(each(chunks, "mp4"), np.split(all_frames(data)[0], [40]))
    assert_same(each(chunks, "flac"), np.split(sound[::2], [16000]))
    with pytest.raises(SampleError, match="counts the frames of 'mp4'"):
        samples.chunk("mp4.frames", 20).select("wav").decode(video=ALL)[0]


def test_frames_of_a_variable_rate_are_spread_in_time():
    data = film(times=[*range(25), *range(25, 151, 25)])
    assert decode("mp4", data, video=Video(frames=7)).times.tolist() == pytest.approx(range(7))
    drawn = [decode("mp4", data, seed, video=Video(frames=1, random=True)) for seed in range(40)]
    assert sum(one.times[0] < 1 for one in drawn) < 15


def test_frames_at_a_rate():
    data = film(100)
    found = decode("mp4", data, video=Video(frames=None, fps=5))
    assert_same(found.pixels, all_frames(data)[0][::5])
    assert decode("mp4", data, video=Video(frames=2, fps=1)).times.tolist() == pytest.approx([1, 2])
    assert len(decode("mp4", data, video=Video(frames=None, fps=50)).times) == 200
    with pytest.raises(SampleError, match="pixels"):
        decode("mp4", data, video=Video(frames=None, fps=1e12))


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, False), (180, False), (-90, True), (0, True)]
)
def test_a_video_is_upright(stored, degrees, mirrored):
    data = film(3, turn=(degrees, mirrored))
    samples, as_stored = stored(mp4=data), all_frames(data)[0]
    upright = np.rot90(as_stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert_same(samples.decode(video=ALL)[0]["mp4"], upright)
    assert facts(samples, "mp4", "height", "width") == list(upright.shape[1:3])
    assert_same(samples.decode(video=ALL, upright=False)[0]["mp4"], as_stored)
    crop = CenterCrop(16)
    cropped = samples.decode(video=Video(frames=None, image=crop))[0]["mp4"]
    assert_same(cropped[0], crop(saved(np.ascontiguousarray(upright[0]), "PNG")))


def lossless(*tracks):
    """Matroska with a track for each (frames, pixel format, whether it is the default)."""
    with muxer("matroska") as (container, result):
        streams = []
        for frames, form, is_default in tracks:
            height, width = frames.shape[1:3]
            streams.append(container.add_stream("ffv1", 25, width=width, height=height))
            streams[-1].pix_fmt, streams[-1].disposition = form, int(is_default)
        for stream, (frames, form, _) in zip(streams, tracks, strict=True):
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, form)))
            container.mux(stream.encode())
    return result[0]


def test_the_default_track_is_read():
    other, main = noise(2, 32, 32), noise(5, 16, 16)
    data = lossless((other, "gray", False), (main, "gray", True))
    assert_same(decode("mkv", data, video=ALL).pixels[..., 0], main)


def test_a_depth_video_keeps_its_values():
    depths = noise(3, 16, 16, dtype="uint16") >> 4
    data = lossless((depths, "gray16le", True))
    for crop in (None, CenterCrop(16, depth="keep"), CenterCrop(16).nearest()):
        assert_same(decode("mkv", data, video=Video(frames=3, image=crop)).pixels, depths)
    with pytest.raises(SampleError, match="depth='keep'"):
        decode("mkv", data, video=Video(image=CenterCrop(16)))


def test_broadcasts_that_were_joined_play_one_after_the_other():
    first = film(40, "mpeg", "mpeg2video")
    found = decode("mpg", first + first, video=ALL)
    np.testing.assert_allclose(found.times, np.arange(80) / 25, atol=1e-6)


@pytest.mark.parametrize("form", ["mov", "matroska"])
def test_the_sound_is_the_same_stretch(stored, form):
    sound = noise(48000, dtype="int16") / np.float32(2**15)
    samples = stored(mov=film(100, form, times=range(10, 110), sound=sound, sound_at=0.9))
    heard = np.pad(sound, 8000)  # The sound begins half a second after the first frame.
    pieces = samples.chunk("mov.frames", 30).decode(video=Video(frames=2, sound=Audio()))
    assert_same(each(pieces, "mov.sound"), np.split(heard, [19200, 38400, 57600]))
    for pace in ({"stride": 5}, {"fps": 5}):
        clips = samples.decode(video=Video(frames=4, random=True, sound=Audio(), **pace))
        clip = clips.rename(v="mov").select("v")[0]
        assert_same(clip["v.sound"], heard[round(clip["v.times"][0] * 16000) :][:12800])
        assert clip["v.sound.rate"] == 16000
    slower = samples.decode(video=Video(sound=Audio(rate=8000))).to_tuple("mov.sound").batch(1)
    assert slower[0][0].shape == (1, 32000)
    assert_same(samples.decode(audio=Audio())[0]["mov"], sound)
    assert facts(samples, "mov", "channels", "rate") == [1, 16000]


def test_a_silent_video_has_no_sound_to_give(stored):
    data = film(3)
    assert facts(stored(mp4=data), "mp4", "channels") == [0]
    for options in ({"audio": Audio()}, {"video": Video(sound=Audio())}):
        with pytest.raises(SampleError, match="no sound track"):
            stored(mp4=data).decode(**options)[0]
    assert stored(mp4=data, wav=wav(tone(9))).decode(audio=Audio())[0]["mp4"] == data


@pytest.mark.parametrize(
    "options",
    [{"fps": 0}, {"fps": 2, "stride": 2}, {"end": "a", "duration": "b"}, {"sound": Audio(end="a")}],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(ValueError, match="Video"):
        Video(**options)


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
        pixels, box = decode("mp4", data, seed, video=Video(frames=5, image=crop)).pixels
        assert_same(pixels, np.stack([crop(saved(frame, "PNG"), seed) for frame in frames]))
        assert box.tolist() == list(crop.region(64, 48, seed)[:5])


@pytest.mark.parametrize("form", ["mp4", "faststart", "matroska", "avi"])
def test_a_video_cut_short_is_an_error(form):
    data = film(container_options=FASTSTART) if form == "faststart" else film(form=form)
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
