import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.datasets import write_shards
from tests.support.payloads import assert_same, noise
from tests.support.tokenizer import tiny_tokenizer
from wdsray.errors import WdsrayError
from wdsray.reader.collate import collate, pad


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        ([1, 2**63 - 1], np.array([1, 2**63 - 1], "i8")),
        ([np.uint64(2**60 + 1), -1], np.array([2**60 + 1, -1], "i8")),
        ([0.1, np.float32(2)], np.array([0.1, 2])),
        ([np.float32(1), np.float32(2)], np.array([1, 2], "f4")),
        ([0, 0.5], np.array([0, 0.5])),
        ([2**60, np.int8(1), np.nan], np.array([2.0**60, 1, np.nan])),
        ([0, np.float32(0.5)], np.array([0, 0.5], "f4")),
        ([2**24 + 1, np.float32(0.5)], np.array([2**24 + 1, 0.5])),
        ([True, np.False_], np.array([True, False])),
        ([np.ones(2, "u2"), np.ones(2, "u2")], np.ones((2, 2), "u2")),
        ([torch.ones(2, requires_grad=True), np.ones(2, "f4")], np.ones((2, 2), "f4")),
        ([torch.tensor(1), torch.tensor(2)], np.array([1, 2])),
    ],
)
def test_like_values_are_stacked(column, wanted):
    assert_same(collate(column), wanted)


@pytest.mark.parametrize(
    "column",
    [
        [1, 2**63],
        [np.uint64(2**63), 1],
        [2**53 + 1, 0.5],
        [np.int64(2**53 + 1), 0.5],
        [10**400, 0.5],
        [1, True],
        [1, None],
        [1, "1"],
        [np.str_("a"), np.str_("b")],
        [{"a": 1}, {"a": 2}],
        [[1], [2]],
        [np.ones(2), np.ones(3)],
        [np.ones(2, "u1"), np.ones(2, "u2")],
        [np.ones(2), None],
    ],
)
def test_anything_else_stays_a_list_of_the_same_objects(column):
    found = collate([{"x": value} for value in column])["x"]
    assert isinstance(found, list)
    assert all(one is other for one, other in zip(found, column, strict=True))


def test_a_batch_has_the_union_of_fields():
    batch = collate([{"__source__": 0, "a": 1, "b": 2}, {"__source__": 1, "a": 3, "c": 4}])
    assert_same(
        batch, {"__source__": [0, 1], "a": np.array([1, 3]), "b": [2, None], "c": [None, 4]}
    )
    assert_same(collate([{"a": 1}, {"a": 2, "late": 3}])["late"], [None, 3])


def test_tuples_give_a_tuple_of_columns():
    assert_same(collate([("a", 1), ("b", 2)]), (["a", "b"], np.array([1, 2])))
    with pytest.raises(WdsrayError, match="lengths 1, 2"):
        collate([(1,), (1, 2)])


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=5), st.integers(1, 3))
def test_lengths_recover_each_array_and_the_rest_is_padding(shapes, ndim):
    arrays = [noise(*shape[:ndim]).astype("i2") for shape in shapes]
    batch = pad([{"x": array, "y": 1} for array in arrays], value=-1)
    assert list(batch) == ["x", "y", "x_lengths"]
    assert batch["x_lengths"].dtype == np.int64
    assert batch["x_lengths"].shape == ((len(arrays),) if ndim == 1 else (len(arrays), ndim))
    for row, lengths, array in zip(batch["x"], batch["x_lengths"], arrays, strict=True):
        assert_same(row[tuple(map(slice, np.atleast_1d(lengths)))], array)
    assert (batch["x"] != -1).sum() == sum(array.size for array in arrays)


def test_lengths_follow_a_tuples_columns():
    one, two, padded = np.array([7]), np.array([8, 9]), np.array([[7, 0], [8, 9]])
    assert_same(pad([(one, "a"), (two, "b")]), (padded, ["a", "b"], np.array([1, 2])))
    assert_same(pad([torch.tensor([7]), torch.tensor([8, 9])]), (padded, np.array([1, 2])))
    assert_same(pad([{"x": two}, {}]), {"x": [two, None], "x_lengths": [2, None]})


def test_pad_refuses_to_change_or_overwrite_values():
    with pytest.raises(WdsrayError, match=r"value=-1.*uint8"):
        pad([noise(1), noise(2)], value=-1)
    with pytest.raises(WdsrayError, match="'x_lengths'"):
        pad([{"x": noise(1), "x_lengths": 5}])
    with pytest.raises(WdsrayError, match=r"'wav'.*'mono'.*'stereo'"):
        pad([{"__key__": "mono", "wav": noise(3)}, {"__key__": "stereo", "wav": noise(3, 2)}])


def test_pad_takes_lists_of_numbers_and_a_value_for_each_field():
    samples = [{"ids": [7], "labels": [7], "w": [0.5]}, {"ids": [], "labels": [], "w": [1]}]
    batch = pad(samples, value={"labels": -100})
    assert_same([batch["ids"], batch["labels"]], [np.array([[7], [0]]), np.array([[7], [-100]])])
    assert_same(batch["w"], np.array([[0.5], [1]]))
    assert pad([[2**53 + 1], [0.5]]) == [[2**53 + 1], [0.5]]


def test_a_value_for_no_field_is_refused_though_nothing_needs_padding():
    with pytest.raises(WdsrayError, match=r"(?s)value= names 'label'.*did you mean 'labels'"):
        pad([{"labels": [7]}], value={"label": -100})


@pytest.mark.parametrize("form", [dict, lambda encoding: encoding])
def test_a_tokenizers_output_works_with_pad_and_hugging_faces_collators(tmp_path, form):
    transformers = pytest.importorskip("transformers")
    texts = ["one", "one and two", "and so on, to three"]
    tokenizer = tiny_tokenizer(texts)
    stored = [{"__key__": f"t{n}", "txt": text.encode()} for n, text in enumerate(texts)]
    samples = wdsray.read(write_shards(tmp_path, stored, 1)).decode()
    samples = samples.map(lambda sample: form(tokenizer(sample["txt"])))
    wanted = tokenizer(texts, padding=True, return_tensors="pt")
    for function in [
        pad,
        tokenizer.pad,
        transformers.DataCollatorWithPadding(tokenizer),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    ]:
        batch = samples.batch(3, collate=function)[0]
        for name in ("input_ids", "attention_mask"):
            assert torch.equal(torch.as_tensor(batch[name]), wanted[name])
