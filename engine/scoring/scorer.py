"""Running the weighers for one shape of request. One with no `normalise` of its own gets Nova's."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from shardsched.engine.framework.plugins import Weigher
from shardsched.engine.framework.stopwatch import Stopwatch
from shardsched.engine.scoring.best_hosts_cache import BestHostsCache
from shardsched.engine.scoring.ranking import ranked, tiers
from shardsched.engine.scoring.score_cache import ScoreCache, WeigherScores, likeness, totals_of
from shardsched.engine.table.columns import Key, LruCache, Mask, Rows, Vector, read_only
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import PluginFailed
from shardsched.model.request import Request

_STANDINGS_KEPT = 24


class ScorerCaches:
    """What an engine's scorers share until the facts change: standings by scale, and leads by their columns."""

    def __init__(self) -> None:
        self.standings: LruCache[ScoreCache] = LruCache(_STANDINGS_KEPT)
        self.leads: LruCache[BestHostsCache] = LruCache(_STANDINGS_KEPT)


class ScoreBreakdown:
    """What went into one ranking. `raw` columns may be the table's own, so read it before the table changes."""

    __slots__ = ("drawn", "parts", "passed", "tied")

    def __init__(self) -> None:
        self.passed = self.tied = 0
        self.parts: Sequence[WeigherScores] = ()
        self.drawn: dict[int, float] = {}

    def shares(self, row: int) -> list[tuple[str, float, float, float]]:
        """The fields of a Share for each weigher."""
        found = []
        for name, multiplier, column, low, high, _, normalised in self.parts:
            factor, raw = multiplier if isinstance(multiplier, float) else multiplier.item(row), column.item(row)
            if normalised is None:
                share = factor * (raw - low) / (high - low) if high > low < raw else 0.0
            else:
                share = factor * normalised.item(row)
            # Adding 0.0 turns -0.0 into 0.0.
            found.append((name, raw, factor, share + 0.0))
        return found


class Scorer:
    """The weighers that can change the order for a shape, each with its multiplier."""

    def __init__(
        self,
        hosts: HostTable,
        request: Request,
        weighers: Sequence[Weigher],
        kept: ScorerCaches,
        watch: Stopwatch | None = None,
    ) -> None:
        self._hosts, self._kept, self._watch = hosts, kept, watch
        self._active: list[tuple[Weigher, float | Vector]] = []
        for weigher in weighers:
            try:
                applies = weigher.applies_in(hosts, request)
                multiplier = _multiplier(hosts, weigher) if applies else 0.0
            except Exception as error:
                raise PluginFailed.blaming(weigher.name, error) from error
            if not isinstance(multiplier, float) or multiplier:
                self._active.append((weigher, multiplier))
        self._weighting = tuple((id(it), by if isinstance(by, float) else id(by)) for it, by in self._active)

    def ranking(
        self, request: Request, fits: Mask, dice: random.Random, workings: ScoreBreakdown, extra: Sequence[Weigher] = ()
    ) -> Iterator[int]:
        """The rows that fit, best first. There must be one."""
        weighers = [*self._active, *((each, 1.0) for each in extra)] if extra else self._active
        raws = [self._raw(weigher, request) for weigher, _ in weighers]
        # A lead keeps its parts alive, so no other array can come to have one of these ids.
        key, best = (self._weighting, *map(id, raws)), None
        if (lead := self._kept.leads.peek(key)) and lead.is_scale_of(fits):
            workings.parts, totals, best = lead.standings.parts, lead.standings.totals, lead.best(fits)
        else:
            passed = _Passed(fits)
            workings.parts = [_part(*weigher, raw, passed) for weigher, raw in zip(weighers, raws, strict=True)]
            totals = self._totals(key, workings.parts, fits)
        by_score = tiers(totals, fits, best)
        best = next(by_score)
        workings.tied = len(best)
        return ranked(chain([best], by_score), totals, dice, workings.drawn)

    def _totals(self, key: Key, parts: Sequence[WeigherScores], fits: Mask) -> Vector:
        standings = self._kept.standings.peek(scale := likeness(parts))
        if not (standings and standings.catch_up()):
            # A plugin's own array is writeable, which is the quicker test.
            may_be_owned = not any(part.normalised is not None or part.raw.flags.writeable for part in parts)
            if not (may_be_owned and all(self._hosts.owns(part.raw) for part in parts)):
                return totals_of(parts, len(fits))
            self._kept.standings.put(scale, standings := ScoreCache(parts, len(fits), self._hosts.journal))
        lead = self._kept.leads.peek(key)
        if not (lead and lead.standings is standings and lead.admit(fits)):
            self._kept.leads.put(key, BestHostsCache(standings, fits, self._hosts.journal))
        return standings.totals

    def _raw(self, weigher: Weigher, request: Request) -> Vector:
        try:
            if self._watch and self._watch.running:
                return np.asarray(self._watch.time(weigher, weigher.weigh, self._hosts, request), np.float64)
            return np.asarray(weigher.weigh(self._hosts, request), np.float64)
        except Exception as error:
            raise PluginFailed.blaming(weigher.name, error) from error


class _Passed:
    def __init__(self, fits: Mask) -> None:
        self.fits = fits
        self._rows: Rows | None = None

    def extreme(self, raw: Vector, *, largest: bool) -> float:
        """Among the nodes that fit. Usually it is the overall one."""
        overall = raw.argmax() if largest else raw.argmin()
        if not math.isfinite(value := raw.item(overall)):
            raise ValueError(f"weigh() must give finite numbers, not {value}")
        if self.fits.item(overall):
            return value
        if self._rows is None:
            self._rows = self.fits.nonzero()[0]
        some = raw[self._rows]
        return some.item(some.argmax() if largest else some.argmin())


def _part(weigher: Weigher, multiplier: float | Vector, raw: Vector, passed: _Passed) -> WeigherScores:
    fits = passed.fits
    try:
        if raw.shape != fits.shape:
            raise TypeError(f"weigh() must give {len(fits)} numbers, not {raw.shape}")
        if normalise := getattr(weigher, "normalise", None):
            return WeigherScores(
                weigher.name, multiplier, raw, 0.0, 0.0, normalised=_checked(normalise(raw, read_only(fits)), fits)
            )
        high = passed.extreme(raw, largest=True)
        low = passed.extreme(raw, largest=False) if weigher.floor is None else weigher.floor
    except Exception as error:
        raise PluginFailed.blaming(weigher.name, error) from error
    return WeigherScores(weigher.name, multiplier, raw, low, high, weigher.floor is not None)


def _checked(normalised: Vector, fits: Mask) -> Vector:
    if np.shape(normalised) != fits.shape:
        raise TypeError(f"normalise() must give {len(fits)} numbers, not {np.shape(normalised)}")
    scores = np.where(fits, normalised, 0.0)
    if not np.isfinite(scores).all():
        raise ValueError("normalise() must give finite numbers for the hosts that passed")
    return scores


def _multiplier(hosts: HostTable, weigher: Weigher) -> float | Vector:
    """A plugin need not be hashable. It is kept with the value, so that its id is not reused."""
    kept = hosts.from_facts(id(weigher), lambda: (weigher, _simplest(weigher.multiplier(hosts), len(hosts))))
    return kept[1]


def _simplest(multiplier: float | Vector, length: int) -> float | Vector:
    """One number, where every node has the same."""
    column = np.broadcast_to(np.asarray(multiplier, np.float64), length)
    if not length:
        return 0.0
    low, high = float(column.min()), float(column.max())
    if not math.isfinite(high - low):
        raise ValueError("the multiplier must be finite")
    return low if low == high else column
