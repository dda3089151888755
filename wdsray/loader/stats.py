"""What a loader has delivered, and where the time went."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from wdsray.reader.failures import Failures
from wdsray.reader.result import BatchResult


@dataclass
class Stats:
    batches: int = 0
    padding_batches: int = 0
    samples: int = 0
    reused_samples: int = 0
    seconds: float = 0
    wait_seconds: float = 0
    first_wait_seconds: float = 0
    fetched_bytes: int = 0
    fetch_seconds: float = 0
    step_seconds: Counter[str] = field(default_factory=Counter)

    def add(self, result: BatchResult, padding: bool, reused: int) -> None:
        self.batches += 1
        self.padding_batches += padding
        self.samples += len(result.keys)
        self.reused_samples += reused
        self.fetched_bytes += result.fetched_bytes
        self.fetch_seconds += result.fetch_seconds
        self.step_seconds.update(result.step_seconds)

    def report(self, failures: Failures) -> dict[str, Any]:
        return {
            **vars(self),
            "step_seconds": dict(self.step_seconds),
            "decode_seconds": sum(self.step_seconds.values()),
            "samples_per_second": self.samples / self.seconds if self.seconds else 0.0,
            "wait_share": self.wait_seconds / self.seconds if self.seconds else 0.0,
            "skipped_samples": failures.samples,
            "filtered_samples": failures.filtered,
            "skipped_shards": failures.shards,
            "skip_reasons": dict(failures.reasons),
        }
