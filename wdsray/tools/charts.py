"""Small SVG charts, styled by the page that holds them. They contain numbers and no data text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 230, 58, 14, 10, 40
COLOURS = 8  # The page defines the classes c0 to c7.


class Chart:
    """Axes to which marks are added; x counts from 0. `str` gives the SVG."""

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
