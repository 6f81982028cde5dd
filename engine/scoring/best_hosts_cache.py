"""Caches the normalization range and the best-scoring nodes from one decision to the next.

A weigher's values are normalized to a range: their minimum and maximum among the nodes that fit. A decision can reuse
the cached scores if its range equals the cached range. The two ranges are equal if both of these conditions hold:

- Every node that fits is known to lie within the cached range.
- For each weigher, the nodes that fit still include one with the minimum and one with the maximum.

The decision then takes its host and alternates from a sorted list of the best nodes. It scans the other nodes only if
too few of the listed nodes fit. The result equals the result of a full scan, except within rounding error of a tie.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np

from shardsched.engine.columns import ChangedRows, Mask
from shardsched.engine.scoring.ranking import Tier, lowest_tied_score, score_tiers
from shardsched.engine.scoring.score_cache import ScoreCache

# The length of the list of best nodes. A node usually leaves the list when it gets an instance, so one list lasts for
# about this many decisions.
_BEST_COUNT = 128
# The list is rebuilt when fewer nodes than this are left in it.
_MIN_BEST_COUNT = 32


class BestHostsCache:
    """Tracks the nodes whose raw values lie within the normalization range of `scores`, and the best of those nodes."""

    def __init__(self, scores: ScoreCache, fits: Mask, changed_rows: ChangedRows) -> None:
        self.scores, self._changed_rows, self._changes_applied = scores, changed_rows, changed_rows.position
        self._in_range = fits.copy()
        # An extreme is one end of a weigher's range, stored as the weigher's column and the value at that end.
        # `scores` has one part for each weigher. If a weigher has a fixed `minval`, that is the low end of its range
        # whichever nodes fit, so that end is not tracked.
        self._extremes = [(part.raw, part.high) for part in scores.parts]
        self._extremes += [(part.raw, part.low) for part in scores.parts if not part.has_minval]
        self._rows_of_extremes = [0] * len(self._extremes)  # For each extreme, the row in which it was last found.
        self._clear_best()

    def extend(self, fits: Mask) -> bool:
        """Record that these nodes lie within the range. Return False if the cache is out of date.

        The caller must have scanned the nodes, and found that their range equals the cached range.
        """
        if is_valid := self._update():
            self._in_range |= fits
            self._clear_best()
        return is_valid

    def covers(self, fits: Mask) -> bool:
        """Return whether these nodes' range is known to equal the cached range. The slowest check comes last."""
        has_unknown_node = np.count_nonzero(fits > self._in_range)  # On masks, `a > b` is "a and not b".
        return not has_unknown_node and self._has_extremes(fits) and self._update()

    def score_tiers(self, fits: Mask) -> Iterator[Tier]:
        """Yield the rows in `fits`, grouped by equal score, best first. The cache must cover those rows."""
        if len(self._best) < _MIN_BEST_COUNT and self._changes_applied >= self._next_rebuild_at:
            self._rebuild_best()
        tier: list[int] = []
        lowest_in_tier = lowest_yielded = math.inf
        for score, row in self._best[::-1]:
            if fits.item(row):
                if score < lowest_in_tier:
                    if tier:
                        yield sorted(tier)
                        lowest_yielded = lowest_in_tier
                    tier, lowest_in_tier = [], lowest_tied_score(score)
                tier.append(row)
        # The list's last tier may tie with nodes outside the list, so it is left to the scan.
        totals = self.scores.totals
        yield from score_tiers(totals, fits & (totals < lowest_yielded))

    def _clear_best(self) -> None:
        # `_best` has the score and row of every node in range whose score is above the threshold, in ascending order.
        self._best: list[tuple[float, int]] = []
        self._listed_scores: dict[int, float] = {}  # The same nodes' scores, by row.
        self._threshold, self._next_rebuild_at = math.inf, self._changes_applied

    def _rebuild_best(self) -> None:
        rows = self._in_range.nonzero()[0]
        scores, index = self.scores.totals.take(rows), max(0, len(rows) - _BEST_COUNT)
        self._threshold = np.partition(scores, index).item(index)
        is_best = scores > self._threshold
        self._listed_scores = dict(zip(rows[is_best].tolist(), scores[is_best].tolist(), strict=True))
        self._best = sorted((score, row) for row, score in self._listed_scores.items())
        # If many nodes tie at the threshold, even the new list is short, and every decision would rebuild it. So the
        # next rebuild must wait until there have been `_MIN_BEST_COUNT` more row changes.
        self._next_rebuild_at = self._changes_applied + _MIN_BEST_COUNT

    def _has_extremes(self, fits: Mask) -> bool:
        """Return whether each extreme is still the value of some node in `fits`."""
        for index, (column, value) in enumerate(self._extremes):
            row = self._rows_of_extremes[index]
            if not (fits.item(row) and column.item(row) == value):
                matching = (column == value) & fits
                row = self._rows_of_extremes[index] = int(matching.argmax())
                if not matching.item(row):
                    return False
        return True

    def _update(self) -> bool:
        """Update the cache for the changed rows. Return False if a row has left the range, or if too many changed."""
        if (changed := self._changed_rows.since(self._changes_applied)) is None or not self.scores.update():
            return False
        for row in filter(self._in_range.item, changed):
            for _, _, raw, low, high, has_minval, _ in self.scores.parts:
                if not ((value := raw.item(row)) <= high and (has_minval or low <= value)):
                    return False
            if (old_score := self._listed_scores.pop(row, None)) is not None:
                del self._best[bisect_left(self._best, (old_score, row))]
            if (score := self.scores.totals.item(row)) > self._threshold:
                self._listed_scores[row] = score
                insort(self._best, (score, row))
        self._changes_applied = self._changed_rows.position
        return True
