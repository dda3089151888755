import io
import pickle
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.payloads import assert_same, decode, noise, picture, saved, written
from wdsray.common.limits import Limits
from wdsray.errors import SampleError, WdsrayError
from wdsray.image import CenterCrop, RandomResizedCrop
from wdsray.media.decoder import Decoder
from wdsray.media.metadata import extract

MODES = ["native", "rgb", "gray", "pil", CenterCrop(32), RandomResizedCrop(32, scale=(0.1, 0.2))]
FORMS = ["JPEG", "PNG", "WEBP", "TIFF", "PPM", "BMP", "GIF"]
JPEGS = [
    {"subsampling": 0},
    {"subsampling": 1},
    {"subsampling": 2},
    {"progressive": True},
    {"restart_marker_blocks": 3},
    {"keep_rgb": True},
]
DEEP = noise(6, 7, 5, dtype="uint16")
seeded = settings(max_examples=150)


def pillow(data, mode="RGB"):
    return Image.open(io.BytesIO(data)).convert(mode)


def distance(found, wanted):
    wanted = np.asarray(wanted)
    assert (found.shape, found.dtype) == (wanted.shape, np.uint8)
    return np.abs(found.astype(int) - wanted).max()


def sizes(data):
    return [extract("png", data, (name,), Limits()) for name in ("height", "width", "channels")]


def tiff(array, **options):
    return written(tifffile.imwrite, array, **{"photometric": "minisblack", **options})


@pytest.mark.parametrize("form", FORMS)
def test_images_are_decoded_by_content(form):
    data = saved(picture(), form)
    for image, mode in (("native", "RGB"), ("rgb", "RGB"), ("gray", "L")):
        found = decode("JPG", data, image=image)
        assert_same(found, np.asarray(pillow(data, mode)))
        assert found.flags.writeable
    assert pickle.loads(pickle.dumps(decode("jpg", data, image="pil"))).size == (96, 72)
    assert sizes(data) == [72, 96, 3]


@pytest.mark.parametrize(
    ("mode", "form", "channels"),
    [
        *[("1", "PNG", 1), ("L", "PNG", 1), ("LA", "PNG", 2), ("P", "PNG", 3), ("RGBA", "PNG", 4)],
        *[("L", "JPEG", 1), ("CMYK", "JPEG", 4), ("CMYK", "TIFF", 4), ("1", "PPM", 1)],
    ],
)
def test_any_colour_mode_gives_three_channels(mode, form, channels):
    data = saved(picture().convert(mode), form)
    assert_same(decode("jpg", data, image="rgb"), np.asarray(pillow(data)))
    assert distance(CenterCrop((72, 96))(data), pillow(data)) == 0
    assert list(np.atleast_3d(decode("jpg", data)).shape) == sizes(data) == [72, 96, channels]


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("image", MODES, ids=str)
def test_harmless_oddities_are_no_error(image):
    plain = saved(picture(), "JPEG")
    for odd in (
        saved(picture(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fbroken"),
        plain + b"trailing bytes",
        plain[:-2] + bytes(40) + plain[-2:],
        plain.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        plain.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
    ):
        found, wanted = (np.asarray(decode("jpg", data, image=image)) for data in (odd, plain))
        assert_same(found, wanted)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (saved(DEEP[..., 0], "PNG"), DEEP[..., 0]),
        *[(imagecodecs.png_encode(DEEP[..., :n].copy()), DEEP[..., :n]) for n in (2, 3, 4)],
        (b"P6 # 3 3\n7 6\n65535\n" + DEEP[..., :3].astype(">u2").tobytes(), DEEP[..., :3]),
        (b"P5 2 1 4095\n\x0f\xff\x00\x0a", np.array([[4095, 10]], "u2")),
        (b"P2 2 1 15\n3 # note\n15\n", np.array([[3, 15]], "u1")),
        (tiff(DEEP, planarconfig="contig", compression="lzw"), DEEP),
        (tiff(DEEP.transpose(2, 0, 1), planarconfig="separate"), DEEP),
        (tiff(DEEP.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), DEEP),
        (tiff(DEEP.transpose(2, 0, 1), imagej=True, truncate=True), DEEP),
        (tiff(DEEP[..., :3], photometric="rgb"), DEEP[..., :3]),
        (tiff(DEEP[..., 0], byteorder=">"), DEEP[..., 0]),
        *[
            (tiff(DEEP[..., 0].astype(dtype)), DEEP[..., 0].astype(dtype))
            for dtype in ("i1", "i2", "u4", "f4", "f8")
        ],
    ],
    ids=lambda value: "",
)
def test_native_keeps_every_bit_or_names_the_extra(monkeypatch, data, wanted):
    assert_same(decode("tif", data), wanted)
    assert sizes(data) == list(np.atleast_3d(wanted).shape)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    try:
        assert_same(decode("tif", data), wanted)
    except WdsrayError as error:
        assert "[microscopy]" in str(error)


@pytest.mark.parametrize("form", ["PNG", "GIF", "WEBP", "TIFF"])
@pytest.mark.filterwarnings("ignore")
def test_native_keeps_every_frame(form):
    frames = [noise(6, 7, 3, seed=seed) for seed in range(3)]
    rest = [Image.fromarray(frame) for frame in frames[1:]]
    data = saved(frames[0], form, save_all=True, append_images=rest, lossless=True)
    assert_same(decode("png", data), np.stack(frames))
    with pytest.raises(SampleError, match="pixels"):
        decode("png", data, limits=Limits(pixels=100))
    for end in range(0, len(data) - 30, 11):
        with pytest.raises(SampleError):
            decode("png", data[:end])


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_to_eight_not_clipped(form):
    found = decode("png", saved(DEEP[..., 0], form), image="gray")
    assert_same(found, (DEEP[..., 0] >> 8).astype("u1"))


@pytest.mark.parametrize("array", [DEEP, DEEP[..., 0].astype("f4"), DEEP[..., 0].astype("i2")])
def test_images_with_no_rgb_form_are_refused(array):
    with pytest.raises(SampleError, match="native"):
        decode("tif", tiff(array), image="rgb")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("image", MODES, ids=str)
def test_an_image_cut_short_is_an_error(form, image):
    data = saved(picture(), form)
    for seed, end in enumerate(range(0, len(data) - 30, len(data) // 20)):
        with pytest.raises(SampleError):
            decode("jpg", data[:end], seed, image=image)


@pytest.mark.parametrize("options", JPEGS[:3] + JPEGS[4:], ids=str)
@pytest.mark.parametrize("image", MODES[:5], ids=str)
def test_a_jpeg_cut_short_and_closed_again_is_an_error(options, image):
    data = saved(picture(), "JPEG", **options)
    with pytest.raises(SampleError):
        decode("jpg", data[: len(data) // 2] + b"\xff\xd9", image=image)


@pytest.mark.parametrize("image", MODES, ids=str)
def test_a_tiff_with_no_width_is_an_error(image):
    data = saved(picture(), "TIFF").replace(struct.pack("<HHI", 256, 4, 1), bytes(8), 1)
    with pytest.raises(SampleError):
        decode("tif", data, image=image)


@pytest.mark.parametrize("image", MODES, ids=str)
def test_an_absurd_size_is_refused_at_the_limit(image):
    jpeg, png = bytearray(saved(picture(), "JPEG")), bytearray(saved(picture(), "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 65000, 65000)
    struct.pack_into(">II", png, 16, 10**6, 10**6)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png, b"P5 999999 999999 255\n"):
        with pytest.raises(SampleError, match=r"Limits\(pixels"):
            decode("jpg", bytes(data), image=image)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "WEBP"])
def test_pillows_own_ceiling_does_not_apply(monkeypatch, form):
    data = saved(picture(), form)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decode("png", data).shape == (72, 96, 3)


@seeded
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from([*JPEGS, None]),
    st.integers(0, 2**64 - 1),
)
def test_random_crops_match_pillow(source, size, options, seed):
    data = saved(picture(*source), "JPEG" if options else "PNG", **options or {})
    transform = RandomResizedCrop(size, flip=True)
    region = transform.region(*source, seed)
    wanted = pillow(data).crop(region[:4]).resize(size[::-1], Image.BILINEAR)
    found = decode("jpg", data, seed, image=transform)
    assert distance(found[:, ::-1] if region.flip else found, wanted) <= 2
    assert found.flags.writeable and found.flags.c_contiguous


@pytest.mark.parametrize("options", JPEGS, ids=str)
def test_stopping_at_the_crop_changes_no_pixel(options):
    data = saved(picture(), "JPEG", **options)
    twin, transform = saved(pillow(data), "PNG"), RandomResizedCrop(40, flip=True)
    for seed in range(200):
        assert_same(transform(data, seed), transform(twin, seed))


@seeded
@given(st.integers(1, 300), st.integers(8, 300), st.integers(1, 60), st.integers(0, 20))
def test_center_crop_matches_pillows_resize_then_crop(width, height, size, extra):
    data, side = saved(picture(width, height), "JPEG"), size + extra
    full = [length * side // min(width, height) for length in (width, height)]
    left, top = (round((length - size) / 2) for length in full)
    wanted = pillow(data).resize(full, Image.BILINEAR).crop((left, top, left + size, top + size))
    assert distance(CenterCrop(size, resize=side if extra else None)(data), wanted) <= 2


def test_crops_follow_scale_ratio_and_flip():
    transform = RandomResizedCrop(8, scale=(0.1, 0.5), ratio=(0.5, 2), flip=True)
    regions = np.array([transform.region(1000, 1000, seed)[:5] for seed in range(4000)])
    left, top, right, bottom, flip = regions.T
    w, h = right - left, bottom - top
    assert regions.min() == 0 and regions.max() == 1000
    draws = [(w * h / 1e6 - 0.1) / 0.4, (np.log2(w / h) + 1) / 2]
    draws += [left / (1001 - w), top / (1001 - h)]
    for draw in draws:
        np.testing.assert_allclose(np.sort(draw), np.linspace(0, 1, 4000), atol=0.035)
    assert np.abs(np.corrcoef([*draws, flip]) - np.eye(5)).max() < 0.06
    assert abs(flip.mean() - 0.5) < 0.03
    assert not any(RandomResizedCrop(8).region(99, 99, seed).flip for seed in range(50))


@pytest.mark.parametrize("source", [(640, 480), (1001, 777), (333, 2001)])
@pytest.mark.parametrize("kind", [CenterCrop, RandomResizedCrop])
def test_draft_is_close_but_not_the_default(kind, source):
    data = saved(picture(*source), "JPEG")
    exact, draft = kind(48)(data, 3), kind(48, draft=True)(data, 3)
    assert 0 < np.abs(exact.astype(int) - draft).mean() < 1.5


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_stacked_channels_share_one_crop(form):
    transform = RandomResizedCrop(21, flip=True)
    parts = [saved(picture(seed=seed).convert("L"), form) for seed in range(5)]
    for seed in range(6):
        wanted = np.stack([transform(part, seed)[..., 0] for part in parts], -1)
        assert distance(Decoder(transform).stack("png", parts, seed), wanted) <= 1
    with pytest.raises(SampleError, match="width and height"):
        Decoder(transform).stack("png", [*parts, saved(noise(9, 9), form)], 0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(CenterCrop, {"size": size}) for size in (0, 2.5, "224", (1, 2, 3))],
        (CenterCrop, {"resize": 100}),
        *[(RandomResizedCrop, {"scale": scale}) for scale in (0.5, (0, 1), (1, 0.5), (8, 100))],
        (RandomResizedCrop, {"ratio": (2, 1)}),
        (RandomResizedCrop, {"flip": 0.5}),
    ],
)
def test_bad_transform_arguments_are_named(kind, options):
    with pytest.raises(ValueError, match=rf"{kind.__name__}\({next(iter(options))}=.*give"):
        kind(**{"size": 224, **options})
