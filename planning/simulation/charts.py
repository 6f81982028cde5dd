"""Line charts, laid out in the coordinates of an SVG that the report's template draws."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

WIDTH: Final = 420
HEIGHT: Final = 210
LEFT, RIGHT, TOP, BOTTOM = 58, 404, 10, 174
_MOST_STEPS: Final = 5

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    """It starts at 0. `label` writes a tick's value, and a `whole` axis has no ticks between whole numbers."""

    label: Callable[[float], str]
    title: str = ""
    whole: bool = False


class Chart(NamedTuple):
    """Each tick is a position and its text. `lines` has the `points` attribute of each configuration's polyline."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[str]


def chart(title: str, series: Sequence[Points], x: Axis, y: Axis) -> Chart:
    widest, highest = (max((point[side] for line in series for point in line), default=0) or 1 for side in (0, 1))
    y_ticks = _ticks(highest, y)

    def across(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / widest, 1)

    def up(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / y_ticks[-1], 1)

    return Chart(
        title,
        x.title,
        [(across(value), x.label(value)) for value in _ticks(widest, x) if across(value) <= RIGHT],
        [(up(value), y.label(value)) for value in y_ticks],
        [" ".join(f"{across(first)},{up(second)}" for first, second in line) for line in series],
    )


def _ticks(most: float, axis: Axis) -> list[float]:
    """Round values from 0 to `most` or just beyond."""
    power = 10.0 ** math.floor(math.log10(most / _MOST_STEPS))
    step = next(power * times for times in (1, 2, 5, 10, 20) if power * times * _MOST_STEPS >= most)
    step = max(step, 1) if axis.whole else step
    return [step * index for index in range(math.ceil(round(most / step, 9)) + 1)]
