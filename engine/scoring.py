"""Running the weighers for one shape of request. One with no `normalise` of its own gets Nova's."""

import math
from collections.abc import Sequence

import numpy as np

from shardsched.api.decision import Share
from shardsched.api.errors import PluginFailed
from shardsched.api.request import Request
from shardsched.engine.columns import Mask, Recent, Vector, read_only
from shardsched.engine.plugins import Weigher
from shardsched.engine.standings import Part, Scale, Standings
from shardsched.engine.stopwatch import Stopwatch
from shardsched.engine.table import HostTable


class Workings:
    """What went into one ranking. `raw` columns may be the table's own, so read it before the table changes."""

    __slots__ = ("drawn", "parts", "passed")

    def __init__(self) -> None:
        self.passed = 0
        self.parts: Sequence[Part] = ()
        self.drawn: dict[int, float] = {}

    def shares(self, row: int) -> list[tuple[str, float, float, float]]:
        """The fields of a Share for each weigher."""
        found = []
        for name, multiplier, (column, low, high, normalised, _, _) in self.parts:
            factor, raw = multiplier if isinstance(multiplier, float) else multiplier.item(row), column.item(row)
            if normalised is None:
                share = factor * (raw - low) / (high - low) if high > low < raw else 0.0
            else:
                share = factor * normalised.item(row)
            # Adding 0.0 turns -0.0 into 0.0.
            found.append((name, raw, factor, share + 0.0))
        return found


class Scorer:
    """The weighers that can change the order for a shape, each with its multiplier.

    `kept` has the standings of the shapes that were scored lately.
    """

    def __init__(
        self,
        hosts: HostTable,
        request: Request,
        weighers: Sequence[Weigher],
        kept: Recent[Standings],
        watch: Stopwatch | None = None,
    ) -> None:
        self._hosts, self._kept, self._watch = hosts, kept, watch
        self._active: list[tuple[Weigher, float | Vector]] = []
        for weigher in weighers:
            try:
                applies = weigher.applies_in(hosts, request)
                multiplier = _simplest(weigher.multiplier(hosts), len(hosts)) if applies else 0.0
            except Exception as error:
                raise PluginFailed.blaming(weigher.name, error) from error
            if not isinstance(multiplier, float) or multiplier:
                self._active.append((weigher, multiplier))

    def scores(
        self, request: Request, fits: Mask, workings: Workings | None = None, extra: Sequence[Weigher] = ()
    ) -> Vector:
        """Each node's score, and minus infinity where it does not fit. At least one must fit, and `fits` is kept."""
        weighers = [*self._active, *((each, 1.0) for each in extra)] if extra else self._active
        raws = [self._raw(weigher, request) for weigher, _ in weighers]
        standings = None if extra else self._kept.peek(self)
        if not (standings and standings.catch_up(raws, fits)):
            self._kept.forget(self)
            parts = [
                (weigher.name, multiplier, _scale(weigher, raw, fits))
                for (weigher, multiplier), raw in zip(weighers, raws, strict=True)
            ]
            standings = Standings(parts, fits, self._hosts.journal)
            if not extra and all(part.normalised is None and self._hosts.owns(part.raw) for _, _, part in parts):
                self._kept.put(self, standings)
        if workings:
            workings.parts = standings.parts
        return standings.total.copy()

    def shares(
        self, request: Request, fits: Mask, rows: Sequence[int], extra: Sequence[Weigher] = ()
    ) -> list[tuple[Share, ...]]:
        """The parts of each given row's score."""
        workings = Workings()
        self.scores(request, fits, workings, extra)
        return [tuple(Share(*share) for share in workings.shares(row)) for row in rows]

    def _raw(self, weigher: Weigher, request: Request) -> Vector:
        try:
            if self._watch and self._watch.running:
                return np.asarray(self._watch.time(weigher, weigher.weigh, self._hosts, request), np.float64)
            return np.asarray(weigher.weigh(self._hosts, request), np.float64)
        except Exception as error:
            raise PluginFailed.blaming(weigher.name, error) from error


def _scale(weigher: Weigher, raw: Vector, fits: Mask) -> Scale:
    try:
        if raw.shape != fits.shape:
            raise TypeError(f"weigh() must give {len(fits)} numbers, not {raw.shape}")
        if normalise := getattr(weigher, "normalise", None):
            return Scale(raw, 0.0, 0.0, _checked(normalise(raw, read_only(fits)), fits))
        top = _extreme(raw, fits, int(raw.argmax()), 1)
        if weigher.floor is not None:
            return Scale(raw, weigher.floor, raw.item(top), None, top)
        bottom = _extreme(raw, fits, int(raw.argmin()), -1)
    except Exception as error:
        raise PluginFailed.blaming(weigher.name, error) from error
    return Scale(raw, raw.item(bottom), raw.item(top), None, top, bottom)


def _checked(normalised: Vector, fits: Mask) -> Vector:
    if np.shape(normalised) != fits.shape:
        raise TypeError(f"normalise() must give {len(fits)} numbers, not {np.shape(normalised)}")
    scores = np.where(fits, normalised, 0.0)
    if not np.isfinite(scores).all():
        raise ValueError("normalise() must give finite numbers for the hosts that passed")
    return scores


def _extreme(raw: Vector, fits: Mask, overall: int, sign: int) -> int:
    """A row with the largest (or with sign -1, smallest) value that fits. Usually it is the overall one."""
    if not math.isfinite(value := raw.item(overall)):
        raise ValueError(f"weigh() must give finite numbers, not {value}")
    if fits[overall]:
        return overall
    rows = fits.nonzero()[0]
    return int(rows[raw.take(rows).argmax() if sign > 0 else raw.take(rows).argmin()])


def _simplest(multiplier: float | Vector, length: int) -> float | Vector:
    """One number, where every node has the same."""
    column = np.broadcast_to(np.asarray(multiplier, np.float64), length)
    if not length:
        return 0.0
    low, high = float(column.min()), float(column.max())
    if not math.isfinite(high - low):
        raise ValueError("the multiplier must be finite")
    return low if low == high else column
