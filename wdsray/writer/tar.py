"""Files as tar entries that every reader gives back. Their bytes hold no time and no owner."""

from __future__ import annotations

import re
from collections.abc import Iterable

from wdsray.errors import SampleError
from wdsray.index.tar.headers import BLOCK, written_header
from wdsray.index.tar.keys import KeyRule, is_passed_over
from wdsray.index.tar.padding import END_MARKER

END = bytes(END_MARKER)

_RULE = KeyRule()
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_METADATA = re.compile(r"__[^/]*__(/|$)")  # The webdataset package passes over these.


def check_key(key: object) -> str:
    """The key, if every reader would give it back as it is and `tar x` would stay in its folder."""
    if not isinstance(key, str) or not key:
        problem = "has no __key__" if key is None else f"has the __key__ {key!r:.80}"
        raise SampleError(f"a sample {problem}", "give each one a unique str as '__key__' in map()")
    parts = key.split("/")
    if _UNWRITABLE.search(key):
        problem = "holds a control character or is not valid Unicode"
    elif {"", ".", ".."} & set(parts):
        problem = "is not a plain relative path"
    elif "." in parts[-1]:
        problem = "has a dot in its last part, and readers end a key at the first dot"
    elif _METADATA.match(key) or _RULE.split([f"{key}.x"])[0] != [key]:
        problem = "names a folder that readers pass over"
    else:
        return key
    fix = (
        "rename its files, or change '__key__' in map(), such as with key.replace('.', '_'). To "
        "leave such samples out, pass on_error='warn' to read()"
    )
    raise SampleError(f"the key would not read back: it {problem}", fix, key=key)


def without_dots(key: str) -> str:
    """The key with "_" for each dot in its last part, where readers would end it."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")


def entries(files: Iterable[tuple[str, str, bytes]]) -> bytes:
    """The headers and padded payloads of one sample's (key, field, payload) triples."""
    pieces, seen = [], set()
    for key, field, payload in files:
        # Some readers lower the case of fields and some do not; this way they all agree.
        name = f"{key}.{field.lower()}"
        if not field or "/" in field or _UNWRITABLE.search(field) or _METADATA.match(name):
            raise SampleError("this name cannot be part of a file's name", "rename it", field=field)
        if is_passed_over(name):
            raise SampleError(f"readers pass over a file named {name!r}", "rename it", field=field)
        if name in seen:
            raise SampleError(f"two fields would be written as {name!r}", "rename one", field=field)
        seen.add(name)
        padding = bytes(-len(payload) % BLOCK)
        pieces += [written_header(name, len(payload)), payload, padding]
    if not pieces:
        raise SampleError("the sample has no field to write", "give it one that is not None")
    return b"".join(pieces)
