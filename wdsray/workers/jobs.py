"""Work that planning hands out: indexing, computed columns and samplers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from wdsray.ray_data import session, tasks
from wdsray.reader.resources import Readers
from wdsray.storage.access import Shard

# Up to this much is indexed sooner than a Ray could start.
_FEW_SHARDS, _FEW_BYTES = 64, 4 << 30


def run(
    label: str,
    work: Callable[[Any], Any],
    jobs: Sequence[Any],
    *,
    shards: Sequence[Shard],
    remote: bool,
    readers: Readers,
    local: bool,
) -> Iterator[tuple[int, Any]]:
    """Yield each job's number and result as it is done, under a progress bar."""
    few = len(shards) <= _FEW_SHARDS and sum(shard.size for shard in shards) <= _FEW_BYTES
    if local or (few and not remote and not session.is_running()):
        return tasks.run_here(label, work, jobs)
    return tasks.distribute(readers, label, work, jobs)


class Sandbox:
    """Calls functions in another process, where seeding the global generators disturbs nobody."""

    def __call__(self, function: Callable[[], Any]) -> Any:
        return tasks.elsewhere(function)
