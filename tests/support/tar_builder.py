"""Build small tars in memory, and read them back through an index."""

import io
import tarfile

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, ShardError
from wdsray.index.shard_index import scan
from wdsray.index.tar.keys import KeyRule

LIMITS = Limits()


def entry(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def make_tar(*members, format=tarfile.GNU_FORMAT, mtime=0, padded=True):
    """A member is a TarInfo, a (name, payload) pair, or a name that is also its payload."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, encoding="utf-8") as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
                continue
            name, payload = (member, member.encode()) if isinstance(member, str) else member
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(payload), mtime
            tar.addfile(info, io.BytesIO(payload))
        end = tar.offset + 1024
    return buffer.getvalue() if padded else buffer.getvalue()[:end]


def index_of(data, limits=LIMITS, damage=None, **rule):
    """Scan `data`, checking that reads stay inside it, and go back only from its padding."""
    reached = 0

    def pread(offset, count):
        nonlocal reached
        assert 0 <= offset < offset + count <= len(data)
        assert reached <= offset or (count <= 512 and not any(data[reached - 512 : reached]))
        reached = max(reached, offset + count)
        return data[offset : offset + count]

    return scan(pread, len(data), rule=KeyRule(**rule), limits=limits, damage=damage)


def samples_of(data, index=None):
    """(key, {field: payload}) for each sample."""
    return [
        (row["key"], {m["field"]: data[m["offset"] :][: m["size"]] for m in row["members"]})
        for row in (index or index_of(data)).rows.to_pylist()
    ]


def keys_of(index):
    return index.rows["key"].to_pylist()


def withheld(index):
    return {error.key: error for error in index.problems if isinstance(error, SampleError)}


def damage_of(index):
    return " ".join(str(error) for error in index.problems if isinstance(error, ShardError))


def with_checksum(header, signed=False):
    blanked = bytes(header[:148]) + b" " * 8 + bytes(header[156:512])
    total = sum(byte - 256 * (signed and byte > 127) for byte in blanked)
    return blanked[:148] + b"%06o\0 " % total + blanked[156:]


def patched(data, at, value, signed=False):
    """`data` with part of one header replaced, and its checksum made right again."""
    start = at - at % 512
    data = data[:at] + value + data[at + len(value) :]
    return data[:start] + with_checksum(data[start:], signed) + data[start + 512 :]
