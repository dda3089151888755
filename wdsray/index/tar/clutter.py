"""Files that systems and tools leave beside the data, and that belong to no sample."""

from __future__ import annotations

import re

_FOLDERS = (
    *("__macosx", ".appledouble", ".fseventsd", ".spotlight-v100", ".temporaryitems", ".trashes"),
    *("$recycle.bin", "system volume information", "@eadir"),
    *("__meta__", "__pycache__", ".ipynb_checkpoints", ".git"),
)
_FILES = (".ds_store", "thumbs.db", "ehthumbs.db", "ehthumbs_vista.db", "desktop.ini")
_CLUTTER = re.compile(
    rf"(?:^|/)(?:(?:{'|'.join(map(re.escape, _FOLDERS))}|\.trash-\d+)/"
    rf"|(?:{'|'.join(map(re.escape, _FILES))}|\._[^/]*|~\$[^/]*|)\Z)"
    r"|[:\uf03a]zone\.identifier\Z"  # Windows marks downloads so, and WSL shows it as a file.
)
_RESERVED = re.compile(r"(?:\./+)*__[^/]*__/")
# Each name that has a key and is passed over holds one of these.
_SIGNS = ("__", "/.", "\0.", "$", "@eadir", "system vol", ".db\0", "desktop.ini", "zone.id")


def is_clutter(name: str) -> bool:
    """Whether a member is a folder, or a file that a system or an archiver added."""
    return _CLUTTER.search(name.lower()) is not None


def is_passed_over(name: str) -> bool:
    """Whether it is clutter, or in a top folder like `__name__`, which WebDataset reserves."""
    return is_clutter(name) or _RESERVED.match(name) is not None


def may_hold_clutter(names: str) -> bool:
    """A quick test of many names, each ended by NUL, that spares most shards a test of each."""
    text = "\0" + names.lower().replace("\0./", "\0").removeprefix("./")
    return any(sign in text for sign in _SIGNS)
