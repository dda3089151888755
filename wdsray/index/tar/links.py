"""Give each link the bytes of the member it points to, never those of a file outside the tar."""

from __future__ import annotations

from bisect import bisect_left
from itertools import pairwise

from wdsray.errors import SampleError
from wdsray.index.tar.members import Listing

# The limits of Linux: a link beyond them could not be followed once unpacked either.
_MOST_HOPS = 40
_LONGEST_PATH = 4096

Path = tuple[str, ...]


def resolve_links(tar: Listing) -> None:
    """Copy to each link its target's place, or note a fault. Joined tars are kept apart."""
    if not tar.links:
        return
    for start, end in pairwise([*tar.parts, len(tar.names)]):
        places: dict[Path, list[int]] = {}
        for at in range(start, end):
            places.setdefault(_path(tar.names[at]), []).append(at)
        for at in filter(tar.links.__contains__, range(start, end)):
            target = _follow(tar, places, at)
            if target is None:
                tar.faults[at] = SampleError(
                    f"is a link to {tar.links[at][0][:200]!r}, which leads to no file in the shard",
                    "pack the files themselves, with tar --dereference --hard-dereference",
                )
                continue
            tar.offsets[at], tar.sizes[at] = tar.offsets[target], tar.sizes[target]
            if target in tar.faults:
                tar.faults[at] = tar.faults[target]


def _path(name: str) -> Path:
    steps = tuple(step for step in name.split("/") if step not in ("", "."))
    return ("/", *steps) if name.startswith("/") else steps


def _follow(tar: Listing, places: dict[Path, list[int]], at: int) -> int | None:
    """The file at the end of a chain of links, through linked folders too."""
    rest: list[str] = []  # steps still to take, last first
    for _ in range(_MOST_HOPS):
        target, symbolic = tar.links[at]
        if max(len(target), len(tar.names[at])) > _LONGEST_PATH:
            return None
        here = _path(tar.names[at])[:-1] if symbolic and not target.startswith("/") else ()
        rest += reversed(_path(target))
        found = None
        while rest and found not in tar.links:
            step = rest.pop()
            here = here[:-1] if step == ".." and here and here[-1] != ".." else (*here, step)
            # Where a name repeats, a hard link means the copy before it; a symbolic one, the last.
            copies = places.get(here, [])
            copy = -1 if symbolic else max(bisect_left(copies, at) - 1, 0)
            found = copies[copy] if copies else None
        if found is None or found not in tar.links:
            return found
        at = found
    return None
