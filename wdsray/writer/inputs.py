"""What `write` takes its samples from, and the inputs that the calling process encodes."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsray.common.arrays import Ints
from wdsray.reader.failures import Failures, Policy
from wdsray.reader.result import BatchResult
from wdsray.writer.entries import Encoded, entry
from wdsray.writer.output import Output
from wdsray.writer.shards import ShardPlan, store

Stretch = Generator[Encoded | None, None, None]


@dataclass
class WriteInput:
    """Samples to write.

    Attributes:
        stretch: Gives the samples from one position up to another, and None now and then while
            it waits for them.
        length: The number of positions. None if there are none, and all must be read each time.
        identity: All but the options that would change the shards, or a digest of that.
        at: Gives the samples at some positions, if they may differ while `identity` does not.
        inputs: The files and folders that it may read.
        store: Writes shards, where the samples' bytes are.
        most_waiting: The bytes that may wait for `store`, so that it gets several shards at once.
        withheld: Bad samples that were skipped before they got a position.
        planned: The number of samples in the plan, if positions are not one for each of them.
        close: Ends its workers.
    """

    stretch: Callable[[int, int], Stretch]
    length: int | None
    identity: str | list[Any]
    inputs: Iterable[str] = ()
    store: Callable[[Output, Sequence[ShardPlan]], None] = store
    most_waiting: float = 0
    policies: Sequence[Policy] = ()
    failures: Failures = field(default_factory=Failures)
    withheld: int = 0
    at: Callable[[Ints], Stretch] | None = None
    planned: int | None = None
    close: Callable[[], None] = lambda: None


def of_iterable(samples: Iterable[Any]) -> WriteInput:
    """Dicts from anywhere. One without a `__key__` gets its number."""

    def stretch(*_: int) -> Stretch:
        for number, sample in enumerate(samples):
            if isinstance(sample, Mapping) and "__key__" not in sample:
                sample = {"__key__": f"{number:09d}", **sample}
            yield Encoded.of(BatchResult([entry(sample, 0, {})]))

    return WriteInput(stretch, None, "dataset")


def of_files(items: Sequence[Any], load: Callable[[Any], Any], identity: str) -> WriteInput:
    """The samples that `load` reads from disk, one for each item, byte for byte."""

    def stretch(start: int, stop: int) -> Stretch:
        for position in range(start, stop):
            loaded = entry(load(items[position]), position, {}, verbatim=True)
            yield Encoded.of(BatchResult([loaded]))

    return WriteInput(stretch, len(items), identity)
