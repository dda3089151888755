"""What a header declares: columns agree with the array, and a false size is refused."""

import io
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.payloads import assert_same, decode, noise, picture, saved, written
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.image import CenterCrop
from wdsray.media.metadata import extract

MODES = ["native", "rgb", "pil", CenterCrop(8)]
FORMS = ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF", "BMP", "PPM", "TGA", "JPEG2000"]
RGB = noise(20, 24, 3)
sides = st.integers(5, 12)


def chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def png(width, height, bits, colour, rows, *chunks, interlaced=False):
    header = chunk(b"IHDR", struct.pack(">IIBB2xB", width, height, bits, colour, interlaced))
    parts = header, *chunks, chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


@st.composite
def any_png(draw):
    """Every colour type at every depth, with or without a transparent colour."""
    colour, samples, depths = draw(
        st.sampled_from(
            [
                (0, 1, [1, 2, 4, 8, 16]),
                (2, 3, [8, 16]),
                (3, 1, [1, 2, 4, 8]),
                (4, 2, [8, 16]),
                (6, 4, [8, 16]),
            ]
        )
    )
    width, height, bits = draw(sides), draw(sides), draw(st.sampled_from(depths))
    rows = noise(height, 1 + (width * samples * bits + 7) // 8)
    rows[:, 0] = 0
    chunks = [chunk(b"PLTE", noise(3 << bits).tobytes())] if colour == 3 else []
    if colour < 4 and draw(st.booleans()):
        chunks.append(chunk(b"tRNS", bytes(2 * samples)))
    return png(width, height, bits, colour, rows.tobytes(), *chunks)


@st.composite
def by_pillow(draw):
    mode = draw(st.sampled_from(["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "I;16", "F"]))
    size, exif = (draw(sides), draw(sides)), Image.Exif()
    exif[274] = draw(st.integers(1, 8))
    options = draw(st.sampled_from([{}, {"exif": exif}, {"transparency": 0}, {"save_all": True}]))
    try:
        first, second = (picture(*size, seed).convert(mode) for seed in range(2))
        more = {"append_images": [second]} if "save_all" in options else {}
        return saved(first, draw(st.sampled_from(FORMS)), **options, **more)
    except (OSError, ValueError, KeyError, TypeError):  # The format has no such image.
        reject()


@st.composite
def by_others(draw):
    channels, dtype = draw(st.integers(1, 4)), draw(st.sampled_from(["u1", "u2"]))
    array = noise(draw(sides), draw(sides), channels, dtype=dtype).squeeze()
    writers = [imagecodecs.png_encode, imagecodecs.jpeg2k_encode, imagecodecs.tiff_encode]
    if draw(st.booleans()):
        return imagecodecs.avif_encode(
            array >> 6 * (dtype == "u2"), bitspersample=8 + 2 * (dtype == "u2")
        )
    return draw(st.sampled_from(writers))(array)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=500)
@given(any_png() | by_pillow() | by_others())
def test_header_columns_agree_with_the_array(data):
    facts = ("height", "width", "channels")
    height, width, channels = (extract("png", data, (name,), Limits()) for name in facts)
    still = (height, width, channels) if channels > 1 else (height, width)
    shape = decode("png", data).shape
    assert shape in (still, (shape[0], *still))


def with_tags(data, **values):
    with tifffile.TiffFile(file := io.BytesIO(data)) as opened:
        for name, value in values.items():
            opened.pages.first.tags[name].overwrite(value, dtype="I")
        return file.getvalue()


@pytest.mark.parametrize("image", MODES, ids=str)
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits", "jpeg", "group4"])
def test_a_tiff_taller_than_its_strips_is_an_error(compression, image):
    pixels = RGB[..., 0] > 127 if compression == "group4" else RGB
    data = saved(pixels, "TIFF", compression=compression)
    for height in (40, 30_000, 10**7)[compression == "group4" :]:  # A fax row can take one bit.
        for tags in ({}, {"RowsPerStrip": height}):
            with pytest.raises(SampleError):
                decode("tif", with_tags(data, ImageLength=height, **tags), image=image)


@pytest.mark.parametrize("image", MODES, ids=str)
def test_a_tiff_cut_inside_its_directory_is_an_error(image):
    data = saved(RGB, "TIFF", compression="tiff_lzw")
    for lost in range(1, 150):
        with pytest.raises(SampleError, match="cut short"):
            decode("tif", data[:-lost], image=image)


def test_a_stack_that_lacks_planes_is_an_error():
    stack = noise(5, 20, 24)
    ome = written(tifffile.imwrite, stack, ome=True, metadata={"axes": "ZYX"})
    long = written(tifffile.imwrite, stack, imagej=True, truncate=True)
    for data in (ome.replace(b'SizeZ="5"', b'SizeZ="7"'), long[:-500]):
        with pytest.raises(SampleError):
            decode("tif", data)


def test_a_tiff_with_a_wrong_strip_size_or_a_cut_note_is_read():
    for size in (0, 100, 10**6):
        assert_same(decode("tif", with_tags(saved(RGB, "TIFF"), StripByteCounts=size)), RGB)
    noted = saved(RGB, "TIFF", compression="tiff_lzw", copyright="a long notice")
    assert_same(decode("tif", noted[:-4]), RGB)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_fuzzed_tiffs_agree_with_tifffile():
    command = [sys.executable, "-m", "tests.support.fuzz_tiff", "seeds", "100"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("image", MODES, ids=str)
@pytest.mark.parametrize("interlaced", [False, True])
def test_a_png_taller_than_its_data_is_an_error(interlaced, image):
    # An image that is one pixel wide has as many rows with interlacing as without.
    assert decode("png", png(1, 9, 8, 0, bytes(18), interlaced=interlaced)).shape == (9, 1)
    with pytest.raises(SampleError):
        decode("png", png(1, 9, 8, 0, b"\0\7" * 8, interlaced=interlaced), image=image)


def declaring(form, side, mode="RGB"):
    """A small file whose header says that it is `side` x `side`."""
    data = bytearray(saved(Image.fromarray(RGB).convert(mode), form))
    if form == "TIFF":
        return with_tags(bytes(data), ImageWidth=side, ImageLength=side, RowsPerStrip=side)
    if form == "PPM":
        return bytes(data).replace(b"24 20", b"%d %d" % (side, side))
    marker, offset, layout = {
        "JPEG": (b"\xff\xc0", 5, ">HH"),
        "PNG": (b"IHDR", 4, ">II"),
        "WEBP": (b"\x9d\x01\x2a", 3, "<HH"),
        "AVIF": (b"ispe", 8, ">II"),
        "GIF": (b"GIF", 6, "<HH"),
        "BMP": (b"BM", 18, "<II"),
        "TGA": (b"", 12, "<HH"),
        "JPEG2000": (b"ihdr", 4, ">II"),
    }[form]
    struct.pack_into(layout, data, data.index(marker) + offset, side, side)
    if form == "PNG":
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    if form == "JPEG2000":
        struct.pack_into(">II", data, data.index(b"\xff\x4f\xff\x51") + 8, side, side)
    return bytes(data)


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
@pytest.mark.parametrize(
    ("form", "mode"), [*[(form, "RGB") for form in FORMS], ("JPEG", "CMYK"), ("PNG", "I;16")]
)
@pytest.mark.parametrize("side", [8000, 16000])
def test_a_tiny_image_with_a_huge_size_takes_no_memory(form, mode, side):
    data = declaring(form, side, mode)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_megabytes()
    for image in MODES:
        with pytest.raises(SampleError):
            decode("png", data, image=image)
    assert peak_megabytes() - before < 40


def test_a_large_blank_image_is_read():
    blank = Image.new("1", (6000, 6000))
    for data in (saved(blank, "PNG"), saved(blank, "TIFF", compression="group4")):
        assert decode("png", data).shape == (6000, 6000)


def test_a_tiny_array_with_a_huge_size_takes_no_memory():
    npy = written(np.save, np.zeros((1000, 1), "u1")).replace(
        b"1000, 1), }     ", b"1000, 999999), }"
    )
    tensor = torch.zeros(1).expand(30000, 30000)
    files = {"npy": npy, "pth": written(lambda file: torch.save({"x": tensor}, file))}
    tracemalloc.start()
    for field, data in files.items():
        with pytest.raises(SampleError):
            decode(field, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 << 20
