"""Whole documents, packed into rows of 2,048 tokens with their positions and segments."""

from __future__ import annotations

import bisect
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from benchmarks import data, sides

LENGTH, ROWS = data.LONGEST_DOCUMENT, 8


def _documents(loader: Iterable[Any]) -> sides.Epoch:
    """The documents' numbers, read from the packed tokens. Each must come at its full length."""
    lengths = data.document_lengths()

    def epoch() -> Iterator[np.ndarray]:
        for batch in loader:
            bounds = batch["cu_seqlens"].numpy()
            real = batch["segment_ids"].numpy().ravel()[bounds[:-1]] > 0
            numbers = batch["npy"].numpy().ravel()[bounds[:-1][real]]
            if (np.diff(bounds)[real] != lengths[numbers]).any():
                raise AssertionError(f"one of the documents {numbers} is not whole")
            yield numbers

    return epoch


def wdsray_tokens() -> sides.Epoch:
    samples = sides.shuffled(data.documents()).decode()
    return _documents(samples.batch_packed("npy.length", LENGTH, ROWS).loader())


def webdataset_tokens() -> sides.Epoch:
    from webdataset.autodecode import npy_loads

    samples = sides.webdataset_samples(data.documents()).shuffle(sides.BUFFER)
    rows = samples.map(lambda sample: npy_loads(sample["npy"])).compose(_best_fit)
    return _documents(sides.in_workers(rows.batched(ROWS, _collate)))


def _best_fit(documents: Iterator[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Packs a buffer at a time: the longest document first, into the fullest row that has room."""
    while buffer := list(islice(documents, sides.BUFFER)):
        rows: list[list[np.ndarray]] = []
        rooms: list[tuple[int, int]] = []  # Each row's free places and its number, sorted.
        for document in sorted(buffer, key=len, reverse=True):
            place = bisect.bisect_left(rooms, (len(document), 0))
            if place == len(rooms):
                rooms.append((LENGTH, len(rows)))
                rows.append([])
            room, row = rooms.pop(place)
            rows[row].append(document)
            bisect.insort(rooms, (room - len(document), row))
        random.shuffle(rows)
        yield from rows


def _collate(rows: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
    """The fields that `batch_packed` gives. A row's padding is a segment with id 0."""
    pieces, ids = [], []
    for row in rows:
        pieces += [*row, np.zeros(LENGTH - sum(map(len, row)), np.int32)]
        ids += [*range(1, len(row) + 1), 0]
    sizes = list(map(len, pieces))
    bounds = np.cumsum([0, *sizes])
    return {
        "npy": np.concatenate(pieces).reshape(-1, LENGTH),
        "position_ids": (np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)).reshape(-1, LENGTH),
        "segment_ids": np.repeat(ids, sizes).reshape(-1, LENGTH),
        "cu_seqlens": np.unique(bounds).astype(np.int32),
    }
