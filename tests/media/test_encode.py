import gzip
import io
import time
from fractions import Fraction

import numpy as np
import pytest
import soundfile
import torch
import webdataset
from PIL import Image

from tests.support.payloads import assert_same, decode, noise, picture, saved, tone
from wdsray.errors import SampleError
from wdsray.media.audio_video.audio import Waveform
from wdsray.media.encoder import encode

RGB, DEEP = noise(6, 7, 3), noise(6, 7, 5, dtype="uint16")
PORTABLE = [
    ("txt", "é\n"),
    ("Text.GZ", "é"),
    ("cls", -7),
    ("json", {"a": [1, None, "007", 2.5]}),
    ("json", "007"),
    ("mp", {"a": [1, b"x"]}),
    ("npy", DEEP[::2, ::-1]),
    ("npy.gz", np.array(1.5)),
    ("npz", {"file": DEEP, "b": RGB}),
    ("ten", [DEEP, np.ones(3, "f2")]),
    *[(field, RGB) for field in ("png", "webp", "tif", "ppm", "bmp", "gif")],
]
EXACT = [
    *PORTABLE,
    ("pkl", [Fraction(1, 3)]),
    ("pgm", RGB[..., 0]),
    *[(field, noise(6, 7, 4)) for field in ("png", "webp", "tif")],
    *[(field, DEEP[..., 0]) for field in ("png", "pgm", "tif")],
    *[(field, DEEP[..., :3]) for field in ("png", "ppm", "tif")],
    *[(field, noise(3, 6, 7, 3)) for field in ("png", "gif", "webp", "tif")],
    *[("tif", array) for array in (DEEP, noise(6, 7, 2), noise(3, 20, 20), DEEP / 3)],
    *[(field, Waveform(tone(99, n), 8000)) for field in ("wav", "flac") for n in (1, 2)],
    ("wav", Waveform(tone(99) * np.float32(3.3), 8000)),
    ("flac", Waveform(tone(99) / 256, 8000)),
]


def name(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(("field", "value"), EXACT, ids=name)
def test_values_read_back_and_the_bytes_repeat(monkeypatch, field, value):
    data = encode(field, value)
    assert_same(decode(field, data, allow_pickle=True), value)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert encode(field, value) == data


@pytest.mark.parametrize(("field", "value"), PORTABLE, ids=name)
def test_webdataset_reads_what_we_encode(field, value):
    theirs = webdataset.autodecode.Decoder([webdataset.imagehandler("rgb8")])
    assert_same(theirs({field.lower(): encode(field, value)})[field.lower()], value)


@pytest.mark.parametrize("field", ["jpg", "avif"])
def test_lossy_images_are_close(field):
    smooth = np.asarray(Image.fromarray(RGB).resize((200, 200), Image.BICUBIC))
    assert np.abs(decode(field, encode(field, smooth)).astype(int) - smooth).mean() < 2


def test_an_opened_animation_keeps_its_frames_or_is_refused():
    frames = noise(3, 6, 7, 3)
    animation = Image.open(io.BytesIO(encode("png", frames)))
    assert_same(decode("webp", encode("webp", animation)), frames)
    with pytest.raises(SampleError, match="no animations"):
        encode("jpg", animation)


@pytest.mark.parametrize("field", ["wav", "flac", "mp3", "ogg", "opus"])
def test_audio_repeats_and_libsndfile_reads_it(field):
    data = encode(field, tone(), rate=16000)
    assert encode(field, torch.from_numpy(tone()), rate=np.int64(16000)) == data
    samples, rate = soundfile.read(io.BytesIO(data))
    assert rate == 16000 and np.abs(samples - tone()).mean() < 0.02


def test_numpy_torch_and_pillow_values_are_accepted():
    assert encode("cls", np.uint8(3)) == encode("cls", torch.tensor(3)) == b"3"
    assert (
        encode("json", {"a": np.float32(0.5), "b": torch.arange(2)}) == b'{"a": 0.5, "b": [0, 1]}'
    )
    assert encode("png", torch.from_numpy(RGB)) == encode("png", Image.fromarray(RGB))
    assert encode("wav", np.array([2**14], "i2"), rate=8) == encode("wav", [0.5], rate=8)
    mask = picture().convert("P")
    assert_same(np.array(decode("png", encode("png", mask), image="pil")), np.array(mask))
    opened = decode("tif", saved(RGB, "TIFF", compression="jpeg"), image="pil")
    assert_same(decode("tif", encode("tif", opened)), np.array(opened))


def test_a_saved_tensor_holds_only_its_own_values():
    data = encode("pth", {"x": torch.arange(10**5)[:3], "y": np.arange(2)})
    assert data == encode("pth", {"x": torch.arange(3), "y": torch.arange(2)})
    assert decode("pth", data)["x"].tolist() == [0, 1, 2]


def test_bytes_pass_through_and_text_is_utf8():
    packed = gzip.compress(b"abc")
    assert [encode(field, packed) for field in ("jpg", "xyz", "txt.gz")] == [packed] * 3
    assert decode("bin.gz", encode("bin.gz", b"abc")) == b"abc"
    assert encode("caption", "é") == "é".encode()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("jpg", array) for array in (DEEP[..., 0], noise(6, 7, 4), RGB / 255, noise(3, 8, 8))],
        *[("png", array) for array in (DEEP, noise(0, 4), noise(4), "text")],
        ("png", picture().convert("CMYK")),
        ("gif", np.asarray(picture())),
        ("gif", np.stack([RGB, RGB])),
        ("webp", noise(2, 20000, 3)),
        *[("cls", value) for value in (1.0, np.float32(1), "cat", None, np.arange(2))],
        ("txt", 5),
        ("txt", "\ud800"),
        ("json", {"a": [{1: 2}]}),
        ("json", {"a": b"x"}),
        ("mp", 2**70),
        ("mp", {(1, 2): 3}),
        ("npy", [{}]),
        ("npz", RGB),
        ("ten", np.array([True])),
        ("pth", Fraction(1, 3)),
        ("pkl", lambda: 0),
        ("wav", tone(9)),
        ("wav", Waveform(tone(999, 2).T, 8000)),
        ("wav", Waveform(np.arange(9), 8000)),
        ("flac", Waveform(tone(99) * 3, 8000)),
        ("mp3", Waveform(tone(), 12345)),
        ("xyz", 5),
    ],
    ids=lambda value: ascii(name(value)),
)
def test_what_would_not_read_back_is_refused(field, value):
    with pytest.raises(SampleError, match="Fix: "):
        encode(field, value)
