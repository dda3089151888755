"""Labels are not blended, depth is not destroyed, and fields that move together fit each other."""

import gzip
import json
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import assert_same, decode, noise, picture, saved, written
from wdsray.errors import SampleError, WdsrayWarning
from wdsray.image import CenterCrop, RandomResizedCrop
from wdsray.media.decoder import Decoder
from wdsray.tools.reshard import reshard

pytestmark = pytest.mark.filterwarnings("error::wdsray.errors.WdsrayWarning")

CROP = RandomResizedCrop((20, 24), flip=True)
PHOTO = saved(picture(), "JPEG")
LABELS = np.kron(noise(6, 8) % 3 * 20, np.ones((12, 12), "u1"))
COLOURS = noise(256, 3)
DEEP = noise(72, 96, 3, dtype="uint16")


def stored(folder, fields):
    folder.mkdir(exist_ok=True)
    return wdsray.read(write_shards(folder, [{"__key__": f"s{n}", **fields} for n in range(8)], 1))


def first_batch(samples, image):
    return next(iter(samples.decode(image=image).batch(8).loader(local=True, format="numpy")))


def paletted(labels):
    image = Image.fromarray(labels)
    image.putpalette(COLOURS.tobytes())
    return image


def npy(array):
    return written(np.save, array)


@pytest.mark.parametrize(
    ("field", "data", "crop"),
    [
        ("mask.png", saved(LABELS[:, :72], "PNG"), CROP.nearest()),
        ("png", saved(LABELS.T, "PNG"), CROP.nearest()),
        ("png", saved(LABELS[1:], "PNG"), replace(CROP, size=7).nearest()),
        ("png.gz", gzip.compress(saved(LABELS[:36], "PNG")), CROP.nearest()),
        ("depth.png", saved(noise(60, 60), "PNG"), CROP),
        ("npy", npy(np.zeros((30, 72, 96), "f4")), replace(CROP, depth="keep")),
        ("npy", npy(LABELS.T), CROP.nearest()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_or_array_must_fit_its_image(tmp_path, field, data, crop):
    samples = stored(tmp_path, {"jpg": PHOTO, field: data})
    with pytest.raises(SampleError, match=rf"'s0', field '{field}'.*'jpg' is 96 wide and 72 high"):
        first_batch(samples, {"jpg": CROP, field: crop})
    apart = first_batch(samples.decode(image={"jpg": CROP}, codecs={field: bytes}), {field: crop})
    assert apart[field].shape[1:3] == crop.shape


def test_a_scaled_mask_shows_its_images_region(tmp_path):
    crop = replace(CROP, box=True)
    files = {"jpg": PHOTO, "mask.png": saved(LABELS, "PNG"), "small.npy": npy(LABELS[::12, ::12])}
    options = {"jpg": crop, "mask.png": crop.nearest(), "small.npy": crop.nearest()}
    batch = first_batch(stored(tmp_path, files), options)
    assert (batch["small.npy"] == batch["mask.png"]).mean() > 0.99  # A tie is either's.
    np.testing.assert_allclose(batch["small.npy.box"] * [12, 12, 12, 12, 1], batch["jpg.box"], 1e-6)


def test_unrelated_pictures_need_not_fit(tmp_path):
    files = {"a.jpg": PHOTO, "b.png": saved(picture(30, 50), "PNG")}
    for option in (CROP, dict.fromkeys(files, CROP)):
        assert first_batch(stored(tmp_path, files), option)["b.png"].shape == (8, 20, 24, 3)
    masks = {"a.mask.png": saved(LABELS, "PNG"), "b.mask.png": saved(LABELS[:50, :30], "PNG")}
    options = dict.fromkeys(files, CROP) | dict.fromkeys(masks, CROP.nearest())
    assert first_batch(stored(tmp_path / "masks", files | masks), options)["b.mask.png"].ndim == 3


@pytest.mark.parametrize("crop", [CROP, replace(CROP, depth="keep", interpolation="bicubic")])
@pytest.mark.parametrize(
    ("field", "mask"),
    [("mask.png", LABELS), ("seg.png", paletted(LABELS)), ("gt.tif", COLOURS[LABELS])],
    ids=["grey", "palette", "colours"],
)
def test_a_named_mask_is_blended_only_if_asked(tmp_path, field, mask, crop):
    samples = stored(tmp_path, {"jpg": PHOTO, field: saved(mask, "PNG")})
    for option in (crop, {field: replace(crop, interpolation=None)}):
        with pytest.raises(SampleError, match=rf"(?s)field '{field}'.*blend.*nearest\(\)"):
            first_batch(samples, option)
    asked = first_batch(samples, {field: replace(crop, interpolation="bilinear")})
    assert len(np.unique(asked[field])) > 9


@pytest.mark.parametrize(
    ("mask", "crop", "others"),
    [
        (LABELS, CROP, {}),
        (LABELS.astype("u2") * 500, replace(CROP, depth="keep"), {}),
        (np.uint8([[0, 0, 0], [128, 0, 0], [224, 224, 192]])[LABELS // 20], CROP, {}),
        (LABELS * 6, CROP, {"jpg": PHOTO}),
        (COLOURS[LABELS], CROP, {"jpg": PHOTO}),
    ],
    ids=["dark", "deep", "VOC", "beside a photograph", "colours beside a photograph"],
)
def test_an_unnamed_mask_keeps_its_labels(tmp_path, mask, crop, others):
    samples = stored(tmp_path, {"png": saved(mask, "PNG"), **others})
    with pytest.warns(WdsrayWarning, match="'png' looks like a mask"):
        assert_same(np.unique(first_batch(samples, crop)["png"]), np.unique(mask))


@pytest.mark.parametrize(
    ("field", "image"),
    [
        ("png", COLOURS[LABELS]),
        ("png", paletted(LABELS)),
        ("png", np.where(LABELS, 255, 0).astype("u1")),
        ("label.png", picture()),
        ("masked.png", COLOURS[LABELS]),
    ],
    ids=["clip art", "palette", "drawing", "a label's photograph", "masked"],
)
def test_ordinary_pictures_are_smoothed(field, image):
    data = saved(image, "PNG")
    assert_same(
        decode(field, data, 3, image=CROP), replace(CROP, interpolation="bilinear")(data, 3)
    )


def hot(values):
    values = values.copy()
    values[0, :2] = 60000, 65535
    return values


@pytest.mark.parametrize(
    "data",
    [
        *[saved(DEEP[..., 0] >> 4, form) for form in ("TIFF", "PNG", "PPM", "JPEG2000")],
        saved(DEEP[..., 0] >> 2, "PNG"),
        saved(DEEP[..., 0] >> 8, "PNG"),
        saved(hot(DEEP[..., 0] >> 4), "PNG"),
        saved((DEEP[..., 0] >> 5) + 32768, "PNG"),
        saved((DEEP[..., 0] >> 4) / np.float32(65535), "TIFF"),
        imagecodecs.png_encode(DEEP >> 4),
        written(tifffile.imwrite, DEEP >> 4, photometric="rgb"),
    ],
    ids=lambda value: "",
)
def test_depth_is_destroyed_only_if_asked(data):
    for image in ("rgb", "gray", CROP):
        with pytest.raises(SampleError, match="depth='keep'"):
            decode("tif", data, image=image)
        with pytest.raises(SampleError, match="depth='keep'"):
            Decoder(image).stack("tif", [data, data], 0)
    assert decode("tif", data, image=replace(CROP, depth=8)).dtype == np.uint8
    assert decode("tif", data, image=replace(CROP, depth="keep")).itemsize > 1


@pytest.mark.parametrize(
    "values",
    [DEEP, DEEP >> 1, DEEP[..., 0], DEEP[..., 0] * 0, (DEEP[..., 0] >> 12) * 257],
    ids=["colour", "dim", "grey", "black", "dark 8 bits, widened"],
)
@pytest.mark.parametrize("write", [imagecodecs.png_encode, imagecodecs.tiff_encode])
def test_a_photograph_of_sixteen_bits_reads(values, write):
    wanted = np.broadcast_to(np.atleast_3d(values >> 8), (72, 96, 3)).astype("u1")
    for image in ("rgb", CenterCrop((72, 96))):
        assert_same(decode("png", write(values.copy()), image=image), wanted)


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        *[(saved(paletted(LABELS), form), LABELS) for form in ("PNG", "TIFF", "BMP")],
        (saved(paletted(LABELS), "PNG", transparency=0), LABELS),
        (saved(paletted(LABELS), "GIF", optimize=False), LABELS),
        (saved(np.dstack([LABELS] * 3), "PNG"), LABELS),
        (saved(LABELS.astype("u2") * 500, "PNG"), LABELS.astype("u2") * 500),
        *[(saved(LABELS > 0, form), (LABELS > 0).astype("u1")) for form in ("PNG", "TIFF")],
        (written(tifffile.imwrite, np.stack([LABELS] * 2)), np.stack([LABELS] * 2)),
    ],
    ids=lambda value: "",
)
def test_mask_mode_gives_class_ids(data, ids):
    assert_same(decode("png", data, image="mask"), ids)


def test_mask_mode_refuses_colours():
    with pytest.raises(SampleError, match="no class ids"):
        decode("png", saved(COLOURS[LABELS], "PNG"), image="mask")


def test_tensor_mode_puts_channels_first():
    frames, planes = noise(2, 6, 8, 3), DEEP.transpose(2, 0, 1)
    moving = saved(frames[0], "PNG", save_all=True, append_images=[Image.fromarray(frames[1])])
    for data, wanted in (
        (saved(frames[0], "PNG"), frames[0].transpose(2, 0, 1)),
        (saved(LABELS, "PNG"), LABELS[None]),
        (moving, frames.transpose(0, 3, 1, 2)),
        (written(tifffile.imwrite, planes, photometric="minisblack"), planes),
    ):
        found = decode("png", data, image="tensor")
        assert isinstance(found, torch.Tensor) and found.is_contiguous()
        assert_same(found.numpy(), wanted)
    parts = [saved(plane, "PNG") for plane in planes]
    assert_same(Decoder("tensor").stack("png", parts, 0).numpy(), planes)


def resized(tmp_path, fields, **options):
    samples = stored(tmp_path / "in", {"jpg": PHOTO, **fields})
    reshard(samples, str(tmp_path / "out"), resize=18, overwrite=True, **options)
    return wdsray.read(tmp_path / "out").decode()[0]


def test_resizing_takes_masks_and_arrays_along(tmp_path):
    labels = np.roll(LABELS, (1, 1), (0, 1))  # Their edges lie inside the small pixels.
    arrays = {
        "mask.png": labels,
        "png": labels * 6,
        "colours.png": COLOURS[labels],
        "ids.png": labels.astype("u2") * 500,
        "ids.tif": labels.astype("i4") << 24 | 1,
        "ids.npy": labels.astype("i8"),
    }
    forms = {"png": "PNG", "tif": "TIFF"}
    files = {
        name: npy(array) if name.endswith("npy") else saved(array, forms[name[-3:]])
        for name, array in arrays.items()
    }
    notes = {"points": 120, "face_bboxes": [[0.1, 0.2, 0.5, 0.9]]}
    others = {"first.npy": npy(np.stack([labels] * 2)), "e.npy": npy(DEEP[0, 0])}
    found = resized(tmp_path, files | others | {"json": json.dumps(notes).encode()})
    for name, array in arrays.items():
        assert_same(found[name], array[2::4, 2::4])
    assert_same(found["first.npy"], np.stack([labels[2::4, 2::4]] * 2))
    assert_same(found["e.npy"], DEEP[0, 0])
    assert (found["json"], found["jpg"].shape) == (notes, (18, 24, 3))


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("json", b'{"annotations": [{"bbox": [10, 20, 30, 40]}]}'),
        ("json", b'{"xmin": 10}'),
        ("boxes.json", b"[[10, 20, 30, 40]]"),
        ("boxes.txt", b"10 20 30 40"),
        ("xml", b"<bndbox><xmin>10</xmin></bndbox>"),
        ("npy", npy(np.float32([[10, 20, 30, 40]]))),
        ("keypoints.npy", npy(noise(17, 3))),
        ("flow.npy", npy(np.ones((72, 96, 2), "f4"))),
        ("npz", written(np.savez, mask=LABELS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resizing_leaves_nothing_in_the_old_pixels_unasked(tmp_path, field, data):
    with pytest.raises(SampleError, match=rf"(?s)field '{field}'.*--keep {field}"):
        resized(tmp_path, {field: data})
    assert resized(tmp_path, {field: data}, keep=[field])["jpg"].shape == (18, 24, 3)
