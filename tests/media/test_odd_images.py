"""Sound files with an unusual depth, colour model, ending or metadata."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import torch
from PIL import Image

from tests.support.payloads import assert_same, decode, noise, picture, saved, written
from wdsray.errors import SampleError, WdsrayWarning
from wdsray.media.encoder import encode
from wdsray.media.imaging import images

GREY, RGB, DEEP = noise(6, 8), noise(6, 8, 3), noise(6, 8, 3, dtype="uint16")
ALPHA = np.full((6, 8), 85, "u1")
COLOURS = noise(3, 256, dtype="uint16")
PALETTE = {"photometric": "palette", "colormap": COLOURS}
WHITE = {"photometric": "miniswhite"}


def tiff(array, pages=1, **options):
    def write(out):
        with tifffile.TiffWriter(out) as file:
            for _ in range(pages):
                file.write(array, **{"photometric": "minisblack", "metadata": None, **options})

    return written(write)


def coloured(indexes):
    return (COLOURS >> 8).astype("u1").T[indexes]


def converted(mode, values):
    return np.asarray(Image.frombytes(mode, (8, 6), values.tobytes()).convert("RGB"))


def with_alpha(values, kind, photometric):
    stored = np.dstack([values // 3 if kind == "assocalpha" else values, ALPHA])
    options = {"photometric": photometric, "extrasamples": [kind], "planarconfig": "contig"}
    return stored, options, stored, values // 3 * 3 if kind == "assocalpha" else values


BITS = (GREY > 127).astype("u1")
# What is stored and how; then what "native" and "rgb" give.
TIFFS = {
    "1 bit": (GREY > 127, {}, BITS * 255, BITS * 255),
    "2 bits": (GREY >> 6, {"bitspersample": 2}, GREY >> 6, (GREY >> 6) * 85),
    "4 bits": (GREY >> 4, {"bitspersample": 4}, GREY >> 4, (GREY >> 4) * 17),
    "12 bits": (DEEP[..., 0] >> 4, {"bitspersample": 12}, DEEP[..., 0] >> 4, DEEP[..., 0] >> 8),
    "floats": (RGB / 255, {"photometric": "rgb"}, RGB / 255, RGB),
    "grey floats": (GREY / np.float32(255), {}, GREY / np.float32(255), GREY),
    "white, 1 bit": (GREY > 127, WHITE, 255 - BITS * 255, 255 - BITS * 255),
    "white, 4 bits": (GREY >> 4, WHITE | {"bitspersample": 4}, ~GREY >> 4, (~GREY >> 4) * 17),
    "white, 8 bits": (GREY, WHITE, ~GREY, ~GREY),
    "white, 16 bits": (DEEP[..., 0], WHITE, ~DEEP[..., 0], ~DEEP[..., 0] >> 8),
    "palette": (GREY, PALETTE, coloured(GREY), coloured(GREY)),
    "cmyk": (c := noise(6, 8, 4), {"photometric": "separated"}, c, converted("CMYK", c)),
    "lab": (RGB, {"photometric": "cielab"}, RGB, converted("LAB", RGB)),
    "ycbcr": (RGB, {"photometric": "ycbcr"}, *[converted("YCbCr", RGB)] * 2),
    "alpha": with_alpha(RGB, "unassalpha", "rgb"),
    "premultiplied": with_alpha(RGB, "assocalpha", "rgb"),
    "padded": with_alpha(RGB, "unspecified", "rgb"),
    "grey and alpha": with_alpha(GREY, "unassalpha", "minisblack"),
    "grey, premultiplied": with_alpha(GREY, "assocalpha", "minisblack"),
}


@pytest.mark.filterwarnings("ignore:Only the first page")
@pytest.mark.parametrize("name", TIFFS)
def test_a_tiffs_pixels_depend_on_no_other_tag_or_page(name):
    stored, options, native, rgb = TIFFS[name]
    rgb = np.broadcast_to(np.atleast_3d(rgb), (6, 8, 3)).astype("u1")
    for more in ({}, {"extratags": [(274, "H", 1, 3)]}, {"pages": 2}):
        data = tiff(stored[::-1, ::-1] if "extratags" in more else stored, **options, **more)
        assert_same(decode("tif", data), np.stack([native] * 2) if "pages" in more else native)
        assert_same(decode("tif", data, image="rgb"), rgb)
        assert_same(
            decode("tif", data, image="gray"), np.asarray(Image.fromarray(rgb).convert("L"))
        )
        assert decode("tif", data, image="pil").size == (8, 6)
        assert images.header(data) == (8, 6, np.atleast_3d(native).shape[2])


@pytest.mark.parametrize("description", ["ImageJ=1.54f", "<OME></OME>"])
def test_a_microscopes_display_table_is_no_data(description):
    data = tiff(GREY, **PALETTE, description=description)
    assert_same([decode("tif", data), decode("tif", data, image="gray")], [GREY, GREY])
    assert images.header(data) == (8, 6, 1)


@pytest.mark.parametrize("layout", [{"tile": (2, 16, 16)}, {"rowsperstrip": 5}], ids=str)
def test_a_volume_in_one_page_is_read_whole(layout):
    volume = noise(5, 32, 32)
    assert_same(decode("tif", tiff(volume, volumetric=True, **layout)), volume)


def test_a_tile_that_a_sparse_file_omits_is_zeros():
    tile = noise(16, 16)
    data = tiff(iter([tile, None]), shape=(16, 32), dtype="u1", tile=(16, 16))
    assert_same(decode("tif", data), np.hstack([tile, tile * 0]))


def test_using_only_the_first_page_says_so():
    with pytest.warns(WdsrayWarning, match="first page"):
        decode("tif", tiff(GREY, pages=2), image="rgb")


@pytest.mark.parametrize("pages", [1, 2, 150])
def test_a_loop_of_pages_is_an_error(pages):
    data = bytearray(tiff(GREY, pages))
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        link = file.pages.next_page_offset
    data[link : link + 4] = data[4:8]
    try:
        assert_same(decode("tif", bytes(data)), GREY)  # Pillow reads a lone page.
    except SampleError as error:
        assert "loop" in str(error)


def chunk(name, body, checksum=None):
    checksum = zlib.crc32(name + body) if checksum is None else checksum
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", checksum)


@pytest.mark.parametrize("image", ["native", "rgb", "pil"])
def test_metadata_does_not_stop_a_sound_image(image):
    png, large = saved(RGB, "PNG"), zlib.compress(bytes(5 << 20))
    for metadata in (
        chunk(b"iCCP", b"name\0\0" + large),
        chunk(b"zTXt", b"name\0\0" + large),
        chunk(b"pHYs", b"\1"),
        chunk(b"tEXt", b"name\0text", checksum=0),
    ):
        for at in (33, len(png) - 12):
            found = decode("png", png[:at] + metadata + png[at:], image=image)
            assert_same(np.asarray(found), RGB)
    jpeg = saved(picture().convert("CMYK"), "JPEG")
    odd = jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:]
    assert_same(*(np.asarray(decode("jpg", data, image=image)) for data in (odd, jpeg)))


def test_a_whole_image_or_array_with_a_sloppy_ending_is_read():
    for form in ("GIF", "PNG", "WEBP", "TIFF", "BMP", "PPM"):
        data = saved(RGB, form)
        assert_same(decode("png", data + b"trailing"), decode("png", data))
    assert_same(decode("png", saved(RGB, "PNG")[:-12]), RGB)
    with pytest.warns(WdsrayWarning, match="end mark"):
        assert_same(decode("gif", saved(RGB, "GIF")[:-1]), RGB)
    assert_same(decode("npy", written(np.save, RGB) + bytes(7)), RGB)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(field, RGB) for field in ("jp2", "pnm", "apng", "tga")],
        *[("jp2", DEEP), ("jp2", DEEP[..., 0]), ("tga", GREY), ("apng", noise(2, 6, 8, 3))],
        ("safetensors", {"a": DEEP, "b": RGB / 3}),
    ],
)
def test_further_extensions_read_back_and_notice_a_cut(field, value):
    data = encode(field, value)
    assert_same(decode(field, data), value)
    with pytest.raises(SampleError):
        decode(field, data[: len(data) // 2])


def test_further_extensions_as_other_libraries_write_them():
    jpeg, twelve = saved(picture(), "JPEG"), DEEP[..., 0] >> 4
    assert_same([decode("jfif", jpeg), decode("jpe", jpeg)], [decode("jpg", jpeg)] * 2)
    data = imagecodecs.jpeg2k_encode(twelve, bitspersample=12, reversible=True)
    assert_same(decode("jp2", data), twelve)
    assert_same(decode("jp2", data, image="gray"), (twelve >> 4).astype("u1"))
    assert decode("safetensors", safetensors.numpy.save({"a": RGB}))["a"].flags.writeable
    halves = {"w": torch.arange(3, dtype=torch.bfloat16)}
    torch.testing.assert_close(decode("safetensors", encode("safetensors", halves)), halves)
