"""Cells and tiles: the right pixels, from one fetch and one decode of their image."""

import gzip
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.datasets import image_bytes, write_shards
from wdsray.image import CenterCrop, Crop, RandomResizedCrop
from wdsray.media.encoder import encode
from wdsray.media.imaging import images
from wdsray.reader import fetch
from wdsray.reader.read import read

HEIGHT, WIDTH = 30, 44


def site(number, channels=3, dtype=np.uint16):
    top = np.iinfo(dtype).max
    return np.random.default_rng(number).integers(1, top, (HEIGHT, WIDTH, channels), dtype)


def window(image, left, top, height, width):
    padded = np.pad(image, [(100, 100), (100, 100), *[(0, 0)] * (image.ndim - 2)])
    return padded[top + 100 : top + 100 + height, left + 100 : left + 100 + width]


@pytest.fixture
def sites(tmp_path):
    stored = [
        {
            "__key__": f"p{n % 2}s{n}",
            "json": json.dumps({"plate": f"p{n % 2}"}).encode(),
            **{f"w{w}.png": image_bytes(site(n)[..., w]) for w in range(3)},
        }
        for n in range(4)
    ]
    folder = write_shards(tmp_path / "sites", stored, 2)
    return lambda **options: wdsray.read(folder, key="last_dot", channels=r"\.w(\d)", **options)


def cells_of(sites, centres):
    rows = [(f"p{n % 2}s{n}", c, x, y) for n in range(4) for c, (x, y) in enumerate(centres)]
    table = pd.DataFrame(rows, columns=["key", "cell", "x", "y"])
    return sites.join(table, on="key", duplicates="expand", id="cell")


@pytest.fixture
def work(monkeypatch):
    """Counts the images that this process decodes, and the members that it fetches."""
    counts, native, fetch_directly = Counter(), images.native, fetch.fetch_directly

    def decoding(*arguments, **options):
        counts["decoded"] += 1
        return native(*arguments, **options)

    def fetching(storage, shards, numbers, *rest):
        counts["fetched"] += len(numbers)
        return fetch_directly(storage, shards, numbers, *rest)

    monkeypatch.setattr(images, "native", decoding)
    monkeypatch.setattr(fetch, "fetch_directly", fetching)
    return counts


CENTRES = [(20, 15), (0, 0), (43.4, 29.6), (7.5, 3.49), (-0.3, 12)]
AROUND = Crop((8, 9), center=("x", "y"), depth="keep", box=True)


def test_a_cell_is_the_window_around_its_centre_and_its_site_is_decoded_once(sites, work):
    batch = cells_of(sites(), CENTRES).shuffle().decode(image=AROUND).select("png").batch(20)[0]
    assert work == {"decoded": 4 * 3, "fetched": 4 * 3}
    corners = [(16, 11), (-4, -4), (39, 26), (4, -1), (-4, 8)]
    for key, pixels, box in zip(batch["__key__"], batch["png"], batch["png.box"], strict=True):
        left, top = corners[int(key[-1])]
        assert np.array_equal(pixels, window(site(int(key[3])), left, top, 8, 9))
        assert box.tolist() == [left, top, left + 9, top + 8, 0]
    assert batch["png"].dtype == torch.uint16 and batch["__key__"] != sorted(batch["__key__"])


@pytest.mark.parametrize(
    "image", ["native", "tensor", RandomResizedCrop(8, depth="keep"), Crop(8, random=True, depth=8)]
)
def test_sharing_changes_no_value_even_if_a_map_writes_into_its_image(sites, work, image):
    def spoil(sample):
        sample["png"] = np.asarray(sample["png"])
        sample["png"][0] //= 2
        return sample

    cells = cells_of(sites(), CENTRES).shuffle().decode(image=image).map(spoil)
    together = list(cells.batch(20, collate=list)[0])
    assert work["decoded"] <= 4 * 3
    alone = [np.asarray(sample["png"]) for sample in cells]
    if isinstance(image, str):
        assert all(map(np.array_equal, alone, (sample["png"] for sample in together)))
    for place in (0, 7, 19):  # Read alone, with the seed that it has among the samples.
        assert np.array_equal(cells[place]["png"], alone[place])


@pytest.mark.parametrize(
    ("centre", "problem"),
    [((44, 3), "outside the image"), ((3, -1), "outside the image"), ((np.nan, 3), "two numbers")],
)
def test_a_bad_centre_follows_on_error(sites, centre, problem):
    def batch(**options):
        return cells_of(sites(**options), [(5, 5), centre]).decode(image=AROUND).batch(8)

    with pytest.raises(wdsray.SampleError, match=rf"(?s)p0s0#1.*png.*{problem}.*Fix"):
        next(iter(batch().loader(local=True)))
    kept = next(iter(batch(on_error="skip").loader(local=True)))["__key__"]
    assert kept == ["p0s0#0", "p1s1#0", "p0s2#0", "p1s3#0"]


def test_a_centre_needs_its_columns(sites):
    with pytest.raises(wdsray.WdsrayError, match="'x', 'y', but there is no such column"):
        sites().decode(image=AROUND)[0]


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 2**32))
@settings(max_examples=40)
def test_a_random_crop_covers_all_that_it_can_and_scales_nothing(height, width, seed):
    photo, crop = site(0, dtype=np.uint8), Crop((height, width), random=True)
    pixels, (left, top, *_) = crop(image_bytes(photo), seed), crop.region(WIDTH, HEIGHT, seed)
    assert np.array_equal(pixels, window(photo, left, top, height, width))
    assert pixels.all(-1).sum() == min(height, HEIGHT) * min(width, WIDTH)


def test_arrays_are_cropped_at_a_place_of_their_own(tmp_path):
    stored = [{"__key__": f"{n}", "npy": encode("npy", site(0))} for n in range(8)]
    arrays = wdsray.read(write_shards(tmp_path, stored, 1))
    for crop in (Crop(4, random=True, depth="keep"), RandomResizedCrop(4, depth="keep")):
        crops = arrays.decode(image={"npy": crop}).batch(8)[0]["npy"]
        assert len({one.tobytes() for one in crops.numpy()}) > 4


@pytest.fixture
def slides(tmp_path):
    def make(**fields):
        stored = [
            {
                "__key__": f"s{n}",
                "png": image_bytes(site(n, dtype=np.uint8)),
                "mask.png": image_bytes(site(n, dtype=np.uint8)[..., 0] // 64),
                "depth.npy.gz": gzip.compress(encode("npy", site(n)[..., 0])),
                "embedding.npy": encode("npy", np.arange(5)),
                **fields,
            }
            for n in range(2)
        ]
        return wdsray.read(write_shards(tmp_path / "slides", stored, 1))

    return make


@pytest.mark.parametrize(
    ("size", "overlap", "count"),
    [(16, 0, 6), ((10, 22), 0, 6), (16, 2, 6), (15, 5, 12), (64, 9, 1)],
)
def test_tiles_cover_the_image_and_all_that_lies_over_it(slides, work, size, overlap, count):
    tiles = slides().tile("png", size, overlap).decode()
    frame = tiles.metadata("tile.left", "tile.top", "png.width", "__parent__")
    height, width = size if isinstance(size, tuple) else (size, size)
    assert frame["__key__"].tolist() == [f"s{n}#{t}" for n in range(2) for t in range(count)]
    assert set(frame["png.width"]) == {width} and set(frame["__parent__"]) == {"s0", "s1"}
    batch, covered = tiles.batch_by("__parent__")[1], np.zeros((100, 120), bool)
    assert work["decoded"] == 2
    for row, corner in enumerate(frame[["tile.left", "tile.top"]][count:].values.tolist()):
        photo = window(site(1, dtype=np.uint8), *corner, height, width)
        assert np.array_equal(batch["png"][row], photo)
        assert np.array_equal(batch["mask.png"][row], photo[..., 0] // 64)
        depths = window(site(1)[..., 0], *corner, height, width)
        assert np.array_equal(batch["depth.npy.gz"][row], depths)
        covered[corner[1] : corner[1] + height, corner[0] : corner[0] + width] = True
    assert covered[:HEIGHT, :WIDTH].all() and batch["embedding.npy"].shape == (count, 5)


def test_every_mode_and_transform_works_on_the_tile(slides):
    photos, expected = slides().select("png"), window(site(0, dtype=np.uint8), 32, 16, 16, 16)

    def last(image):
        return photos.rename(image="png").tile("image", 16).decode(image=image)[5]["image"]

    assert np.array_equal(photos.decode().tile("png", 16)[5]["png"], expected)
    assert np.array_equal(last("rgb"), expected) and np.array_equal(last("pil"), expected)
    assert torch.equal(last("tensor"), torch.from_numpy(expected).permute(2, 0, 1))
    assert np.array_equal(last(Crop(4)), expected[6:10, 6:10])
    assert np.array_equal(last(CenterCrop(8)), CenterCrop(8)(image_bytes(expected)))


def test_a_large_images_tiles_are_not_parted_by_its_bytes(slides, work, monkeypatch):
    monkeypatch.setattr(fetch, "_PART_BYTES", 1000)
    tiles = slides().select("png").tile("png", 8).decode().batch(4)
    request = tiles._planner.request(0, np.arange(12))
    assert sum(len(result.keys) for result in read(tiles._planner.spec, request)) == 48
    assert work == {"decoded": 2, "fetched": 2}


def test_channels_are_tiled_together(sites):
    assert np.array_equal(
        sites().tile("png", 16).decode()[4]["png"], window(site(0), 16, 16, 16, 16)
    )


def test_what_cannot_be_tiled_is_refused(slides):
    with pytest.raises(ValueError, match="put it before map"):
        slides().decode().map(dict).tile("png", 8)
    with pytest.raises(wdsray.WdsrayError, match="add decode"):
        slides().tile("png", 8)[0]
    with pytest.raises(wdsray.WdsrayError, match=r"no column 'jpg\.height'"):
        len(slides().tile("jpg", 8))
    halved = slides(**{"mask.png": image_bytes(np.zeros((15, 22), np.uint8))})
    for image in ("native", {"png": Crop(4), "mask.png": Crop(4).nearest()}):
        with pytest.raises(wdsray.SampleError, match=r"(?s)mask\.png.*22 wide.*44 wide"):
            halved.tile("png", 8).decode(image=image)[0]
    with pytest.raises(wdsray.SampleError, match="Crop never scales"):
        halved.decode(image={"png": Crop(4), "mask.png": Crop(4).nearest()})[0]


def test_an_image_without_a_size_follows_on_error(tmp_path):
    good = {"__key__": "a", "png": image_bytes(site(0, dtype=np.uint8))}
    stored = [good, {"__key__": "b", "png": b"no image"}, {"__key__": "c", "cls": b"1"}]
    folder = write_shards(tmp_path, stored, 1)
    with pytest.raises(wdsray.SampleError, match="key 'b'"):
        len(wdsray.read(folder).tile("png", 32))
    errors = []
    assert len(wdsray.read(folder, on_error=errors.append).tile("png", 32)) == 2
    assert [error.key for error in errors] == ["b", "c"]


def test_tiles_resume_on_another_world_size_after_a_window(sites):
    batches = sites().window(3).tile("png", 16).shuffle().decode().batch(2)
    first = batches.loader(local=True, rank=0, world_size=1)
    seen = [*next(iter(first))["__key__"]]
    for rank in range(3):
        loader = batches.loader(local=True, rank=rank, world_size=3, tail="uneven")
        loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
        seen += [key for batch in loader for key in batch["__key__"]]
    assert sorted(seen) == sorted(sites().tile("png", 16).metadata()["__key__"])


@pytest.fixture
def lights(tmp_path):
    stored = [
        {
            "__key__": f"p{n}",
            "light.tif": encode("tif", site(10 + n)),
            "json": json.dumps({"plate": f"p{n}", "scope": 1}).encode(),
        }
        for n in range(3)
    ]
    return lambda **options: wdsray.read(write_shards(tmp_path / "lights", stored, 1), **options)


@pytest.mark.parametrize(
    ("on", "options"),
    [
        ("json.plate", {}),
        ("plate", {}),
        ({"plate": "__key__"}, {}),
        (["plate"], {"key_pattern": r"(?P<plate>p\d)"}),
    ],
)
def test_a_plates_image_is_fetched_and_decoded_once_for_a_batch(sites, lights, work, on, options):
    cells = cells_of(sites(key_pattern=r"(?P<plate>p\d)"), CENTRES[:2])
    both = cells.attach(lights(**options).select("light.tif"), on=on).shuffle()
    batch = both.decode(image=AROUND).select("png", "light.tif").batch(8)[0]
    assert work == {"decoded": 4 * 3 + 2, "fetched": 4 * 3 + 2}
    for key, light, box in zip(batch["__key__"], batch["light.tif"], batch["png.box"], strict=True):
        assert np.array_equal(light, window(site(10 + int(key[1])), *map(int, box[:2]), 8, 9))


def test_attaching_by_columns_names_what_does_not_match(sites, lights):
    other = lights().select("light.tif")
    with pytest.raises(wdsray.WdsrayError, match=r"(?s)'site' they have 's0'.*'p0'"):
        len(sites(key_pattern=r"(?P<site>s\d)").attach(other, on="site"))
    with pytest.raises(wdsray.WdsrayError, match=r"'json\.scope' stand more than once"):
        len(sites().attach(other, on={"json.plate": "json.scope"}))
    with pytest.raises(wdsray.WdsrayError, match="has no column 'barcode'"):
        len(sites().attach(other, on={"json.plate": "barcode"}))


def test_what_was_written_for_each_tile_is_attached_uncut(slides, tmp_path):
    tiles = slides().select("png").tile("png", 16)
    wdsray.write(tiles.decode().map(lambda s: {"pred.png": 255 - s["png"]}), tmp_path / "pred")
    both = slides().tile("png", 16).attach(wdsray.read(tmp_path / "pred"))
    for image in ("native", "tensor", Crop(4)):
        decoded = both.decode(image={"png": image, "pred.png": image})
        photo, predicted, parent = decoded.to_tuple("png", "pred.png", "__parent__")[10]
        assert np.array_equal(255 - photo, predicted) and parent == "s1"


def test_tiles_are_refused_where_they_would_be_wrong(sites, tmp_path):
    with pytest.raises(wdsray.WdsrayError, match=r"tile\(\) has cut that up"):
        cells_of(sites(), CENTRES).tile("png", 16).decode(image=AROUND)[0]
    stored = [{"__key__": "a", "npy": encode("npy", site(0).transpose(2, 0, 1)), "mp4": b"\0"}]
    odd = wdsray.read(write_shards(tmp_path / "odd", stored, 1))
    with pytest.raises(wdsray.WdsrayError, match="is a video"):
        len(odd.tile("mp4", 16))
    for pipeline in (odd.tile("npy", 16).decode(), odd.decode(image={"npy": Crop(4).nearest()})):
        with pytest.raises(wdsray.SampleError, match="channels first"):
            pipeline[0]
    with pytest.raises(wdsray.WdsrayError, match="name the axis"):
        odd.decode().stats("npy")
