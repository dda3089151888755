"""Decodes a file once for all the samples that have it, such as the cells of one site.

The reader fetches such a file once, so its samples hold the very same bytes object. What is made
of it is kept until the last of them is done. Nothing here changes a result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Files = bytes | list[bytes]  # A field's file, or one for each channel.


class SharedFiles:
    """What has been made of the files that stand more than once in `payloads`."""

    def __init__(self, payloads: Iterable[Any]) -> None:
        uses = Counter(id(data) for data in payloads if type(data) is bytes)
        self._uses = {file: count for file, count in uses.items() if count > 1}
        self.made: dict[int, dict[Hashable, Any]] = {file: {} for file in self._uses}

    def release(self, payloads: Iterable[Any]) -> None:
        """Note that a sample with these files is done."""
        uses = self._uses
        for file in map(id, payloads):
            if file in uses:
                uses[file] -= 1
                if not uses[file]:
                    del self.made[file]


_current = ContextVar[SharedFiles | None]("shared", default=None)


@contextmanager
def using(shared: SharedFiles | None) -> Iterator[None]:
    """Within the block, `once` keeps its results there."""
    token = _current.set(shared)
    try:
        yield
    finally:
        _current.reset(token)


def is_active() -> bool:
    return _current.get() is not None


def is_shared(files: Files) -> bool:
    return _made_of(files) is not None


def once(files: Files, how: Hashable, make: Callable[[], T]) -> T:
    """What `make` gives, which must depend only on `files` and `how`. Do not change it."""
    if (made := _made_of(files)) is None:
        return make()
    key = how if isinstance(files, bytes) else (how, *map(id, files))
    if key not in made:
        made[key] = files[:], make()  # The files stay alive, so that no other gets their ids.
    return made[key][1]


def _made_of(files: Files) -> dict[Hashable, Any] | None:
    shared = _current.get()
    return shared.made.get(id(files if isinstance(files, bytes) else files[0])) if shared else None
