"""What `batch_by_shape` promises."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import wdsray
from tests.resume.runs import Run
from tests.support.datasets import write_tar
from tests.support.plans import column, imagine, order_of
from wdsray.common import arrow
from wdsray.errors import SampleError, WdsrayError
from wdsray.pipeline.planner import Planner

TALL, SQUARE, WIDE = SHAPES = [(32, 16), (24, 24), (16, 32)]


def picture(height, width, format="JPEG", orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.new("RGB", (width, height)).save(file, format, exif=exif)
    return file.getvalue()


def shapes_of(selection):
    return list(zip(*(selection.mark(side).tolist() for side in ("height", "width")), strict=True))


def planned_shapes(batches):
    plan = batches.plan()
    return dict(zip(plan["__key__"], zip(plan["height"], plan["width"], strict=True), strict=True))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """The first letter of a key tells the shape that its image is nearest to."""
    sizes = {"t": (40, 22), "s": (30, 33), "w": (20, 45)}
    files = [(f"{kind}{n}.jpg", picture(*sizes[kind])) for n in range(7) for kind in sizes]
    return write_tar(tmp_path_factory.mktemp("photos") / "photos.tar", files)


def shape_of(key):
    return {"t": TALL, "s": SQUARE, "w": WIDE}[key[0]]


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_sample_goes_to_the_nearest_log_ratio_and_only_last_batches_are_short(
    window, drop_last
):
    shapes = np.array([(64, 64), (96, 40), (48, 80), (80, 56), (32, 90)])
    samples = wdsray.mix(
        {"a": imagine(700), "b": imagine(300)}, stop="all_exhausted_without_replacement"
    )
    samples = (samples.window(window) if window else samples).shuffle()
    order = order_of(samples.batch_by_shape("jpg", 16, shapes, drop_last=drop_last))
    picks = order.whole(0)
    ratios = column("jpg.width", picks.ids) / column("jpg.height", picks.ids)
    distances = np.abs(np.log(ratios[:, None] * shapes[:, 0] / shapes[:, 1]))
    assert shapes_of(picks) == list(map(tuple, shapes[distances.argmin(axis=1)].tolist()))
    batches = np.repeat(np.arange(len(picks.sizes)), picks.sizes)
    assert len(set(zip(batches, shapes_of(picks), strict=True))) == len(picks.sizes)
    assert (picks.sizes < 16).sum() <= (0 if drop_last else len(shapes))
    assert len(set(picks.ids)) == len(picks.ids) >= (1000 - 15 * len(shapes) if drop_last else 1000)
    assert order.length(1) == order.length(0)


@pytest.mark.parametrize("window", [None, 512])
def test_every_part_of_an_epoch_has_the_same_mixture_of_buckets(window):
    samples = (imagine(40_000).window(window) if window else imagine(40_000)).shuffle()
    shapes = shapes_of(order_of(samples.batch_by_shape("jpg", 8, 256 * 256)).whole(0))
    for start in range(0, 40_000, 10_000):
        part = Counter(shapes[start : start + 10_000])
        for shape, count in Counter(shapes).items():
            assert part[shape] / 10_000 == pytest.approx(count / 40_000, abs=0.04)


def test_a_pixel_count_gives_the_largest_shapes_within_it():
    def buckets(pixels):
        return imagine(1).batch_by_shape("jpg", 1, pixels)._pipeline.steps[0].buckets

    assert buckets(256 * 256) == [(512, 128), (320, 192), (256, 256), (192, 320), (128, 512)]
    assert buckets(64 * 64) == [(64, 64)]
    assert (512, 512) in buckets(640 * 480)
    assert {(1024, 1024), (896, 1152), (1216, 832), (768, 1344)} < set(buckets(1024 * 1024))


def test_the_loader_names_each_batchs_shape(photos):
    bucketed = wdsray.read(photos).shuffle().batch_by_shape("jpg", 3, SHAPES)
    plain = wdsray.read(photos).batch(3)
    loader = wdsray.mix({"a": bucketed, "b": plain}).repeat(2).loader(local=True)
    for batch in loader:
        expected = {
            shape_of(key) if batch["__source__"][0] == "a" else None for key in batch["__key__"]
        }
        assert expected == {loader.info.group}


def test_the_reader_is_told_the_shape_after_later_steps(photos):
    def bucketed(scale):
        shapes = [(scale * height, scale * width) for height, width in SHAPES]
        return wdsray.read(photos).window(4).shuffle().batch_by_shape("jpg", 2, shapes)

    batches = wdsray.mix({"small": bucketed(1), "large": bucketed(2)}).repeat().with_epoch(40)
    request = Planner(batches._pipeline).request(1, np.arange(40)[::-1])
    keys, scales = request.samples["key"].to_pylist(), arrow.numbers(request.samples["leaf"]) + 1
    told = [arrow.numbers(request.joined[None, side]) for side in ("__height__", "__width__")]
    assert set(scales) == {1, 2}
    assert (np.transpose(told) == np.array(list(map(shape_of, keys))) * scales[:, None]).all()


@pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")
@pytest.mark.parametrize("adapt", [False, True])
def test_a_resumed_run_keeps_the_shapes(photos, adapt):
    def batches(size):
        bucketed = wdsray.read(photos).window(8).shuffle().batch_by_shape("jpg", size, SHAPES)
        return wdsray.mix({"a": bucketed})

    first = Run(batches(2))
    seen = first.keys(3)
    second = Run(batches(3 if adapt else 2), first.state(), adapt=adapt, ranks=2)
    rest = second.rest_of_epoch()
    assert len({*seen, *rest}) == len(seen + rest) == 21
    assert [s for step in second.selections for s in shapes_of(step)] == list(map(shape_of, rest))


def test_an_image_goes_by_the_size_that_it_is_decoded_to(tmp_path):
    files = [(f"{turn}.jpg", picture(20, 40, orientation=turn)) for turn in range(1, 9)]
    files += [(f"p{turn}.png", picture(20, 40, "PNG", turn)) for turn in (1, 6)]
    samples = wdsray.read(write_tar(tmp_path / "turned.tar", files))
    for named, field in (samples, "jpg;png"), (samples.rename(image="jpg;png"), "image"):
        decoded = named.decode().select(field).batch_by_shape(field, 9, SHAPES)
        loader = decoded.loader(local=True)
        found = [(batch[field.split(";")[0]].shape[:3], loader.info.group) for batch in loader]
        assert found == [((5, 20, 40), WIDE), ((5, 40, 20), TALL)]
        with pytest.raises(ValueError, match="upright=False"):
            named.decode(upright=False).batch_by_shape(field, 9, SHAPES)


def test_sizes_may_be_stored_beside_the_image(tmp_path):
    files = [("a.jpg", picture(20, 40, orientation=6)), ("a.json", b'{"height": 20, "width": 40}')]
    samples = wdsray.read(write_tar(tmp_path / "a.tar", files)).decode(upright=False)
    assert planned_shapes(samples.batch_by_shape("json", 1, SHAPES)) == {"a": WIDE}


@pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")
@pytest.mark.parametrize(
    ("bad", "field", "message"),
    [
        (("bad.jpg", b"no image"), "jpg", "jpg"),
        (("bad.png", picture(8, 8, "PNG")), "jpg", "no height and width.*jpg;png"),
        (("bad.json", b'{"height": 0, "width": 5}'), "json", "no height and width"),
        (("bad.json", b'{"height": 5}'), "json", "no height and width"),
    ],
)
def test_a_sample_without_a_size_follows_on_error(tmp_path, bad, field, message):
    good = [("good.jpg", picture(8, 8)), ("good.json", b'{"height": 8, "width": 8}')]
    shard = write_tar(tmp_path / "some.tar", [*good, bad])
    with pytest.raises(SampleError, match=f"(?s){message}") as caught:
        wdsray.read(shard).batch_by_shape(field, 2, SHAPES).plan()
    assert caught.value.key == "bad" and "some.tar" in str(caught.value)
    loader = wdsray.read(shard, on_error="skip").batch_by_shape(field, 2, SHAPES).loader(local=True)
    assert [batch["__key__"] for batch in loader] == [["good"]]
    assert loader.stats()["skipped_samples"] == 1


def test_sizes_that_are_no_numbers_are_refused(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("a.json", b'{"height": "8", "width": "8"}')])
    with pytest.raises(WdsrayError, match="needs numbers"):
        wdsray.read(shard).batch_by_shape("json", 2, SHAPES).plan()


@pytest.mark.parametrize(
    "shapes", [512, [], (64, 64), [(64, 0)], [(64, 64.5)], [(1, 2, 3)], [(32, 32), (64, 64)], None]
)
def test_shapes_that_cannot_be_meant_are_refused(shapes):
    with pytest.raises((TypeError, ValueError), match="shapes"):
        imagine(1).batch_by_shape("jpg", 2, shapes)
