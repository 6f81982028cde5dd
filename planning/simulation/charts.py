"""Lays out line charts in the SVG coordinates that the report's template uses."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

WIDTH: Final = 420
HEIGHT: Final = 210
LEFT, RIGHT, TOP, BOTTOM = 58, 404, 10, 174
_MAX_TICK_INTERVALS: Final = 5

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    """An axis that starts at 0. `label` formats a tick's value, and a `whole` axis has ticks only at whole numbers."""

    label: Callable[[float], str]
    title: str = ""
    whole: bool = False


class Chart(NamedTuple):
    """A chart to draw. Each tick is a position and its text. `lines` has the SVG `points` of each configuration."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[str]


def chart(title: str, series: Sequence[Points], x: Axis, y: Axis) -> Chart:
    widest, highest = (max((point[side] for line in series for point in line), default=0) or 1 for side in (0, 1))
    y_ticks = _ticks(highest, y)

    def to_x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / widest, 1)

    def to_y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / y_ticks[-1], 1)

    return Chart(
        title,
        x.title,
        [(to_x(value), x.label(value)) for value in _ticks(widest, x) if to_x(value) <= RIGHT],
        [(to_y(value), y.label(value)) for value in y_ticks],
        [" ".join(f"{to_x(first)},{to_y(second)}" for first, second in line) for line in series],
    )


def _ticks(maximum: float, axis: Axis) -> list[float]:
    """Return round tick values from 0 to `maximum` or just beyond it."""
    power = 10.0 ** math.floor(math.log10(maximum / _MAX_TICK_INTERVALS))
    step = next(power * times for times in (1, 2, 5, 10, 20) if power * times * _MAX_TICK_INTERVALS >= maximum)
    step = max(step, 1) if axis.whole else step
    return [step * index for index in range(math.ceil(round(maximum / step, 9)) + 1)]
