"""Matches a table's file names to keys, for `join`, and to files, for `pack`.

A cell names a file if the two paths are equal or one ends with the other, in whole parts. So
`C:\\data\\img\\a.png` names `img/a.png`, but not `other/a.png` or `ba.png`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.common.arrays import Ints

_EXTENSIONS = (r"\.[A-Za-z]\w*$", r"(\.[A-Za-z]\w*)+$")  # The last one, and then all.


def rows_of_keys(keys: pa.Array, cells: pa.Array) -> Ints:
    """For each key, the cell that names its file, or -1. All are -1 if two cells name one key.

    A cell that lacks some of a key's folders names it only if it fits no other key.
    """
    coded, paths = keys.dictionary_encode(), _paths(cells)
    rows = np.full(len(coded.dictionary), -1)
    for extension in _EXTENSIONS:
        stems = pc.replace_substring_regex(paths, extension, "")
        named = _longest_end(stems, coded.dictionary)
        if (named < 0).any() and (named >= 0).sum() < len(rows):
            named = _with_shortened(named, stems, coded.dictionary)
        found = np.flatnonzero(named >= 0)
        if len(found) and np.bincount(named[found]).max() == 1:
            rows[named[found]] = found
            break
    return rows[coded.indices.to_numpy()]


def _with_shortened(named: Ints, stems: pa.Array, keys: pa.Array) -> Ints:
    """`named`, in which each stem without a key gets the only one that ends with it, if free."""
    coded = stems.dictionary_encode()
    counts, only = np.zeros((2, len(coded.dictionary)), np.int64)
    for found in _ends(keys, coded.dictionary):
        fitting = np.flatnonzero(found >= 0)
        counts += np.bincount(found[fitting], minlength=len(counts))
        only[found[fitting]] = fitting
    shortened = np.where((counts == 1) & ~np.isin(only, named), only, -1)
    return np.where(named < 0, shortened[coded.indices.to_numpy()], named)


def files_of_cells(cells: pa.Array, files: pa.Array) -> list[set[int]]:
    """For each cell, the places among the distinct `files` of those that it may name.

    The file with the cell's own path comes first. Without one, they are all files that end with
    the cell, or else the longest that the cell ends with.
    """
    coded = _paths(cells).dictionary_encode()
    paths, longer = coded.dictionary, defaultdict[int, set[int]](set)
    for found in _ends(files, paths):
        for file in np.flatnonzero(found >= 0).tolist():
            longer[int(found[file])].add(file)
    named = []
    for number, file in enumerate(_longest_end(paths, files).tolist()):
        is_equal = file in longer[number]  # Each ends with the other.
        is_best = is_equal or (file >= 0 and not longer[number])
        named.append({file} if is_best else longer[number])
    return [named[number] for number in coded.indices.to_pylist()]


def _paths(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.replace_substring(cells, "\\", "/"), r"^\./", "")


def _longest_end(paths: pa.Array, ends: pa.Array) -> Ints:
    """For each path, the longest of `ends` that it ends with, or -1."""
    longest = np.full(len(paths), -1)
    for found in _ends(paths, ends):
        longest = np.where(found < 0, longest, found)
    return longest


def _ends(paths: pa.Array, ends: pa.Array) -> Iterator[Ints]:
    """For each path, the one of `ends` that it ends with, or -1: at each depth, from the least."""
    deepest = pc.max(pc.count_substring(paths, "/")).as_py() or 0
    for depth in sorted(pc.count_substring(ends, "/").unique().to_pylist()):
        if depth <= deepest:
            last_parts = rf"(?s)^(?:.*?/)??((?:[^/]*/){{{depth}}}[^/]*)$"
            tails = pc.replace_substring_regex(paths, last_parts, r"\1")
            yield pc.index_in(tails, ends.cast(tails.type)).fill_null(-1).to_numpy()
