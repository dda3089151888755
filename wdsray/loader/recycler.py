"""Copies arrays into memory that earlier copies no longer need."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np
import pyarrow as pa

_SPARES = 4
_SMALLEST = 1 << 20  # glibc reuses smaller blocks by itself.
_LARGEST = 64 << 20  # Above this, a spare would hold more memory than its page faults are worth.


class Recycler:
    """For one thread. glibc would hand each freed batch back, and fault in pages for the next."""

    def __init__(self) -> None:
        self._spares: deque[np.ndarray] = deque(maxlen=_SPARES)

    def copy(self, data: np.ndarray) -> pa.Buffer | np.ndarray:
        """A writable copy of the bytes, whose memory is reused once nothing refers to it."""
        if len(data) < _SMALLEST:
            return data.copy()
        memory = self._take(len(data))
        memory[: len(data)] = data
        owner = pa.py_buffer(memory[: len(data)])
        if len(memory) <= _LARGEST:
            weakref.finalize(owner, self._spares.append, memory).atexit = False
        return owner

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._spares)):  # Other threads only ever add to them.
            memory = self._spares.popleft()
            if size <= len(memory) <= 1.25 * size:
                return memory
            self._spares.append(memory)
        return np.empty(size, np.uint8)
