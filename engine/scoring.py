"""Running the weighers for one shape of request. One with no `normalise` of its own gets Nova's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsched.api.decision import Share
from shardsched.api.errors import PluginFailed
from shardsched.api.request import Request
from shardsched.engine.columns import Mask, Vector, read_only
from shardsched.engine.plugins import Weigher
from shardsched.engine.stopwatch import Stopwatch
from shardsched.engine.table import HostTable


class _Scale(NamedTuple):
    """A weigher's raw values, and the two that normalise to 0 and 1, unless it has `normalised` them itself."""

    raw: Vector
    low: float
    high: float
    normalised: Vector | None = None


class Workings:
    """What went into one ranking. `raw` columns may be the table's own, so read it before the table changes."""

    __slots__ = ("drawn", "parts", "passed")

    def __init__(self) -> None:
        self.passed = 0
        self.parts: list[tuple[str, float | Vector, _Scale]] = []
        self.drawn: dict[int, float] = {}

    def shares(self, row: int) -> list[tuple[str, float, float, float]]:
        """The fields of a Share for each weigher."""
        found = []
        for name, multiplier, (column, low, high, normalised) in self.parts:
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
        self, hosts: HostTable, request: Request, weighers: Sequence[Weigher], watch: Stopwatch | None = None
    ) -> None:
        self._hosts, self._watch = hosts, watch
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
        """Each node's score, and minus infinity where it does not fit. At least one must fit."""
        total = np.where(fits, 0.0, -np.inf)
        for weigher, multiplier in (*self._active, *((each, 1.0) for each in extra)) if extra else self._active:
            raw, low, high, normalised = scale = self._scale(weigher, request, fits)
            if workings:
                workings.parts.append((weigher.name, multiplier, scale))
            if high > low:
                part = np.maximum(raw, low)
                if low:
                    part -= low
                part *= multiplier / (high - low)
                total += part
            elif normalised is not None:
                total += multiplier * normalised
        return total

    def shares(
        self, request: Request, fits: Mask, rows: Sequence[int], extra: Sequence[Weigher] = ()
    ) -> list[tuple[Share, ...]]:
        """The parts of each given row's score."""
        workings = Workings()
        self.scores(request, fits, workings, extra)
        return [tuple(Share(*share) for share in workings.shares(row)) for row in rows]

    def _scale(self, weigher: Weigher, request: Request, fits: Mask) -> _Scale:
        try:
            if self._watch and self._watch.running:
                raw = np.asarray(self._watch.time(weigher, weigher.weigh, self._hosts, request), np.float64)
            else:
                raw = np.asarray(weigher.weigh(self._hosts, request), np.float64)
            if raw.shape != fits.shape:
                raise TypeError(f"weigh() must give {len(fits)} numbers, not {raw.shape}")
            if normalise := getattr(weigher, "normalise", None):
                return _Scale(raw, 0.0, 0.0, _checked(normalise(raw, read_only(fits)), fits))
            high = _extreme(raw, fits, int(raw.argmax()), 1)
            low = _extreme(raw, fits, int(raw.argmin()), -1) if weigher.floor is None else weigher.floor
        except Exception as error:
            raise PluginFailed.blaming(weigher.name, error) from error
        return _Scale(raw, low, high)


def _checked(normalised: Vector, fits: Mask) -> Vector:
    if np.shape(normalised) != fits.shape:
        raise TypeError(f"normalise() must give {len(fits)} numbers, not {np.shape(normalised)}")
    scores = np.where(fits, normalised, 0.0)
    if not np.isfinite(scores).all():
        raise ValueError("normalise() must give finite numbers for the hosts that passed")
    return scores


def _extreme(raw: Vector, fits: Mask, overall: int, sign: int) -> float:
    """The largest (or with sign -1, smallest) value that fits. Usually it is the overall one, found quickly."""
    value = float(raw[overall])
    if not math.isfinite(value):
        raise ValueError(f"weigh() must give finite numbers, not {value}")
    if fits[overall]:
        return value
    fitting = raw[fits]
    return float(fitting.max() if sign > 0 else fitting.min())


def _simplest(multiplier: float | Vector, length: int) -> float | Vector:
    """One number, where every node has the same."""
    column = np.broadcast_to(np.asarray(multiplier, np.float64), length)
    if not length:
        return 0.0
    low, high = float(column.min()), float(column.max())
    if not math.isfinite(high - low):
        raise ValueError("the multiplier must be finite")
    return low if low == high else column
