"""Small SVG charts, styled by the page that holds them. They contain numbers and no data text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 230, 58, 14, 10, 40
COLOURS = 8  # The page defines the classes c0 to c7.


class Chart:
    """Axes over the given ranges, to which marks are added. `str` gives the SVG."""

    def __init__(
        self, x: Sequence[float], y: Sequence[float], x_label: str, *, shares: bool = False
    ) -> None:
        self._x = _scale(x, _LEFT, _WIDTH - _RIGHT)
        self._y = _scale(y, _HEIGHT - _BOTTOM, _TOP)
        self._marks = [f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 4}">{x_label}</text>']
        for tick in _ticks(*x, least=1):
            place = f'x="{self._x(tick):.1f}" y="{_HEIGHT - _BOTTOM + 17}"'
            self._marks.append(f"<text {place}>{tick:,.0f}</text>")
        for tick in _ticks(*y, least=1 if isinstance(y[1], int) and not shares else 0):
            at, text = self._y(tick), f"{tick * 100:.4g}%" if shares else f"{tick:,.7g}"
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


def _ticks(low: float, high: float, *, least: float) -> list[float]:
    """Up to six round numbers in the range, at least `least` apart."""
    rough = max((high - low) / 5, least) or 1
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
