"""The marker that lies beside a write's shards until the last of them is stored."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable

from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError
from wdsray.storage import urls

FORMAT = 1
_PREFIX = ".wdsray-unfinished-"


def marker(folder: str, pattern: str) -> tuple[str, bytes]:
    """The URL and contents of the marker for shards with names like `part-%06d.tar`."""
    contents = json.dumps({"format": FORMAT, "pattern": pattern}).encode()
    return urls.join(folder, f"{_PREFIX}{digest(pattern, 4)}.json"), contents


def refuse(
    folder: str, names: Iterable[str], shards: list[str], read: Callable[[str], bytes | None]
) -> None:
    """Raise if a marker among the folder's `names` covers one of these shards in it."""
    for name in (name for name in names if name.startswith(_PREFIX)):
        if data := read(urls.join(folder, name)):  # The write may have finished just now.
            pattern = json.loads(data)["pattern"]
            covered = re.compile("[0-9]+".join(map(re.escape, re.split(r"%\d*d", pattern))))
            if any(map(covered.fullmatch, shards)):
                raise WdsrayError(
                    f"The write of {pattern!r} in {urls.redact(folder)!r} is unfinished, so its "
                    "shards are only a part of the data.\nFix: wait for it, or finish the write by "
                    f"running it again. To read the part, delete {name!r} in that folder"
                )
