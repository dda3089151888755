"""The content step that decodes a sample's fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from wdsray.common.generators import seed_all
from wdsray.common.seeds import for_codecs
from wdsray.errors import SampleError, examples, wrap_error
from wdsray.media import sharing
from wdsray.media.audio_video.audio import Waveform
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.demuxing import NoSound
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.video import Clip
from wdsray.media.crops.cropper import Boxed
from wdsray.media.cutouts import Tile, cut_out
from wdsray.media.decoder import Decoder
from wdsray.media.values import kind_of
from wdsray.reader import lists
from wdsray.reader.context import UNDECODED, Channels, Context, fields_of

_COMPOSITE = (Waveform, Boxed, Clip)  # Values that become several fields.


@dataclass(frozen=True)
class Decode:
    """Decodes each field, and adds the fields that come with it, such as `<field>.rate`.

    Attributes:
        counted: The fields whose frames a chunk counts. They place the chunk in the other fields.
    """

    decoder: Decoder
    counted: tuple[str, ...] = ()
    text = "decode()"

    def __call__(self, sample: Any, context: Context) -> Any:
        if isinstance(sample, tuple):
            decoded = self(dict(enumerate(sample)), context)
            return tuple(decoded[place] for place in range(len(sample)))
        step, fields = self.sized(context.joined), fields_of(sample, "decode")
        if not context.has_lists:
            return step._decoded(fields, context)
        decoded = step._decoded(lists.spread(fields, context.stored_as), context)
        return lists.regathered(fields, decoded, context.companions)

    def sized(self, joined: Mapping[str, Any]) -> Decode:
        """The step for a sample in one of the buckets of `batch_by_shape`."""
        if not self.decoder.lacks_size or not joined.get("__height__"):
            return self
        return replace(
            self, decoder=self.decoder.sized((joined["__height__"], joined["__width__"]))
        )

    def tile(self, context: Context) -> Tile | None:
        """The part of its images that a sample stands for, if not all."""
        return None

    def _decoded(self, fields: Mapping[Any, Any], context: Context) -> dict[Any, Any]:
        if self.decoder.codecs and not context.seeded:
            seed_all(for_codecs(context.seed), context.generators)
        if self.decoder.columns and not context.joined.keys().isdisjoint(self.decoder.columns):
            self._check_segments(_stored(fields, context))
        restated = self._restated(_stored(fields, context), context.joined) if self.counted else {}
        if self.decoder.transforms and len(cropped := self.cropped(fields, context)) > 1:
            made = context.transformed or {}
            context.transformed = self.decoder.crop_together(cropped, context.seed, made)
        if (tile := self.tile(context)) or self.decoder.centres or sharing.is_active():
            cut = cut_out(self.decoder, _files(fields, context), context.seed, context.joined, tile)
            context.transformed = cut | (context.transformed or {})
        decoded: dict[Any, Any] = {}
        for name, value in fields.items():
            if (kind := type(value)) is bytes or kind is Channels or kind is LazyBytes:
                field = context.stored_as.get(name) or str(name)
                joined = restated.get(field, context.joined)
                try:
                    if context.transformed and name in context.transformed:
                        value = context.transformed.pop(name)
                    elif kind is Channels:
                        value = self.decoder.stack(field, value, context.seed, name, joined)
                    elif decode := self.decoder.for_field(field, name):
                        value = decode(value, context.seed, joined)
                except Exception as error:
                    if not self._stays_bytes(error, field, value, _stored(fields, context)):
                        raise wrap_error(error, "decoding", field) from None
                if field != name and value is not fields[name] and kind_of(str(name)):
                    context.stored_as.pop(name, None)  # From here on, its own name gives its type.
                if type(value) in _COMPOSITE:
                    decoded |= _unpacked(name, value, field, context)
                    continue
            decoded[name] = value
        return decoded

    def cropped(self, sample: Mapping[Any, Any], context: Context) -> dict[Any, tuple[str, Any]]:
        """The stored name and the bytes of each field whose whole file a transform takes."""
        files = {} if self.tile(context) else _files(sample, context)
        return {
            name: (field, value)
            for name, (field, value) in files.items()
            if (cropper := self.decoder.cropper_for(field, name)) and not cropper.centred
        }

    def _stays_bytes(self, error: Exception, field: str, data: Any, stored: Iterable[str]) -> bool:
        """Whether a field that is named like a video, and does not decode, was not meant to."""
        if not isinstance(error, SampleError) or kind_of(field) != "video":
            return False
        if isinstance(error, NoSound):  # Then `audio=` is for a recording beside it.
            return not self.decoder.video and "audio" in map(kind_of, stored)
        is_text = type(data) is bytes and b"\0" not in data and bool(data)
        return is_text and field.rpartition(".")[2] == "ts"  # A timestamp, or TypeScript.

    def _check_segments(self, stored: Mapping[str, Any]) -> None:
        """Refuse a segment that would cut nothing, and leave a file whole."""
        options = filter(None, map(self.decoder.option_for, stored))
        if any(option.columns for option in options):
            return
        for field, data in stored.items():
            if data is not None and kind_of(field) in ("audio", "video", None):
                raise SampleError(
                    f"the segment that {examples(self.decoder.columns)} give cuts no field",
                    "Audio() cuts recordings and Video() videos, if their extensions are known "
                    "and no codec of yours takes them. Check which of the two has the columns",
                    field=field,
                )

    def _restated(self, stored: Mapping[str, Any], joined: Mapping[str, Any]) -> dict[str, Any]:
        """For the fields whose own frames are not counted, joined values that give seconds."""
        present = {field: data for field, data in stored.items() if data is not None}
        counted = next((field for field in self.counted if field in present), None)
        others = [
            field
            for field in present
            if (option := self.decoder.option_for(field))
            if field != counted or (kind_of(field) == "video" and isinstance(option, Audio))
        ]
        if not others:
            return {}
        if counted is None:
            problem = f"chunk() counts the frames of {examples(self.counted)}, which is not there"
            raise SampleError(problem, "keep that field until decode()", field=others[0])
        data = present[counted][0] if type(present[counted]) is Channels else present[counted]
        try:
            return dict.fromkeys(others, self.decoder.chunk_in_seconds(counted, data, joined))
        except Exception as error:
            raise wrap_error(error, "decoding", counted) from None


def _files(sample: Mapping[Any, Any], context: Context) -> dict[Any, tuple[str, Any]]:
    """The stored name and the bytes of each field that was fetched whole and is not decoded."""
    return {
        name: (context.stored_as.get(name) or str(name), value)
        for name, value in sample.items()
        if type(value) is bytes or type(value) is Channels
    }


def _stored(sample: Mapping[Any, Any], context: Context) -> dict[str, Any]:
    """The fields that are not decoded yet, by their stored names. None was not fetched."""
    fields = ((name, data) for name, data in sample.items() if type(data) in UNDECODED)
    return {context.stored_as.get(name) or str(name): data for name, data in fields}


def _unpacked(name: Any, value: Any, field: str, context: Context) -> dict[Any, Any]:
    """A decoded field and its companions."""
    companions: dict[str, Any] = {}
    if type(value) is Clip:
        value, companions[".times"], sound = value
        if sound:
            companions[".sound"], companions[".sound.rate"] = sound
            context.rates = {**(context.rates or {}), f"{field}.sound": sound.rate}
    if type(value) is Waveform:
        value, companions[".rate"] = value
        context.rates = {**(context.rates or {}), field: companions[".rate"]}
    if type(value) is Boxed:
        value, companions[".box"] = value
    context.companions = tuple(dict.fromkeys([*context.companions, *companions]))
    return {name: value} | {f"{name}{suffix}": one for suffix, one in companions.items()}
