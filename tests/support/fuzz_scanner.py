"""Fuzz the scanner. Needs atheris: python -m tests.support.fuzz_scanner -max_total_time=60"""

import sys
import tarfile

import atheris

with atheris.instrument_imports(include=["wdsray"]):
    from tests.support.tar_builder import entry, index_of, make_tar, with_checksum
    from wdsray.index.shard_index import ShardIndex

MEMBERS = [
    "a_w1.png",
    "a_w2.png",
    "d/" + "é" * 60 + ".cls",
    entry("b.png", tarfile.LNKTYPE, "a_w1.png"),
    entry("d/c.png", tarfile.SYMTYPE, "../b.png"),
    entry("e", tarfile.SYMTYPE, "d"),
    ("f.bin", bytes(9000)),
    "a.cls",
]
SEEDS = [
    make_tar(*MEMBERS),
    make_tar(*MEMBERS, format=tarfile.PAX_FORMAT, mtime=1.5),
    make_tar(*MEMBERS[:2], padded=False) + make_tar(*MEMBERS[3:6]),
]
FIELDS = [0, 100, 124, 156, 157, 257, 345, 482, 504]


def check(instructions):
    """Edit a valid tar, mostly mending checksums so that the edits reach the parser."""
    take = atheris.FuzzedDataProvider(instructions)
    data = bytearray(take.PickValueInList(SEEDS))
    rule = take.PickValueInList([{}, {"key": "last_dot"}, {"channels": r"_w(\d+)"}])
    cut = take.ConsumeIntInRange(0, len(data)) if take.ConsumeBool() else None
    while take.remaining_bytes():
        block = 512 * take.ConsumeIntInRange(0, len(data) // 512 - 2)
        at = block + take.PickValueInList(FIELDS) + take.ConsumeIntInRange(0, 15)
        patch = take.ConsumeBytes(take.ConsumeIntInRange(1, 16))
        data[at : at + len(patch)] = patch
        if take.ConsumeIntInRange(0, 3):
            data[block : block + 512] = with_checksum(data[block:])
    shard = bytes(data[:cut])
    index = index_of(shard, **rule)
    ShardIndex.from_buffer(index.to_bytes()).validate()
    assert all(
        m["offset"] + m["size"] <= len(shard) for m in index.rows["members"].flatten().to_pylist()
    )
    assert index.problems or len(shard) % 512 == 0


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
