"""How a member's name divides into a key, a field and a channel, and which names are clutter."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

_NAME = {
    rule: re.compile(rf"(?:\./+)*+(?:((?:[^\0]*/)?+{stem})\.({field})|[^\0]*)\0")
    for rule, stem, field in [
        ("first_dot", r"[^.\0]++", r"[^\0]++"),
        ("last_dot", r"[^.\0][^\0]*", r"[^.\0]++"),
    ]
}

# What systems and tools leave beside the data.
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
# Every name that has a key and yet is passed over contains one of these.
_SIGNS = ("__", "/.", "\0.", "$", "@eadir", "system vol", ".db\0", "desktop.ini", "zone.id")


@dataclass(frozen=True)
class KeyRule:
    r"""The rule that groups a shard's files into samples.

    Attributes:
        key: Where the key ends in a file's name. For `take1.5.wav`, "first_dot" gives key `take1`
            and field `5.wav`; "last_dot" gives key `take1.5` and field `wav`.
        channels: A regular expression with one group, searched at the end of the key. With
            `r"_w(\d+)"`, `s1_w1.png` and `s1_w2.png` are channels of field `png` of sample `s1`.
        select_channels: The labels of the channels to keep, in the order to stack them. By
            default all are kept, in natural order.
    """

    key: str = "first_dot"
    channels: str | None = None
    select_channels: Sequence[str | int] | None = None

    def __post_init__(self) -> None:
        if self.key not in list(_NAME):
            raise ValueError(f"key={self.key!r}: give 'first_dot' or 'last_dot'")
        if self.select_channels is not None:
            object.__setattr__(self, "select_channels", _labels(self.select_channels))
            if self.channels is None:
                raise ValueError(
                    "select_channels= chooses among the files that channels= finds, so give that "
                    r"too, such as channels=r'_w(\d+)'"
                )
        if self.channels is None:
            return
        fix = r"give a regular expression as a string with one group, such as r'_w(\d+)'"
        try:
            groups = _at_end(self.channels).groups if isinstance(self.channels, str) else 0
        except re.error as error:
            raise ValueError(f"channels={self.channels!r}: {error.msg}; {fix}") from None
        if groups != 1:
            raise ValueError(f"channels={self.channels!r}: {fix}")

    @property
    def selected(self) -> list[str]:
        """The labels in `select_channels`; none if all channels are kept."""
        return list(map(str, self.select_channels or ()))

    def split(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Each file's key and its field as spelled. Both are empty if it belongs to no sample."""
        # One search over all the names is several times faster than a call for each.
        joined = "\0".join([*names, ""])
        pieces = _NAME[self.key].split(joined)
        keys, fields = pieces[1::3], pieces[2::3]
        if (cluttered := may_hold_clutter(joined)) or None in keys:
            for at, name in enumerate(names):
                if keys[at] is None or (cluttered and is_passed_over(name)):
                    keys[at] = fields[at] = ""
        return keys, fields

    def split_channels(self, keys: Iterable[str]) -> list[tuple[str, str | None]]:
        """Each key without its channel suffix, and the channel's label if it has one."""
        if self.channels is None:
            return [(key, None) for key in keys]
        search = _at_end(self.channels).search
        return [
            (key[: match.start()], match[1])
            if (match := search(key)) and match.start() and match[1] is not None
            else (key, None)
            for key in keys
        ]


def _labels(given: Sequence[str | int]) -> tuple[str, ...]:
    fix = "give a list of what the group in channels= matches, such as ['3', '1'] or ['DAPI']"
    if not isinstance(given, list | tuple | range) or not all(
        isinstance(label, str | Integral) for label in given
    ):
        raise TypeError(f"select_channels={given!r:.80}: {fix}")
    labels = tuple(map(str, given))
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"select_channels={given!r:.80}: {fix}, each once")
    return labels


def _at_end(pattern: str) -> re.Pattern[str]:
    re.compile(pattern)  # wrapping could hide an unbalanced bracket
    body = re.sub(r"^(\(\?[a-zA-Z]+\))+", "", pattern)  # flags must stay in front
    return re.compile(rf"{pattern.removesuffix(body)}(?:{body})\Z")


def is_clutter(name: str) -> bool:
    """Whether a member is a folder, or a file that a system or an archiver added."""
    return _CLUTTER.search(name.lower()) is not None


def is_passed_over(name: str) -> bool:
    """Whether it is clutter, or in a top folder like `__name__`, which WebDataset reserves."""
    return is_clutter(name) or _RESERVED.match(name) is not None


def may_hold_clutter(names: str) -> bool:
    """A quick test of many names, each ended by NUL. For most shards it rules out all clutter."""
    text = "\0" + names.lower().replace("\0./", "\0").removeprefix("./")
    return any(sign in text for sign in _SIGNS)
