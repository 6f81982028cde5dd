"""Learning each class of host's start-up parameters from measured starts."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import msgspec

from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT, BYTES_PER_MEGABYTE
from shardsched.model.images import BANDWIDTH, BASE_SECONDS, BASE_SPREAD, PULL_SPREAD, UNPACK_RATE
from shardsched.model.inventory import Aggregate

# The median absolute deviation of a normal distribution, times this, is its standard deviation.
_MAD_TO_DEVIATION: Final = 1.4826
_FASTEST_UNPACKING: Final = 100_000 * BYTES_PER_MEGABYTE


class Measured(NamedTuple):
    """One start. `pulled` is 0 if the host had the image, and `mbps` None if the link's speed is not known."""

    host: str
    host_class: str
    pulled: int
    mbps: float | None
    seconds: float


class Fitted(msgspec.Struct, frozen=True, rename={"host_class": "class"}):
    """`bandwidth_mbps` is for the hosts that state none. A spread is the standard deviation of a time's logarithm."""

    host_class: str
    hosts: tuple[str, ...]
    warm_starts: int
    cold_starts: int
    base_seconds: float
    unpack_mb_per_second: float
    bandwidth_mbps: float
    base_spread: float = 0.0
    pull_spread: float = 0.0

    @property
    def outruns_its_link(self) -> bool:
        """Whether its cold starts leave no time for unpacking, which means that a size or a bandwidth is wrong."""
        return self.unpack_mb_per_second * BYTES_PER_MEGABYTE >= _FASTEST_UNPACKING

    def pull_seconds(self, start: Measured) -> float:
        link = (start.mbps or self.bandwidth_mbps) * BYTES_PER_MEGABIT
        return start.pulled / link + start.pulled / (self.unpack_mb_per_second * BYTES_PER_MEGABYTE)

    def error(self, start: Measured) -> float:
        """How far off the estimate is, as a share of the measured time."""
        return abs(self.base_seconds + self.pull_seconds(start) - start.seconds) / start.seconds

    def as_aggregate(self) -> Aggregate:
        """It has only what was measured, so that the configuration supplies the rest."""
        learnt = {BASE_SECONDS: self.base_seconds, BASE_SPREAD: self.base_spread} if self.warm_starts else {}
        if self.cold_starts:
            learnt |= {
                UNPACK_RATE: self.unpack_mb_per_second,
                BANDWIDTH: self.bandwidth_mbps,
                PULL_SPREAD: self.pull_spread,
            }
        metadata = {option.name: f"{value:g}" for option, value in learnt.items()}
        return Aggregate(f"startup-{self.host_class}", self.hosts, metadata)


class Errors(msgspec.Struct, frozen=True):
    """The median error as a share of the measured time, or None where there was no such start."""

    warm_starts: int
    cold_starts: int
    warm_error: float | None
    cold_error: float | None


def fit(starts: Iterable[Measured], defaults: Fitted) -> list[Fitted]:
    """`defaults` stand for what a class's starts cannot tell. Medians are used, since some starts stall for long."""
    by_class: dict[str, list[Measured]] = {}
    for start in starts:
        by_class.setdefault(start.host_class, []).append(start)
    return [_fit_class(name, by_class[name], defaults) for name in sorted(by_class)]


def errors(fitted: Iterable[Fitted], starts: Sequence[Measured]) -> Errors:
    """Starts of other classes are left out."""
    by_class = {each.host_class: each for each in fitted}
    warm, cold = (
        [by_class[it.host_class].error(it) for it in starts if it.host_class in by_class and bool(it.pulled) == is_cold]
        for is_cold in (False, True)
    )
    return Errors(len(warm), len(cold), *(round(statistics.median(it), 4) if it else None for it in (warm, cold)))


def _fit_class(name: str, starts: Sequence[Measured], defaults: Fitted) -> Fitted:
    warm = [start.seconds for start in starts if not start.pulled]
    cold = [start for start in starts if start.pulled]
    base = statistics.median(warm) if warm else defaults.base_seconds
    unpacking, mbps = _rates(cold, base, defaults) if cold else (defaults.unpack_mb_per_second, defaults.bandwidth_mbps)
    hosts = tuple(sorted({start.host for start in starts}))
    fitted = Fitted(name, hosts, len(warm), len(cold), *map(_rounded, (base, unpacking, mbps)))
    return msgspec.structs.replace(
        fitted,
        base_spread=_spread([seconds / base for seconds in warm]),
        pull_spread=_spread([(it.seconds - base) / fitted.pull_seconds(it) for it in cold if it.seconds > base]),
    )


def _rates(cold: Sequence[Measured], base: float, defaults: Fitted) -> tuple[float, float]:
    """The starts on links of known speed give the unpacking rate, and the others then give the usual link's."""

    def beyond_the_link(starts: Sequence[Measured], usual_mbps: float) -> float:
        """The seconds a byte that make the sum of the relative errors least."""
        each = [(it.seconds - base) / it.pulled - 1 / ((it.mbps or usual_mbps) * BYTES_PER_MEGABIT) for it in starts]
        return _weighted_median(each, [it.pulled / it.seconds for it in starts])

    stated, unstated = [start for start in cold if start.mbps], [start for start in cold if not start.mbps]
    mbps = defaults.bandwidth_mbps
    if unstated and (whole := beyond_the_link(unstated, math.inf)) > 0:
        if stated and (on_the_link := whole - max(beyond_the_link(stated, mbps), 0)) > 0:
            mbps = 1 / (on_the_link * BYTES_PER_MEGABIT)
        elif whole <= 1 / (mbps * BYTES_PER_MEGABIT):
            # Faster than the usual link allows. Only the sum is known, so each gets half.
            mbps = 2 / (whole * BYTES_PER_MEGABIT)
    seconds_a_byte = max(beyond_the_link(cold, mbps), 1 / _FASTEST_UNPACKING)
    return max(1 / (seconds_a_byte * BYTES_PER_MEGABYTE), UNPACK_RATE.minimum or 0), max(mbps, BANDWIDTH.minimum or 0)


def _weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    left = sum(weights) / 2
    for value, weight in sorted(zip(values, weights, strict=True)):
        if (left := left - weight) <= 0:
            return value
    return max(values)


def _spread(ratios: Sequence[float]) -> float:
    return round(_MAD_TO_DEVIATION * statistics.median(abs(math.log(it)) for it in ratios), 3) if ratios else 0.0


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")
