"""List the files of a tar from its headers, and find where it is damaged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from zlib import adler32

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, ShardError
from wdsray.index.tar import headers
from wdsray.index.tar.headers import BLOCK, HEADER
from wdsray.index.tar.padding import END_MARKER, Gap, doubtful_zeros, first_hole

Pread = Callable[[int, int], bytes]

REPLACE = "copy or write the shard again, or pass on_error='warn' to use its whole samples"
_FILE, _HARD_LINK, _SYMLINK, _SPARSE, _CONTINUED, _PAX = b"012SMx"
_EXTENSIONS, _FOLDERS, _DEVICES, _LABELS = b"xXgLK", b"5", b"346", b"DVN"
_TERMINATORS = (0, 0x20)
_LONG_READ = 256 << 10
_SHORT_READ = 3 * BLOCK  # a pax header, its records and the header they describe
_SMALL_MEMBER = 8 << 10  # below this, copying payloads costs less than one read for each header


@dataclass
class Listing:
    """The files and links of a tar in order, as parallel lists, up to the first damage.

    Attributes:
        links: For each link's position, its target and whether it is symbolic.
        faults: For each position whose bytes cannot be served, the reason.
        parts: The position at which each of several joined tars begins.
        open_ended: Whether members may be missing after the last one listed.
        doubtful_zeros: The length of an ending that is taken for padding, but could be damage.
    """

    names: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)
    links: dict[int, tuple[str, bool]] = field(default_factory=dict)
    faults: dict[int, SampleError] = field(default_factory=dict)
    parts: list[int] = field(default_factory=lambda: [0])
    damage: ShardError | None = None
    open_ended: bool = False
    doubtful_zeros: int = 0


def list_members(pread: Pread, size: int, limits: Limits) -> Listing:
    """Walk the headers once, reading no byte twice, but for one block before long padding.

    Bad data ends the walk and sets `damage`; only errors from `pread` itself are raised. The walk
    does not look for headers beyond damage, because a payload can hold a tar of its own.
    """
    walk = _Walk(pread, size, limits)
    tar = walk.tar
    try:
        walk.run()
    except _Damage as damage:
        tar.damage, tar.open_ended = ShardError(*damage.args), walk.open_ended
    hole = first_hole(walk.gaps, size, walk.ends_in_zeros)
    tar.parts += [gap.members for gap in walk.gaps[:hole] if gap.end < size]
    if hole is not None:
        start, end, count = walk.gaps[hole]
        for column in (tar.names, tar.offsets, tar.sizes, tar.checksums):
            del column[count:]
        tar.links = {at: link for at, link in tar.links.items() if at < count}
        tar.faults = {at: fault for at, fault in tar.faults.items() if at < count}
        problem = f"has {end - start:,} zero bytes at byte {start:,}, where a header should be"
        tar.damage, tar.open_ended = ShardError(problem, REPLACE), True
    elif not tar.damage:
        tar.doubtful_zeros = doubtful_zeros(walk.gaps, size)
    while tar.open_ended and tar.parts[1:] and tar.parts[-1] == len(tar.names):
        tar.parts.pop()  # with no member after them, the zeros may be part of the damage
    return tar


def _padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


class _Damage(Exception):
    """Ends the walk. Distinct from the ShardError that `pread` may raise."""

    def __init__(self, problem: str, fix: str = REPLACE) -> None:
        super().__init__(problem, fix)


class _Walk:
    def __init__(self, pread: Pread, size: int, limits: Limits) -> None:
        self.pread, self.size, self.limits = pread, size, limits
        self.tar = Listing()
        self.gaps: list[Gap] = []
        self.open_ended = True
        self.buffer, self.base = b"", 0
        self.pending: dict[bytes, bytes] = {}  # what extension headers say of the next member
        self.promised = -1  # where the last of them said that member's header is

    def run(self) -> None:
        """The hot loop: it settles plain files itself and leaves the rest to `other`."""
        tar, pending, unpack = self.tar, self.pending, HEADER.unpack_from
        names, offsets, sizes, checksums = tar.names, tar.offsets, tar.sizes, tar.checksums
        pread, last = self.pread, self.size - BLOCK
        sums: dict[bytes, int] = {}
        position = size = 0
        extended = False
        while True:
            at = position - self.base
            if at < len(self.buffer):
                header = self.buffer[at : at + BLOCK]
            elif size < _SMALL_MEMBER or extended or position > last:
                header = b""
            else:
                header = pread(position, BLOCK)
                self.buffer, self.base = header, position
            if len(header) < BLOCK:
                ahead = _LONG_READ if size < _SMALL_MEMBER else _SHORT_READ
                header = self.read(position, BLOCK, ahead).ljust(BLOCK, b"\0")
            name, octal, size_end, checksum, kind, prefix = unpack(header)
            # Headers with the same checksum must have the same byte sum, which Adler-32 gives
            # at C speed. A shard has few distinct checksums, so few need the full check.
            total = adler32(header) & 0xFFFF
            if sums.get(checksum) != total or position > last:
                if position > last or not headers.checksum_holds(header):
                    position = self.no_header(position, header)
                    if position == self.size:
                        return
                    continue
                sums[checksum] = total
            try:
                size = int(octal, 8) if size_end in _TERMINATORS else -1
            except ValueError:
                size = -1
            if kind == _PAX and self.holds_only_times(position + BLOCK, size):
                position = self.promised = position + 2 * BLOCK
                extended = True
                continue
            if kind != _FILE or prefix or pending or size < 0:
                position, size = self.other(position, header, kind, size)
                extended = extended or kind in _EXTENSIONS
                continue
            names.append(name.partition(b"\0")[0].decode("utf-8", "backslashreplace"))
            offsets.append(position + BLOCK)
            sizes.append(size)
            checksums.append(checksum)
            position += (size + 1023) & -512  # the header and the payload, in whole blocks

    def read(self, position: int, count: int, ahead: int = _SHORT_READ) -> bytes:
        """`count` bytes at `position`, or fewer where the data ends."""
        at = position - self.base
        if at + count > len(self.buffer):
            data, end = self.buffer[at:], min(position + max(count, ahead), self.size)
            while len(data) < count and (start := position + len(data)) < end:
                more = self.pread(start, end - start)
                if not more:
                    raise _Damage(f"ends before byte {start:,}, short of its {self.size:,} bytes")
                data += more
            self.buffer, self.base, at = data, position, 0
        return self.buffer[at : at + count]

    def holds_only_times(self, start: int, size: int) -> bool:
        """Whether a pax header says nothing that matters, like webdataset's before each file."""
        at = start - self.base
        times = headers.TIMES.fullmatch(self.buffer, at, at + size)
        return times is not None and times.end() - at == size <= self.limits.header_bytes

    def ends_in_zeros(self, gap: Gap) -> bool:
        """Whether the last block's worth of the payload before the gap is all zeros."""
        if not gap.members:
            return True
        start, size = self.tar.offsets[gap.members - 1], self.tar.sizes[gap.members - 1]
        count = min(size, BLOCK)
        return count > 0 and not any(self.pread(start + size - count, count))

    def other(self, position: int, header: bytes, kind: int, size: int) -> tuple[int, int]:
        """Take in any valid header. Returns where the next one is, and the size skipped."""
        start, pending = position + BLOCK, self.pending
        try:
            if size < 0:
                size = headers.number(header[124:136])
            if kind in _EXTENSIONS:
                self.extend(start, size, kind)
                return start + _padded(size), size
            size = int(pending.get(b"size") or size)
            if not 0 <= size < 1 << 62:
                raise ValueError("impossible size")
        except ValueError:
            raise _Damage(f"has a garbled header at byte {position:,}") from None

        name = header[:100]
        if header[345] and header[257:263] == b"ustar\0":  # GNU keeps times in the prefix's place
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        tar, fault = self.tar, None
        if kind == _SPARSE or any(keyword.startswith(b"GNU.sparse.") for keyword in pending):
            fault = SampleError("is stored as a sparse file", "pack it again without --sparse")
            more = kind == _SPARSE and header[482]
            while more:  # the map of holes goes on in further blocks
                more = any(self.read(start, BLOCK)[504:505])
                start += BLOCK
        elif kind == _CONTINUED:
            fault = SampleError("starts in another volume", "pack it again without --multi-volume")
        elif kind in _DEVICES:
            size, fault = 0, SampleError("is a device or a pipe", "pack regular files only")
        elif kind in (_HARD_LINK, _SYMLINK):
            target = headers.text(pending.get(b"linkpath") or header[157:257])
            size, tar.links[len(tar.names)] = 0, (target, kind == _SYMLINK)
        elif kind in _FOLDERS:
            size = 0
        if kind not in _FOLDERS and kind not in _LABELS:
            if fault:
                tar.faults[len(tar.names)] = fault
            name = pending.get(b"GNU.sparse.name") or pending.get(b"path") or name
            tar.names.append(headers.text(name))
            tar.offsets.append(start)
            tar.sizes.append(size)
            tar.checksums.append(header[148:156])
        pending.clear()
        return start + _padded(size), size

    def extend(self, start: int, size: int, kind: int) -> None:
        """Note what a pax header or a GNU long name says about the next member."""
        if size > self.limits.header_bytes:
            try:
                self.limits.check("header_bytes", size, f"the header size at byte {start:,}")
            except SampleError as error:
                raise _Damage(error.problem, error.fix or REPLACE) from None
        data = self.read(start, size)
        if len(data) < size:
            raise _Damage(f"is cut short at byte {self.size:,}, inside a header")
        if kind not in b"g":
            self.promised = start + _padded(size)
        if kind in b"LK":
            self.pending[b"path" if kind in b"L" else b"linkpath"] = data
        elif kind in b"xX":
            for keyword, value in headers.pax_records(data).items():
                if keyword.startswith((b"path", b"linkpath", b"size", b"GNU.sparse.")):
                    self.pending[keyword] = value

    def no_header(self, position: int, block: bytes) -> int:
        """Pass over zeros and return where they end. Anything else here is damage."""
        size, cut = self.size, f"is cut short at byte {self.size:,}"
        if size == 0:
            raise _Damage("is empty (0 bytes)", "copy or write the shard again")
        if position > size:
            names = self.tar.names
            raise _Damage(f"{cut}, in or after {names[-1][:200]!r}" if names else cut)
        if position == size:
            raise _Damage(f"{cut}, between members: the end marker is missing")
        if any(block):
            if position == 0 and (kind := headers.lookalike(block)):
                raise _Damage(f"is not a tar file: it looks like {kind[0]}", kind[1])
            if position == 0 and block[257:262] != b"ustar":
                problem = (
                    f"is not a tar file, or is damaged: it starts with {block[: min(size, 24)]!r}"
                )
                raise _Damage(problem, "check that the URL names a complete tar shard")
            if position + BLOCK > size:
                raise _Damage(f"{cut}, inside a header")
            raise _Damage(f"has a garbled header at byte {position:,}")
        if position == self.promised:
            raise _Damage(f"has zeros at byte {position:,}, where a header should be")
        end = position
        while end < size and not (data := self.read(end, BLOCK, _LONG_READ)).strip(b"\0"):
            end += len(data)
        self.gaps.append(Gap(position, end, len(self.tar.names)))
        if end == size and (end - position < END_MARKER or size % BLOCK):
            self.open_ended = False
            raise _Damage(f"{cut}, inside the zeros that end a tar")
        return end
