"""Chooses each field's decoder by its extension."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wdsray.codecs import arrays, audio, images, values
from wdsray.codecs.audio import Waveform
from wdsray.errors import SampleError, examples
from wdsray.limits import Limits
from wdsray.transforms.crops import Transform

__all__ = ["Decoder", "Waveform"]

FieldDecoder = Callable[[bytes, int], Any]
_IMAGE_MODES = ("native", "rgb", "gray", "pil")
_DEFAULT_LIMITS = Limits()


class Decoder:
    """Turns a field's bytes into a value. Bad data raises `SampleError`.

    Args:
        image: "native", "rgb", "gray", "pil", or a transform from `wdsray.image`.
        codecs: Functions from bytes to a value, by field name or extension. The longest match
            wins, and any match wins over the built-in decoder.
        allow_pickle: Whether to load pickles, which can run any code.
        limits: Sizes above which a payload is refused.
    """

    def __init__(
        self,
        image: str | Transform = "native",
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
        allow_pickle: bool = False,
        limits: Limits = _DEFAULT_LIMITS,
    ) -> None:
        if not isinstance(image, Transform) and image not in _IMAGE_MODES:
            raise (ValueError if isinstance(image, str) else TypeError)(
                f"decode(image={image!r}): give one of {examples(_IMAGE_MODES)}, or a transform "
                "such as wdsray.image.CenterCrop(224). Other functions belong in map()"
            )
        if not isinstance(allow_pickle, bool):
            raise TypeError(f"decode(allow_pickle={allow_pickle!r}): give True or False")
        if not isinstance(limits, Limits):
            raise TypeError(f"limits={limits!r}: give a wdsray.Limits(...)")
        self.image, self.allow_pickle, self.limits = image, allow_pickle, limits
        self.codecs = _checked({} if codecs is None else codecs)
        self._chosen: dict[str, FieldDecoder | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self.image, self.codecs, self.allow_pickle, self.limits)

    def for_field(self, field: str) -> FieldDecoder | None:
        """The function from (bytes, seed) to the field's value; None if it stays bytes."""
        try:
            return self._chosen[field]
        except KeyError:
            return self._chosen.setdefault(field, self._choose(field.lower()))

    @property
    def fuses(self) -> bool:
        """Whether `image` is a transform that a `Renderer` can stand in for."""
        return type(self.image).__call__ is Transform.__call__

    def transforms(self, field: str) -> bool:
        """Whether the field's bytes go straight to the fused transform."""
        return self.fuses and self._is_image(field.lower())

    def stack(self, field: str, parts: list[bytes], seed: int) -> Any:
        """Decode one file per channel and stack them on a new last axis, in order.

        Under "rgb", "gray" and a transform each image gives one 8-bit channel, and a transform
        crops all alike. Recordings give one `Waveform`; everything else gives an array.
        """
        name = field.lower()
        while name.endswith(".gz") and not self._custom(name):
            name, parts = name[:-3], [values.gunzip(part, self.limits) for part in parts]
        decode = self.for_field(name)
        if self._is_image(name):
            if isinstance(self.image, Transform):
                _alike("width and height", [images.header(part)[:2] for part in parts])
            decode = self._image(as_channel=True)
        if decode is None:
            raise SampleError(
                "files of this type are not decoded, so they cannot be stacked as channels",
                f"pass decode(codecs={{{name!r}: function}}) with a function that gives an array",
            )
        decoded = [decode(part, seed) for part in parts]
        if isinstance(decoded[0], Waveform):
            _alike("rate", [one.rate for one in decoded])
            return Waveform(_stack([one.samples for one in decoded]), decoded[0].rate)
        return _stack([np.asarray(one) for one in decoded])

    def _is_image(self, name: str) -> bool:
        return _kind(name) == "image" and not self._custom(name)

    def _custom(self, name: str) -> Callable[[bytes], Any] | None:
        while name and name not in self.codecs:
            name = name.partition(".")[2]
        return self.codecs.get(name)

    def _choose(self, name: str) -> FieldDecoder | None:
        limits, allow_pickle = self.limits, self.allow_pickle
        if custom := self._custom(name):
            return lambda data, _: custom(data)
        stem, _, extension = name.rpartition(".")
        if extension == "gz":
            inner = self._choose(stem) or (lambda data, _: data)
            return lambda data, seed: inner(values.gunzip(data, limits), seed)
        decoders: dict[str | None, FieldDecoder] = {
            "text": values.text,
            "label": values.label,
            "json": lambda data, _: values.from_json(data, limits),
            "msgpack": lambda data, _: values.from_msgpack(data, limits),
            "pickle": lambda data, _: values.from_pickle(data, allow_pickle),
            "npy": lambda data, _: arrays.from_npy(data, limits, allow_pickle),
            "npz": lambda data, _: arrays.from_npz(data, limits, allow_pickle),
            "ten": lambda data, _: arrays.from_ten(data),
            "pth": lambda data, _: arrays.from_pth(data, limits, allow_pickle),
            "audio": lambda data, _: audio.decode(data, limits),
            "image": self._image(as_channel=False),
        }
        return decoders.get(_kind(name))

    def _image(self, *, as_channel: bool) -> FieldDecoder:
        image, limits = self.image, self.limits
        if isinstance(image, Transform):
            return lambda data, seed: image(data, seed, limits=limits, grey=as_channel)
        if image in ("rgb", "gray"):
            mode = "L" if image == "gray" or as_channel else "RGB"
            return lambda data, _: images.eight_bit(data, mode, limits)
        if image == "pil" and not as_channel:
            return lambda data, _: images.pil(data, limits)
        return lambda data, _: images.native(data, limits)


def _kind(name: str) -> str | None:
    return values.KINDS.get(name.rpartition(".")[2])


def _checked(codecs: Any) -> dict[str, Callable[[bytes], Any]]:
    fix = "give a dict from field names or extensions to functions, such as {'xml': parse}"
    if not isinstance(codecs, Mapping):
        raise TypeError(f"decode(codecs={codecs!r}): {fix}")
    checked = {}
    for name, function in codecs.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"decode(codecs={{{name!r}: {function!r}}}): {fix}")
        plain = name.lower().lstrip(".")
        if not plain or plain in checked:
            raise ValueError(f"decode(codecs=...): the name {name!r} is empty or repeated; {fix}")
        checked[plain] = function
    return checked


def _stack(channels: list[np.ndarray]) -> np.ndarray:
    _alike("shape and type", [(one.shape, one.dtype.name) for one in channels])
    return np.stack(channels, axis=-1)


def _alike(what: str, found: list[Any]) -> None:
    if len(set(found)) > 1:
        raise SampleError(
            f"the channels differ in {what}: {examples(found, 8)}",
            "make the files agree, or read them as separate fields",
        )
