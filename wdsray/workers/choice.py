"""Chooses between this machine's processes and Ray."""

from __future__ import annotations

from collections.abc import Sequence

from wdsray.reader.resources import Readers
from wdsray.reader.spec import ReadSpec
from wdsray.workers import processes
from wdsray.workers.ray_core import session
from wdsray.workers.read_pool import ProcessReadPool, ReadPool
from wdsray.workers.reading import stages_of


def uses_ray(needs: Sequence[Readers]) -> bool:
    """Whether a Ray is running, or the work asks for what only Ray can give."""
    return any(one.resources or one.label_selector for one in needs) or session.is_running()


def read_pool(
    spec: ReadSpec, readers: Sequence[Readers], *, remote: bool, ranks: int, ranks_on_node: int
) -> ReadPool | None:
    """The workers for one rank. None where it can have none, as in a DataLoader's worker."""
    if uses_ray([*readers, *(stage.needs for stage in stages_of(spec))]):
        session.connect()
        from wdsray.workers.ray_core.tasks import RayReadPool

        return RayReadPool(spec, readers, ranks)
    if processes.can_start():
        return ProcessReadPool(spec, readers, remote=remote, ranks_on_node=ranks_on_node)
    return None
