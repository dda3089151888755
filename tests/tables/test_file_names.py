"""The one rule by which a table's cells name files, in `join` and in `pack`."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsray.columns.tables.file_names import files_of_cells, rows_of_keys

paths = st.lists(st.sampled_from(["a", "ba", "a b", "\xe9\n"]), min_size=1, max_size=4).map(tuple)


def ends_with(path, end):
    return path[-len(end) :] == end


@given(st.lists(paths, max_size=6), st.lists(paths, max_size=6, unique=True), st.booleans())
def test_a_cell_names_the_files_that_share_its_end(cells, files, windows):
    texts = [("\\" if windows else "/").join(cell) for cell in cells]
    found = files_of_cells(pa.array(texts, "str"), pa.array(map("/".join, files), "str"))
    for cell, numbers in zip(cells, found, strict=True):
        equal = [file for file in files if file == cell]
        longer = [file for file in files if ends_with(file, cell)]
        shorter = sorted((file for file in files if ends_with(cell, file)), key=len)
        assert {files[number] for number in numbers} == set(equal or longer or shorter[-1:])


@pytest.mark.parametrize(
    ("keys", "cells", "rows"),
    [
        (["b", "a", "b", "c"], ["/data/a.wav", "C:\\data\\b.wav"], [1, 0, 1, -1]),
        (["a", "x/a", "x/y/b"], ["/x/y/b.jpg", "/x/a.jpg", "./a.jpg"], [2, 1, 0]),
        (["a"], ["a.nii.gz"], [0]),
        (["a.nii"], ["a.nii.gz"], [0]),
        (["val/a"], ["train/a.jpg"], [-1]),
        (["clips/b", "clips/a", "c"], ["a.mp3", "c.mp3", "b.mp3", "d.mp3"], [2, 0, 1]),
        (["en/clips/a", "de/clips/b"], ["clips/a.mp3", "b"], [0, 1]),
        (["x/a", "y/a", "x/b"], ["a.jpg", "b.jpg"], [-1, -1, 1]),
        (["x/a", "x/b"], ["a.jpg", "x/a.jpg"], [1, -1]),
        (["x/a"], ["a.jpg", "a.txt"], [-1]),
        (["a", "b"], ["train/a.jpg", "val/a.jpg", "b.jpg"], [-1, -1]),
    ],
)
def test_a_key_gets_the_only_cell_that_ends_with_it(keys, cells, rows):
    assert rows_of_keys(pa.array(keys), pa.array(cells)).tolist() == rows
