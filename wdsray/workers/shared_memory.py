"""Carries a call to a worker process, and its result back, in one reusable file in memory.

The file has no name, so nothing is left behind when a process is killed, and a small /dev/shm does
not limit it. Its first byte says whether the call has been cancelled.
"""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np

_ALIGNMENT = 64

# Where a pickle lies in the file, and then each array that it refers to.
Layout = list[slice]


class Slot(NamedTuple):
    """The file as a worker finds it."""

    path: str
    layout: Layout

    def call(self, state: Any) -> Layout:
        """Make the call that the file holds, and put the result in its place."""
        with open(self.path, "r+b") as file:
            if file.read(1) != b"\0":
                return []
            file.seek(0)
            data = np.frombuffer(file.read(self.layout[-1].stop), np.uint8)
            function, args = _load(data, self.layout)
            return _dump(function(state, *args), file)


class SharedFile:
    """The file as the parent holds it."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._file: Any = open(os.memfd_create("wdsray"), "r+b")  # noqa: SIM115
            self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            self._path = self._file.name
        weakref.finalize(self, self._file.close).atexit = False
        self._mapped: mmap.mmap | bytes = b""

    @property
    def nbytes(self) -> int:
        return len(self._mapped)

    def put(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Slot:
        self._file.seek(0)
        self._file.write(b"\0")
        return Slot(self._path, _dump((function, args), self._file))

    def cancel(self) -> None:
        os.pwrite(self._file.fileno(), b"\1", 0)

    def take(self, layout: Layout, release: Callable[[SharedFile], None]) -> Any:
        """The result, whose arrays are read-only views. `release` is called once all are gone."""
        if layout[-1].stop > self.nbytes:
            self._mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        data = np.frombuffer(self._mapped, np.uint8)
        weakref.finalize(data, release, self).atexit = False
        return _load(data, layout)


def _dump(value: Any, file: IO[bytes]) -> Layout:
    arrays: list[pickle.PickleBuffer] = []
    head = cloudpickle.dumps(value, 5, arrays.append)
    layout, end = [], 1
    for part in (memoryview(head), *(array.raw() for array in arrays)):
        start = file.seek(end + -end % _ALIGNMENT) if part.nbytes else end
        end = start + file.write(part)
        layout.append(slice(start, end))
    file.flush()
    return layout


def _load(data: np.ndarray, layout: Layout) -> Any:
    head, *arrays = (data[place] for place in layout)
    return pickle.loads(head.data, buffers=arrays)
