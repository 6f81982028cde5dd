"""Caches the normalization range and the best-scoring nodes from one decision to the next.

A decision can skip the scan of every score if two conditions hold. All of its feasible nodes must be in the cache,
and they must still include a node with the minimum, a node with the maximum and a best node.
The result equals the result of a full scan, except within rounding error of a tie.
The saving matters most when filters exclude the highest-scoring hosts (see "Optimizations" in docs/performance.md).
"""

import numpy as np

from shardsched.engine.columns import ChangedRows, Mask, Rows
from shardsched.engine.scoring.ranking import best_rows, lowest_tied_score, masked_scores
from shardsched.engine.scoring.score_cache import ScoreCache

_UNKNOWN: Rows = np.zeros(0, np.intp)


class BestHostsCache:
    """Tracks the nodes whose raw values lie within the normalization range of `scores`, and the best of those nodes."""

    def __init__(self, scores: ScoreCache, fits: Mask, changed_rows: ChangedRows) -> None:
        self.scores, self._changed_rows, self._position = scores, changed_rows, changed_rows.position
        self._in_range = fits.copy()
        self._extremes = [(part.raw, part.high) for part in scores.parts]
        self._extremes += [(part.raw, part.low) for part in scores.parts if not part.has_minval]
        self._rows_of_extremes = [0] * len(self._extremes)
        self._best, self._best_score = _UNKNOWN, 0.0

    def extend(self, fits: Mask) -> bool:
        """Add nodes that were found to have the same range. Return False if the cache is no longer valid."""
        if is_valid := self._update():
            self._in_range |= fits
            self._best = _UNKNOWN
        return is_valid

    def covers(self, fits: Mask) -> bool:
        """Return whether these nodes are known to have the cached range. The slowest check, `_update`, comes last."""
        return not np.count_nonzero(fits > self._in_range) and self._has_extremes(fits) and self._update()

    def best(self, fits: Mask) -> Rows | None:
        """Return the best nodes in `fits`, or None if that needs a full scan. `covers(fits)` must be true."""
        if not len(self._best):
            scores = masked_scores(self.scores.totals, self._in_range)
            self._best = best_rows(scores)
            self._best_score = scores.item(self._best.item(0))
        fitting = fits.take(self._best)
        if (count := np.count_nonzero(fitting)) == len(fitting):
            return self._best
        return self._best[fitting] if count else None

    def _has_extremes(self, fits: Mask) -> bool:
        for index, (column, value) in enumerate(self._extremes):
            row = self._rows_of_extremes[index]
            if not (fits.item(row) and column.item(row) == value):
                matching = (column == value) & fits
                row = self._rows_of_extremes[index] = int(matching.argmax())
                if not matching.item(row):
                    return False
        return True

    def _update(self) -> bool:
        if (changed := self._changed_rows.since(self._position)) is None or not self.scores.update():
            return False
        for row in filter(self._in_range.item, changed):
            for _, _, raw, low, high, has_minval, _ in self.scores.parts:
                if not ((value := raw.item(row)) <= high and (has_minval or low <= value)):
                    return False
            if len(self._best):
                self._update_best(row)
        self._position = self._changed_rows.position
        return True

    def _update_best(self, row: int) -> None:
        index, total = int(self._best.searchsorted(row)), self.scores.totals.item(row)
        was_best = index < len(self._best) and self._best.item(index) == row
        if total < lowest_tied_score(self._best_score):
            if was_best:
                self._best = np.concatenate((self._best[:index], self._best[index + 1 :]))
        elif total > self._best_score or not was_best:
            self._best = _UNKNOWN
