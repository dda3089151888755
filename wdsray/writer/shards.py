"""Cuts a stream of encoded samples into shards, and stores them.

Where a shard ends depends on the sizes of all samples before it, so one process must decide. It
needs only keys and sizes, and the bytes can stay where they were encoded.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from wdsray.common import checks, recheck
from wdsray.errors import WdsrayError, wrap_error
from wdsray.storage.urls import redact
from wdsray.writer.entries import Encoded
from wdsray.writer.output import Output, checksum
from wdsray.writer.tar import END

_DEFAULT_BYTES = 256 << 20


@dataclass(frozen=True)
class Bounds:
    """The most that a shard holds, unless one sample is larger."""

    samples: float
    nbytes: float

    @classmethod
    def of(cls, max_samples: int | None, max_bytes: int | None) -> Bounds:
        samples = checks.whole_or_none("max_samples", max_samples)
        nbytes = checks.whole_or_none("max_bytes", max_bytes) or (samples and math.inf)
        return cls(samples or math.inf, nbytes or _DEFAULT_BYTES)


@dataclass
class ShardPlan:
    """One shard, as byte ranges of encoded samples.

    Attributes:
        start: The position of its first sample in the input.
        stop: The position after its last.
        skipped: The bad samples since the last sample of the shard before it.
        dense: Whether each position that it lacks is that of a sample that was left out.
        ranges: Its bytes, as [the `data` of some encoded samples, start, stop].
        places: By position, each sample's offset and size in the shard.
        written: The checksum of the shard that is there already, if its index gives one.
    """

    number: int
    start: int
    stop: int = 0
    samples: int = 0
    skipped: int = 0
    dense: bool = True
    nbytes: int = len(END)
    ranges: list[list[Any]] = field(default_factory=list)
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    written: str | None = None

    def add(self, position: int, data: Any, offset: int, size: int) -> None:
        if not self.ranges or self.ranges[-1][0] is not data:
            self.ranges.append([data, offset, offset])
        self.ranges[-1][2] += size
        self.places[position] = self.nbytes - len(END), size
        self.stop, self.samples, self.nbytes = position + 1, self.samples + 1, self.nbytes + size

    def record(self) -> dict[str, Any]:
        """For the shard's index. `checks` holds a few positions, each with its offset and size.

        A size of 0 means that the sample was left out.
        """
        present = list(self.places)
        spanned = range(self.start, self.stop) if self.dense else present
        chosen = {among[at] for among in (present, spanned) for at in recheck.some_of(len(among))}
        checks = [[position, *self.places.get(position, (0, 0))] for position in sorted(chosen)]
        record = {"start": self.start, "stop": self.stop, "samples": self.samples, "checks": checks}
        return record | ({"skipped": self.skipped} if self.skipped else {})

    def pieces(self) -> Iterator[Any]:
        yield from (data[start:stop] for data, start, stop in self.ranges)
        yield END


def cut(
    stream: Iterable[Encoded | None],
    output: Output,
    number: int,
    bounds: Bounds,
    dense: bool = True,
) -> Generator[ShardPlan | None, None, int]:
    """Each shard once it is complete, numbered from `number`. The stream's Nones pass through.

    It returns the number of bad samples after the last shard.
    """
    shard, keys, skipped = None, set[str](), 0
    for encoded in stream:
        if encoded is None:
            yield None
            continue
        offset = 0
        for key, position, size in encoded.account.batch:
            if not size:
                skipped += 1
                continue
            if shard and shard.nbytes + size > bounds.nbytes:
                yield shard
                shard = None
            if shard is None:
                shard, keys, number = ShardPlan(number, position, dense=dense), set(), number + 1
            if key in keys:
                raise _repeated(key, output.url(shard.number))
            keys.add(key)
            shard.add(position, encoded.data, offset, size)
            offset, shard.skipped, skipped = offset + size, shard.skipped + skipped, 0
            if shard.samples >= bounds.samples:
                yield shard
                shard = None
    yield shard
    return skipped


def store(output: Output, shards: Iterable[ShardPlan]) -> None:
    """Write the shards, or check those that are written. Doing it twice changes nothing."""
    try:
        for shard in shards:
            if shard.written is None:
                output.put(shard.number, shard.pieces(), shard.record())
            elif shard.written != checksum(shard.pieces()):
                raise output.conflict([shard.number], "with other contents")
    except OSError as error:
        raise wrap_error(error, "writing a shard", skippable=False) from None


def _repeated(key: str, url: str) -> WdsrayError:
    return WdsrayError(
        f"Two samples of {redact(url)!r} would have the key {key!r}, and readers could not tell "
        "them apart.\nFix: make '__key__' unique in map() or map_batches(). If two inputs share "
        "keys, put the name of the shard, from '__url__', before each, or write each input to a "
        "pattern of its own. If a step repeats or splits samples, add something that tells their "
        "turns apart"
    )
