"""A fused transform in the loader, which decodes a batch's images together and reuses memory."""

import gzip

import numpy as np
import pytest

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import picture, saved

CROP = wdsray.image.RandomResizedCrop((150, 160), flip=True)  # Four of these are a large array.
COUNT, BROKEN = 48, {"s05", "s22"}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    forms = [
        ("jpg", lambda image: saved(image, "JPEG")),
        ("png", lambda image: saved(image, "PNG")),
        ("jpg", lambda image: saved(image.convert("L"), "JPEG", progressive=True)),
        ("jpg", lambda image: saved(image.convert("CMYK"), "JPEG")),
        ("png.gz", lambda image: gzip.compress(saved(image, "PNG"))),
    ]
    samples = []
    for number in range(COUNT):
        key, (field, save) = f"s{number:02d}", forms[number % len(forms)]
        data, other = save(picture(90 + number, 72, number)), saved(picture(seed=number), "JPEG")
        data = data[: len(data) // 2] if key in BROKEN else data
        samples.append({"__key__": key, field: data, "other.jpg": other})
    folder = write_shards(tmp_path_factory.mktemp("pictures"), samples, 2)
    return wdsray.read(folder, on_error="skip").shuffle()


def delivered(batches):
    with batches.loader(format="numpy", local=True) as loader:
        return [(batch, loader.info.keys) for batch in loader], loader.stats()


def test_a_batch_equals_its_images_decoded_one_by_one(pictures):
    # A map before decode() makes the steps run on one sample at a time.
    named = pictures.rename(image="jpg;png;png.gz")
    (together, stats), (alone, _) = (
        delivered(samples.decode(image=CROP).batch(4)) for samples in (named, named.map(dict))
    )
    assert {key for _, keys in together for key in keys}.isdisjoint(BROKEN)
    assert sum(len(keys) for _, keys in together) == stats["samples"] == COUNT - len(BROKEN)
    np.testing.assert_equal(together, alone)


def test_a_broken_image_is_named(tmp_path):
    whole = saved(picture(), "JPEG")
    samples = [{"__key__": "good", "jpg": whole}, {"__key__": "cut", "jpg": whole[:900]}]
    batches = wdsray.read(write_shards(tmp_path, samples, 1)).decode(image=CROP).batch(2)
    with pytest.raises(wdsray.SampleError, match="part-000") as caught:
        delivered(batches)
    assert (caught.value.key, caught.value.field) == ("cut", "jpg")


def darken_then_collate(samples):
    batch = wdsray.collate(samples)
    batch[0][:] = 0
    return batch[0], np.stack([sample[0] for sample in samples])


def test_editing_one_array_changes_no_other(pictures):
    twice = pictures.select("other.jpg").decode(image=CROP).to_tuple("other.jpg", "other.jpg")
    (first, second), _ = delivered(twice.take(4).batch(4))[0][0]
    assert first.any() and not np.shares_memory(first, second)
    (dark, kept), _ = delivered(twice.take(4).batch(4, collate=darken_then_collate))[0][0]
    assert not dark.any()
    np.testing.assert_array_equal(kept, first)


def test_a_view_outlives_its_batch(pictures, workers):
    samples = pictures.select("other.jpg").decode(image=CROP).repeat(4)
    views, copies = [], []
    with samples.batch(4).loader() as loader:
        for step, batch in enumerate(loader):
            if step % 3 == 0:
                views.append(batch["other.jpg"][1:3].numpy()[:, ::2])
                copies.append(views[-1].copy())
    np.testing.assert_equal(views, copies)
