"""Chooses each field's decoder by its extension."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from wdsray.common.caching import cached_property
from wdsray.common.field_names import FieldName, list_name
from wdsray.common.limits import Limits
from wdsray.errors import SampleError, examples, wrap_error
from wdsray.media import array_files, values
from wdsray.media.audio_video import audio, segments
from wdsray.media.audio_video.audio import Waveform
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.audio_video.demuxing import NoPicture
from wdsray.media.audio_video.lazy_bytes import Data
from wdsray.media.audio_video.segments import Segment, segment_of, unit_of
from wdsray.media.audio_video.video import Clip, clip, seconds_of
from wdsray.media.crops.alignment import Cropped, align
from wdsray.media.crops.cropper import Boxed, Cropper
from wdsray.media.crops.normalize import Layout, layout_by_name
from wdsray.media.crops.render import ImageField, size_of, stored_values
from wdsray.media.crops.transforms import Crop, Transform
from wdsray.media.decoder_arguments import ImageOption, checked_codecs, checked_images, with_size
from wdsray.media.imaging import images, labels

FieldDecoder = Callable[..., Any]  # Takes the bytes, the seed and, optionally, the joined values.

_AS_STORED = Audio()
_DEFAULT_LIMITS = Limits()


class Decoder:
    """Turns a field's bytes into a value. Bad data raises `SampleError`.

    Args:
        image: "native", "rgb", "gray", "mask", "pil", "tensor", a transform from `wdsray.image` or
            a list of them; or a dict of these by field.
        codecs: Functions from bytes to a value, by field name or extension. The longest match
            wins, and any match wins over the built-in decoder.
        allow_pickle: Whether to load pickles, which can run any code.
        limits: Sizes above which a payload is refused.
        audio: How to decode recordings; by default, whole and as stored. If it is given, a video
            whose frames are not asked for, or that has none, gives its sound.
        video: Which frames of videos to decode.
        upright: Whether to turn images and videos as their files say.
    """

    def __init__(
        self,
        image: ImageOption | Mapping[str, ImageOption] = "native",
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
        allow_pickle: bool = False,
        limits: Limits = _DEFAULT_LIMITS,
        audio: Audio | None = None,
        video: Video | None = None,
        upright: bool = True,
    ) -> None:
        for name, option, kind in (("audio", audio, Audio), ("video", video, Video)):
            if option is not None and not isinstance(option, kind):
                raise TypeError(f"decode({name}={option!r}): give a wdsray.{kind.__name__}(...)")
        self.audio, self.video, self.upright = audio or _AS_STORED, video, upright
        self._reads_sound = audio is not None
        for name, flag in (("allow_pickle", allow_pickle), ("upright", upright)):
            if not isinstance(flag, bool):
                raise TypeError(f"decode({name}={flag!r}): give True or False")
        if not isinstance(limits, Limits):
            raise TypeError(f"limits={limits!r}: give a wdsray.Limits(...)")
        self.image, self.allow_pickle, self.limits = checked_images(image), allow_pickle, limits
        self.codecs = checked_codecs({} if codecs is None else codecs)
        per_field = self.image if isinstance(self.image, dict) else {}
        self.named = {FieldName(name): option for name, option in per_field.items()}
        self._chosen: dict[tuple[str, Any], FieldDecoder | None] = {}
        self._croppers: dict[tuple[str, Any], Cropper | None] = {}
        self._sized: dict[tuple[int, int], Decoder] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a digest holds only the arguments, and not the decoders chosen so far.
        media = self.audio if self._reads_sound else None, self.video, self.upright
        return Decoder, (self.image, self.codecs, self.allow_pickle, self.limits, *media)

    @property
    def draws(self) -> bool:
        """Whether a value may depend on the sample's seed, leaving aside the user's codecs."""
        crops = [*self.transforms, self.video and self.video.image]
        return bool(self.video and self.video.random) or any(crop and crop.draws for crop in crops)

    @cached_property
    def columns(self) -> list[str]:
        """The columns that say where each segment lies."""
        return [*self.audio.columns, *(self.video.columns if self.video else ())]

    @cached_property
    def centres(self) -> list[str]:
        """The columns that say where each crop lies."""
        crops = (view for view in self.transforms if isinstance(view, Crop))
        return list(dict.fromkeys(name for crop in crops for name in crop.center or ()))

    @cached_property
    def lacks_size(self) -> bool:
        """Whether a transform is to take its batch's size."""
        crops = [*self.transforms, self.video and self.video.image]
        return any(crop and crop.size is None for crop in crops)

    def sized(self, shape: tuple[int, int]) -> Decoder:
        """The decoder for batches of this height and width."""
        if shape not in self._sized:
            image, *options, video, upright = self.__reduce__()[1]
            video = video and replace(video, image=with_size(video.image, shape))
            self._sized[shape] = Decoder(with_size(image, shape), *options, video, upright)  # type: ignore[call-arg]
        return self._sized[shape]

    @property
    def segment_values(self) -> set[str]:
        """The names of all the joined values that can make a sample a segment."""
        chunk = segments.CHUNK_OF, segments.CHUNK_START, segments.CHUNK_STOP
        return {*self.columns, *map(segments.cell_column, self.columns), *chunk}

    def option_for(self, field: str) -> Audio | Video | None:
        """What decides the segments of a field, if it is decoded as a recording or a video."""
        if not self.seeks(field.lower().removesuffix(".gz")):
            return None
        return self.video if self.video and values.kind_of(field) == "video" else self.audio

    def cuts(self, column: str) -> bool:
        """Whether this decoder cuts the chunks of `column` out of audio or video."""
        is_of_video = values.kind_of(column.split(";")[0].rpartition(".")[0]) == "video"
        if is_of_video and not (self.video or self._reads_sound):
            return False
        return any(unit_of(column, option) for option in (self.audio, self.video) if option)

    def chunk_in_seconds(self, field: str, data: Data, joined: Mapping[str, Any]) -> dict[str, Any]:
        """The joined values, with a chunk of this field's frames restated for other fields."""
        if field.lower().endswith(".gz"):
            data = values.gunzip(data[:], self.limits)
        segment = segment_of(self.option_for(field) or self.audio, joined)
        assert segment.frames
        if values.kind_of(field) == "video":
            with suppress(NoPicture):
                return segments.in_seconds(joined, seconds_of(data, self.limits, segment))
        rate = audio.decode(data, self.limits, Segment(duration=0)).rate
        return segments.in_seconds(joined, (segment.frames[0] / rate, segment.frames[1] / rate))

    def seeks(self, field: str) -> bool:
        """Whether the field's decoder takes `LazyBytes`, and reads only what a segment needs."""
        return self.for_field(field) in (self._audio, self._video)

    @cached_property
    def transforms(self) -> list[Transform]:
        """The transforms of all fields and views."""
        options = list(self.named.values()) or [self.image]
        each = (view for one in options for view in (one if isinstance(one, tuple) else [one]))
        return [view for view in each if isinstance(view, Transform)]

    def for_field(self, field: str, name: Any = None) -> FieldDecoder | None:
        """The function that decodes a field, or None if the field stays bytes.

        Args:
            field: The field's name in the shard.
            name: Its name now, if it was renamed.
        """
        try:
            return self._chosen[field, name]
        except KeyError:
            chosen = self._choose(
                field.lower(), self.image_option(field, name), _label(field, name)
            )
            return self._chosen.setdefault((field, name), chosen)

    def cropper_for(self, field: str, name: Any = None) -> Cropper | None:
        """What crops a field once it is unpacked, if anything does."""
        try:
            return self._croppers[field, name]
        except KeyError:
            plain = field.lower().removesuffix(".gz")
            chosen = self._choose(plain, self.image_option(field, name), _label(field, name))
            found = (
                chosen if isinstance(chosen, Cropper) and not self._custom(field.lower()) else None
            )
            return self._croppers.setdefault((field, name), found)

    def has_codec(self, field: str) -> bool:
        """Whether a function of the user's decodes the field."""
        return any(map(self._custom, (field.lower(), field.lower().removesuffix(".gz"))))

    def gives_array(self, field: str, name: Any, *, custom: bool = False) -> bool:
        """Whether the field is decoded to a whole image or array.

        With `custom`, Pillow's images count too, and whatever the user's codecs make.
        """
        if self.has_codec(field):
            return custom
        option = self.image_option(field, name)
        return values.kind_of(field) == "npy" or (
            option is not None and (custom or option != "pil")
        )

    def crop_together(
        self,
        files: Mapping[Any, tuple[str, bytes | list[bytes]]],
        seed: int,
        made: Mapping[Any, Any],
    ) -> dict[Any, Any]:
        """The values of a sample's cropped fields, which must fit each other.

        Args:
            files: By each field's name now, its name in the shard and its bytes or its channels'.
            seed: The sample's.
            made: Values that were made from JPEGs, each without regard to the other fields.
        """
        unpacked, fields = {}, {}
        for name, (field, data) in files.items():
            with _naming(field):
                parts = data if isinstance(data, list) else [data]
                if field.lower().endswith(".gz"):
                    parts = [values.gunzip(part, self.limits) for part in parts]
                cropper = self.cropper_for(field, name)
                assert cropper
                unpacked[name] = parts if isinstance(data, list) else parts[0]
                fields[name] = Cropped(cropper, field, size_of(parts[0], self.upright))
        croppers, cropped = align(fields), {}
        for name, (alone, field, _) in fields.items():
            cropper, data = croppers.get(name, alone), unpacked[name]
            with _naming(field):
                if name in made and cropper.option is alone.option:
                    cropped[name] = made[name]
                elif isinstance(data, list):
                    cropped[name] = _crop_channels(cropper, data, seed)
                else:
                    cropped[name] = cropper(data, seed)
        return cropped

    def stack(
        self, field: str, parts: list[bytes], seed: int, name: Any = None, joined: Any = None
    ) -> Any:
        """Decode one file per channel and stack them on a new last axis, in order.

        Under "rgb", "gray" and an 8-bit transform each image gives one 8-bit channel, and a
        transform crops all alike. Recordings give one `Waveform`; everything else gives an array.
        """
        option, plain = self.image_option(field, name), field.lower()
        while plain.endswith(".gz") and not self._custom(plain):
            plain, parts = plain[:-3], [values.gunzip(part, self.limits) for part in parts]
        is_tensor = option == "tensor" and not self._custom(plain)
        option = {"rgb": "gray", "pil": "native", "tensor": "native"}.get(option, option)
        decode = self._choose(plain, option, _label(field, name))
        if decode is None:
            raise SampleError(
                "files of this type are not decoded, so they cannot be stacked as channels",
                f"pass decode(codecs={{{plain!r}: function}}) with a function that gives an array",
            )
        if isinstance(decode, Cropper):
            return _crop_channels(decode, parts, seed)
        decoded = [decode(part, seed, joined) for part in parts]
        if isinstance(decoded[0], Waveform):
            _check_alike("rate", [one.rate for one in decoded])
            together = Waveform(stack_channels([one.samples for one in decoded]), decoded[0].rate)
            return audio.converted(together, self.audio, self.limits)
        if isinstance(first := decoded[0], Clip):
            if isinstance(first.pixels, Boxed):
                stacked = stack_channels([one.pixels.pixels for one in decoded])
                return first._replace(pixels=Boxed(stacked, first.pixels.box))
            return first._replace(pixels=stack_channels([one.pixels for one in decoded]))
        stacked = stack_channels([np.asarray(one) for one in decoded])
        return _tensor(stacked, 0) if is_tensor else stacked

    def image_option(self, field: str, name: Any) -> Any:
        """The field's mode or transforms, or None if it is not to be read as an image."""
        is_image = values.kind_of(field) == "image"
        if not isinstance(self.image, dict):
            return self.image if is_image else None
        for form in (list_name(name), field, field.lower().removesuffix(".gz")):
            for wanted, option in self.named.items():
                if wanted.matches(form):
                    return option
        return "native" if is_image else None

    def layout(self, field: str, name: Any) -> Layout:
        """Whether the field is decoded as a picture, and where its channels then are."""
        option = self.image_option(field, name)
        view = option[0] if isinstance(option, tuple) else option
        if isinstance(view, Transform):
            return "other" if (view.filter, view.depth) == ("nearest", "keep") else "HWC"
        is_mask = labels.has_mask_name(_label(field, name))
        if option == "mask" or (is_mask and option in ("native", "rgb", "gray", "tensor")):
            return "other"
        if option and values.kind_of(field) != "npy":
            return "CHW" if option == "tensor" else "HWC"
        return layout_by_name(field)

    def _custom(self, name: str) -> Callable[[bytes], Any] | None:
        while name and name not in self.codecs:
            name = name.partition(".")[2]
        return self.codecs.get(name)

    def _choose(self, name: str, option: Any, field: str) -> FieldDecoder | None:
        limits, allow_pickle = self.limits, self.allow_pickle
        if custom := self._custom(name):
            return lambda data, *_: custom(data)
        stem, _, extension = name.rpartition(".")
        if extension == "gz":
            inner = self._choose(stem, option, field) or (lambda data, *_: data)
            return lambda data, *rest: inner(values.gunzip(data, limits), *rest)
        if option is not None and not (isinstance(option, str) and _kind(name) == "npy"):
            return self._image(option, field)
        decoders: dict[str | None, FieldDecoder | None] = {
            "text": values.text,
            "label": values.label,
            "json": lambda data, *_: values.from_json(data, limits),
            "msgpack": lambda data, *_: values.from_msgpack(data, limits),
            "pickle": lambda data, *_: values.from_pickle(data, allow_pickle),
            "npy": lambda data, *_: array_files.from_npy(data, limits, allow_pickle),
            "npz": lambda data, *_: array_files.from_npz(data, limits, allow_pickle),
            "ten": lambda data, *_: array_files.from_ten(data),
            "safetensors": lambda data, *_: array_files.from_safetensors(data),
            "pth": lambda data, *_: array_files.from_pth(data, limits, allow_pickle),
            "audio": self._audio,
            "video": self._video if self.video else self._audio if self._reads_sound else None,
        }
        return decoders.get(_kind(name))

    def _audio(self, data: Data, seed: int, joined: Any = None) -> Waveform:
        stored = audio.decode(data, self.limits, segment_of(self.audio, joined))
        return audio.converted(stored, self.audio, self.limits)

    def _video(self, data: Data, seed: int, joined: Any = None) -> Clip | Waveform:
        assert self.video
        segment = segment_of(self.video, joined)
        try:
            return clip(data, self.video, seed, self.limits, segment, self.upright)
        except NoPicture:
            if not self._reads_sound:
                raise
        return self._audio(data, seed, joined)

    def _image(self, option: Any, field: str) -> FieldDecoder:
        limits, upright = self.limits, self.upright
        if not isinstance(option, str):
            return Cropper(option, limits, ImageField(field, upright, isinstance(self.image, dict)))
        if option in ("rgb", "gray"):
            mode = "L" if option == "gray" else "RGB"
            return lambda data, *_: images.eight_bit(data, mode, limits, upright=upright)
        if option == "tensor":
            return lambda data, *_: _tensor(*stored_values(data, limits, False, upright))
        if option == "mask":
            return lambda data, *_: images.mask(data, limits, upright=upright)
        if option == "pil":
            return lambda data, *_: images.pil(data, limits, upright=upright)
        return lambda data, *_: images.native(data, limits, upright=upright)


def _label(field: str, name: Any) -> str:
    """The stored name of a field, or its new one if only that says that it is a mask."""
    is_telling = isinstance(name, str) and labels.has_mask_name(name)
    return list_name(name) if is_telling and not labels.has_mask_name(field) else field


@contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise wrap_error(error, "decoding", field) from None


def _crop_channels(cropper: Cropper, parts: list[bytes], seed: int) -> Any:
    _check_alike("width and height", [size_of(part, cropper.field.upright) for part in parts])
    views = zip(*(cropper.arrays(part, seed, grey=True) for part in parts), strict=True)
    return cropper.value(list(map(stack_channels, views)), parts[0], seed)


def _tensor(pixels: np.ndarray, row_axis: int) -> Any:
    """(..., H, W, channels) as a tensor of (..., channels, H, W)."""
    import torch

    planes = pixels.reshape(*pixels.shape[: row_axis + 2], -1)
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(planes, -1, -3)))


def _kind(name: str) -> str | None:
    return values.KINDS.get(name.rpartition(".")[2])


def stack_channels(channels: Sequence[np.ndarray]) -> np.ndarray:
    _check_alike("shape and type", [(one.shape, one.dtype.name) for one in channels])
    return np.stack(channels, axis=-1)


def _check_alike(what: str, found: list[Any]) -> None:
    if len(set(found)) > 1:
        raise SampleError(
            f"the channels differ in {what}: {examples(found, 8)}",
            "make the files agree, or read them as separate fields",
        )
