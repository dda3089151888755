"""Stills come upright. Pillow's `exif_transpose` says what that is."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import assert_same, decode, noise, picture, saved, written
from wdsray.image import CenterCrop, RandomResizedCrop
from wdsray.media.imaging import images
from wdsray.tools.reshard import reshard

FORMS = ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"]
ORIENTATIONS = range(1, 9)


def tagged(image, form, orientation, **options):
    exif = Image.Exif()
    exif[274] = orientation
    return saved(image, form, exif=exif, **options)


def upright(pixels, orientation):
    """Any array of (H, W, ...), moved as Pillow moves an image of its pixels' numbers."""
    numbers = Image.fromarray(
        np.arange(np.prod(pixels.shape[:2]), dtype="i4").reshape(pixels.shape[:2])
    )
    numbers.getexif()[274] = orientation
    return pixels.reshape(-1, *pixels.shape[2:])[np.asarray(ImageOps.exif_transpose(numbers))]


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("form", FORMS)
def test_every_mode_is_upright_unless_asked(form, orientation):
    image = picture(40, 24)
    data, plain = tagged(image, form, orientation), saved(image, form)
    wanted = upright(decode("jpg", plain), orientation)
    twin = saved(wanted, "PNG")
    assert images.header(data) == (*wanted.shape[1::-1], 3)
    crop = RandomResizedCrop((9, 14), flip=True)
    keep = RandomResizedCrop((9, 14), flip=True, depth="keep")
    for mode in ("native", "rgb", "gray", "pil", "tensor", crop, crop.nearest(), keep):
        found, same = (np.asarray(decode("jpg", one, 5, image=mode)) for one in (data, twin))
        assert found.shape == same.shape
        assert np.abs(found.astype(int) - same).max() <= (mode is crop)
        as_stored = decode("jpg", data, 5, image=mode, upright=False)
        assert_same(np.asarray(as_stored), np.asarray(decode("jpg", plain, 5, image=mode)))
    again = ImageOps.exif_transpose(decode("jpg", data, image="pil"))
    assert_same(np.asarray(again), wanted)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_odd_files_are_upright_too(orientation):
    deep, frames = noise(6, 8, 3, dtype="uint16"), noise(2, 6, 8, 3)
    grey = tagged(deep[..., 0], "PNG", orientation)
    at = grey.index(b"eXIf") - 4
    exif, colour = grey[at : grey.index(b"IDAT") - 4], imagecodecs.png_encode(deep)
    tags = {"extratags": [(274, "H", 1, orientation)], "photometric": "minisblack"}
    channels = written(tifffile.imwrite, deep.transpose(2, 0, 1), planarconfig="separate", **tags)
    cmyk, jpeg = picture().convert("CMYK"), tagged(picture(), "JPEG", orientation)
    for data, stored in (
        (grey, deep[..., 0]),
        (colour[:-12] + exif + colour[-12:], deep),
        (channels, deep),
        (tagged(cmyk, "JPEG", orientation), decode("jpg", saved(cmyk, "JPEG"))),
        (jpeg.replace(b"\xff\xe1", b"\0\xff\xff\xe1", 1), decode("jpg", jpeg, upright=False)),
    ):
        assert_same(decode("png", data), upright(stored, orientation))
        assert images.header(data)[:2] == upright(stored, orientation).shape[1::-1]
    rest = [Image.fromarray(frames[1])]
    moving = tagged(frames[0], "PNG", orientation, save_all=True, append_images=rest)
    pages = written(tifffile.imwrite, frames, **tags | {"photometric": "rgb"})
    for data in (moving, pages):
        assert_same(decode("png", data), np.stack([upright(one, orientation) for one in frames]))


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_an_unknown_orientation_turns_nothing(orientation):
    found = decode("jpg", tagged(picture(), "JPEG", orientation))
    assert_same(found, decode("jpg", saved(picture(), "JPEG")))


@settings(max_examples=150)
@given(
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.tuples(st.integers(1, 60), st.integers(1, 60)),
    st.sampled_from(ORIENTATIONS),
    st.integers(0, 2**64 - 1),
)
def test_a_turned_jpeg_is_cropped_without_a_whole_decode(source, size, orientation, seed):
    data = tagged(picture(*source), "JPEG", orientation)
    twin = saved(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "PNG")
    views = [RandomResizedCrop(size, flip=True, box=True), CenterCrop(size, box=True)]
    wanted = decode("jpg", twin, seed, image=views)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(images, "eight_bit")
        found = decode("jpg", data, seed, image=views)
    assert_same(found.box, wanted.box)
    for one, other in zip(found.pixels, wanted.pixels, strict=True):
        assert np.abs(one.astype(int) - other).max() <= 2


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_draft_is_upright(orientation):
    data = tagged(picture(403, 301), "JPEG", orientation)
    exact, draft = (CenterCrop((20, 30), draft=draft)(data) for draft in (False, True))
    assert 0 < np.abs(exact.astype(int) - draft).mean() < 2


@pytest.mark.parametrize("form", FORMS)
def test_columns_batches_and_resized_shards_agree(tmp_path, form):
    bright = np.zeros((48, 64, 3), np.uint8)
    bright[:24, :16] = 255
    files = [
        {
            "__key__": str(number),
            "jpg": tagged(bright, form, number),
            "mask.png": saved(upright(bright[..., 0], number), "PNG"),
        }
        for number in ORIENTATIONS
    ]
    samples = wdsray.read(write_shards(tmp_path, files, 1))
    reshard(samples, str(tmp_path / "small"), resize=24)
    crop = CenterCrop(24)
    for source, side in ((samples, 48), (wdsray.read(tmp_path / "small"), 24)):
        tall = source.where("jpg.width", side)
        assert [one["__key__"] for one in tall] == ["5", "6", "7", "8"]
        batch = source.decode(image={"jpg": crop, "mask.png": crop.nearest()}).batch(8)[0]
        assert_same(batch["jpg"][..., 0] > 127, batch["mask.png"] > 0)
