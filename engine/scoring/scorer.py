"""Runs the weighers and ranks the hosts. A weigher without a `normalise` method is normalized as in Nova."""

import math
import random
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

import numpy as np

from shardsched.engine.columns import Mask, Rows, Vector, read_only
from shardsched.engine.lru_cache import LruCache
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.engine.scoring.best_hosts_cache import BestHostsCache
from shardsched.engine.scoring.ranking import ranked, score_tiers
from shardsched.engine.scoring.score_cache import ScoreCache, WeigherScores, cache_key, totals_of
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import PluginFailed
from shardsched.model.requests.request import Request

_MAX_SCORE_CACHES = 24


class ScoreCaches:
    """The caches that an engine's scorers share until a host's attributes change."""

    def __init__(self) -> None:
        self.scores: LruCache[ScoreCache] = LruCache(_MAX_SCORE_CACHES)
        self.best_hosts: LruCache[BestHostsCache] = LruCache(_MAX_SCORE_CACHES)


class ScoreBreakdown:
    """The scores behind one ranking. Read it before the host table changes, as `parts` may use the table's arrays."""

    __slots__ = ("parts", "passed_count", "ranked_scores", "tied_count")

    def __init__(self) -> None:
        self.passed_count = self.tied_count = 0
        self.parts: Sequence[WeigherScores] = ()
        self.ranked_scores: dict[int, float] = {}

    def weigher_contributions(self, row: int) -> list[tuple[str, float, float, float]]:
        """Return each weigher's name, raw value, multiplier and contribution to the row's score."""
        contributions = []
        for name, multiplier, column, low, high, _, normalized in self.parts:
            factor = multiplier if isinstance(multiplier, float) else multiplier.item(row)
            raw = column.item(row)
            if normalized is None:
                share = factor * (raw - low) / (high - low) if high > low and raw > low else 0.0
            else:
                share = factor * normalized.item(row)
            # Adding 0.0 turns -0.0 into 0.0.
            contributions.append((name, raw, factor, share + 0.0))
        return contributions


class Scorer:
    """Ranks hosts with the weighers that apply and have a nonzero multiplier. Identical requests share a Scorer."""

    def __init__(
        self, hosts: HostTable, request: Request, weighers: list[Weigher], caches: ScoreCaches, timer: Stopwatch | None
    ) -> None:
        self._hosts, self._caches, self._stopwatch = hosts, caches, timer
        self._active: list[tuple[Weigher, float | Vector]] = []
        for weigher in weighers:
            try:
                multiplier = _multiplier(hosts, weigher) if weigher.applies_to_hosts(hosts, request) else 0.0
            except Exception as error:
                raise PluginFailed.from_error(weigher.name, error) from error
            if not isinstance(multiplier, float) or multiplier:
                self._active.append((weigher, multiplier))
        self._weights_key = tuple(
            (id(weigher), factor if isinstance(factor, float) else id(factor)) for weigher, factor in self._active
        )

    def ranking(
        self,
        request: Request,
        fits: Mask,
        rng: random.Random,
        breakdown: ScoreBreakdown,
        extra: Sequence[Weigher] = (),
        only: Mask | None = None,
    ) -> Iterator[int]:
        """Return the host table rows that the mask `fits` selects, best first.

        If the mask `only` is given, it selects the rows instead, but the scores are still normalized over `fits`.
        Each mask must select at least one row. The `extra` weighers are used for this ranking alone.
        """
        totals, cache = self.score(request, fits, breakdown, extra)
        wanted = fits if only is None else only
        by_score = cache.score_tiers(wanted) if cache else score_tiers(totals, wanted)
        best = next(by_score)
        breakdown.tied_count = len(best)
        return ranked(chain([best], by_score), totals, rng, breakdown.ranked_scores)

    def score(
        self, request: Request, fits: Mask, breakdown: ScoreBreakdown, extra: Sequence[Weigher] = ()
    ) -> tuple[Vector, BestHostsCache | None]:
        """Return every node's score, normalized over `fits`, and the BestHostsCache if one is valid for `fits`."""
        weighers = [*self._active, *((it, it.multiplier(self._hosts)) for it in extra)] if extra else self._active
        raws = [self._raw(weigher, request) for weigher, _ in weighers]
        # Key the cache by array id. A cache entry keeps its arrays alive, so their ids cannot be reused.
        key = (self._weights_key, *map(id, raws))
        if (cache := self._caches.best_hosts.peek(key)) and cache.covers(fits):
            breakdown.parts = cache.scores.parts
            return cache.scores.totals, cache
        passed = _PassingRows(fits)
        breakdown.parts = [_score_weigher(*pair, raw, passed) for pair, raw in zip(weighers, raws, strict=True)]
        return self._totals(key, breakdown.parts, fits), None

    def _totals(self, best_hosts_key: Hashable, parts: Sequence[WeigherScores], fits: Mask) -> Vector:
        key = cache_key(parts)
        cache = self._caches.scores.peek(key)
        if not (cache and cache.update()):
            # Cache the totals only if every raw array is a column of the host table. Columns are read-only, so test
            # the `writeable` flag first, which rules out most plugin arrays more cheaply than `owns_column`.
            may_be_columns = not any(part.normalized is not None or part.raw.flags.writeable for part in parts)
            if not (may_be_columns and all(self._hosts.owns_column(part.raw) for part in parts)):
                return totals_of(parts, len(fits))
            cache = ScoreCache(parts, len(fits), self._hosts.changed_rows)
            self._caches.scores.put(key, cache)

        best_hosts = self._caches.best_hosts.peek(best_hosts_key)
        if not (best_hosts and best_hosts.scores is cache and best_hosts.extend(fits)):
            self._caches.best_hosts.put(best_hosts_key, BestHostsCache(cache, fits, self._hosts.changed_rows))
        return cache.totals

    def _raw(self, weigher: Weigher, request: Request) -> Vector:
        try:
            if self._stopwatch and self._stopwatch.is_sampling:
                return np.asarray(self._stopwatch.time(weigher, weigher.weigh, self._hosts, request), np.float64)
            return np.asarray(weigher.weigh(self._hosts, request), np.float64)
        except Exception as error:
            raise PluginFailed.from_error(weigher.name, error) from error


class _PassingRows:
    def __init__(self, fits: Mask) -> None:
        self.fits = fits
        self._rows: Rows | None = None

    def extreme(self, raw: Vector, *, largest: bool) -> float:
        """Return the lowest or highest value of the nodes that fit."""
        # For speed, search all nodes first. If the node that is found also fits, no second search is needed.
        overall = raw.argmax() if largest else raw.argmin()
        if not math.isfinite(value := raw.item(overall)):
            raise ValueError(f"weigh() must give finite numbers, not {value}")
        if self.fits.item(overall):
            return value
        if self._rows is None:
            self._rows = self.fits.nonzero()[0]
        values = raw[self._rows]
        return values.item(values.argmax() if largest else values.argmin())


def _score_weigher(weigher: Weigher, multiplier: float | Vector, raw: Vector, passed: _PassingRows) -> WeigherScores:
    fits = passed.fits
    try:
        if raw.shape != fits.shape:
            raise TypeError(f"weigh() must give {len(fits)} numbers, not {raw.shape}")
        if normalise := getattr(weigher, "normalise", None):
            normalized = _validate_normalized(normalise(raw, read_only(fits)), fits)
            return WeigherScores(weigher.name, multiplier, raw, 0.0, 0.0, normalized=normalized)
        high = passed.extreme(raw, largest=True)
        low = passed.extreme(raw, largest=False) if weigher.minval is None else weigher.minval
    except Exception as error:
        raise PluginFailed.from_error(weigher.name, error) from error
    return WeigherScores(weigher.name, multiplier, raw, low, high, weigher.minval is not None)


def _validate_normalized(normalized: Vector, fits: Mask) -> Vector:
    if np.shape(normalized) != fits.shape:
        raise TypeError(f"normalise() must give {len(fits)} numbers, not {np.shape(normalized)}")
    scores = np.where(fits, normalized, 0.0)
    if not np.isfinite(scores).all():
        raise ValueError("normalise() must give finite numbers for the hosts that passed")
    return scores


def _multiplier(hosts: HostTable, weigher: Weigher) -> float | Vector:
    """Return a weigher's cached multiplier. The cache keeps the weigher alive, so that its id is not reused."""
    return hosts.cached(id(weigher), lambda: (weigher, _scalar_if_uniform(weigher.multiplier(hosts), len(hosts))))[1]


def _scalar_if_uniform(multiplier: float | Vector, length: int) -> float | Vector:
    column = np.broadcast_to(np.asarray(multiplier, np.float64), length)
    if not length:
        return 0.0
    low, high = float(column.min()), float(column.max())
    if not math.isfinite(high - low):
        raise ValueError("the multiplier must be finite")
    return low if low == high else column
