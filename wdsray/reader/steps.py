"""The content steps. Each takes one sample and gives one; `text` names it in saved states."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wdsray.common.field_names import PLACE, FieldName, dotted
from wdsray.common.generators import seed_all
from wdsray.common.seeds import for_codecs
from wdsray.common.walk import name_of
from wdsray.errors import SampleError, WdsrayError, examples, wrap_error
from wdsray.media import sharing
from wdsray.media.audio_video.audio import Waveform
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.demuxing import NoSound
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.video import Clip
from wdsray.media.crops.cropper import Boxed
from wdsray.media.cutouts import Tile, cut_out
from wdsray.media.decoder import Decoder
from wdsray.media.notices import note_rates
from wdsray.media.values import kind_of
from wdsray.reader import lists


class Channels(list[bytes]):
    """The files of a field that has one for each channel, in order."""


_UNDECODED = (type(None), bytes, Channels, LazyBytes)
_COMPOSITE = (Waveform, Boxed, Clip)  # Values that become several fields.


@dataclass(slots=True)
class Context:
    """What travels beside a sample through the steps.

    Attributes:
        seed: 64 bits that depend on the sample's place in the plan.
        joined: Its values from joined tables.
        stored_as: For a renamed field, the name whose extension gives its type.
        transformed: What the first `decode` will make of some fields, where that is known.
        generators: Those that the user's functions hold.
        seeded: Whether they and the global generators have been seeded for it.
        companions: The suffixes of the fields that `decode` has added, such as ".box".
        has_lists: Whether a step has gathered files that are still to be decoded.
        waiting: A cut that is made as soon as a step gives something to cut.
        rates: Those of its recordings, by stored field, for as long as they are known.
    """

    seed: int
    joined: Mapping[str, Any]
    stored_as: dict[Any, str]
    transformed: dict[Any, Any] | None = None
    generators: Sequence[Any] = ()
    seeded: bool = False
    companions: tuple[str, ...] = ()
    has_lists: bool = False
    waiting: Any = None
    rates: dict[str, int] | None = None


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
        step, fields = self.sized(context.joined), _fields(sample, "decode")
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
    fields = ((name, data) for name, data in sample.items() if type(data) in _UNDECODED)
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


@dataclass(frozen=True)
class Select:
    """Keeps the wanted fields, each under its first name; None stands for an absent one.

    A decoded field keeps its companions, such as its rate or its box.
    """

    wanted: tuple[FieldName, ...]

    @property
    def text(self) -> str:
        return f"select({', '.join(field.text for field in self.wanted)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields = _fields(sample, "select")
        kept = {name: fields[name] for name in PLACE if name in fields}
        stored_as, companions = {}, []
        for wanted in self.wanted:
            name, found = wanted.spellings[0], wanted.find(fields)
            kept[name] = None if found is None else fields[found]
            if found is not None:
                stored_as[name] = context.stored_as.get(found, found)
                for suffix in context.companions:
                    if not isinstance(value := fields.get(found + suffix), _UNDECODED):
                        companions.append((name, suffix, value))
        if not stored_as and dotted(self.wanted[0].spellings, fields):
            raise self.wanted[0].absent(fields)
        for name, suffix, value in companions:
            kept.setdefault(name + suffix, value)
        context.stored_as = stored_as
        return kept


@dataclass(frozen=True)
class Rename:
    """Renames all at once, so that two fields can swap names. Companions go along."""

    wanted: Mapping[str, FieldName]

    @property
    def text(self) -> str:
        return f"rename({', '.join(f'{new}={was.text}' for new, was in self.wanted.items())})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields = _fields(sample, "rename")
        old = {new: wanted.require(fields) for new, wanted in self.wanted.items()}
        ends = (".rate", *context.companions)
        along = ((new + end, was + end) for new, was in old.items() for end in ends)
        old |= {new: was for new, was in along if was in fields}
        renamed = {k: v for k, v in fields.items() if k in PLACE or k not in old.values()}
        if taken := [name for name in old if name in renamed]:
            fix = "rename that field too, or leave it out with select()"
            raise SampleError("rename() would overwrite this field", fix, field=taken[0])
        context.stored_as |= {new: context.stored_as.get(was, was) for new, was in old.items()}
        return renamed | {new: fields[was] for new, was in old.items()}


@dataclass(frozen=True)
class Gather:
    """Puts the fields that match each pattern into one list. Their companions become lists too."""

    wanted: Mapping[str, FieldName]

    @property
    def text(self) -> str:
        return f"gather({', '.join(f'{new}={was.text}' for new, was in self.wanted.items())})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields, gone, made = _fields(sample, "select"), set[str](), dict[str, Any]()
        for new, pattern in self.wanted.items():
            names = lists.matching(pattern, fields, context.companions)
            made[new] = [fields[name] for name in names]
            if any(isinstance(item, _UNDECODED) for item in made[new]):
                made[new], context.has_lists = lists.FileList(made[new]), True
                made[new].fields = tuple(context.stored_as.get(name, name) for name in names)
            context.stored_as[new] = pattern.text
            for suffix in context.companions:
                if any(name + suffix in fields for name in names):
                    made[new + suffix] = [fields.get(name + suffix) for name in names]
            gone.update(name + suffix for name in names for suffix in ("", *context.companions))
        rest = {name: value for name, value in fields.items() if name not in gone}
        if taken := [name for name in made if rest.get(name) is not None]:
            fix = "give the list another name, or rename that field first"
            raise SampleError("the list would overwrite this field", fix, field=taken[0])
        return rest | made


@dataclass(frozen=True)
class ToTuple:
    wanted: tuple[FieldName, ...]

    @property
    def text(self) -> str:
        return f"to_tuple({', '.join(field.text for field in self.wanted)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields = _fields(sample, "to_tuple")
        names = [wanted.require(fields) for wanted in self.wanted]
        context.stored_as = {i: context.stored_as.get(name, name) for i, name in enumerate(names)}
        return tuple([fields[name] for name in names])


@dataclass(frozen=True)
class AddColumns:
    """Makes the columns of a joined table fields."""

    columns: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"joined({', '.join(self.columns)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        return {**_fields(sample, "join"), **{name: context.joined[name] for name in self.columns}}


@dataclass(frozen=True)
class Map:
    function: Callable[[Any], Any]
    text = "map()"

    @property
    def name(self) -> str:
        return self.text.replace("()", f"({name_of(self.function)})")

    def __call__(self, sample: Any, context: Context) -> Any:
        is_dict = isinstance(sample, dict)
        place = {name: sample[name] for name in PLACE if name in sample} if is_dict else {}
        result = self._call(sample, context)
        if result is None:
            raise WdsrayError(
                f"map(): the function returned None for key {place.get('__key__')!r}. It must "
                "return the sample. To leave samples out, use where() or filter()"
            )
        if context.rates:  # The function may have resampled, so only `<field>.rate` can tell.
            fields = result if isinstance(result, dict) else {}
            rates = (
                (n, r) for n, r in fields.items() if type(r) is int and str(n).endswith(".rate")
            )
            context.rates = {name.removesuffix(".rate"): rate for name, rate in rates}
        return place | result if type(result) is dict else result

    def _call(self, sample: Any, context: Context) -> Any:
        if not context.seeded:
            seed_all(context.seed, context.generators)
            context.seeded = True
        try:
            return self.function(sample)
        except Exception as error:
            raise wrap_error(error, self.name) from None


class Filtered(Exception):
    """A `filter` has dropped the sample. That is no error."""


class Filter(Map):
    text = "filter()"

    def __call__(self, sample: Any, context: Context) -> Any:
        keep = self._call(sample, context)
        if keep is None or getattr(keep, "ndim", 0) > 0:
            raise WdsrayError(f"filter(): the function returned {keep!r:.80}, not True or False")
        if not keep:
            raise Filtered
        return sample


ContentStep = Decode | Select | Rename | Gather | ToTuple | AddColumns | Map


def _fields(sample: Any, step: str) -> Mapping[Any, Any]:
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise WdsrayError(
            f"{step}() needs a dict, but the map() before it returned a {type(sample).__name__}"
        )
    return sample


def apply(
    steps: Sequence[ContentStep],
    sample: Any,
    seed: int,
    joined: Mapping[str, Any],
    transformed: dict[Any, Any] | None = None,
    generators: Sequence[Any] = (),
) -> Any:
    """Run the steps on one sample, which is left as it was."""
    had_torch = "torch" in sys.modules
    context, result = Context(seed, joined, {}, transformed, generators), dict(sample)
    for step in steps:
        result = step(result, context)
        if context.waiting:
            result = context.waiting.attempt(result, context)
    if context.waiting:
        raise context.waiting.failure(context)
    if not had_torch and "torch" in sys.modules:
        # A step imported torch, too late to seed it.
        return apply(steps, sample, seed, joined, None, generators)
    if context.rates:
        note_rates(context.rates)
    return result
