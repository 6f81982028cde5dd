"""Which nodes are known to lie within a scale, and the best of them.

The extremes and the best among some nodes are also those of any subset that has them. So a decision whose nodes are
such a subset need not look at every score. It gets what that would, but for scores within rounding error of a tie.
"""

import numpy as np

from shardsched.engine.scoring.ranking import best_rows, least_tying, masked
from shardsched.engine.scoring.score_cache import ScoreCache
from shardsched.engine.table.columns import ChangedRows, Mask, Rows

_UNKNOWN: Rows = np.zeros(0, np.intp)


class BestHostsCache:
    """The `standings` must be up to date, and on the scale of the nodes that `fits`."""

    def __init__(self, standings: ScoreCache, fits: Mask, journal: ChangedRows) -> None:
        self.standings, self._journal, self._mark = standings, journal, journal.mark
        self._within = fits.copy()
        self._extremes = [(part.raw, part.high) for part in standings.parts]
        self._extremes += [(part.raw, part.low) for part in standings.parts if not part.has_floor]
        # For each extreme, the row in which it was last found.
        self._witnesses = [0] * len(self._extremes)
        self._best, self._top, self._least = _UNKNOWN, 0.0, 0.0

    def admit(self, fits: Mask) -> bool:
        """Take in more nodes that were found to have the same scale, unless it no longer holds."""
        if is_current := self._catch_up():
            self._within |= fits
            self._best = _UNKNOWN
        return is_current

    def is_scale_of(self, fits: Mask) -> bool:
        """False may also mean that it cannot tell."""
        # Catching up costs the most, so it comes last.
        return not np.count_nonzero(fits > self._within) and self._has_extremes(fits) and self._catch_up()

    def best(self, fits: Mask) -> Rows | None:
        """The best of the nodes that fit, if it can tell. It must be their scale."""
        if not len(self._best):
            scores = masked(self.standings.totals, self._within)
            self._best = best_rows(scores)
            self._top = scores.item(self._best.item(0))
            self._least = least_tying(self._top)
        fitting = fits.take(self._best)
        if (count := np.count_nonzero(fitting)) == len(fitting):
            return self._best
        return self._best[fitting] if count else None

    def _has_extremes(self, fits: Mask) -> bool:
        for index, (column, value) in enumerate(self._extremes):
            row = self._witnesses[index]
            if not (fits.item(row) and column.item(row) == value):
                having = (column == value) & fits
                row = self._witnesses[index] = int(having.argmax())
                if not having.item(row):
                    return False
        return True

    def _catch_up(self) -> bool:
        if (touched := self._journal.few_since(self._mark)) is None or not self.standings.catch_up():
            return False
        for row in touched:
            if self._within.item(row):
                if not self.standings.is_within_scale(row):
                    return False
                self._rerank(row)
        self._mark = self._journal.mark
        return True

    def _rerank(self, row: int) -> None:
        if len(best := self._best):
            index, total = int(best.searchsorted(row)), self.standings.totals.item(row)
            was_best = index < len(best) and best.item(index) == row
            if total < self._least:
                if was_best:
                    self._best = np.concatenate((best[:index], best[index + 1 :]))
            elif total > self._top or not was_best:
                self._best = _UNKNOWN
