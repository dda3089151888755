"""Which fields `batch_packed` packs, and what becomes of the others."""

import json

import numpy as np
import pytest

import wdsray
from tests.support.datasets import image_bytes, write_tar

pytestmark = pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")


def stored(folder, facts, extra=(), **options):
    """Samples with these JSON fields, keyed by their numbers."""
    files = [(f"{n}.json", json.dumps(own).encode()) for n, own in enumerate(facts)]
    return wdsray.read(write_tar(folder / "a.tar", [*files, *extra]), **options).decode()


def made(folder, lengths, make, **options):
    """Samples with the fields that `make` gives for each length."""
    samples = stored(folder, [{"n": n} for n in lengths], **options)
    return samples.map(lambda sample: make(sample["json"]["n"]))


def loaded(batches):
    return list(batches.loader(local=True, format="numpy"))


def conversation(sample):
    """Its tokens and the pixels of its images all hold its number."""
    number, facts = int(sample["__key__"]), sample["json"]
    images = [np.full((2, 2, 3), (number, n, 0), np.uint8) for n in range(facts["images"])]
    return {"input_ids": [number] * facts["n"], "images": images}


def test_lists_arrive_end_to_end_with_each_items_row_and_segment(tmp_path):
    facts = [{"n": 3 + n * 7 % 10, "images": n * n % 7 * (n % 2)} for n in range(60)]
    samples = stored(tmp_path, facts).map(conversation).shuffle()
    batches = loaded(samples.batch_packed("json.n", 24, rows=3, limits={"json.images": 5}))
    for batch in batches:
        numbers = list(map(int, batch["__key__"]))
        expected = [[number, n] for number in numbers for n in range(facts[number]["images"])]
        assert [image[0, 0, :2].tolist() for image in batch["images"]] == expected
        assert not expected or batch["images"].shape == (len(expected), 2, 2, 3)
        for (number, _), (row, segment) in zip(expected, batch["images_segments"], strict=True):
            assert set(batch["input_ids"][row, batch["segment_ids"][row] == segment]) == {number}
        assert np.bincount(batch["images_segments"][:, 0], minlength=1).max() <= 5
    assert sum(len(batch["images"]) for batch in batches) == sum(own["images"] for own in facts)


def test_the_files_of_a_pattern_are_limited_by_their_count_and_arrive_as_one_array(tmp_path):
    files = []
    for number in range(12):
        files.append((f"{number}.txt", b"text"))
        image = image_bytes(np.full((6, 6, 3), number, np.uint8))
        files += [(f"{number}.{n}.png", image) for n in range(number % 4)]
    samples = wdsray.read(write_tar(tmp_path / "a.tar", files)).select("txt", images="*.png")
    samples = samples.decode(image=wdsray.image.CenterCrop(4))
    samples = samples.map(lambda x: {"images": x["images"], "ids": [int(x["__key__"])] * 4})
    batches = loaded(samples.batch_packed("txt.nbytes", 16, limits={"*.png.count": 3}))
    assert sum(len(batch["images"]) for batch in batches) == 18
    for batch in batches:
        assert len(batch["images"]) <= 3 and batch["images"].shape[1:] == (4, 4, 3)
        segments = batch["images_segments"][:, 1]
        assert np.array_equal(batch["images"][:, 0, 0, 0], batch["ids"][0, 4 * segments - 1])


def test_lists_that_are_empty_absent_or_ragged_keep_the_batchs_form(tmp_path):
    def make(n):
        ragged = {"ragged": [np.zeros((n, 2))] * 2} if n > 1 else {}
        return {"ids": [1] * n, "none": [], **ragged}

    [batch] = loaded(made(tmp_path, [1, 2, 3], make).batch_packed("json.n", 8))
    assert batch["none"] == [] and batch["none_segments"].shape == (0, 2)
    lengths = [(batch["segment_ids"] == segment).sum() for _, segment in batch["ragged_segments"]]
    assert list(map(len, batch["ragged"])) == lengths and sorted(lengths) == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (6, "over a whole row's limit of 5"),
        (-1, "missing or negative"),
        (None, "missing or negative"),
    ],
)
def test_a_sample_that_no_row_can_take_follows_on_error(tmp_path, bad, message):
    def packed(**options):
        facts = [{"n": 2, "images": images} for images in (1, bad, 5)]
        samples = stored(tmp_path, facts, **options).map(conversation)
        return samples.batch_packed("json.n", 8, limits={"json.images": 5})

    with pytest.raises(wdsray.SampleError, match=f"a.tar.*key '1'.*'json.images'.*{message}"):
        loaded(packed())
    assert sorted(batch["__key__"] for batch in loaded(packed(on_error="skip"))) == [["0"], ["2"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": {"json.images": 3}, "split": True}, "cannot keep limits"),
        ({"limits": {"json.images": 0}}, "above 0"),
        ({"limits": ["json.images"]}, "give a dict"),
        ({"fields": []}, "at least one"),
        ({"fields": [1.5]}, "list of names"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wdsray.read("unread").batch_packed("json.n", 8, **options)


def codes(n):
    return 100 * n + np.arange(2 * n).reshape(n, 2)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("form", "fields"), [(np.asarray, None), (np.ndarray.tolist, "codes")])
def test_frames_of_codebooks_are_packed(tmp_path, split, form, fields):
    lengths = [8, 3, 5, 7, 2, 0, 4]
    samples = made(tmp_path, lengths, lambda n: {"codes": form(codes(n))})
    batches = samples.batch_packed("json.n", 8, 2, split=split, value=-1, fields=fields)
    for batch, (_, plan) in zip(loaded(batches), batches.plan().groupby("batch"), strict=True):
        pieces = plan[["__key__", "start", "stop"]].to_numpy()
        expected = np.concatenate([codes(lengths[int(key)])[a:b] for key, a, b in pieces])
        assert batch["codes"].shape == (2, 8, 2)
        assert np.array_equal(batch["codes"][batch["segment_ids"] > 0], expected)
        assert (batch["codes"][batch["segment_ids"] == 0] == -1).all()


def test_other_arrays_are_collated_as_usual_though_some_have_the_length(tmp_path):
    def make(n):
        others = {"speaker": np.ones(4, np.float32), "boxes": np.ones((5, 4))}
        return {"ids": np.arange(n), "codes": codes(n), **others}

    [batch] = loaded(made(tmp_path, [4, 4, 5], make).batch_packed("json.n", 16))
    shapes = {name: batch[name].shape for name in ("ids", "codes", "speaker", "boxes")}
    assert shapes == {"ids": (1, 16), "codes": (1, 16, 2), "speaker": (3, 4), "boxes": (3, 5, 4)}


@pytest.mark.parametrize(
    ("change", "name", "shape"),
    [
        (lambda s: s, "png", (32, 8)),
        (lambda s: s.rename(image="png"), "image", (32, 8)),
        (lambda s: s.to_tuple("ids", "png"), 1, (32, 8)),
        (lambda s: s.map(lambda x: {"ids": x["ids"], "x": np.ones((32, 8, 3))}), "x", (32, 8, 3)),
    ],
)
def test_an_image_as_high_as_its_sample_is_long_is_not_packed(tmp_path, change, name, shape):
    image = ("0.png", image_bytes(np.zeros((32, 8), np.uint8)))
    samples = stored(tmp_path, [{"n": 32}], [image]).map(lambda x: {**x, "ids": np.arange(32)})
    [batch] = loaded(change(samples).batch_packed("json.n", 40))
    assert batch[name].shape == (1, *shape)
    [batch] = loaded(change(samples).batch_packed("json.n", 40, fields=[name]))
    assert batch[name].shape == (1, 40, *shape[1:])


def test_fields_leave_the_other_arrays_alone(tmp_path):
    samples = made(tmp_path, [2, 2], lambda n: {"ids": np.arange(n), "size": np.array([7, 9])})
    [batch] = loaded(samples.batch_packed("json.n", 8, fields="ids"))
    assert batch["ids"].shape == (1, 8) and batch["size"].tolist() == [[7, 9], [7, 9]]
    with pytest.raises(wdsray.SampleError, match=r"(?s)absent.*did you mean 'size'"):
        loaded(samples.batch_packed("json.n", 8, fields=["sizes"]))


def test_one_array_of_a_wrong_length_does_not_pass_in_silence(tmp_path):
    def packed(make, fields=None, **options):
        samples = made(tmp_path, [2, 3, 4], lambda n: make(n, codes(n + (n == 3))), **options)
        return loaded(samples.batch_packed("json.n", 16, fields=fields))

    def both(n, codes):
        return {"ids": np.arange(n), "codes": codes}

    with pytest.raises(wdsray.SampleError, match="key '1', field 'codes': it has 4 items"):
        packed(lambda n, codes: {"codes": codes})
    with pytest.raises(wdsray.SampleError, match="key '1', field 'labels': it has 4 items"):
        packed(lambda n, codes: {"ids": np.arange(n), "labels": codes[:, 0]})
    with pytest.raises(wdsray.WdsrayError, match=r"whether to pack field 'codes'.*4 items in '1'"):
        packed(both)
    [batch] = packed(both, ["ids", "codes"], on_error="skip")
    assert sorted(batch["__key__"]) == ["0", "2"]
