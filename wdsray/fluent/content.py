"""The methods of `Samples` whose steps run in the reader, on one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from wdsray import checks
from wdsray.codecs.decoder import Decoder
from wdsray.fluent.chain import Chain
from wdsray.pipeline.pipeline import ShardSource
from wdsray.transforms import steps as content
from wdsray.transforms.fields import FieldName

if TYPE_CHECKING:
    from wdsray.transforms.crops import Transform


class ContentMethods(Chain):
    def decode(
        self,
        *,
        image: str | Transform = "native",
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
        allow_pickle: bool = False,
    ) -> Self:
        """Decode each field by its extension. An unknown type stays bytes.

        Args:
            image: "native" keeps every bit and channel. Or "rgb", "gray", "pil", or a fused
                transform from `wdsray.image`.
            codecs: Your own functions from bytes to a value, by field name or extension.
            allow_pickle: Whether to load pickles, which can run any code.
        """

        def step(leaf: ShardSource) -> content.Decode:
            return content.Decode(Decoder(image, codecs, allow_pickle, leaf.shards.limits))

        return type(self)(self._pipeline.with_content(step))

    def select(self, *fields: str) -> Self:
        """Keep these fields, with None where a sample lacks one. The others are not fetched.

        "jpg;png" takes whichever a sample has, under the first name.
        """
        return self._content(content.Select(_wanted(fields)))

    def rename(self, **fields: str) -> Self:
        """Give fields new names, as in `rename(image="jpg;png")`. They still decode by type."""
        wanted = dict(zip(fields, _wanted(list(fields.values())), strict=True))
        return self._content(content.Rename(wanted))

    def to_tuple(self, *fields: str) -> Self:
        """Turn each sample into a tuple of these fields. The others are not fetched."""
        return self._content(content.ToTuple(_wanted(fields)))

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

    def _content(self, step: content.ContentStep) -> Self:
        return type(self)(self._pipeline.with_content(lambda _: step))


def _wanted(fields: Sequence[str]) -> tuple[FieldName, ...]:
    return tuple(map(FieldName, checks.names("fields", fields)))
