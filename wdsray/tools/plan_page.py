"""A plan as one HTML page, which loads nothing and runs nothing.

Its charts are dots and boxes on linear axes, and `Chart` writes them as SVG in 50 lines. matplotlib
would save few of those, and add about 65 MB to an installation that has no other use for it.
"""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from wdsray.errors import printable
from wdsray.tools.figures import bucket_lines, count, group_text, headlines

_MOST_GROUPS = 5000
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 230, 58, 14, 10, 40  # Of a chart.
_COLOURS = 8  # The classes c0 to c7.

_STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1a1f29; --soft: #5b6472;
  --line: #e1e4ea }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151b; --card: #1b2029; --ink: #e8ebf0; --soft: #9aa4b3; --line: #303846 } }
body { margin: 0 auto; padding: 32px 20px; max-width: 1120px; background: var(--page);
  color: var(--ink); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0 0 8px; font-size: 26px } h2 { margin: 0; font-size: 15px }
p { margin: 2px 0 0; color: var(--soft); font-size: 13px }
code { display: inline-block; margin: 0 6px 6px 0; padding: 2px 8px; border-radius: 6px;
  background: var(--line); font-size: 13px }
section { display: grid; gap: 14px; margin-top: 14px }
.figures { grid-template-columns: repeat(auto-fill, minmax(230px, 1fr)) }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
article { display: flex; flex-direction: column; padding: 14px 18px; background: var(--card);
  border: 1px solid var(--line); border-radius: 10px }
.figures h2 { color: var(--soft); font-size: 13px } strong { font-size: 26px }
ol { margin: 10px 0 0; padding: 0; columns: 200px; list-style-position: inside; font-size: 13px }
table { margin-top: 10px; border-collapse: collapse; font-size: 13px; text-align: right }
th { color: var(--soft) } td { border-top: 1px solid var(--line) } th, td { padding: 2px 0 }
li::marker { color: var(--soft) }
svg { margin-top: auto; padding-top: 10px; overflow: visible }
text { fill: var(--soft); font-size: 12px; text-anchor: middle } .y { text-anchor: end }
.grid { stroke: var(--line) } .band { fill: #3472d8; opacity: .14 }
rect[class^=c], circle { fill: currentColor } circle { opacity: .8 }
.c0 { color: #3472d8 } .c1 { color: #e8912d } .c2 { color: #2a9d78 } .c3 { color: #c8508f }
.c4 { color: #7d63d1 } .c5 { color: #5cb8de } .c6 { color: #b3a12c } .c7 { color: #8a8f99 }
"""


def page(plan: dict[str, Any]) -> str:
    """The page for a plan's figures. Names from the data stay text."""
    title = f"Epoch {plan['epoch']} on {count(len(plan['ranks']), 'rank')}"
    steps = "".join(f"<code>{_text(step)}</code>" for step in plan["pipeline"])
    cards = "".join(
        f"<article><h2>{_text(name)}</h2><strong>{value}</strong><p>{_text(remark)}</p></article>"
        for name, value, remark in headlines(plan)
    )
    charts = "".join(
        f"<article><h2>{name}</h2><p>{remark}</p>{chart}</article>"
        for name, remark, chart in _charts(plan)
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>wdsray plan: {title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1>{steps}
<section class="figures">{cards}</section>
<section class="charts">{charts}</section>{_buckets(plan)}{_groups(plan)}</body></html>
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _buckets(plan: dict[str, Any]) -> str:
    if not (lines := bucket_lines(plan)):
        return ""
    heads = "Height x width", "Samples", "Batches", "Cropped", "At most"
    rows = "".join(f"<tr><td>{'<td>'.join(line)}" for line in lines)
    return (
        "<section><article><h2>Buckets</h2><p>Cropped is the share of an image that does not fit "
        f"its shape.</p><table><tr><th>{'<th>'.join(heads)}{rows}</table></article></section>"
    )


def _groups(plan: dict[str, Any]) -> str:
    if not (groups := plan["groups"]):
        return ""
    shown = groups[:_MOST_GROUPS]
    names = "".join(f"<li>{_text(group_text(group))}</li>" for group in shown)
    which = "" if len(shown) == len(groups) else f" The first {len(shown):,} are shown."
    return (
        f"<section><article><h2>Each batch's group</h2><p>In delivery order.{which}</p>"
        f'<ol start="0">{names}</ol></article></section>'
    )


def _charts(plan: dict[str, Any]) -> Iterator[tuple[str, str, Chart]]:
    series, drift = plan["series"], plan["drift"]
    xs, across = series["batch"], (-0.5, plan["batches"] - 0.5)
    label = "batch" if len(xs) == plan["batches"] else f"batch ({len(xs)} are shown)"
    if means := series.get("mean"):
        margin = 2 * drift["deviation"] / math.sqrt(plan["batch_size"]["mean"])
        band = drift["mean"] - margin, drift["mean"] + margin
        ends = min(*means, band[0] - margin), max(*means, band[1] + margin)
        chart = Chart(across, ends if drift["column"] else (0.0, 1.0), label)
        band = band if drift["column"] else (max(band[0], 0), min(band[1], 1))
        remark = (
            f"Each batch's mean {_text(drift['column'] or 'position in storage')}. A perfect "
            "shuffle keeps about 95% of average-sized batches in the band."
        )
        yield "Drift", remark, chart.box(*across, *band, "band").dots(xs, means)
    chart = Chart(across, (0, plan["batch_size"]["max"]), label)
    yield "Batch size", "Samples in each batch, in delivery order.", chart.dots(xs, series["size"])
    if padding := series.get("padding"):
        chart = Chart(across, (0, max(*padding, 0.05)), label, shares=True)
        yield "Length padding", "The share of each batch that is padding.", chart.dots(xs, padding)
    if fill := series.get("fill"):
        chart = Chart(across, (min(*fill, 0.95), 1), label, shares=True)
        yield "Fill", "The share of each packed batch that is not padding.", chart.dots(xs, fill)
    for limit in plan["packing"]["limits"] if plan["packing"] else ():
        chart = Chart((0, 100), (0, max(limit["rows"])), "percent of the limit")
        for tenth, rows in enumerate(limit["rows"]):
            chart.box(10 * tenth + 0.5, 10 * tenth + 9.5, 0, rows, "c0")
        remark = f"Rows, by how much they use of the limit of {limit['limit']:,}."
        yield f"Limit on {_text(limit['column'])}", remark, chart
    if purity := series.get("purity"):
        chart = Chart(across, (0, 1), label, shares=True)
        yield "Group purity", "The share of each batch's largest group.", chart.dots(xs, purity)
    if plan["sources"]:
        yield "Source shares", *_shares(plan)
    loads = [rank["samples"] for rank in plan["ranks"]]
    chart = Chart((-0.5, len(loads) - 0.5), (0, max(*loads, 1)), "rank")
    for rank, load in enumerate(loads):
        chart.box(rank - 0.35, rank + 0.35, 0, load, "c0")
    yield "Samples on each rank", "Padded steps are not counted.", chart


def _shares(plan: dict[str, Any]) -> tuple[str, Chart]:
    chart, legend = Chart((0, plan["samples"]), (0, 1), "sample", shares=True), []
    floors: dict[int, float] = {}
    for number, (name, source) in enumerate(plan["sources"].items()):
        style, width = f"c{number % _COLOURS}", plan["samples"] / len(source["share_over_time"])
        legend.append(f'<span class="{style}">&#9632;</span> {_text(name)}')
        for place, share in enumerate(source["share_over_time"]):
            floor = floors.get(place, 0)
            chart.box((place + 0.05) * width, (place + 0.95) * width, floor, floor + share, style)
            floors[place] = floor + share
    return " &nbsp; ".join(legend), chart


class Chart:
    """Axes to which marks are added; x counts from 0. `str` gives SVG, which the page styles."""

    def __init__(
        self, x: Sequence[float], y: Sequence[float], x_label: str, *, shares: bool = False
    ) -> None:
        self._x = _scale(x, _LEFT, _WIDTH - _RIGHT)
        step = _step(*y, least=1 if isinstance(y[1], int) and not shares else 0)
        levels = [n * step for n in range(math.floor(y[0] / step), math.ceil(y[1] / step) + 1)]
        self._y = _scale((levels[0], levels[-1]), _HEIGHT - _BOTTOM, _TOP)
        self._marks = [f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 4}">{x_label}</text>']
        for tick in range(0, math.floor(x[1]) + 1, round(_step(*x, least=1))):
            place = f'x="{self._x(tick):.1f}" y="{_HEIGHT - _BOTTOM + 17}"'
            self._marks.append(f"<text {place}>{tick:,}</text>")
        for level in levels:
            at, text = self._y(level), f"{level * 100:.4g}%" if shares else f"{level:,.7g}"
            self._marks.append(
                f'<path class="grid" d="M{_LEFT} {at:.1f}H{_WIDTH - _RIGHT}"/>'
                f'<text class="y" x="{_LEFT - 8}" y="{at + 4:.1f}">{text}</text>'
            )

    def dots(self, xs: Sequence[float], ys: Sequence[float]) -> Chart:
        radius = 3.2 if len(xs) < 100 else 2
        self._marks += (
            f'<circle class="c0" cx="{self._x(x):.1f}" cy="{self._y(y):.1f}" r="{radius}"/>'
            for x, y in zip(xs, ys, strict=True)
        )
        return self

    def box(self, left: float, right: float, low: float, high: float, style: str) -> Chart:
        x, y = self._x(left), self._y(high)
        self._marks.append(
            f'<rect class="{style}" x="{x:.1f}" y="{y:.1f}" width="{self._x(right) - x:.2f}" '
            f'height="{self._y(low) - y:.2f}"/>'
        )
        return self

    def __str__(self) -> str:
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(self._marks)}</svg>'


def _scale(ends: Sequence[float], start: float, stop: float) -> Callable[[float], float]:
    low, high = ends
    return lambda value: start + (value - low) / (high - low or 1) * (stop - start)


def _step(low: float, high: float, *, least: float) -> float:
    """A round distance between ticks, of which at most eight cover the range."""
    rough = max((high - low) / 8, least) or 1
    unit = 10 ** math.floor(math.log10(rough))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
