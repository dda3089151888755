"""What planning needs to know of a set of shards, without opening each one's index."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from zlib import crc32

from wdsray.common.hashing import digest
from wdsray.errors import DataError, SampleError, ShardError
from wdsray.index.shard_index import ShardIndex

FORMAT = 2


@dataclass
class Summary:
    """Sample counts, fields and problems, in one small file.

    Attributes:
        counts: Samples in each shard.
        compressed: The numbers of the shards that are compressed or piped.
        fields: For each field, the samples that have it.
        problems: The shard's number, whether the shard itself is at fault, and the error's parts.
        digest: A hash of the shards' digests, in order. Moving them does not change it.
        digests: The start of each shard's own digest; empty for one that is left out.
        ignored: Files that belong to no sample.
        columns: The columns that have been extracted from every shard.
        channels: For each field with channels, each label and the first shard that has it.
        lacking: For each shard that lacks a channel of another's: its number, the field, and the
            labels. None of its samples is counted.
        pack_channels: The `channels` that `pack` was given for any of the shards.
        doubtful: The number of each shard whose closing zeros could be damage, and their length.
    """

    counts: list[int] = field(default_factory=list)
    compressed: list[int] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)
    problems: list[list] = field(default_factory=list)
    digest: str = ""
    digests: list[str] = field(default_factory=list)
    ignored: int = 0
    columns: list[str] = field(default_factory=list)
    channels: dict[str, dict[str, int]] = field(default_factory=dict)
    lacking: list[list] = field(default_factory=list)
    pack_channels: str | None = None
    doubtful: list[list[int]] = field(default_factory=list)

    @classmethod
    def of(cls, indexes: Iterable[ShardIndex | ShardError], all_channels: bool) -> Summary:
        """With `all_channels`, a shard must have each channel that the field has in any other."""
        summary, fields, digests, stacked = cls(), Counter[str](), dict[int, str](), []
        for number, index in enumerate(indexes):
            if isinstance(index, ShardError):
                summary.counts.append(0)
                summary.problems.append([number, True, *index.args])
                continue
            summary.counts.append(len(index.rows))
            summary.compressed += [number] if index.facts["packed"] else []
            summary.problems += [[number, type(e) is ShardError, *e.args] for e in index.problems]
            summary.ignored += index.ignored
            summary.pack_channels = index.facts.get("channels", summary.pack_channels)
            if zeros := index.facts.get("doubtful_zeros"):
                summary.doubtful.append([number, zeros])
            fields.update(index.fields)
            digests[number] = index.digest
            for name, labels in index.channels.items():
                stacked.append((number, name, labels, index.fields))
                for label in labels:
                    summary.channels.setdefault(name, {}).setdefault(label, number)
        for number, name, labels, own in stacked if all_channels else ():
            missing = [label for label in summary.channels[name] if label not in labels]
            if missing and summary.counts[number] and name in own:
                summary.lacking.append([number, name, missing])
                summary.counts[number] = 0
                fields -= Counter(own)
                del digests[number]
        summary.fields, summary.digest = dict(fields), digest("".join(digests.values()))
        summary.digests = [digests.get(number, "")[:10] for number in range(len(summary.counts))]
        return summary

    def errors(self) -> list[tuple[int, DataError]]:
        """Each problem, with its shard's number."""
        return [(n, (ShardError if own else SampleError)(*args)) for n, own, *args in self.problems]

    def to_bytes(self) -> bytes:
        parts = {**asdict(self), "format": FORMAT}
        parts["packed"] = parts.pop("compressed")
        return json.dumps({**parts, "crc": _crc(parts)}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Summary | None:
        """None if the file is damaged or has another version of the format."""
        try:
            parts = json.loads(data)
            crc = parts.pop("crc")
            if crc != _crc(parts) or parts.pop("format") != FORMAT:
                return None
            return cls(compressed=parts.pop("packed"), **parts)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None


def _crc(parts: dict[str, object]) -> int:
    return crc32(json.dumps(parts).encode())
