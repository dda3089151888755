"""`Samples.stats`."""

import numpy as np
import pytest

import wdsray
from tests.support.datasets import image_bytes, screen, write_shards
from wdsray import SampleError, WdsrayError
from wdsray.media.encoder import encode


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("wdsray.columns.moments._BLOCK_VALUES", 50)
    monkeypatch.setattr("wdsray.columns.moments._BLOCK_SAMPLES", 3)


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("wells"), screen(), 3))


def stored(folder, arrays, **options):
    rows = [{"__key__": f"a{n}", "npy": encode("npy", array)} for n, array in enumerate(arrays)]
    return wdsray.read(write_shards(folder, rows, 2), **options).decode()


def assert_describes(row, images):
    """Compare with NumPy on all the pixels at once. Channels are last."""
    pixels = np.concatenate([image.reshape(-1, image.shape[-1]) for image in images]).astype(float)
    pixels[np.isinf(pixels)] = np.nan
    assert row["count"].tolist() == (~np.isnan(pixels)).sum(axis=0).tolist()
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(row[name], getattr(np, f"nan{name}")(pixels, axis=0), 1e-7)


@pytest.mark.parametrize(
    ("dtype", "middle", "spread"),
    [("uint16", 65_000, 100), ("int16", 0, 8000), ("float16", 6e4, 500), ("float64", 1e8, 1)],
)
def test_large_values_with_a_small_spread_and_gaps(tmp_path, dtype, middle, spread):
    rng = np.random.default_rng(0)
    images = [rng.normal(middle, spread, (4 + n, 9, 5)).astype(dtype) for n in range(8)]
    if dtype.startswith("float"):
        images[0][...] = images[1][..., 2] = images[2][0, 0] = np.nan
        images[3][1, 1, 1] = np.inf
    assert_describes(stored(tmp_path, images).stats("npy").iloc[0], images)


def test_a_channel_without_values_has_no_mean(tmp_path):
    [row] = stored(tmp_path, [np.array([[[1, np.nan]]])] * 2).stats("npy").to_numpy()
    np.testing.assert_equal(list(row), [[2, 0], [1, np.nan], [0, np.nan], [1, np.nan], [1, np.nan]])


def test_each_group_is_normalised_by_its_joined_row(wells):
    decoded = wells.where("cls", [0, 1]).shuffle().decode()
    plates = decoded.stats("png", by="json.experiment")
    assert list(plates) == ["json.experiment", "count", "mean", "std", "min", "max"]
    own = decoded.where("json.experiment", "e01")
    images = [own[n]["png"] for n in range(len(own))]
    assert_describes(plates.set_index("json.experiment").loc["e01"], images)
    joined = decoded.join(plates, on=["json.experiment"])
    normal = joined.map(lambda s: {"x": (s["png"] - s["mean"]) / s["std"]})
    after = normal.stats("x", by="json.experiment")
    assert len(after) == 13
    np.testing.assert_allclose(np.stack(after["mean"]), 0, atol=1e-12)
    np.testing.assert_allclose(np.stack(after["std"]), 1)


def test_the_channels_are_found_in_every_layout(wells):
    wells = wells.take(4)
    images = [wells.decode()[n]["png"] for n in range(4)]
    first = wells.decode().map(lambda s: {"png": s["png"].transpose(2, 0, 1)})
    halves = wells.decode().map(lambda s: {"png": [s["png"][:3], s["png"][3:]]})
    for frame in (
        wells.decode(image="tensor").stats("png"),
        wells.decode(image="pil").stats("jpg;png"),
        first.stats("png", axis=0),
        halves.stats("png"),
        wells.tile("png", 4).decode().stats("png"),
        wells.select(images="*png").decode().stats("images"),
        wells.repeat(2).decode().stats("png"),
    ):
        assert_describes(frame.iloc[0], images)
    red = wells.decode().map(lambda s: {"red": s["png"][..., 0]})
    assert_describes(red.stats("red").iloc[0], [image[..., :1] for image in images])


def test_only_the_epochs_samples_are_read_and_only_once(wells, tmp_path):
    log = tmp_path / "log"

    def noted(sample, path=str(log)):
        with open(path, "a") as file:
            file.write(".")
        return sample

    some = wells.shuffle().take(60).decode().map(noted)
    assert some.stats("png")["count"][0].tolist() == [60 * 64] * 3
    assert len(log.read_text()) == 60
    assert len(some.stats("png", by="cls")) == 3
    assert len(log.read_text()) <= 60 + 16  # A few are checked.


def test_sources_of_a_mix_may_differ_in_channels_or_lack_the_field(wells, tmp_path):
    grey = [{"__key__": "grey", "png": image_bytes(np.full((2, 2), 7, np.uint8))}]
    sources = {
        "wells": wells.take(2),
        "grey": wdsray.read(write_shards(tmp_path / "grey", grey, 1)),
        "other": stored(tmp_path / "other", [np.ones(2)] * 2),
    }
    mixed = wdsray.mix(sources, stop="all_exhausted").decode()
    frame = mixed.stats("png", by="__source__")
    assert dict(zip(frame["__source__"], map(len, frame["mean"]), strict=True)) == {
        "wells": 3,
        "grey": 1,
    }
    with pytest.raises(WdsrayError, match="has 3 channels, and 'grey' of the same group has 1"):
        mixed.stats("png")


def test_a_bad_sample_follows_on_error(tmp_path):
    rows = [{"__key__": "a", "npy": encode("npy", np.ones(3))}, {"__key__": "b", "npy": b"spoiled"}]
    folder = write_shards(tmp_path, rows, 1)
    with pytest.raises(SampleError, match="key 'b'"):
        wdsray.read(folder).decode().stats("npy")
    assert wdsray.read(folder, on_error="skip").decode().stats("npy")["count"][0] == [3]


def test_mistakes_are_named(wells, tmp_path):
    wells = wells.take(2)
    for measure, message in [
        (lambda: wells.stats("png"), r"put decode\(\) before"),
        (lambda: wells.decode().stats("pgn"), "none of the 2 samples has a value for 'pgn'"),
        (lambda: wells.decode().stats("png", axis=3), r"the shape \(8, 8, 3\)"),
        (lambda: wells.decode().to_tuple("png").stats("png"), r"before to_tuple\(\)"),
        (lambda: stored(tmp_path, [np.ones((2, 9, 99))] * 2).stats("npy"), "with axis="),
    ]:
        with pytest.raises((WdsrayError, ValueError), match=message):
            measure()
