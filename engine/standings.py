"""One shape's scores, kept from one decision to the next.

A decision changes one row, and seldom the extremes that scores are scaled by. So the next one rescores the rows that
have changed, and gets to the last bit what scoring all of them would.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import Journal, Mask, Vector

# Beyond this, NumPy is quicker over all rows than Python over these.
_MOST_ROWS = 24


class Scale(NamedTuple):
    """A weigher's raw values, and the two that normalise to 0 and 1, unless it has `normalised` them itself.

    `top` and `bottom` are rows that fit and have those two values. A weigher with a floor has no `bottom`.
    """

    raw: Vector
    low: float
    high: float
    normalised: Vector | None = None
    top: int = 0
    bottom: int | None = None


# A weigher's name, its multiplier and its scale.
Part = tuple[str, float | Vector, Scale]


def total_of(parts: Sequence[Part], fits: Mask) -> Vector:
    """Each node's score, and minus infinity where it does not fit."""
    total = np.where(fits, 0.0, -np.inf)
    for _, multiplier, (raw, low, high, normalised, _, _) in parts:
        if high > low:
            part = np.maximum(raw, low)
            if low:
                part -= low
            part *= multiplier / (high - low)
            total += part
        elif normalised is not None:
            total += multiplier * normalised
    return total


class Standings:
    """The parts' raw values must be columns that change only in the rows that the journal notes."""

    def __init__(self, parts: Sequence[Part], fits: Mask, journal: Journal) -> None:
        self.parts, self.total = parts, total_of(parts, fits)
        self._fits, self._journal, self._mark = fits, journal, journal.mark

    def catch_up(self, raws: Sequence[Vector], fits: Mask) -> bool:
        """Bring `total` up to date. False if that would be no quicker than starting anew, and then it is spoilt."""
        if (touched := self._journal.since(self._mark)) is None:
            return False
        flipped = (fits != self._fits).nonzero()[0]
        if len(touched) + len(flipped) > _MOST_ROWS:
            return False
        totals = {row: 0.0 if fits.item(row) else -math.inf for row in (*touched, *flipped.tolist())}
        for now, (_, multiplier, (raw, low, high, _, top, bottom)) in zip(raws, self.parts, strict=True):
            if now is not raw or top in totals or bottom in totals:
                return False
            for row, total in totals.items():
                value = raw.item(row)
                if total == -math.inf:
                    continue
                if not value <= high or (value < low and bottom is not None):
                    return False
                if high > low < value:
                    factor = multiplier if isinstance(multiplier, float) else multiplier.item(row)
                    totals[row] = total + (value - low) * (factor / (high - low))
        for row, total in totals.items():
            self.total[row] = total
        self._fits, self._mark = fits, self._journal.mark
        return True
