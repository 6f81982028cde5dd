"""Caches the normalization range and the best-scoring nodes from one decision to the next.

A decision can skip the scan of every score if two conditions hold. All of its feasible nodes must be in the cache,
and they must still include a node with the minimum and a node with the maximum of each weigher. It then looks for its
host and alternates among the best nodes, and scans the others only if too few of those are feasible.
The result equals the result of a full scan, except within rounding error of a tie.
"""

import math
from collections.abc import Iterator

import numpy as np

from shardsched.engine.columns import ChangedRows, Mask, Rows
from shardsched.engine.scoring.ranking import lowest_tied_score, score_tiers
from shardsched.engine.scoring.score_cache import ScoreCache

# Each decision usually uses up one of the best nodes, so they last for about this many decisions.
_BEST_COUNT = 128


class BestHostsCache:
    """Tracks the nodes whose raw values lie within the normalization range of `scores`, and the best of those nodes."""

    def __init__(self, scores: ScoreCache, fits: Mask, changed_rows: ChangedRows) -> None:
        self.scores, self._changed_rows, self._position = scores, changed_rows, changed_rows.position
        self._in_range = fits.copy()
        self._extremes = [(part.raw, part.high) for part in scores.parts]
        self._extremes += [(part.raw, part.low) for part in scores.parts if not part.has_minval]
        self._rows_of_extremes = [0] * len(self._extremes)
        # These rows include every node in range whose score is at least the threshold. None means not yet known.
        self._best: Rows | None = None
        self._threshold = 0.0

    def extend(self, fits: Mask) -> bool:
        """Add nodes that were found to have the same range. Return False if the cache is no longer valid."""
        if is_valid := self._update():
            self._in_range |= fits
            self._best = None
        return is_valid

    def covers(self, fits: Mask) -> bool:
        """Return whether these nodes are known to have the cached range. The slowest check, `_update`, comes last."""
        return not np.count_nonzero(fits > self._in_range) and self._has_extremes(fits) and self._update()

    def score_tiers(self, fits: Mask) -> Iterator[Rows]:
        """Yield the rows in `fits`, grouped by equal score, best first. The cache must cover those rows."""
        totals = self.scores.totals
        if self._best is None:
            self._best = self._find_best()
        best, threshold = self._best, self._threshold
        rows = best[fits.take(best)]
        scores, yielded_down_to = totals.take(rows), math.inf
        while len(rows) and (lowest := lowest_tied_score(scores.item(scores.argmax()))) >= threshold:
            tied = (scores >= lowest).nonzero()[0]
            yield rows.take(tied)
            scores[tied], yielded_down_to = -math.inf, lowest
        # The best nodes are found again if most are used up, but not if this request's filters merely reject them.
        if np.count_nonzero(totals.take(best) >= threshold) < _BEST_COUNT // 4:
            self._best = None
        yield from score_tiers(totals, fits & (totals < yielded_down_to))

    def _find_best(self) -> Rows:
        rows = self._in_range.nonzero()[0]
        scores, position = self.scores.totals.take(rows), max(0, len(rows) - _BEST_COUNT)
        self._threshold = lowest_tied_score(np.partition(scores, position).item(position))
        return rows[scores >= self._threshold]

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
            if self._best is not None and self.scores.totals.item(row) >= self._threshold:
                index = int(self._best.searchsorted(row))
                if index == len(self._best) or self._best.item(index) != row:
                    self._best = None
        self._position = self._changed_rows.position
        return True
