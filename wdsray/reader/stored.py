"""Fetched samples as they lie in the shards, seen as dicts or as columns."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from wdsray.common.caching import cached_property
from wdsray.errors import ShardError
from wdsray.reader.context import Channels
from wdsray.reader.request import Attached
from wdsray.reader.steps import Filtered


class _Lost(ShardError, Filtered):
    """Stands for a sample that a count promised. Its shard's problems have been reported."""


@dataclass
class StoredSamples:
    """The members of all samples, end to end.

    Attributes:
        keys: Each sample's key.
        urls: The name of its shard.
        bounds: Where each sample's members begin, and where the last one's end.
        fields: Each member's field.
        payloads: Its bytes, its shard's error, or None if no step needs it. For a key of a line of
            JSON, its value.
        channels: The members that are one channel of their field, each with its sample's row.
        repeats: Whether some members are one and the same file.
        attached: More fields, from other shards.
    """

    keys: list[str]
    urls: list[str]
    bounds: list[int]
    fields: list[str]
    payloads: list[Any]
    channels: list[tuple[int, int]]
    repeats: bool = False
    attached: list[tuple[Attached, StoredSamples]] = field(default_factory=list)

    def parse_lines(self, rows: list[int]) -> None:
        """Give each field of these samples its value. Their first members hold their lines."""
        fields, payloads = self.fields, self.payloads
        for row in rows:
            first, stop = self.bounds[row : row + 2]
            if type(line := payloads[first]) is bytes:
                try:
                    payloads[first:stop] = map(json.loads(line).__getitem__, fields[first:stop])
                except (ValueError, LookupError, TypeError, AttributeError):
                    fix = "touch the file, so that it is indexed again"
                    payloads[first] = ShardError("has changed since it was indexed", fix)

    @cached_property
    def samples(self) -> list[Any]:
        """A dict for each sample, or the error in its place."""
        fields, payloads, samples = self.fields, self.payloads, list[Any]()
        for key, url, span in zip(self.keys, self.urls, pairwise(self.bounds), strict=True):
            sample = {"__key__": key, "__url__": url}
            for member in range(*span):
                sample[fields[member]] = payloads[member]
            samples.append(
                sample if span[0] < span[1] else _Lost("is withheld, or hidden by damage")
            )
        for member, row in self.channels:
            sample, name = samples[row], fields[member]
            if payloads[member] is not None:
                if not isinstance(sample[name], Channels):
                    sample[name] = Channels()
                sample[name].append(payloads[member])
        if ShardError in set(map(type, payloads)):
            for row, span in enumerate(pairwise(self.bounds)):
                errors = (one for one in payloads[slice(*span)] if isinstance(one, ShardError))
                samples[row] = next(errors, samples[row])
        for side, extra in self.attached:
            side.merge(extra.samples, into=samples)
        return samples

    @cached_property
    def files(self) -> list[list[Any]]:
        """The payloads of each sample, and then those that are attached to it."""
        files = [self.payloads[start:stop] for start, stop in pairwise(self.bounds)]
        for side, extra in self.attached:
            for row, more in zip(side.rows.tolist(), extra.files, strict=True):
                files[row] += more
        return files

    def columns(self, rows: range) -> dict[str, list[Any]] | None:
        """Those samples by field, if they have the same fields and each of them is one member."""
        bounds = self.bounds[rows.start : rows.stop + 1]
        first, last, names = bounds[0], bounds[-1], self.fields[bounds[0] : bounds[1]]
        alike = bool(names) and bounds == list(range(first, last + 1, len(names)))
        if self.channels or not alike or self.fields[first:last] != names * len(rows):
            return None
        part = slice(rows.start, rows.stop)
        columns = {"__key__": self.keys[part], "__url__": self.urls[part]}
        for place, name in enumerate(names, first):
            columns[name] = self.payloads[place : last : len(names)]
        for side, extra in self.attached:
            if own := range(*side.rows.searchsorted([rows.start, rows.stop])):
                if len(own) < len(rows) or not (more := extra.columns(own)):
                    return None
                columns |= more | {"__url__": columns["__url__"]}
        return columns
