"""Gather a tar's files into samples, and withhold each sample that is not whole."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from wdsray.common.field_names import natural_order
from wdsray.common.limits import Limits
from wdsray.errors import SampleError, examples
from wdsray.index.tar.keys import KeyRule, is_clutter
from wdsray.index.tar.members import REPLACE, Listing

WHOLE_STACKS = (
    "keep all of a sample's channels in one shard, as `wdsray pack --channels` does, or choose "
    "those that every sample has with select_channels="
)
_UNSELECTED = -2
_PARTIAL = SampleError("may be incomplete, because the shard is damaged", REPLACE)
_REPEATED = SampleError(
    "appears more than once in the shard",
    "give each file its own name; fields are compared in lower case",
)

# The limits of Linux: a link beyond them could not be followed once unpacked either.
_MOST_HOPS = 40
_LONGEST_PATH = 4096

_Steps = tuple[str, ...]  # A path's segments.


@dataclass
class GroupedMembers:
    """Members as parallel arrays, in the order of the tar.

    Attributes:
        position: Each member's place in the listing.
        sample: Its index in `keys`.
        field: Its index in `fields`.
        channel: The rank of its channel; -1 if it is none, and -2 if it is not selected.
        withheld: For each sample that must not be served, the first reason found.
        labels: For each field with channels, all of their labels, selected or not.
    """

    keys: list[str]
    fields: list[str]
    position: np.ndarray
    sample: np.ndarray
    field: np.ndarray
    channel: np.ndarray
    ignored: int
    withheld: dict[int, SampleError]
    labels: dict[str, list[str]]

    def withhold(self, member: int | np.integer, error: SampleError) -> None:
        """Withhold the sample of `member`, blaming that member's field."""
        sample = int(self.sample[member])
        if sample not in self.withheld:
            key, field = self.keys[sample], self.fields[self.field[member]]
            self.withheld[sample] = SampleError(error.problem, error.fix, None, key, field)

    def served(self) -> np.ndarray:
        """The members of whole samples, by sample; a field's channels are together and in order."""
        first = np.arange(len(self.sample))
        if (self.channel >= 0).any():
            pair = self.sample * len(self.fields) + self.field
            _, firsts, inverse = np.unique(pair, return_index=True, return_inverse=True)
            first = firsts[inverse]
        order = np.lexsort((self.channel, first, self.sample))
        whole = ~np.isin(self.sample[order], list(self.withheld))
        return order[whole & (self.channel[order] != _UNSELECTED)]


def group(tar: Listing, rule: KeyRule, limits: Limits) -> GroupedMembers:
    """Assign every file to a sample, numbered in order of first appearance."""
    if tar.open_ended and len(tar.names) > tar.parts[-1]:
        tar.faults[len(tar.names) - 1] = _PARTIAL  # its payload may hold the start of the damage
    resolve_links(tar)
    if max(tar.sizes, default=0) > limits.member_bytes:
        for at, size in enumerate(tar.sizes):
            try:
                limits.check("member_bytes", size, "its size in bytes")
            except SampleError as error:
                tar.faults.setdefault(at, error)

    grouping, labels = _assign(tar, rule)
    if selected := rule.selected:
        grouping.channel[[label not in (None, *selected) for label in labels]] = _UNSELECTED
    if tar.faults:
        faulty = np.isin(grouping.position, list(tar.faults)) & (grouping.channel != _UNSELECTED)
        for member in np.flatnonzero(faulty):
            grouping.withhold(member, tar.faults[grouping.position[member]])
    if labels:
        _rank_channels(grouping, labels, selected)
    _withhold_repeats(grouping)
    if tar.open_ended:
        _withhold_partial(grouping, int(np.searchsorted(grouping.position, tar.parts[-1])))
    return grouping


def _assign(tar: Listing, rule: KeyRule) -> tuple[GroupedMembers, list[str | None]]:
    names, spellings = rule.split(tar.names)
    position, ignored = np.arange(len(names)), 0
    if "" in names:
        left_out = [at for at, name in enumerate(names) if not name]
        ignored = sum(not is_clutter(tar.names[at]) for at in left_out)
        position = np.delete(position, left_out)
        names, spellings = list(filter(None, names)), list(filter(None, spellings))
    labels: list[str | None] = []
    if rule.channels is not None:
        pairs = rule.split_channels(names)
        names, labels = [name for name, _ in pairs], [label for _, label in pairs]

    keys: list[str] = []
    samples = []
    for start, end in pairwise([*np.searchsorted(position, tar.parts), len(names)]):
        distinct, codes = _encode(names[start:end])
        samples.append(codes + len(keys))
        keys += distinct
    distinct, spelling = _encode(spellings)
    fields, field = _encode([name.lower() for name in distinct])
    sample, channel = np.concatenate(samples), np.full(len(names), -1, np.int32)
    grouping = GroupedMembers(
        keys, fields, position, sample, field[spelling], channel, ignored, {}, {}
    )
    return grouping, labels


def _encode(values: list[str]) -> tuple[list[str], np.ndarray]:
    """The distinct values in order of first appearance, and each value's index among them."""
    seen: dict[str, int] = {}
    codes = [seen.setdefault(value, len(seen)) for value in values]
    return list(seen), np.fromiter(codes, np.int64, len(codes))


def _rank_channels(grouping: GroupedMembers, labels: list[str | None], selected: list[str]) -> None:
    """Rank each field's channels over the shard, and withhold samples that lack one."""
    stacks: dict[int, dict[int, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    members = list(zip(grouping.field.tolist(), grouping.sample.tolist(), labels, strict=True))
    for member, (field, sample, label) in enumerate(members):
        if label is not None and stacks[field][sample].setdefault(label, member) != member:
            grouping.withhold(member, _REPEATED)
    for member, (field, sample, label) in enumerate(members):
        if label is None and sample in stacks.get(field, ()):
            problem = "is there both as one file and as a file for each channel"
            grouping.withhold(member, SampleError(problem, "rename or remove the single file"))
    for field, samples in stacks.items():
        holder = {label: sample for sample, stack in samples.items() for label in stack}
        present = grouping.labels[grouping.fields[field]] = sorted(holder, key=natural_order)
        ranks = {label: rank for rank, label in enumerate(selected or present)}
        for stack in samples.values():
            grouping.channel[list(stack.values())] = [ranks.get(x, _UNSELECTED) for x in stack]
            if missing := [label for label in ranks if label not in stack]:
                if selected:
                    why = f"select_channels= names; it has {examples(stack, 20)}"
                else:
                    why = f"other samples have, such as {grouping.keys[holder[missing[0]]]!r}"
                error = SampleError(f"lacks channel {examples(missing)}, which {why}", WHOLE_STACKS)
                grouping.withhold(next(iter(stack.values())), error)


def _withhold_repeats(grouping: GroupedMembers) -> None:
    slots = np.stack([grouping.channel, grouping.field, grouping.sample])
    order = np.lexsort(slots)
    for member in order[1:][~np.diff(slots[:, order]).any(axis=0)]:
        if grouping.channel[member] != _UNSELECTED:
            grouping.withhold(member, _REPEATED)


def _withhold_partial(grouping: GroupedMembers, start: int) -> None:
    """Withhold the samples that could have had members beyond the damage.

    Where each sample's members are adjacent, that is only the last sample. Where they are
    scattered, it is also every sample that lacks a field that another has.
    """
    sample, field = grouping.sample[start:], grouping.field[start:]
    if not len(sample):
        return
    grouping.withhold(len(grouping.sample) - 1, _PARTIAL)
    if (np.diff(sample) < 0).any():
        count = len(grouping.fields)
        held = np.bincount(np.unique(sample * count + field) // count)
        for member in np.flatnonzero(held[sample] < len(np.unique(field))):
            grouping.withhold(start + member, _PARTIAL)


def resolve_links(tar: Listing) -> None:
    """Give each link the offset and size of its target, or a fault.

    A link never leads to a file outside the tar, nor into another of several joined tars.
    """
    if not tar.links:
        return
    for start, end in pairwise([*tar.parts, len(tar.names)]):
        places: dict[_Steps, list[int]] = {}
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


def _path(name: str) -> _Steps:
    steps = tuple(step for step in name.split("/") if step not in ("", "."))
    return ("/", *steps) if name.startswith("/") else steps


def _follow(tar: Listing, places: dict[_Steps, list[int]], at: int) -> int | None:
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
