"""One write: find what is left to do, cut it into shards, and account for every sample."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from wdsray.common.progress import progress
from wdsray.common.walk import digest_of
from wdsray.errors import WdsrayError, warn
from wdsray.reader.result import BatchResult
from wdsray.storage.urls import redact
from wdsray.writer.claim import Claim
from wdsray.writer.entries import Encoded
from wdsray.writer.inputs import WriteInput
from wdsray.writer.output import Output
from wdsray.writer.shards import Bounds, ShardPlan, cut

# Whole shards wait this long for others, to be stored side by side.
_WAVE_SECONDS = 2


class WriteJob:
    """Raises, before anything is changed, if the output holds an input or another job's shards.

    Shards that are there already are either trusted or compared. They are trusted if the job file
    has this job's digest and the input has positions, so that their samples can be skipped.
    Otherwise the input runs from its start, and no shard is added until all have been compared.
    """

    def __init__(self, source: WriteInput, output: Output, bounds: Bounds, overwrite: bool) -> None:
        settings = [source.identity, bounds.samples, bounds.nbytes]
        job, trusted = digest_of(settings), source.length is not None
        output = replace(output, outline=digest_of(settings, own_names=False))
        earlier = None if overwrite else output.possible_twin()
        if earlier and earlier != job and (numbers := output.numbers()):
            # Another release may have begun this job. Go on under the digest that it gave.
            output.protect(numbers, source.inputs)
            job, trusted = earlier, False
        self._claim = claim = Claim(output, job, overwrite, repeatable=trusted)
        self._source, self._bounds = source, bounds
        self._output = output = claim.output
        self._old, self._resumed = claim.old, claim.resumed
        if self._old and not self._resumed:
            output.protect(self._old, source.inputs)
            if not overwrite:
                raise output.conflict(self._old, "not written from this input, code and options")
        self._found = output.finished(self._old) if self._resumed else {}
        self._kept = self._found if trusted else {}
        self._counts = {number: record["samples"] for number, record in self._kept.items()}
        compared = self._resumed and not trusted
        self._unconfirmed = set(output.numbers(indexes=False) if compared else ())
        self._waiting: list[ShardPlan] = []

    def run(self) -> dict[str, Any]:
        """Write what is missing, and report on all of the job."""
        source, wave, due = self._source, list[ShardPlan](), time.monotonic() + _WAVE_SECONDS
        with self._claim, progress("Writing", source.length, "samples") as advance:
            advance(sum(self._counts.values()))
            try:
                with closing(self._shards()) as shards:
                    for shard in shards:
                        wave += [shard] if shard else []
                        full = sum(waiting.nbytes for waiting in wave) > source.most_waiting
                        if full or (wave and time.monotonic() > due):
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

    def _shards(self) -> Generator[ShardPlan | None, None, None]:
        """Each shard once it is whole, and None now and then."""
        for number, start, stop in self._gaps():
            with closing(self._source.stretch(start, stop)) as stream:
                yield from cut(self._settled(stream), self._output, number, self._bounds)

    def _settled(self, stream: Iterator[Encoded | None]) -> Iterator[Encoded | None]:
        failures, policies = self._source.failures, self._source.policies
        for encoded in stream:
            if encoded:
                failures.settle(encoded.account, policies, at_end=False)
            yield encoded
        failures.settle(BatchResult(), policies, at_end=True)

    def _write(self, wave: list[ShardPlan]) -> int:
        """Write the wave and empty it. Old shards go only now that there are new ones."""
        shards, wave[:] = wave[:], []
        if shards:
            self._claim.take()
        for shard in shards:
            shard.written = self._found.get(shard.number, {}).get("sha256")
            self._counts[shard.number] = shard.samples
        self._waiting += [shard for shard in shards if shard.number not in self._unconfirmed]
        if present := [shard for shard in shards if shard.number in self._unconfirmed]:
            self._source.store(self._output, present)
            self._unconfirmed -= {shard.number for shard in present}
        if self._waiting and not self._unconfirmed:
            new, self._waiting = self._waiting, []
            self._source.store(self._output, new)
        return sum(shard.samples for shard in shards)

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
        skipped = (source.length or samples) - samples + source.withheld - source.failures.filtered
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
