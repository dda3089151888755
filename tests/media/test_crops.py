"""A transform for each field: masks, full depth, views, boxes and `Normalize`."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import assert_same, decode, noise, picture, saved, written
from wdsray.errors import WdsrayWarning
from wdsray.image import CenterCrop, Normalize, RandomResizedCrop
from wdsray.media.crops import resize
from wdsray.media.decoder import Decoder

pytestmark = pytest.mark.filterwarnings("error::wdsray.errors.WdsrayWarning")

CROP = RandomResizedCrop((20, 24), flip=True)
LABELS = np.kron(noise(6, 8) % 5 * 20, np.ones((12, 12), "u1"))


def stored(tmp_path, fields, count=6):
    samples = [{"__key__": f"s{number}", **fields} for number in range(count)]
    return wdsray.read(write_shards(tmp_path, samples, 1))


def batch_of(samples, **options):
    return next(iter(samples.batch(6).loader(local=True, **{"format": "numpy", **options})))


def pillow(plane, transform, seed):
    """The transform's result in floats."""
    region, image = transform.region(*plane.shape[::-1], seed), Image.fromarray(plane.astype("f4"))
    image, box = (image, region[:4]) if region.blend else (image.crop(region[:4]), None)
    small = image.resize(transform.shape[::-1], Image.Resampling[transform.filter.upper()], box)
    return np.asarray(small)[:, ::-1] if region.flip else np.asarray(small)


def paletted(labels):
    image = Image.fromarray(labels)
    image.putpalette(noise(768).tobytes())
    return image


@pytest.mark.parametrize("crop", [CROP, CenterCrop(30, resize=41), CenterCrop(150)], ids=str)
@pytest.mark.parametrize(
    ("labels", "data"),
    [
        (LABELS, saved(LABELS, "PNG")),
        (LABELS, saved(paletted(LABELS), "PNG")),
        (LABELS, saved(paletted(LABELS), "TIFF")),
        (LABELS.astype("u2") * 500, saved(LABELS.astype("u2") * 500, "PNG")),
        (LABELS.astype("i8") << 54 | 1, written(np.save, LABELS.astype("i8") << 54 | 1)),
        (LABELS.astype("i4") - 1, written(tifffile.imwrite, LABELS.astype("i4") - 1)),
    ],
    ids=["grey", "palette", "palette tiff", "16 bits", "npy", "signed"],
)
def test_a_mask_keeps_its_labels_and_stays_aligned(crop, labels, data):
    ramps = np.stack([*np.indices(labels.shape), np.zeros_like(LABELS)], -1).astype("f4")

    exact = replace(crop, depth="keep")
    for seed in range(8):
        mask = crop.nearest()(data, seed)
        assert (mask.dtype, mask.shape) == (labels.dtype, crop.shape)
        # An image of coordinates says where each of its output pixels came from.
        rows, columns, _ = np.moveaxis(exact(written(np.save, ramps), seed), -1, 0)
        near = [
            labels[
                np.rint(rows + dy).astype(int).clip(0, 71),
                np.rint(columns + dx).astype(int).clip(0, 95),
            ]
            for dy in (-0.1, 0.1)
            for dx in (-0.1, 0.1)
        ]
        assert (np.array(near) == mask).any(0)[1:-1, 1:-1].all()
        assert set(mask.ravel()) <= set(labels.ravel())


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "f4", "f8"])
def test_kept_depth_matches_a_float_reference(dtype, interpolation):
    top = 255 if dtype == "u1" else 4095
    values = (noise(50, 60, 5, dtype="uint16") / 65535 * top / 2 + top / 2).astype(dtype)
    data = written(tifffile.imwrite, values, photometric="minisblack", planarconfig="contig")
    options = {"depth": "keep", "interpolation": interpolation}
    for crop in (RandomResizedCrop(24, flip=True, **options), CenterCrop(17, resize=20, **options)):
        for seed in range(4):
            found = crop(data, seed)
            wanted = np.stack([pillow(values[..., n], crop, seed) for n in range(5)], -1)
            assert found.dtype == dtype
            np.testing.assert_allclose(found, wanted.clip(0, 255 if top == 255 else None), 0.005)


def test_kept_depth_covers_channel_files_pages_and_frames():
    crop, values = RandomResizedCrop(9, flip=True, depth="keep"), noise(5, 30, 40, dtype="uint16")
    parts = [saved(plane, "PNG") for plane in values]
    each = np.stack([crop(part, 3) for part in parts])
    assert_same(Decoder(crop).stack("png", parts, 3), np.moveaxis(each, 0, -1))
    for options in ({}, {"planarconfig": "separate"}):
        pages = written(tifffile.imwrite, values, photometric="minisblack", **options)
        assert_same(crop(pages, 3), np.moveaxis(each, 0, -1))
    frames = np.stack([values, values])
    movie = written(tifffile.imwrite, frames, imagej=True, metadata={"axes": "TCYX"})
    assert_same(crop(movie, 3), np.stack([np.moveaxis(each, 0, -1)] * 2))


@pytest.mark.skipif(not (resize.extension() and resize.cykooz()), reason="one of the two is absent")
def test_the_extension_gives_the_pixels_of_cykooz_resizer(monkeypatch):
    rng, cases = np.random.default_rng(0), []
    for seed in range(300):
        data = saved(noise(*rng.integers(1, 150, 2), 3, seed=seed), "BMP")
        size, options = (
            tuple(rng.integers(1, 70, 2).tolist()),
            {"interpolation": ["bilinear", "bicubic"][seed % 2]},
        )
        crop = (
            RandomResizedCrop(size, flip=True, **options)
            if seed % 3
            else CenterCrop(size, **options)
        )
        cases.append((crop, data, seed, crop(data, seed)))
    monkeypatch.setattr(resize, "extension", lambda: None)
    for crop, data, seed, found in cases:
        assert_same(found, crop(data, seed))


@pytest.mark.parametrize("library", [resize.cykooz(), None], ids=["cykooz", "pillow"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_each_filter_matches_pillow_with_or_without_cykooz(monkeypatch, library, interpolation):
    monkeypatch.setattr(resize, "cykooz", lambda: library)
    monkeypatch.setattr(resize, "extension", lambda: None)
    image = picture()
    data, options = saved(image, "PNG"), {"interpolation": interpolation}
    for crop in (RandomResizedCrop(37, flip=True, **options), CenterCrop(21, resize=24, **options)):
        for seed in range(4):
            wanted = np.stack([pillow(np.asarray(band), crop, seed) for band in image.split()], -1)
            off = np.abs(crop(data, seed) - wanted.clip(0, 255)) > 2
            assert off.mean() <= (0.06 if interpolation == "nearest" else 0)  # A tie is either's.


def test_each_field_has_its_own_option(tmp_path):
    files = {"jpg": saved(picture(), "JPEG"), "mask.png": saved(LABELS, "PNG")}
    samples = stored(tmp_path, files | {"png": saved(LABELS, "PNG"), "b.png": files["jpg"]})
    options = {"photo": CROP, "mask.png": CROP.nearest(), "b.png;c.png": "gray"}
    batch = batch_of(samples.rename(photo="jpg").decode(image=options))
    shapes = [batch[name].shape[1:] for name in ("photo", "mask.png", "png", "b.png")]
    assert shapes == [(20, 24, 3), (20, 24), (72, 96), (72, 96)]
    assert_same(batch["photo"], batch_of(samples.select("jpg").decode(image=CROP))["jpg"])
    with pytest.raises(wdsray.WdsrayError, match=r"'msk\.png'.*'mask\.png'"):
        batch_of(samples.decode(image={"msk.png": CROP}))


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_views_are_independent_and_boxes_say_where_they_lie(tmp_path, form):
    data = saved(picture(), form)
    big, small = (RandomResizedCrop(side, flip=True, box=True) for side in (32, 13))
    samples, views = stored(tmp_path, {"jpg": data}), {"jpg": [big, big, small]}
    picked = samples.decode(image=views).rename(x="jpg").select("x")
    together = batch_of(picked)
    alone = batch_of(samples.map(dict).decode(image=views).to_tuple("jpg", "jpg.box"))
    assert_same(alone, (together["x"], together["x.box"]))
    boxes, whole = np.concatenate([*alone[1]]), Image.fromarray(decode("jpg", data))
    assert len(np.unique(boxes, axis=0)) == 18 and set(boxes[:, 4]) == {0, 1}
    for pixels, box in zip((row for view in alone[0] for row in view), boxes, strict=True):
        wanted = np.asarray(
            whole.crop(tuple(box[:4].astype(int))).resize(pixels.shape[:2], Image.BILINEAR)
        )
        assert np.abs(pixels[:, :: -1 if box[4] else 1].astype(int) - wanted).max() <= 2


def test_the_loader_normalizes(tmp_path):
    samples = stored(tmp_path, {"jpg": saved(picture(), "JPEG"), "mask.png": saved(LABELS, "PNG")})
    pairs = samples.decode(image={"jpg": [CROP, CROP], "mask.png": CROP.nearest()})
    batch = batch_of(pairs, format="torch", image_format=Normalize())
    wanted = torch.from_numpy(batch_of(pairs)["jpg"][1]).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(batch["jpg"][1], wanted)
    assert (batch["mask.png"].dtype, batch["mask.png"].shape) == (torch.uint8, (6, 20, 24))


def test_an_animation_gives_its_first_frame():
    frames = [picture(seed=seed) for seed in range(3)]
    data = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    first = decode("gif", data)[0]
    assert_same(decode("gif", data, image="rgb"), first)
    assert_same(decode("gif", data, image=CROP), CROP(saved(first, "PNG"), 0))


def test_normalize_finds_the_images_and_leaves_masks():
    images, mask = torch.from_numpy(noise(2, 4, 5, 3)), torch.from_numpy(noise(2, 4, 5))
    mean, std = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1.0, 0.5, 0.25])
    wanted, normalize = ((images / 255 - mean) / std).permute(0, 3, 1, 2), Normalize(mean, std)
    batch = normalize({"x": images, "views": [images], "clip": images[:, None], "mask": mask})
    for found in (batch["x"], batch["views"][0], batch["clip"][:, 0], normalize((images, 1))[0]):
        torch.testing.assert_close(found, wanted)
    assert batch["mask"] is mask and batch["x"].is_contiguous()
    deep = torch.from_numpy(np.full((1, 2, 2), 65535, "u2"))
    assert Normalize(0.5, 0.25)(deep).tolist() == [[[[2, 2], [2, 2]]]]
    assert Normalize(535, 1000, scale=False, fields=1)((images, deep))[1].unique().tolist() == [65]
    with pytest.raises(wdsray.WdsrayError, match="scale=False"):
        Normalize(128, 64)(images)
    with pytest.warns(WdsrayWarning, match="no images"):
        Normalize((0, 0), 1)({"x": images})


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("image", ["rgb", "tensor", CenterCrop((72, 96))], ids=str)
def test_normalize_takes_only_what_was_decoded_as_an_image(tmp_path, image, dtype):
    points, photo = noise(2, 17, 3).astype(dtype), np.asarray(picture())
    files = {"png": saved(photo, "PNG"), "npy": written(np.save, points)}
    samples = stored(tmp_path, files | {"mask.png": saved(np.dstack([LABELS] * 3), "PNG")})
    decoded = samples.decode(image={"png": image})
    wanted = torch.from_numpy(np.stack([photo] * 6)).permute(0, 3, 1, 2) / 255
    for pipeline, names in (
        (decoded, ("png", "npy", "mask.png")),
        (decoded.rename(x="png", y="npy", z="mask.png"), "xyz"),
        (decoded.to_tuple("npy", "png", "mask.png"), (1, 0, 2)),
        (decoded.map(lambda one: one | {"points": one["npy"]}), ("png", "points", "mask.png")),
    ):
        batch = batch_of(pipeline, format="torch", image_format=Normalize((0, 0, 0)))
        pixels, keypoints, mask = (batch[name] for name in names)
        torch.testing.assert_close(pixels, wanted)
        assert_same(keypoints[0].numpy(), points)
        assert mask.dtype == torch.uint8
