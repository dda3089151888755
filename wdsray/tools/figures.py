"""A plan's headline figures in words, the same in the terminal and in the report."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

_FIRST_GROUPS = 5


def span(low: float, high: float) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def group_text(group: Any) -> str:
    return f"({', '.join(map(group_text, group))})" if isinstance(group, list) else str(group)


def figures(plan: dict[str, Any]) -> list[tuple[str, str, str]]:
    """The headlines, and then the buckets, for the terminal."""
    return headlines(plan) + [
        (f"Bucket {shape}", samples, f"batches: {batches}; {mean} cropped, at most {most}")
        for shape, samples, batches, mean, most in bucket_lines(plan)
    ]


def bucket_lines(plan: dict[str, Any]) -> list[tuple[str, ...]]:
    """Each filled bucket's shape, samples and batches, and its mean and largest cropped share."""
    return [
        (
            " x ".join(map(str, bucket["shape"])),
            f"{bucket['samples']:,}",
            f"{bucket['batches']:,}",
            f"{bucket['cropped']:.1%}",
            f"{bucket['most_cropped']:.1%}",
        )
        for bucket in (plan["bucketing"]["buckets"] if plan["bucketing"] else ())
        if bucket["samples"]
    ]


def headlines(plan: dict[str, Any]) -> list[tuple[str, str, str]]:
    """A name, a value and a remark for each figure."""
    size, steps = plan["batch_size"], [rank["steps"] for rank in plan["ranks"]]
    repeats = plan["samples"] - plan["distinct_samples"]
    rows = [
        (
            "Steps",
            span(min(steps), max(steps)),
            f"per rank; {count(plan['batches'], 'batch')} on {count(len(steps), 'rank')}",
        ),
        (
            "Samples",
            f"{plan['samples']:,}",
            f"planned; {count(repeats, 'repeat') if repeats else 'each once'}",
        ),
        ("Batch size", span(size["min"], size["max"]), f"mean {size['mean']:,.1f}"),
    ]
    if plan["tail"] == "pad":
        remark = "on all ranks together; each repeats an early batch"
        rows.append(("Padded steps", f"{plan['padded_steps']:,}", remark))
    elif plan["tail"] == "drop":
        remark = f"holding {count(plan['dropped_samples'], 'sample')}"
        rows.append(("Dropped batches", f"{plan['dropped_batches']:,}", remark))
    if any((skipped := plan["skipped"]).values()):
        remark = (
            f"{count(skipped['samples'], 'sample')}; {count(skipped['shards'], 'shard')} damaged"
        )
        rows.append(("Skipped", f"{sum(skipped.values()):,}", remark))
    if plan["reused_samples"]:
        rows.append(
            ("Reused samples", f"{plan['reused_samples']:,}", "extra turns, to fill pieces")
        )
    if packing := plan["packing"]:
        remark = f"{packing['items']:,} of {count(packing['places'], 'place')}"
        remark += f"; {count(packing['cuts'], 'cut')} through samples" if packing["cuts"] else ""
        rows.append(("Fill", f"{packing['fill']:.2%}", remark))
        for limit in packing["limits"]:
            remark = f"of {limit['limit']:,} a row is used; the most in one is {limit['max']:,.10g}"
            rows.append((f"Limit on {limit['column']}", f"{limit['fill']:.1%}", remark))
        if len(steps) > 1:
            remark = "a batch's attention cost, over that of the costliest at its step"
            rows.append(("Attention balance", f"{packing['balance']:.1%}", remark))
    if bucketing := plan["bucketing"]:
        buckets = bucketing["buckets"]
        used = sum(bucket["samples"] > 0 for bucket in buckets)
        rows.append(("Buckets", f"{used:,}", f"have samples, of {count(len(buckets), 'shape')}"))
        most = max(bucket["most_cropped"] for bucket in buckets)
        remark = f"of an image on average, to fit its shape; at most {most:.1%}"
        rows.append(("Cropped", f"{bucketing['cropped']:.1%}", remark))
    if groups := plan["groups"]:
        first = ", ".join(f"{group_text(group):.60}" for group in groups[:_FIRST_GROUPS])
        changes = sum(one != other for one, other in pairwise(groups))
        rows.append(("Group changes", f"{changes:,}", f"from batch to batch; first come {first}"))
    if padding := plan["padding"]:
        remark = f"of the batches, padded to their longest {padding['column']}"
        rows.append(("Length padding", f"{padding['share']:.1%}", remark))
    if purity := plan["purity"]:
        pure = f"{purity['pure_batches']:,} of {plan['batches']:,}"
        remark = f"batches with one {', '.join(purity['columns'])}: {pure}"
        rows.append(("Group purity", f"{purity['share']:.1%}", remark))
    drift, of = plan["drift"]["value"], plan["drift"]["column"] or "the position in storage"
    if drift is None:
        rows.append(("Drift", "none", f"of {of}: it needs two batches and two values"))
    else:
        rows.append(("Drift", f"{drift:,.2f}", f"of {of}; a perfect shuffle gives about 1"))
    for name, source in plan["sources"].items():
        remark = f"{count(source['samples'], 'sample')}, {source['passes']:.2f} passes"
        rows.append((f"Source {name}", f"{source['share']:.1%}", remark))
    return rows
