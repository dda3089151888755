"""One write: find what is left to do, cut it into shards, and account for every sample."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from wdsray.common import recheck
from wdsray.common.progress import progress
from wdsray.common.walk import digest_of
from wdsray.errors import WdsrayError, warn
from wdsray.reader.result import BatchResult
from wdsray.storage.urls import redact
from wdsray.writer import reuse
from wdsray.writer.entries import Encoded
from wdsray.writer.inputs import WriteInput
from wdsray.writer.lock import OutputLock
from wdsray.writer.output import Output
from wdsray.writer.shards import Bounds, ShardPlan, cut

# Complete shards are stored together, and so in parallel, by the first samples after this long.
_FLUSH_SECONDS = 2


class WriteJob:
    """Raises, before anything is changed, if the output holds an input or another job's shards.

    Shards that are there already are either trusted or compared. They are trusted if the job file
    has this job's digest and the input has positions, so that all but a few of their samples can
    be skipped. Otherwise the input runs from its start, and no shard is added until all have been
    compared.
    """

    def __init__(self, source: WriteInput, output: Output, bounds: Bounds, overwrite: bool) -> None:
        settings = [source.identity, bounds.samples, bounds.nbytes]
        job, trusted = digest_of(settings), source.length is not None
        output = replace(output, outline=digest_of(settings, own_names=False))
        earlier = None if overwrite else output.possibly_same_job()
        if earlier and earlier != job and (numbers := output.numbers()):
            # Another release may have begun this job, so keep its digest and compare its shards.
            output.protect(numbers, source.inputs)
            job, trusted = earlier, False
        self._lock = lock = OutputLock(output, job, overwrite, repeatable=trusted)
        self._source, self._bounds = source, bounds
        self._output = output = lock.output
        self._old, self._resumed = lock.old, lock.resumed
        if self._old and not self._resumed:
            output.protect(self._old, source.inputs)
            if not overwrite:
                raise output.conflict(self._old, "not written from this input, code and options")
        self._found = output.finished(self._old) if self._resumed else {}
        trusted = trusted and all("checks" in record for record in self._found.values())
        self._kept = self._found if trusted else {}
        self._counts = {number: record["samples"] for number, record in self._kept.items()}
        self._skipped = sum(record.get("skipped", 0) for record in self._kept.values())
        self._marked = not self._resumed  # A new owner marks the write as unfinished.
        compared = self._resumed and not trusted
        self._uncompared = set(output.numbers(indexes=False) if compared else ())
        self._held_back: list[ShardPlan] = []  # New shards, until all old ones are compared.

    def run(self) -> dict[str, Any]:
        """Write what is missing, and report on all of the job."""
        with closing(self._source):
            if self._kept and self._source.at:
                reuse.check(self._output, self._kept, self._source.at)
            self._write_missing()
        return self._report()

    def _write_missing(self) -> None:
        source, pending, due = self._source, list[ShardPlan](), time.monotonic() + _FLUSH_SECONDS
        with self._lock, progress("Writing", source.planned or source.length, "samples") as advance:
            advance(sum(self._counts.values()))
            try:
                with closing(self._shards()) as shards:
                    for shard in shards:
                        pending += [shard] if shard else []
                        full = sum(waiting.nbytes for waiting in pending) > source.most_waiting
                        if full or (pending and time.monotonic() > due):
                            advance(self._flush(pending))
                            due = time.monotonic() + _FLUSH_SECONDS
            except WdsrayError:
                if pending:  # They are whole, and the next run need not make them again.
                    self._flush(pending)
                raise
            advance(self._flush(pending))
            self._expect_whole()

    def _gaps(self) -> Iterator[tuple[int, int, int]]:
        """For each run of missing shards: the first number, and the positions that it spans."""
        number = start = 0
        for after, record in sorted(self._kept.items()):
            if after > number:
                yield number, start, record["start"]
            number, start = after + 1, record["stop"]
        if self._source.length is None or start < self._source.length:
            yield number, start, self._source.length or 0

    def _shards(self) -> Generator[ShardPlan | None, None, None]:
        """Each missing shard once it is complete, and None while the input is waiting."""
        source, output, dense = self._source, self._output, self._source.planned is None
        for number, start, stop in self._gaps():
            with closing(source.stretch(start, stop)) as stream:
                after = yield from cut(self._checked(stream), output, number, self._bounds, dense)
            if stop == source.length:  # Otherwise the kept shard that follows has counted them.
                self._skipped += after

    def _checked(self, stream: Iterator[Encoded | None]) -> Iterator[Encoded | None]:
        """The same stream, with `on_error` applied to its bad samples."""
        failures, policies = self._source.failures, self._source.policies
        for encoded in stream:
            if encoded:
                failures.settle(encoded.account, policies, at_end=False)
            yield encoded
        failures.settle(BatchResult(), policies, at_end=True)

    def _flush(self, pending: list[ShardPlan]) -> int:
        """Store the pending shards and empty the list. Returns how many samples they hold."""
        shards, pending[:] = pending[:], []
        if shards:
            self._lock.acquire()  # Only now, so that a job that fails at once deletes nothing.
        for shard in shards:
            shard.written = self._found.get(shard.number, {}).get("sha256")
            self._counts[shard.number] = shard.samples
            self._skipped += shard.skipped
        self._held_back += [shard for shard in shards if shard.number not in self._uncompared]
        if present := [shard for shard in shards if shard.number in self._uncompared]:
            self._source.store(self._output, present)
            self._uncompared -= {shard.number for shard in present}
        if self._held_back and not self._uncompared:
            new, self._held_back = self._held_back, []
            self._mark_if_missing(new)
            self._source.store(self._output, new)
        return sum(shard.samples for shard in shards)

    def _mark_if_missing(self, shards: list[ShardPlan]) -> None:
        """Readers are not kept from a finished write that is only being run again."""
        output = self._output
        if not self._marked and not all(output.storage.stat(output.url(s.number)) for s in shards):
            output.mark_unfinished()
            self._marked = True

    def _expect_whole(self) -> None:
        count = len(self._counts)
        if self._old and not count:
            raise WdsrayError(
                f"There is no sample to write, so the shards in {redact(self._output.folder)!r} "
                "stay as they are.\nFix: check the input, its filters and what on_error skips"
            )
        present = {*self._counts, *(self._old if self._resumed else ())}
        if stale := sorted(number for number in present if number >= count):
            raise self._output.conflict(stale, f"but this job makes only {count:,} shards")

    def _report(self) -> dict[str, Any]:
        source, count, samples = self._source, len(self._counts), sum(self._counts.values())
        if self._found:
            folder = redact(self._output.folder)
            recheck.tell(f"Reused {len(self._found):,} of {count:,} shards in {folder!r}.")
        skipped = self._skipped + source.withheld  # `failures` lacks those of earlier runs.
        reasons = dict(source.failures.reasons.most_common())
        if skipped or source.failures.shards:
            why = "; ".join(f"{text} ({n:,})" for text, n in list(reasons.items())[:3])
            warn(
                f"write() skipped {skipped:,} samples and {source.failures.shards:,} damaged "
                f"shards: {why or 'see the earlier run of this job'}",
            )
        return {
            "shards": [redact(self._output.url(number)) for number in range(count)],
            "samples": samples,
            "reused_shards": len(self._found),
            "skipped_samples": skipped,
            "skipped_shards": source.failures.shards,
            "reasons": reasons,
        }
