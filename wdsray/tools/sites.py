"""Checks that samples with a file for each channel will read back as they are packed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from wdsray.errors import WdsrayError, examples, warn
from wdsray.index.tar.keys import KeyRule, natural_order
from wdsray.tools.loose_files import Loose, Site


def describe(samples: list[Loose], rule: KeyRule) -> dict[str, Any]:
    """The part of the report that is about channels. Samples that lack one get a warning."""
    sites = [sample for sample in samples if isinstance(sample, Site) and sample.stacks]
    if rule.channels is not None and not sites:
        raise WdsrayError(
            f"channels={rule.channels!r} matches the end of no file's stem, such as "
            f"{examples((sample.stem for sample in samples), 3)}.\nFix: write it for what comes "
            r"just before the extension, as '_w(\d+)' is for A01_s1_w1.tif"
        )
    labels = defaultdict[str, set[str]](set)
    for site in sites:
        for field, stack in site.stacks.items():
            labels[field].update(stack)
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
