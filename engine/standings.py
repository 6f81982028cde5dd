"""Every node's score under one scale, kept from one decision to the next, whatever their shapes.

A decision changes one row, and seldom the extremes that scores are scaled by. So the next one rescores the rows that
have changed, and gets to the last bit what scoring all of them would.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import Journal, Vector

# Beyond this, NumPy is quicker over all rows than Python over these.
_MOST_ROWS = 16


class Part(NamedTuple):
    """A weigher's raw values, and the two that normalise to 0 and 1, unless it has `normalised` them itself."""

    name: str
    multiplier: float | Vector
    raw: Vector
    low: float
    high: float
    normalised: Vector | None = None


def likeness(parts: Sequence[Part]) -> object:
    """Equal for parts that give the same scores, for as long as their arrays are kept alive."""
    return tuple(
        [
            (name, multiplier if isinstance(multiplier, float) else id(multiplier), id(raw), low, high)
            for name, multiplier, raw, low, high, _ in parts
        ]
    )


class Standings:
    """To be caught up, the parts' raw values must be columns that change only in the rows that the journal notes."""

    def __init__(self, parts: Sequence[Part], rows: int, journal: Journal) -> None:
        self._parts, self._journal, self._mark = parts, journal, journal.mark
        self.total = np.zeros(rows)
        for _, multiplier, raw, low, high, normalised in parts:
            if high > low:
                part = np.maximum(raw, low)
                if low:
                    part -= low
                part *= multiplier / (high - low)
                self.total += part
            elif normalised is not None:
                self.total += multiplier * normalised

    def catch_up(self) -> bool:
        """Bring `total` up to date, unless that would be no quicker than starting anew."""
        if (touched := self._journal.since(self._mark)) is None or len(touched) > _MOST_ROWS:
            return False
        for row in touched:
            total = 0.0
            for _, multiplier, raw, low, high, _ in self._parts:
                if high > low < (value := raw.item(row)):
                    factor = multiplier if isinstance(multiplier, float) else multiplier.item(row)
                    total += (value - low) * (factor / (high - low))
            self.total[row] = total
        self._mark = self._journal.mark
        return True
