"""Caches every node's total score from one decision to the next.

A decision changes one node's row in the host table. It rarely changes the range that normalizes the scores. The next
decision therefore rescores only the changed rows, and gets exactly the result of scoring all rows. That makes bulk
scheduling about a tenth faster (see "Optimizations" in docs/performance.md).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import ChangedRows, Vector


class WeigherScores(NamedTuple):
    """One weigher's part of the nodes' total scores."""

    name: str
    multiplier: float | Vector
    raw: Vector  # The weigher's value for each node.
    low: float  # The raw value that normalizes to 0.
    high: float  # The raw value that normalizes to 1.
    has_minval: bool = False  # True if `low` is the weigher's fixed `minval`.
    normalized: Vector | None = None  # The result of the weigher's `normalise` method, if the weigher has that method.


def cache_key(parts: Sequence[WeigherScores]) -> object:
    """Return a key for the parts' total scores. Lists of parts with equal keys give the same scores.

    The key contains the arrays' `id()`, so it is valid only until the arrays are freed.
    """
    return tuple(
        [
            (name, multiplier if isinstance(multiplier, float) else id(multiplier), id(raw), low, high, has_minval)
            for name, multiplier, raw, low, high, has_minval, _ in parts
        ]
    )


def totals_of(parts: Sequence[WeigherScores], row_count: int) -> Vector:
    totals = np.zeros(row_count)
    for _, multiplier, raw, low, high, _, normalized in parts:
        if high > low:
            scores = np.maximum(raw, low)
            if low:
                scores -= low
            scores *= multiplier / (high - low)
            totals += scores
        elif normalized is not None:
            totals += multiplier * normalized
    return totals


class ScoreCache:
    """The nodes' total scores, which are valid while each weigher's `low` and `high` stay the same.

    Each part's `raw` must be a column of the host table, because `changed_rows` tracks changes only in that table.
    """

    def __init__(self, parts: Sequence[WeigherScores], row_count: int, changed_rows: ChangedRows) -> None:
        self.parts, self._changed_rows, self._position = parts, changed_rows, changed_rows.position
        self.totals = totals_of(parts, row_count)

    def update(self) -> bool:
        """Rescore the changed rows. Return False if so many have changed that scoring all rows is faster."""
        if (changed := self._changed_rows.since(self._position)) is None:
            return False
        for row in changed:
            total = 0.0
            for _, multiplier, raw, low, high, _, _ in self.parts:
                if high > low and (value := raw.item(row)) > low:
                    factor = multiplier if isinstance(multiplier, float) else multiplier.item(row)
                    total += (value - low) * (factor / (high - low))
            self.totals[row] = total
        self._position = self._changed_rows.position
        return True
