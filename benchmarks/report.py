"""Tables and a chart from the runs' figures."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from pathlib import Path
from statistics import median

Results = dict[str, dict[str, list[float]]]
Ratio = tuple[tuple[str, str], tuple[str, str]]  # (measurement, figure) above and below the line.

FUSED, BARE = "images: wdsray, fused", "images: bare transform"


def _against(ours: str, *others: str, figure: str = "rate") -> dict[str, Ratio]:
    """One figure of a side over that of other sides in its group."""
    group = ours.partition(": ")[0]
    return {
        f"{ours} / {other}, {figure}": ((ours, figure), (f"{group}: {other}", figure))
        for other in others
    }


def _within(names: Iterable[str], above: str, below: str) -> dict[str, Ratio]:
    """One figure of each measurement over another of its own."""
    return {f"{name}, {above} / {below}": ((name, above), (name, below)) for name in names}


_PEERS = ("webdataset", "DALI", "SPDL")
_ON_S3 = (
    *(f"{job}: S3, {ms} ms" for job in ("with indexes", "no index") for ms in (0, 30)),
    "with indexes: S3, small cache",
)
RATIOS = {
    **_against(FUSED, *_PEERS, "webdataset, our transform", "bare transform"),
    f"{FUSED} / bare transform in batches, rate": ((FUSED, "rate"), (BARE, "batched rate")),
    **_against(FUSED, "webdataset", figure="first batch"),
    **_against(FUSED, "webdataset", figure="memory"),
    **_against("images: wdsray, Pillow", "webdataset"),
    **_against("images: wdsray, Pillow", "webdataset", figure="first batch"),
    **_against("images: wdsray, Pillow", "webdataset", figure="memory"),
    **_against("ray: wdsray, Dataset", "read_webdataset", "wdsray, tasks"),
    **_against("ray: wdsray, Dataset, Pillow", "read_webdataset"),
    **_against("photographs: wdsray, fused", *_PEERS),
    **_against("photographs: wdsray, draft", "webdataset, draft"),
    **_against("text: wdsray", "webdataset"),
    **_against("text: wdsray", "webdataset", figure="first batch"),
    **_against("sites: wdsray", "webdataset"),
    **_against("cells: wdsray", "by hand"),
    **_against("shapes: buckets", "one square", figure="megapixels"),
    **_against("tokens: wdsray", "webdataset"),
    **_against("tokens: wdsray", "webdataset", figure="batches"),
    **_against("views: wdsray", "webdataset"),
    **_against("groups: wdsray", "map_groups"),
    **_against("groups: map_groups", "wdsray", figure="first batch"),
    **{
        name: ratio
        for side, figure in product(_ON_S3, ("rate", "steady rate"))
        for name, ratio in _against(side, "local", figure=figure).items()
    },
    **_within(["indexing: images", "indexing: text"], "wdsray", "tarfile"),
    **_within(["resume"], "resumed", "fresh"),
    **_within(["shuffled: 10 million", "grouped: 10 million"], "seconds", "numpy"),
    **_within(["packed: whole", "packed: split", "packed: window"], "seconds", "numpy"),
    **_against("pairs: 800,000", "200,000", figure="seconds"),
    **_against("pairs: 800,000", "200,000", figure="megabytes"),
    **_against("two columns: 10 million", "1 million", figure="seconds"),
    **_against("key: 10 million", "1 million", figure="seconds"),
    **_against("attach: 10 million", "1 million", figure="seconds"),
    **_within(["50 epochs"], "trainer, epoch 50", "trainer, epoch 5"),
    **_within(["50 epochs"], "all, epoch 50", "all, epoch 5"),
}

# Measurements whose figures, but for `memory`, are ratios already.
_RELATIVE = ("video: ", "placement, ", "trainer")

_PANELS = {
    "images": "JPEG to a 224 crop",
    "photographs": "3,000 x 2,000 JPEG to a 224 crop",
    "text": "Small text",
    "tokens": "Packed documents",
    "sites": "Five-channel 16-bit sites",
    "views": "Eight views of a JPEG",
    "ray": "JPEG to a 224 crop, on a running Ray",
    "groups": "One experiment per batch",
}


def _spread(values: list[float]) -> str:
    def show(value: float) -> str:
        digits = 4 if value > 99 else 3  # Percentages near 100 differ in the fourth.
        return f"{value:,.0f}" if value >= 100 else f"{value:.{digits}g}"

    return f"{show(median(values))} ({show(min(values))} to {show(max(values))})"


def figures(results: Results) -> str:
    rows = [
        f"| {name} | {figure} | {_spread(values)} |"
        for name, measured in results.items()
        for figure, values in measured.items()
    ]
    return "\n".join(["| measurement | figure | median (range) |", "| --- | --- | --- |", *rows])


def _divided(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def ratios(results: Results) -> str:
    """Each run's figure is divided by the other side's in the same turn."""
    found = {}
    for label, ((top, above), (bottom, below)) in RATIOS.items():
        if top in results and bottom in results:
            ours, theirs = results[top], results[bottom]
            found[label] = _divided(ours[above], theirs[below])
    for name, measured in results.items():
        if name.startswith(_RELATIVE):
            found |= {f"{name}, {f}": values for f, values in measured.items() if f != "memory"}
    rows = [f"| {label} | {_spread(values)} |" for label, values in found.items()]
    return "\n".join(["| ratio | median (range) |", "| --- | --- |", *rows])


def _rate(measured: dict[str, list[float]]) -> float:
    return median(measured.get("batched rate") or measured["rate"])


def chart(runs: list[Results], path: Path) -> None:
    """A panel for each workload, whose bars all come from the first of `runs` that has it."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, float]] = {}
    for group, results in product(_PANELS, runs):
        if names := [name for name in results if name.startswith(f"{group}: ")]:
            panels.setdefault(group, {name: _rate(results[name]) for name in names})
    heights = [len(panel) for panel in panels.values()]
    figure = Figure(figsize=(8, 0.28 * sum(heights) + 0.45 * len(heights)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (group, panel) in zip(axes, panels.items(), strict=True):
        names, rates = zip(*sorted(panel.items(), key=lambda item: -item[1]), strict=True)
        colours = ["#1f6feb" if "wdsray" in name else "#a8b1bb" for name in names]
        bars = plot.barh([name.partition(": ")[2] for name in names], rates, color=colours)
        plot.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=4)
        plot.set_title(f"{_PANELS[group]}, samples a second", loc="left", fontweight="bold")
        plot.set(xticks=[], xlim=(0, 1.12 * max(rates)))
        plot.invert_yaxis()
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
