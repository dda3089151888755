"""What it takes to use a GPU from a thread beside the trainer's."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from wdsray.loader.nested import each, has

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and the same in HIP.


@cache
def _exchange_capture_mode() -> Callable[[Any], int]:
    if torch.version.hip:  # Loaded by torch, and found through it.
        return ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    return driver.cuThreadExchangeStreamCaptureMode


@contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread allocate and wait while another captures a CUDA graph.

    `torch.cuda.graph` captures in the global mode, which such a call from any thread breaks,
    unless that thread has relaxed its own mode. Torch does so around its own allocations, with
    `CUDAStreamCaptureModeGuard`, but offers Python no way to.
    """
    mode, exchange = ctypes.c_int(_RELAXED), _exchange_capture_mode()
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def record(batch: Any, stream: torch.cuda.Stream) -> None:
    """Keep a batch's GPU memory from reuse for as long as `stream` may read it."""
    seen: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            for part in dense_parts(value) if value.is_cuda else ():
                part.record_stream(stream)
        elif has(value, "record_stream"):
            value.record_stream(stream)
        elif id(value) not in seen:  # Its own `to` may have moved tensors in its attributes.
            seen[id(value)] = value
            slots = (
                name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())
            )
            names = [*getattr(value, "__dict__", ()), *slots] if not callable(value) else []
            each([getattr(value, name, None) for name in names], visit, "record_stream")
        return value

    each(batch, visit, "record_stream")


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold a tensor's memory. A sparse one has no `record_stream` of its own."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]
