"""What there is to know about a set of shards without opening each one's index."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from wdsray.errors import DataError, SampleError, ShardError
from wdsray.index.tar.index import ShardIndex
from wdsray.storage.store import digest

FORMAT = 1


@dataclass
class Summary:
    """Sample counts, fields and problems, in one small file.

    Attributes:
        counts: Samples in each shard.
        packed: The numbers of the shards that are compressed or piped.
        fields: For each field, the samples that have it.
        problems: The shard's number, whether the shard itself is at fault, and the error's parts.
        digest: Of all the shards' contents, in order. Moving them does not change it.
        ignored: Files that belong to no sample.
        columns: The columns that have been extracted from every shard.
    """

    counts: list[int] = field(default_factory=list)
    packed: list[int] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)
    problems: list[list] = field(default_factory=list)
    digest: str = ""
    ignored: int = 0
    columns: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, indexes: Iterable[ShardIndex | ShardError]) -> Summary:
        summary, fields, digests = cls(), Counter[str](), []
        for number, index in enumerate(indexes):
            if isinstance(index, ShardError):
                summary.counts.append(0)
                summary.problems.append([number, True, *index.args])
                continue
            summary.counts.append(len(index.rows))
            summary.packed += [number] if index.facts["packed"] else []
            summary.problems += [[number, type(e) is ShardError, *e.args] for e in index.problems]
            summary.ignored += index.ignored
            fields.update(index.fields)
            digests.append(index.digest)
        summary.fields, summary.digest = dict(fields), digest("".join(digests))
        return summary

    def errors(self) -> list[tuple[int, DataError]]:
        """Each problem, with its shard's number."""
        return [(n, (ShardError if own else SampleError)(*args)) for n, own, *args in self.problems]

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Summary | None:
        """None if the file is damaged or has another version of the format."""
        try:
            parts = json.loads(data)
            return cls(**parts) if parts.pop("format") == FORMAT else None
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
