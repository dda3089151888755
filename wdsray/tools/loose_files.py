"""Gathers a folder's files into samples."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from wdsray.common.field_names import natural_order
from wdsray.errors import WdsrayError, examples, warn
from wdsray.index.tar.keys import KeyRule, is_clutter
from wdsray.writer.tar import without_dots

_EXTENSION = re.compile(r"(.+?)\.([^./]+(?:\.gz)?)", re.IGNORECASE | re.DOTALL)
_RESERVED = re.compile(r"__[^/]*__\.[^/]*")  # Such as __init__.py, whose key no reader would take.

File = tuple[str, int, int]  # Its whole path, size and time of last change.


class LeftOut(defaultdict[str, list[str]]):
    """For each reason, the files or rows that are in no sample."""

    def __init__(self) -> None:
        super().__init__(list)


@dataclass
class LooseSample:
    """A sample in a folder.

    Attributes:
        stem: The common start of its files' paths, relative to the folder.
        names: Those paths.
        files: The file of each field.
    """

    stem: str
    names: list[str] = field(default_factory=list)
    files: dict[str, File] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    cls: int | None = None

    @property
    def key(self) -> str:
        return without_dots(self.stem)


class Channel(NamedTuple):
    """One of a field's files. Its key is the sample's and then `ending`, such as `_w1`."""

    ending: str
    name: str
    file: File


@dataclass
class Site(LooseSample):
    """A sample whose fields may have a file for each channel: by field, and then by label."""

    stacks: dict[str, dict[str, Channel]] = field(default_factory=dict)


def gather(root: Path, others: list[str], rule: KeyRule, left_out: LeftOut) -> list[LooseSample]:
    """The samples under `root`, sorted by name. The files in `others` are no part of them."""
    stems = _stems(root, others, left_out)
    known = {*stems.values(), *(_split(stem, rule)[0] for stem in stems.values())}
    samples, kind = dict[str, LooseSample](), LooseSample if rule.channels is None else Site
    for name, stem in stems.items():
        # Beside a.jpg, a.mask.png is a field of a. But a.1.jpg is a sample of its own.
        while (match := re.fullmatch(r"(.+)\.[a-zA-Z_]+", stem)) and match[1] in known:
            stem = match[1]
        own, label = _split(stem, rule)
        sample = samples.setdefault(without_dots(own), kind(own))
        extension, status = name[len(stem) + 1 :].lower(), (root / name).stat()
        file = str(root / name), status.st_size, status.st_mtime_ns
        if sample.stem != own or (label is None and extension in sample.files):
            raise WdsrayError(
                f"{sample.names[-1]!r} and {name!r} cannot be told apart once dots in a key become "
                "'_' and extensions are in lower case.\nFix: rename one of them"
            )
        sample.names.append(name)
        if label is None:
            sample.files[extension] = file
        if isinstance(sample, Site):
            _stack(sample, extension, label, Channel(without_dots(stem)[len(own) :], name, file))
    return list(samples.values())


def _stems(root: Path, others: list[str], left_out: LeftOut) -> dict[str, str]:
    """From each file's path, relative to `root`, to that path without its extension."""
    if not root.is_dir():
        raise WdsrayError(f"{str(root)!r} is not a folder on this machine")
    passed = {os.path.realpath(os.path.expanduser(path)) for path in others}
    stems = {}
    for name in _walk(root, "", (), left_out):
        if passed and os.path.realpath(root / name) in passed:
            continue
        if match := _EXTENSION.fullmatch(name):
            stems[name] = match[1]
        else:
            left_out["files_without_extension"].append(name)
    return stems


def _split(stem: str, rule: KeyRule) -> tuple[str, str | None]:
    """The stem of a file's sample and its channel's label, as a reader will find them."""
    [(key, label)] = rule.split_channels([without_dots(stem)])
    return stem[: len(key)], label


def _stack(site: Site, extension: str, label: str | None, channel: Channel) -> None:
    if label is not None:
        first = site.stacks.setdefault(extension, {}).setdefault(label, channel)
        if first is not channel:
            raise WdsrayError(
                f"{first.name!r} and {channel.name!r} are both channel {label!r} of "
                f"{site.stem!r}.\nFix: remove one, or narrow channels= (--channels)"
            )
    if extension in site.files and extension in site.stacks:
        raise WdsrayError(
            f"{site.stem!r} has {extension!r} both as one file and as a file for each channel.\n"
            f"Fix: give the single file a field of its own, as in {site.stem}.merged.{extension}"
        )


def top_folders(root: Path, output: str) -> set[str]:
    """The folders in `root`, even empty ones, except those that are hidden or hold `output`."""
    out = Path(output).resolve()
    folders = (path for path in root.iterdir() if path.is_dir() and not _is_hidden(path))
    return {path.name for path in folders if not out.is_relative_to(path.resolve())}


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or is_clutter(path.name) or is_clutter(f"{path.name}/x")


def _walk(folder: Path, prefix: str, above: tuple[Path, ...], left_out: LeftOut) -> Iterator[str]:
    try:
        paths, above = sorted(folder.iterdir()), (*above, folder.resolve())
    except OSError as error:
        raise WdsrayError(f"{str(folder)!r} cannot be listed: {error.strerror}") from None
    for path in paths:
        name = prefix + path.name
        if path.name.startswith(".wdsray-"):
            continue
        if _is_hidden(path) or _RESERVED.fullmatch(name):
            left_out["hidden_files"].append(name)
        elif path.is_file():
            yield name
        elif path.is_dir() and path.resolve() not in above:
            yield from _walk(path, f"{name}/", above, left_out)
        else:
            left_out["broken_links_and_special_files"].append(name)


def describe_channels(samples: list[LooseSample], rule: KeyRule) -> dict[str, Any]:
    """Check that the channels will read back as they are packed, and count them for the report."""
    sites = [sample for sample in samples if isinstance(sample, Site) and sample.stacks]
    if rule.channels is not None and not sites:
        raise WdsrayError(
            f"channels={rule.channels!r} matches the end of no file's stem, such as "
            f"{examples((sample.stem for sample in samples), 3)}.\nFix: write it for what comes "
            r"just before the extension, as '_w(\d+)' is for A01_s1_w1.tif"
        )
    labels = defaultdict[str, set[str]](set)
    for site in sites:
        for name, stack in site.stacks.items():
            labels[name].update(stack)
        if site.row and rule.split_channels([site.key])[0][1] is not None:
            raise WdsrayError(
                f"channels={rule.channels!r} also matches the end of {site.stem!r}, so readers "
                "would take that sample's label for a channel.\nFix: narrow the expression, or "
                "give the channels an ending of their own, such as _w1"
            )
    lacking = {
        site.stem: sorted(missing, key=natural_order)
        for site in sites
        for field, stack in site.stacks.items()
        if (missing := labels[field] - stack.keys())
    }
    if lacking:
        stem, missing_labels = next(iter(lacking.items()))
        warn(
            f"pack(): {len(lacking):,} of {len(sites):,} samples lack a channel that others have, "
            f"such as {stem!r}, which lacks {examples(missing_labels)}. They are packed, and are "
            "errors to a reader unless select_channels= names only channels that they have"
        )
    return {
        "channels": {field: sorted(own, key=natural_order) for field, own in labels.items()},
        "incomplete_samples": len(lacking),
    }
