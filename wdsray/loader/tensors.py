"""Turns a batch's arrays into what the trainer asked for: tensors, pinned or on a device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from wdsray.common import checks
from wdsray.loader.nested import each, has
from wdsray.media.crops.normalize import Normalize, telling
from wdsray.reader.recipe import Recipe

Format = Literal["torch", "numpy"]


class Converter:
    """Every array or tensor that it gives is the consumer's own, to edit in place.

    As in torch's DataLoader, whatever has a `pin_memory` method pins itself. Whatever has a `to`
    moves itself.
    """

    def __init__(
        self,
        format: Format,
        device: Any,
        pin_memory: bool | None,
        image_format: Callable[[Any], Any] | None = None,
    ) -> None:
        checks.one_of("format", format, ("torch", "numpy"))
        self._torch: Any = None
        self._device = self._gpu = self._stream = None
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
            # Other threads do not share this one's current device.
            index = (
                torch.cuda.current_device() if self._device.index is None else self._device.index
            )
            self._device = self._gpu = torch.device("cuda", index)
            # Torch deals streams out of a pool for each priority. Captures use the other pool.
            self._stream = torch.cuda.Stream(self._device, priority=-1)
        elif pin_memory and torch.cuda.is_available():
            self._gpu = torch.device("cuda", torch.cuda.current_device())
        self.pins = self._gpu is not None and (pin_memory is None or bool(pin_memory))

    def expect(self, recipes: Sequence[Recipe]) -> None:
        """Learn how the batches are made, which tells a `Normalize` their images."""
        if isinstance(self._image_format, Normalize):
            self._image_format = self._image_format.with_layouts(
                lambda name: telling(recipe.layout(name) for recipe in recipes)
            )

    def prepare(self, batch: Any) -> Any:
        """Convert a batch. A copy to a GPU runs on a stream of its own, beside the training."""
        if self._torch is None:
            return each(batch, _writable)
        if self._gpu is None:
            return self._convert(batch)
        from wdsray.loader.cuda import beside_captures

        cuda = self._torch.cuda
        with cuda.device(self._gpu), beside_captures(), cuda.stream(self._stream):
            batch = self._convert(batch)
            if self._stream is not None:
                self._stream.synchronize()
        return batch

    def hand_over(self, batch: Any) -> Any:
        """The last steps, in the consumer's thread and on its stream."""
        if self._stream is not None:
            from wdsray.loader.cuda import record

            record(batch, self._torch.cuda.current_stream(self._device))
        return self._image_format(batch) if self._image_format else batch

    def _convert(self, batch: Any) -> Any:
        batch = each(batch, self._tensor)
        batch = each(batch, _pinned, "pin_memory") if self.pins else batch
        return batch if self._device is None else each(batch, self._moved, "to")

    def _tensor(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
            return _writable(value)
        torch, native = self._torch, value.dtype.newbyteorder("=")
        if not self.pins:
            return torch.from_numpy(_writable(value.astype(native, copy=False)))
        kind = torch.from_numpy(np.empty(0, native)).dtype
        pinned = torch.empty(value.shape, dtype=kind, device="cpu", pin_memory=True)
        pinned.numpy()[...] = value
        return pinned

    def _moved(self, value: Any) -> Any:
        if not has(value, "to"):
            return value
        kind: type = type(value)
        waits = self._stream is None or not _takes_non_blocking(kind)
        moved = value.to(self._device) if waits else value.to(self._device, non_blocking=True)
        return value if moved is None else moved


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value


def _pinned(value: Any) -> Any:
    """Only the CPU's memory can be pinned, and a local `map_batches` may have used a GPU's."""
    on_cpu = getattr(value, "is_cpu", True) if has(value, "__torch_function__") else True
    pinned = value.pin_memory() if on_cpu and has(value, "pin_memory") else None
    return value if pinned is None else pinned


@cache
def _takes_non_blocking(kind: Any) -> bool:
    if not inspect.isfunction(kind.to):  # Torch's own.
        return True
    parameters = inspect.signature(kind.to).parameters.values()
    return any(p.name == "non_blocking" or p.kind is p.VAR_KEYWORD for p in parameters)
