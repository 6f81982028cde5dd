"""Lays out line charts in the SVG coordinates that the report's template uses."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

WIDTH: Final = 420
HEIGHT: Final = 210
# The edges of the plot area. The rest of the chart holds the axes' labels.
LEFT, RIGHT, TOP, BOTTOM = 58, 404, 10, 174
_MAX_TICK_INTERVALS: Final = 5
_SMALLEST_RANGE: Final = 1e-9

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    """An axis that starts at 0."""

    format_tick: Callable[[float], str]
    title: str = ""
    integer_ticks: bool = False  # If true, ticks are only at whole numbers.


class Chart(NamedTuple):
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]  # The position and text of each tick.
    y_ticks: list[tuple[float, str]]
    lines: list[str]  # The SVG `points` attribute of each configuration's line.


def chart(title: str, series: Sequence[Points], x: Axis, y: Axis) -> Chart:
    # If an axis has no values, or they are all too small to divide into ticks, the axis runs from 0 to 1.
    max_x = max((point[0] for line in series for point in line if point[0] >= _SMALLEST_RANGE), default=1)
    max_y = max((point[1] for line in series for point in line if point[1] >= _SMALLEST_RANGE), default=1)
    y_ticks = _ticks(max_y, y)

    def to_x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / max_x, 1)

    def to_y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / y_ticks[-1], 1)

    return Chart(
        title,
        x.title,
        [(to_x(value), x.format_tick(value)) for value in _ticks(max_x, x) if to_x(value) <= RIGHT],
        [(to_y(value), y.format_tick(value)) for value in y_ticks],
        [" ".join(f"{to_x(x_value)},{to_y(y_value)}" for x_value, y_value in line) for line in series],
    )


def _ticks(maximum: float, axis: Axis) -> list[float]:
    """Return round tick values from 0 to `maximum` or just beyond it."""
    power = 10.0 ** math.floor(math.log10(maximum / _MAX_TICK_INTERVALS))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _MAX_TICK_INTERVALS >= maximum)
    step = max(step, 1) if axis.integer_ticks else step
    return [step * index for index in range(math.ceil(round(maximum / step, 9)) + 1)]
