"""The methods of `Samples` whose steps run in the reader, on one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from wdsray.api.chain import Chain
from wdsray.columns.indexed import ShardSource
from wdsray.common import checks
from wdsray.common.field_names import FieldName, counted
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.decoder import Decoder
from wdsray.media.decoder_arguments import ImageOption
from wdsray.reader import steps as content
from wdsray.reader.decode_step import Decode


class ContentMethods(Chain):
    def decode(
        self,
        *,
        image: ImageOption | Mapping[str, ImageOption] = "native",
        audio: Audio | None = None,
        video: Video | None = None,
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
        allow_pickle: bool = False,
        upright: bool = True,
    ) -> Self:
        """Decode each field by its extension. An unknown type stays bytes.

        Example:
            >>> crop = wdsray.image.RandomResizedCrop(64, flip=True)
            >>> pairs = samples.decode(image={"jpg": crop, "mask.png": crop.nearest()})

        Args:
            image: "native" keeps every bit and channel. Or "rgb", "gray", "pil", "mask" for class
                ids, "tensor" for (C, H, W), a transform from `wdsray.image`, or a list of
                transforms for independent views. A dict gives one of these for each field that it
                names, and leaves other images "native".
            audio: A `wdsray.Audio`, to resample, mix down or take segments. Without `video`, it
                also turns each video into its sound.
            video: A `wdsray.Video`, which says what frames to take. With neither, they stay bytes.
            codecs: Your own functions from bytes to a value, by field name or extension.
            allow_pickle: Whether to load pickles, which can run any code.
            upright: Turn images and videos as their files say, like a viewer. False gives the
                stored pixels.

        Returns:
            New `Samples`.
        """

        def step(leaf: ShardSource) -> Decode:
            options = image, codecs, allow_pickle, leaf.shards.limits, audio, video, upright
            return Decode(Decoder(*options))

        return type(self)(self._pipeline.with_content(step))

    def select(self, *fields: str, **named: str) -> Self:
        """Keep these fields, with None where a sample lacks one. The others are not fetched.

        A decoded field keeps what came with it, such as `<field>.rate` or `<field>.box`.

        Example:
            >>> pairs = samples.select("jpg;png", "cls")
            >>> conversations = samples.select("json", images="*.jpg;*.png")

        Args:
            *fields: Their names. "jpg;png" takes whichever a sample has, under the first name.
            **named: Fields to keep under new names, as in `rename`.

        Returns:
            New `Samples`.
        """
        _wanted([*fields, *named.values()])
        return self._gathered(fields, named)._content(content.Select(_wanted([*fields, *named])))

    def rename(self, **fields: str) -> Self:
        """Give fields new names. They still decode by the type that they were stored as.

        Example:
            >>> named = samples.rename(image="jpg;png", label="cls")

        Args:
            **fields: Each new name, and the field that gets it. Two fields may swap names. A
                pattern such as "*.jpg" gives the matching fields as one list, in natural order
                (2 before 10), which is empty if there are none.

        Returns:
            New `Samples`.
        """
        wanted = dict(zip(fields, _wanted(list(fields.values())), strict=True))
        lists = {new: was for new, was in wanted.items() if _is_list(was.text)}
        single = {new: was for new, was in wanted.items() if new not in lists}
        renamed = self._content(content.Rename(single)) if single else self
        return renamed._content(content.Gather(lists)) if lists else renamed

    def to_tuple(self, *fields: str) -> Self:
        """Turn each sample into a tuple of these fields. The others are not fetched.

        Example:
            >>> pairs = samples.decode().to_tuple("jpg;png", "cls")

        Args:
            *fields: Their names, in order. A sample that lacks one is an error.

        Returns:
            New `Samples`, whose batches are tuples.
        """
        wanted = _wanted(fields)
        return self._gathered(fields)._content(content.ToTuple(wanted))

    def map(self, fn: Callable[[Any], Any]) -> Self:
        """Apply a function to each sample.

        The global generators of Python, NumPy and torch, and any that the function holds, are
        seeded from the sample's place in the plan. So random augmentations repeat exactly.

        Example:
            >>> flipped = samples.decode().map(lambda s: {**s, "png": s["png"][:, ::-1]})

        Args:
            fn: Takes a sample and returns one. A dict keeps its `__key__` and `__url__`.

        Returns:
            New `Samples`.
        """
        return self._content(content.Map(checks.function("fn", fn)))

    def filter(self, fn: Callable[[Any], Any]) -> Self:
        """Drop samples from their batches while reading. They are counted apart from errors.

        The plan does not know of it, so batches shrink and `len` stays. To keep batches full, use
        `where`, after `with_column` if need be.

        Example:
            >>> bright = samples.decode().filter(lambda s: s["png"].mean() > 10)

        Args:
            fn: Takes a sample, and returns whether to keep it. It is seeded as in `map`.

        Returns:
            New `Samples`.
        """
        return self._content(content.Filter(checks.function("fn", fn)))

    def _gathered(self, fields: Sequence[str], named: Mapping[str, str] | None = None) -> Self:
        """With a list for each pattern among `fields`, and with the new names."""
        names = {FieldName(name).spellings[0]: name for name in fields if _is_list(name)}
        names |= named or {}
        return self.rename(**names) if names else self

    def _content(self, step: content.ContentStep) -> Self:
        return type(self)(self._pipeline.with_content(lambda _: step))


def _wanted(fields: Sequence[str]) -> tuple[FieldName, ...]:
    return tuple(map(FieldName, checks.names("fields", fields)))


def _is_list(name: str) -> bool:
    return FieldName(name).is_pattern and not counted(name)
