"""The methods of `Samples` that make `Batches`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.api.batches import Batches
from wdsray.api.chain import MISSING, Chain, Columns
from wdsray.columns.indexed import ShardSource
from wdsray.common import checks
from wdsray.errors import examples
from wdsray.media.values import kind_of
from wdsray.plan.batch_by import BatchByStep
from wdsray.plan.batch_by_length import BatchByLengthStep
from wdsray.plan.batch_by_shape import SIDE_STEP, BatchByShapeStep, Shape
from wdsray.plan.batch_fixed import FixedBatchStep
from wdsray.plan.batch_packed import BatchPackedStep
from wdsray.plan.batch_with import BatchWithStep
from wdsray.plan.groups import Missing
from wdsray.plan.sampler import Sampler
from wdsray.plan.step import BatchStep
from wdsray.reader.collate import Padding, adapted
from wdsray.reader.collate import collate as default_collate
from wdsray.reader.packing import PackedCollate
from wdsray.reader.recipe import Collate, Recipe
from wdsray.reader.steps import Rename, ToTuple


class BatchMethods(Chain):
    def batch(
        self, size: int, drop_last: bool = False, *, collate: Collate | None = None
    ) -> Batches:
        """Put consecutive samples in batches of a fixed size.

        Example:
            >>> batches = samples.shuffle().decode().batch(32)

        Args:
            size: The samples in a batch.
            drop_last: Whether to leave out a short last batch.
            collate: A function from a list of samples to a batch; by default `wdsray.collate`.

        Returns:
            New `Batches`.
        """
        return self._batched(FixedBatchStep(checks.whole("size", size), bool(drop_last)), collate)

    def batch_by(
        self,
        column: Columns,
        size: int | None = None,
        drop_last: bool = False,
        *,
        quota: tuple[str, Mapping[Any, int]] | None = None,
        groups: int | None = None,
        even: bool = False,
        together: bool = False,
        missing: Missing = "error",
        collate: Collate | None = None,
    ) -> Batches:
        """Make each batch from one group of samples: all of it, or a piece of it.

        After `shuffle`, the batches come in a new random order on each pass. `loader.info.group`
        names a batch's group, and `loader.stats()` counts the samples that were reused. After a
        `window`, whole groups and quotas are cut from the index, and windows hold whole batches.

        Example:
            >>> plates = samples.shuffle().batch_by("json.experiment", 4, quota=("cls", {0: 1}))

        Args:
            column: The column, or columns, whose values make a group.
            size: The most samples in a piece. By default, a group is not cut.
            drop_last: Whether to leave out short pieces, and batches that are short of `groups`.
            quota: A column and counts by its values, such as `("role", {"negcon": 8})`. Then 8 of
                every piece's `size` are such samples of its own group, reused in turn where there
                are too few. The others come once.
            groups: How many pieces, each of another group, make a batch. A short piece is filled
                up by reusing its group's samples, unless there is a `quota` or `even` is set.
            even: Whether a group's pieces are of near-equal size, and not full but for the last.
            together: Whether a group's pieces come in a row.
            missing: Samples without a value are an "error", or you "drop" them, or "keep" them as
                one more group.
            collate: A function from a list of samples to a batch; by default `wdsray.collate`.

        Returns:
            New `Batches`.
        """
        columns, size = checks.names("column", column), checks.whole_or_none("size", size)
        groups = checks.whole_or_none("groups", groups)
        needy = {"drop_last": drop_last, "quota": quota, "groups": groups, "even": even}
        if size is None and (name := next((n for n, used in needy.items() if used), None)):
            raise ValueError(f"batch_by({name}=) is about the pieces of a group, so it needs size=")
        if even and drop_last:
            raise ValueError("batch_by(even=True) leaves no short piece to drop: omit drop_last")
        quota_column, counts = ("", ()) if quota is None else _quota(quota, size or 0, columns)
        step = BatchByStep(
            columns,
            size,
            bool(drop_last),
            checks.one_of("missing", missing, MISSING),
            quota_column,
            counts,
            groups,
            bool(even),
            bool(together),
        )
        return self._batched(step, collate)

    def batch_by_length(
        self,
        column: str,
        budget: float,
        max_size: int | None = None,
        *,
        collate: Collate | None = None,
    ) -> Batches:
        """Batch samples of similar length, so that longest x count <= budget.

        Membership varies by pass. A sample that is over the budget alone follows `on_error`.

        Example:
            >>> batches = clips.decode().batch_by_length("wav.duration", 16, collate=wdsray.pad)

        Args:
            column: Each sample's length, in any unit.
            budget: The most that a padded batch may hold, in that unit.
            max_size: The most samples in a batch.
            collate: A function from a list of samples to a batch; by default `wdsray.collate`.

        Returns:
            New `Batches`.
        """
        [column], budget = checks.names("column", [column]), checks.amount("budget", budget)
        max_size = checks.whole_or_none("max_size", max_size)
        return self._batched(BatchByLengthStep(column, budget, max_size), collate)

    def batch_by_shape(
        self,
        field: str,
        size: int,
        shapes: Iterable[Shape] | int,
        *,
        drop_last: bool = False,
        collate: Collate | None = None,
    ) -> Batches:
        """Batch images of about one aspect ratio, so that little of each is cropped away.

        Each sample goes to the shape whose ratio is nearest to that in its image's header. A crop
        without a size takes the batch's shape, which is also `loader.info.group`. A sample whose
        image has no size follows `on_error`.

        Example:
            >>> batches = samples.shuffle().batch_by_shape("png", 16, [(64, 64), (48, 80)])

        Args:
            field: The image, such as "jpg;png". Its sizes are the columns `<field>.height` and
                `<field>.width`, so "json" takes them from that field instead.
            size: The most samples in a batch.
            shapes: Each bucket's (height, width). Or a pixel count, such as `1024 * 1024`, for the
                largest shapes within it whose sides are multiples of 64, from 1:4 to 4:1.
            drop_last: Whether to leave out each bucket's short batch.
            collate: A function from a list of samples to a batch; by default `wdsray.collate`.

        Returns:
            New `Batches`, whose `plan()` has the columns `height` and `width`.
        """
        [field], size = checks.names("field", [field]), checks.whole("size", size)
        step = BatchByShapeStep(field, size, _shapes(shapes), bool(drop_last))
        for branch in self._pipeline.branches():
            _refuse_unturned(field, branch.leaf.recipe)
        return self._batched(step, collate)

    def batch_packed(
        self,
        column: str,
        length: int,
        rows: int = 1,
        *,
        split: bool = False,
        value: Padding = 0,
        limits: Mapping[str, float] | None = None,
        fields: str | Sequence[str | int] | None = None,
    ) -> Batches:
        """Lay samples end to end in rows of one length, as language models are trained.

        Each packed field arrives with shape (rows, length, ...). The batch gains `position_ids`,
        `segment_ids` (0 for padding) and `cu_seqlens`. Integer `labels` get -100 at padding and at
        each segment's start. A field of lists, such as of images, arrives end to end, and
        `<field>_segments` has each item's row and segment id.

        Example:
            >>> batches = documents.shuffle().decode().batch_packed("json.tokens", 2048, rows=8)

        Args:
            column: Each sample's number of items, stored or from `with_column`.
            length: The items in a row.
            rows: The rows in a batch.
            split: Whether to cut samples at the ends of rows, so that only the last batch has
                room. Otherwise a sample that is longer than a row follows `on_error`.
                Samples with images or other media cannot be cut.
            value: What to pad with, or a dict of that by field, in which the others get 0. For
                `labels`, only a dict can choose another number than -100.
            limits: For other columns, the most that they may add up to in a row, such as
                `{"*.jpg.count": 18}`. A sample that is over one by itself, or whose value is
                missing or negative, follows `on_error`. It cannot be used with `split`.
            fields: What to pack, by name or by place in a tuple. A sample in which one is not as
                long as the column says follows `on_error`. By default, lists of numbers and 1-D
                arrays of integers or booleans; and any other array, but for an image, whose first
                axis has that length in all of a batch's samples.

        Returns:
            New `Batches`, whose `plan()` has the columns `row`, `start` and `stop`.
        """
        [column] = checks.names("column", [column])
        length, rows = checks.whole("length", length), checks.whole("rows", rows)
        numbers = value.values() if isinstance(value, Mapping) else [value]
        if not all(isinstance(number, Real) for number in numbers):
            raise TypeError(f"value={value!r:.80}: give a number, or a dict of numbers by field")
        step = BatchPackedStep(column, length, rows, bool(split), _limits(limits))
        recipes = [branch.leaf.recipe for branch in self._pipeline.branches()]
        images = tuple(name for recipe in recipes for name in _renamed_images(recipe))
        packer = PackedCollate(column, length, rows, value, bool(split), _fields(fields), images)
        return self._batched(step, packer)

    def batch_with(
        self,
        sampler: Any,
        columns: Columns = (),
        *,
        keys: Iterable[str] | None = None,
        seed: int = 0,
        collate: Collate | None = None,
    ) -> Batches:
        """Make the batches that your own sampler chooses.

        In each epoch a fresh copy of it runs with seeded generators, after `set_epoch`.

        Example:
            >>> batches = samples.batch_with(MySampler(table), keys=table["key"])

        Args:
            sampler: An iterable of lists of indexes or of keys, or a function from
                `metadata(*columns)` to one.
            columns: The columns of the frame that such a function gets.
            keys: Index i means the sample `keys[i]`. By default it means row i of `metadata()`.
            seed: Changes what the sampler draws.
            collate: A function from a list of samples to a batch; by default `wdsray.collate`.

        Returns:
            New `Batches`.
        """
        if isinstance(sampler, Iterator) or not (callable(sampler) or hasattr(sampler, "__iter__")):
            raise TypeError(
                f"batch_with({sampler!r:.80}): give something that can be iterated in every "
                "epoch, or a function of the metadata frame that returns or yields the batches"
            )
        columns, seed = checks.names("columns", columns, empty=True), checks.whole("seed", seed, 0)
        own = Sampler(sampler, None if keys is None else _keys(keys))
        own.informed = own.is_factory or any(map(_is_ours, own.parts()))
        return self._batched(BatchWithStep(own, columns, seed), collate)

    def _batched(self, step: BatchStep, collate: Collate | None) -> Batches:
        chosen = adapted(checks.function("collate", collate or default_collate))

        def collated(leaf: ShardSource) -> ShardSource:
            return replace(leaf, recipe=replace(leaf.recipe, collate=chosen))

        return Batches(self._pipeline.each_leaf(collated).then(step))


def _quota(
    given: Any, size: int, columns: tuple[str, ...]
) -> tuple[str, tuple[tuple[Any, int], ...]]:
    """The column, and its values paired with their counts."""
    column, counts = given if isinstance(given, tuple | list) and len(given) == 2 else (None, None)
    fix = f"quota={given!r:.80}: give a column and counts by value, as ('role', {{'negcon': 8}})"
    if not isinstance(column, str) or not isinstance(counts, Mapping) or not counts:
        raise TypeError(fix)
    values = tuple(value.item() if isinstance(value, np.generic) else value for value in counts)
    if not all(isinstance(value, str | int | float) for value in values):
        raise TypeError(fix)
    if column in columns:
        raise ValueError(f"quota: {column!r} has one value in each group, so name another column")
    numbers = tuple(checks.whole(f"quota[{value!r}]", count) for value, count in counts.items())
    if sum(numbers) >= size:
        raise ValueError(f"quota: {sum(numbers)} of size={size} leaves no room for other samples")
    return column, tuple(zip(values, numbers, strict=True))


def _shapes(given: Any) -> tuple[Shape, ...] | int:
    """A pixel count, or heights and widths of which no two have one ratio."""
    fix = f"shapes={given!r:.80}: give a list of (height, width), or a pixel count as 512 * 512"
    if isinstance(given, Integral):
        if int(given) < SIDE_STEP**2:
            raise ValueError(fix)
        return int(given)
    try:
        pairs = [(height, width) for height, width in given]
    except (TypeError, ValueError):
        raise TypeError(fix) from None
    if not pairs:
        raise ValueError(fix)
    by_ratio: dict[Fraction, Shape] = {}
    for height, width in pairs:
        shape = checks.whole("shapes: height", height), checks.whole("shapes: width", width)
        if (first := by_ratio.setdefault(Fraction(*shape), shape)) != shape:
            raise ValueError(
                f"shapes: {first} and {shape} have one aspect ratio, so one would get no sample. "
                "For several resolutions, mix() batches that each have their own shapes"
            )
    return tuple(by_ratio.values())


def _is_image(field: str, recipe: Recipe) -> bool:
    """Whether a field is stored as an image or a video, whatever it has been renamed to."""
    return any(kind_of(name) in ("image", "video") for name in recipe.stored_name(field).split(";"))


def _refuse_unturned(field: str, recipe: Recipe) -> None:
    """Headers give the upright size, which an image that is decoded as stored may not have."""
    if _is_image(field, recipe) and not all(decoder.upright for decoder in recipe.decoders):
        raise ValueError(
            f"batch_by_shape({field!r}) goes by the upright size of each image, but "
            "decode(upright=False) does not turn them. Drop that option, or name a field that "
            "holds the stored height and width, such as 'json'"
        )


def _limits(given: Any) -> tuple[tuple[str, float], ...]:
    """Columns paired with their limits, in an order that does not depend on the dict's."""
    limits = checks.amounts("limits", {} if given is None else given)
    for column, most in limits.items():
        checks.amount(f"limits[{column!r}]", most)
    return tuple((name, int(n) if n.is_integer() else n) for name, n in sorted(limits.items()))


def _fields(given: Any) -> tuple[str | int, ...] | None:
    if given is None:
        return None
    fields = (given,) if isinstance(given, str) else given
    if not isinstance(fields, list | tuple) or not all(type(name) in (str, int) for name in fields):
        raise TypeError(f"fields={given!r:.80}: give a list of names, or of places in a tuple")
    if not fields:
        raise ValueError("fields: give at least one name")
    return tuple(fields)


def _renamed_images(recipe: Recipe) -> Iterator[str | int]:
    """The new names, and the places in a tuple, that the steps give to images and videos."""
    for step in recipe.steps:
        if isinstance(step, Rename):
            yield from (name for name in step.wanted if _is_image(name, recipe))
        elif isinstance(step, ToTuple):
            yield from (n for n, field in enumerate(step.wanted) if _is_image(field.text, recipe))


def _keys(given: Any) -> pa.Array:
    """A list, an array or a table's column, as text."""
    fix = "give each index's sample key, such as table['key']"
    unordered = isinstance(given, str | bytes | Set | Mapping) or getattr(given, "ndim", 1) != 1
    if unordered or not isinstance(given, Iterable):
        raise TypeError(f"keys={given!r:.80}: {fix}")
    keys = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else list(given)
    if bad := [key for key in keys if not isinstance(key, str | Integral)]:
        raise TypeError(f"keys holds {examples(bad)}: {fix}")
    return pa.array(list(map(str, keys)), pa.large_string())


def _is_ours(part: Any) -> bool:
    """Whether something that a sampler holds is `Samples`, or a frame from `metadata`."""
    pandas = sys.modules.get("pandas")
    is_frame = pandas is not None and isinstance(part, pandas.DataFrame)
    return isinstance(part, Chain) or (is_frame and "__url__" in part.columns)
