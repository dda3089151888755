"""Turns a batch's arrays into what the trainer asked for: tensors, pinned or on a device."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal

import numpy as np

from wdsray import checks

Format = Literal["torch", "numpy"]

_SCALARS = {str, bytes, int, float, bool, type(None)}


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to everything in containers and dataclasses but plain scalars."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _each(getattr(value, field.name), change))
        return value
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for name, item in value.items():
            changed[name] = _each(item, change)
        return changed
    if not isinstance(value, list | tuple):
        return value if type(value) in _SCALARS else change(value)
    if set(map(type, value)) <= _SCALARS:
        return value
    items = [_each(item, change) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value


class Converter:
    """Every array or tensor that it gives is the consumer's own, to edit in place."""

    def __init__(
        self,
        format: Format,
        device: Any,
        pin_memory: bool | None,
        image_format: Callable[[Any], Any] | None = None,
    ) -> None:
        checks.one_of("format", format, ("torch", "numpy"))
        self._torch: Any = None
        self._device = self._stream = None
        self.pins = False
        self._image_format = image_format and checks.function("image_format", image_format)
        if format == "numpy":
            if device is not None or pin_memory or image_format:
                raise ValueError(
                    "device=, pin_memory= and image_format= need tensors: pass format='torch'"
                )
            return
        import torch

        self._torch, self._device = torch, None if device is None else torch.device(device)
        if self._device is not None and self._device.type == "cuda":
            if self._device.index is None:  # Other threads do not share this one's current device.
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self._device)
        wanted = self._stream is not None if pin_memory is None else pin_memory
        self.pins = wanted and torch.cuda.is_available()

    def prepare(self, batch: Any) -> Any:
        """Convert a batch. A copy to a GPU runs on a stream of its own, beside the training."""
        if self._torch is None:
            return _each(batch, _writable)
        if self._stream is None:
            return _each(batch, self._tensor)
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            batch = _each(batch, self._tensor)
        self._stream.synchronize()
        return batch

    def hand_over(self, batch: Any) -> Any:
        """In the consumer's thread: keep GPU memory from reuse while its stream still reads it."""
        batch = batch if self._stream is None else self._record(batch)
        return self._image_format(batch) if self._image_format else batch

    def _record(self, batch: Any) -> Any:
        stream = self._torch.cuda.current_stream(self._device)

        def record(value: Any) -> Any:
            if isinstance(value, self._torch.Tensor) and value.is_cuda:
                value.record_stream(stream)
            return value

        return _each(batch, record)

    def _tensor(self, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufc":
                return _writable(value)
            native = value.dtype.newbyteorder("=")
            if self.pins:
                kind = torch.from_numpy(np.empty(0, native)).dtype
                array, value = value, torch.empty(value.shape, dtype=kind, pin_memory=True)
                value.numpy()[...] = array
            else:
                value = torch.from_numpy(_writable(value.astype(native, copy=False)))
        elif not isinstance(value, torch.Tensor):
            return value
        elif self.pins:
            value = value.pin_memory()
        if self._device is None:
            return value
        return value.to(self._device, non_blocking=self._stream is not None)
