"""One write: find what is left to do, cut it into shards, and account for every sample."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import ray

from wdsray.errors import WdsrayError
from wdsray.progress import progress
from wdsray.ray_data import cluster
from wdsray.ray_data.datasink import ShardPlan, write_cuts
from wdsray.ray_data.stream import stream
from wdsray.reader.read import BatchResult
from wdsray.storage.urls import redact
from wdsray.writer.identity import identify
from wdsray.writer.output import Output
from wdsray.writer.sources import WriteInput

# Shards are written in waves, since an execution takes a while to start. A wave goes after this
# long, or sooner if it fills this share of the object store.
_WAVE_SECONDS = 2
_WAVE_SHARE = 0.2


class WriteJob:
    """Raises, before anything is changed, if the output holds an input or another job's shards."""

    def __init__(
        self,
        source: WriteInput,
        output: Output,
        max_samples: float,
        max_bytes: float,
        overwrite: bool,
    ) -> None:
        self._source, self._output = source, output
        self._max_samples, self._max_bytes = max_samples, max_bytes
        self._id = identify([source.identity, max_samples, max_bytes])
        self._old = output.numbers()
        self._resumed = self._claimed = not overwrite and output.belongs_to(self._id)
        if self._old and not self._resumed:
            output.protect(self._old, source.inputs)
            if not overwrite:
                raise output.conflict(self._old, "not written from this input, code and options")
        self._found = output.finished(self._old) if self._resumed else {}
        # Without positions, a shard that is there counts only once the stream has confirmed it.
        self._kept = {} if source.length is None else self._found
        self._counts = {number: record["samples"] for number, record in self._kept.items()}
        # Until all of those are confirmed, the folder may be another Dataset's, so new ones wait.
        unsure = self._resumed and source.length is None
        self._unconfirmed = set(output.numbers(indexes=False) if unsure else ())
        self._waiting: list[ShardPlan] = []

    def run(self) -> dict[str, Any]:
        """Write what is missing, and report on all of the job."""
        cluster.connect()
        source, wave, due = self._source, list[ShardPlan](), time.monotonic() + _WAVE_SECONDS
        room = ray.cluster_resources().get("object_store_memory", 0) * _WAVE_SHARE
        with progress("Writing", source.length, "samples") as advance:
            advance(sum(self._counts.values()))
            try:
                with closing(self._cuts()) as cuts:  # type: ignore[type-var]
                    for cut in cuts:
                        wave += [cut] if cut else []
                        if wave and (time.monotonic() > due or sum(c.nbytes for c in wave) > room):
                            advance(self._write(wave))
                            due = time.monotonic() + _WAVE_SECONDS
            except WdsrayError:
                if wave:  # They are whole, and the next run need not make them again.
                    self._write(wave)
                raise
            advance(self._write(wave))
        return self._report()

    def _gaps(self) -> Iterator[tuple[int, int, int]]:
        """For each run of missing shards: the first number, and the positions that it spans."""
        number = start = 0
        for after, record in sorted(self._kept.items()):
            if after > number:
                yield number, start, record["start"]
            number, start = after + 1, record["stop"]
        if self._source.length is None or start < self._source.length:
            yield number, start, self._source.length or 0

    def _cuts(self) -> Iterator[ShardPlan | None]:
        """Each shard once it is whole, and None now and then."""
        source = self._source
        for number, start, stop in self._gaps():
            cut, keys = None, set[str]()
            for item in stream(source.stretch(start, stop), source.readers):
                ref, outcomes = item or (None, [])
                for row, outcome in enumerate(outcomes):
                    outcome.settle(source.failures, source.policies, at_end=False)
                    offset = 0
                    for key, position, size in outcome.batch:
                        if cut and cut.nbytes + size > self._max_bytes:
                            yield cut
                            cut = None
                        if cut is None:
                            cut, keys, number = ShardPlan(number, position), set(), number + 1
                        if key in keys:
                            raise _repeated(key, self._output.url(cut.number))
                        keys.add(key)
                        cut.add(position, ref, row, offset, size)
                        offset += size
                        if cut.samples >= self._max_samples:
                            yield cut
                            cut = None
                yield None
            BatchResult().settle(source.failures, source.policies, at_end=True)
            yield cut

    def _write(self, wave: list[ShardPlan]) -> int:
        """Write the wave and empty it. Old shards go only now that there are new ones."""
        cuts, wave[:] = wave[:], []
        if cuts and not self._claimed:
            self._output.claim(self._id, self._old)
            self._claimed = True
        for cut in cuts:
            cut.written = self._found.get(cut.number, {}).get("sha256")
            self._counts[cut.number] = cut.samples
        self._waiting += [cut for cut in cuts if cut.number not in self._unconfirmed]
        if present := [cut for cut in cuts if cut.number in self._unconfirmed]:
            write_cuts(self._output, present, self._source.readers)
            self._unconfirmed -= {cut.number for cut in present}
        if self._waiting and not self._unconfirmed:
            new, self._waiting = self._waiting, []
            write_cuts(self._output, new, self._source.readers)
        return sum(cut.samples for cut in cuts)

    def _report(self) -> dict[str, Any]:
        source, count, samples = self._source, len(self._counts), sum(self._counts.values())
        if self._old and not count:
            raise WdsrayError(
                f"There is no sample to write, so the shards in {redact(self._output.folder)!r} "
                "stay as they are.\nFix: check the input, its filters and what on_error skips"
            )
        present = {*self._counts, *(self._old if self._resumed else ())}
        if stale := sorted(number for number in present if number >= count):
            raise self._output.conflict(stale, f"but this job makes only {count:,} shards")
        # Those that the index or the plan withheld have no position; earlier runs left no reason.
        skipped = (source.length or samples) - samples + source.withheld
        reasons = dict(source.failures.reasons.most_common())
        if skipped or source.failures.shards:
            why = "; ".join(f"{text} ({n:,})" for text, n in list(reasons.items())[:3])
            warnings.warn(
                f"write() skipped {skipped:,} samples and {source.failures.shards:,} damaged "
                f"shards: {why or 'see the earlier run of this job'}",
                stacklevel=4,
            )
        return {
            "shards": [redact(self._output.url(number)) for number in range(count)],
            "samples": samples,
            "reused_shards": len(self._found),
            "skipped_samples": skipped,
            "skipped_shards": source.failures.shards,
            "reasons": reasons,
        }


def _repeated(key: str, url: str) -> WdsrayError:
    return WdsrayError(
        f"Two samples of {redact(url)!r} would have the key {key!r}, and readers could not tell "
        "them apart.\nFix: make '__key__' unique in map(), such as by putting the name of the "
        "sample's shard, from '__url__', before it. Or write each input to a pattern of its own"
    )
