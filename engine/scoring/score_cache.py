"""Every node's score under one scale, kept from one decision to the next, whatever their shapes.

A decision changes one row, and seldom the extremes that scores are scaled by. So the next one rescores the rows that
have changed, and gets to the last bit what scoring all of them would.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.table.columns import ChangedRows, Vector


class WeigherScores(NamedTuple):
    """A weigher's raw values, and the two that normalise to 0 and 1, unless it has `normalised` them itself.

    `low` is the weigher's floor if it `has_floor`, and else the least among the nodes that fit.
    """

    name: str
    multiplier: float | Vector
    raw: Vector
    low: float
    high: float
    has_floor: bool = False
    normalised: Vector | None = None


def likeness(parts: Sequence[WeigherScores]) -> object:
    """Equal for parts that give the same scores, for as long as their arrays are kept alive."""
    return tuple(
        [
            (name, multiplier if isinstance(multiplier, float) else id(multiplier), id(raw), low, high, has_floor)
            for name, multiplier, raw, low, high, has_floor, _ in parts
        ]
    )


def totals_of(parts: Sequence[WeigherScores], rows: int) -> Vector:
    totals = np.zeros(rows)
    for _, multiplier, raw, low, high, _, normalised in parts:
        if high > low:
            part = np.maximum(raw, low)
            if low:
                part -= low
            part *= multiplier / (high - low)
            totals += part
        elif normalised is not None:
            totals += multiplier * normalised
    return totals


class ScoreCache:
    """The parts' raw values must be columns that change only in the rows that the journal notes."""

    def __init__(self, parts: Sequence[WeigherScores], rows: int, journal: ChangedRows) -> None:
        self.parts, self._journal, self._mark = parts, journal, journal.mark
        self.totals = totals_of(parts, rows)

    def catch_up(self) -> bool:
        """Bring them up to date, unless that would be no quicker than starting anew."""
        if (touched := self._journal.few_since(self._mark)) is None:
            return False
        for row in touched:
            total = 0.0
            for _, multiplier, raw, low, high, _, _ in self.parts:
                if high > low < (value := raw.item(row)):
                    factor = multiplier if isinstance(multiplier, float) else multiplier.item(row)
                    total += (value - low) * (factor / (high - low))
            self.totals[row] = total
        self._mark = self._journal.mark
        return True

    def is_within_scale(self, row: int) -> bool:
        for _, _, raw, low, high, has_floor, _ in self.parts:
            if not ((value := raw.item(row)) <= high and (has_floor or low <= value)):
                return False
        return True
