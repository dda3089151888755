"""Tables and a chart from the runs' figures."""

from __future__ import annotations

from pathlib import Path
from statistics import median

Results = dict[str, dict[str, list[float]]]

FUSED, TEXT, WEBDATASET = "images: wdsray, fused", "text: wdsray", "images: webdataset"
BARE = "images: bare transform"

# What is compared, the (measurement, figure) above and below the line, and the bound on the ratio.
TARGETS = [
    ("fused / webdataset", (FUSED, "rate"), (WEBDATASET, "rate"), ">=", 1.8),
    ("fused / read_webdataset", (FUSED, "rate"), ("images: read_webdataset", "rate"), ">=", 3),
    ("fused / bare transform", (FUSED, "rate"), (BARE, "rate"), ">=", 0.8),
    ("fused / bare transform in batches", (FUSED, "rate"), (BARE, "batched rate"), ">=", 0.8),
    ("Pillow / webdataset", ("images: wdsray, Pillow", "rate"), (WEBDATASET, "rate"), ">=", 1.1),
    ("text / webdataset", (TEXT, "rate"), ("text: webdataset", "rate"), ">=", 10),
    ("text / read_webdataset", (TEXT, "rate"), ("text: read_webdataset", "rate"), ">=", 1),
    ("groups / map_groups", ("groups: wdsray", "rate"), ("groups: map_groups", "rate"), ">=", 4),
    (
        "first group, times sooner",
        ("groups: map_groups", "first batch"),
        ("groups: wdsray", "first batch"),
        ">=",
        10,
    ),
    ("S3 / local", ("window: S3", "rate"), ("window: local", "rate"), ">=", 0.8),
    *(
        (f"{name} / tarfile", (name, "wdsray"), (name, "tarfile"), ">=", 5)
        for name in ("indexing: images", "indexing: text")
    ),
    ("resumed / fresh start", ("resume", "resumed"), ("resume", "fresh"), "<=", 1.5),
    ("trainer's waiting share", ("trainer", "waiting"), None, "<=", 0.03),
    *(
        target
        for name in ("shuffled: 10 million", "grouped: 10 million")
        for target in (
            (f"{name} / NumPy", (name, "seconds"), (name, "numpy"), "<=", 5),
            (f"{name}, bytes a sample", (name, "bytes"), None, "<=", 64),
        )
    ),
]


def _spread(values: list[float]) -> str:
    def show(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return f"{show(median(values))} ({show(min(values))} to {show(max(values))})"


def figures(results: Results) -> str:
    rows = [
        f"| {name} | {figure} | {_spread(values)} |"
        for name, measured in results.items()
        for figure, values in measured.items()
    ]
    return "\n".join(["| measurement | figure | median (range) |", "| --- | --- | --- |", *rows])


def targets(results: Results) -> str:
    rows = []
    for label, above, below, sign, bound in TARGETS:
        if above[0] in results and (below is None or below[0] in results):
            ratios = results[above[0]][above[1]]
            if below:
                ratios = [a / b for a, b in zip(ratios, results[below[0]][below[1]], strict=True)]
            met = median(ratios) >= bound if sign == ">=" else median(ratios) <= bound
            rows.append(
                f"| {label} | {_spread(ratios)} | {sign} {bound} | {'yes' if met else 'NO'} |"
            )
    return "\n".join(
        ["| ratio | median (range) | target | met |", "| --- | --- | --- | --- |", *rows]
    )


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    titles = {
        "images": "JPEG to a 224 crop",
        "text": "Small text",
        "groups": "One experiment per batch",
    }
    panels = {g: [name for name in results if name.startswith(f"{g}: ")] for g in titles}
    panels = {group: names for group, names in panels.items() if names}
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    heights = [len(names) for names in panels.values()]
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (group, names) in zip(axes, panels.items(), strict=True):
        rates = [median(results[name]["rate"]) for name in names]
        colours = ["#1f6feb" if "wdsray" in name else "#a8b1bb" for name in names]
        bars = plot.barh([name.partition(": ")[2] for name in names], rates, color=colours)
        plot.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=4)
        plot.set_title(f"{titles[group]}, samples a second", loc="left", fontweight="bold")
        plot.set(xticks=[], xlim=(0, 1.12 * max(rates)))
        plot.invert_yaxis()
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
