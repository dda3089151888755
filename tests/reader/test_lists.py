"""`select(images="*.jpg")`: a sample's files as one list."""

import numpy as np
import pytest

import wdsray
from tests.support.datasets import image_bytes, write_shards
from wdsray.image import CenterCrop, Normalize, RandomResizedCrop
from wdsray.media.encoder import encode
from wdsray.reader import fetch

NAMES = [["10.jpg", "2.JPG", "1.png"], [], ["jpg"], ["image_0.jpg", "image_1.jpg"]]
ORDERED = [[2, 1, 0], [], [0], [0, 1]]


def picture(number):
    return np.random.default_rng(number).integers(0, 256, (8 + number, 12, 3), np.uint8)


@pytest.fixture
def talks(tmp_path):
    stored = [
        {"__key__": f"t{n}", "txt": b"hello", "bin": b"unused"}
        | {name: image_bytes(picture(place)) for place, name in enumerate(names)}
        for n, names in enumerate(NAMES)
    ]
    return wdsray.read(write_shards(tmp_path / "talks", stored, 2))


BOTH = "*.jpg;*.png"


@pytest.mark.parametrize(
    "steps",
    [
        lambda s: s.select("txt", images=BOTH).decode(),
        lambda s: s.decode().select("txt", images=BOTH),
        lambda s: s.rename(images=BOTH).map(dict).decode(image={"images": "rgb"}),
        lambda s: s.rename(all=BOTH, words="txt").rename(images="all").decode(),
    ],
)
def test_the_matching_fields_come_in_natural_order(talks, steps):
    batch = steps(talks).batch(4)[0]
    assert [len(images) for images in batch["images"]] == [3, 0, 1, 2]
    for images, places in zip(batch["images"], ORDERED, strict=True):
        assert all(map(np.array_equal, images, map(picture, places)))
    assert not any(name.endswith(("jpg", "png")) for name in batch)


def test_a_crop_applies_to_each_and_its_boxes_are_a_list_too(talks):
    crop = RandomResizedCrop(6, box=True)
    before = talks.select(images=BOTH).decode(image=crop).batch(4)[0]
    after = talks.decode(image={BOTH: crop}).select(images=BOTH).batch(4)[0]
    assert [one.shape for one in before["images"][0]] == [(6, 6, 3)] * 3
    for name in ("images", "images.box"):
        assert all(map(np.array_equal, before[name], after[name]))
    assert [len(boxes or ()) for boxes in before["images.box"]] == [3, 0, 1, 2]


def test_each_image_of_a_list_is_normalised(talks):
    batches = talks.select(images=BOTH).decode(image=CenterCrop(6)).batch(4)
    images = next(iter(batches.loader(local=True, image_format=Normalize())))["images"]
    assert [len(own) for own in images] == [3, 0, 1, 2]
    assert np.allclose(images[0][1].permute(1, 2, 0) * 255, batches[0]["images"][0][1], atol=1e-3)


def test_recordings_keep_their_rates(tmp_path):
    clips = {f"{n}.wav": encode("wav", np.zeros(80, np.float32), rate=8000 * n) for n in (1, 2)}
    talk = wdsray.read(write_shards(tmp_path, [{"__key__": "a", **clips}], 1))
    assert talk.select(turns="*.wav").decode()[0]["turns.rate"] == [8000, 16000]


def test_only_the_matching_files_are_fetched(talks, monkeypatch):
    asked, real = [], fetch.fetch_directly
    monkeypatch.setattr(fetch, "fetch_directly", lambda *a: asked.extend(a[3]) or real(*a))
    talks.select(images="*.jpg").batch(4)[0]
    assert len(asked) == 5


def test_the_count_is_a_column_also_beside_a_source_of_text(talks, tmp_path):
    listed = talks.select("txt", "*.jpg.count", images=BOTH)
    frame = listed.metadata("*.jpg.count", "images.count")
    assert (
        frame["*.jpg.count"].tolist() == listed.batch(4)[0]["*.jpg.count"].tolist() == [2, 0, 1, 2]
    )
    assert frame["images.count"].tolist() == [3, 0, 1, 2]
    text = wdsray.read(write_shards(tmp_path / "text", [{"__key__": "x", "txt": b"hi"}], 1))
    mixed = wdsray.mix({"talks": talks, "text": text}, stop="all_exhausted")
    mixed = mixed.select("txt", images=BOTH).decode()
    bare = mixed.where("*.jpg.count", 0)
    assert {(sample["__key__"], len(sample["images"])) for sample in bare} == {("t1", 0), ("x", 0)}


def test_a_pattern_with_the_wrong_extension_is_refused(talks):
    with pytest.raises(wdsray.WdsrayError, match=r"(?s)\*\.jpeg.*match their extension"):
        talks.select(images="*.jpeg")[0]


@pytest.mark.parametrize("form", [lambda s: s, lambda s: s.batch(2)], ids=["samples", "batches"])
@pytest.mark.parametrize("decoded", [False, True])
def test_a_list_is_written_as_a_file_for_each_item(talks, tmp_path, form, decoded):
    listed = talks.select("txt", images=BOTH)
    wdsray.write(form(listed.decode() if decoded else listed), tmp_path / "out")
    written = wdsray.read(tmp_path / "out").decode().to_tuple("*.npy" if decoded else BOTH)
    for (images,), places in zip(written, ORDERED, strict=True):
        assert len(images) == len(places) and all(map(np.array_equal, images, map(picture, places)))


def test_screenshots_of_one_size_are_not_taken_for_each_others_masks(tmp_path):
    shot = image_bytes(np.kron(picture(0), np.ones((9, 9, 1), np.uint8)))
    talk = wdsray.read(write_shards(tmp_path, [{"__key__": "a", "0.png": shot, "1.png": shot}], 1))
    images = talk.select(images="*.png").decode(image=CenterCrop(20))[0]["images"]
    assert len(images) == 2 and all(np.array_equal(one, CenterCrop(20)(shot)) for one in images)
