"""Fits the start-up parameters of each host class to measured start times."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import msgspec

from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT, BYTES_PER_MEGABYTE
from shardsched.model.images import BANDWIDTH, BASE_SECONDS, BASE_SPREAD, PULL_SPREAD, UNPACK_RATE
from shardsched.model.inventory import Aggregate

# This factor converts a normal distribution's median absolute deviation to its standard deviation.
_MAD_TO_DEVIATION: Final = 1.4826
_FASTEST_UNPACKING: Final = 100_000 * BYTES_PER_MEGABYTE


class MeasuredStart(NamedTuple):
    """One measured start. `pulled` is 0 if the host had the image, and `mbps` is None if the link speed is unknown."""

    host: str
    host_class: str
    pulled: int
    mbps: float | None
    seconds: float


class StartupParameters(msgspec.Struct, frozen=True, rename={"host_class": "class"}):
    """The parameters of one host class.

    `bandwidth_mbps` applies to hosts that report no bandwidth. Each spread is the sigma of a log-normal distribution.
    """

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
    def is_faster_than_link(self) -> bool:
        """Whether the cold starts leave no time for unpacking, which means that a size or a bandwidth is wrong."""
        return self.unpack_mb_per_second * BYTES_PER_MEGABYTE >= _FASTEST_UNPACKING

    def pull_seconds(self, start: MeasuredStart) -> float:
        link = (start.mbps or self.bandwidth_mbps) * BYTES_PER_MEGABIT
        return start.pulled / link + start.pulled / (self.unpack_mb_per_second * BYTES_PER_MEGABYTE)

    def error(self, start: MeasuredStart) -> float:
        """Return the estimate's error as a fraction of the measured time."""
        return abs(self.base_seconds + self.pull_seconds(start) - start.seconds) / start.seconds

    def as_aggregate(self) -> Aggregate:
        """Return an aggregate with only the measured parameters, so that the configuration supplies the others."""
        measured = {BASE_SECONDS: self.base_seconds, BASE_SPREAD: self.base_spread} if self.warm_starts else {}
        if self.cold_starts:
            measured |= {UNPACK_RATE: self.unpack_mb_per_second, BANDWIDTH: self.bandwidth_mbps}
            measured[PULL_SPREAD] = self.pull_spread
        metadata = {option.name: f"{value:g}" for option, value in measured.items()}
        return Aggregate(f"startup-{self.host_class}", self.hosts, metadata)


class EstimateErrors(msgspec.Struct, frozen=True):
    """The median errors as fractions of the measured time. An error is None if there was no start of that kind."""

    warm_starts: int
    cold_starts: int
    warm_error: float | None
    cold_error: float | None


def fit(starts: Iterable[MeasuredStart], defaults: StartupParameters) -> list[StartupParameters]:
    """Fit each host class with medians, because some starts stall. Unmeasured parameters come from `defaults`."""
    by_class: dict[str, list[MeasuredStart]] = {}
    for start in starts:
        by_class.setdefault(start.host_class, []).append(start)
    return [_fit_class(name, by_class[name], defaults) for name in sorted(by_class)]


def errors(fitted: Iterable[StartupParameters], starts: Sequence[MeasuredStart]) -> EstimateErrors:
    """Return the median errors over the starts, ignoring those whose class was not fitted."""
    by_class = {each.host_class: each for each in fitted}
    checked = [start for start in starts if start.host_class in by_class]
    warm = [by_class[start.host_class].error(start) for start in checked if not start.pulled]
    cold = [by_class[start.host_class].error(start) for start in checked if start.pulled]
    return EstimateErrors(
        len(warm), len(cold), *(round(statistics.median(it), 4) if it else None for it in (warm, cold))
    )


def _fit_class(name: str, starts: Sequence[MeasuredStart], defaults: StartupParameters) -> StartupParameters:
    warm = [start.seconds for start in starts if not start.pulled]
    cold = [start for start in starts if start.pulled]
    base = statistics.median(warm) if warm else defaults.base_seconds
    unpacking, mbps = _rates(cold, base, defaults) if cold else (defaults.unpack_mb_per_second, defaults.bandwidth_mbps)
    hosts = tuple(sorted({start.host for start in starts}))
    fitted = StartupParameters(name, hosts, len(warm), len(cold), *map(_rounded, (base, unpacking, mbps)))
    pull_spread = _spread([(it.seconds - base) / fitted.pull_seconds(it) for it in cold if it.seconds > base])
    base_spread = _spread([seconds / base for seconds in warm])
    return msgspec.structs.replace(fitted, base_spread=base_spread, pull_spread=pull_spread)


def _rates(cold: Sequence[MeasuredStart], base: float, defaults: StartupParameters) -> tuple[float, float]:
    """Return the unpacking rate and the default bandwidth. The bandwidth is fitted to starts of unknown link speed."""

    def time_beyond_download(starts: Sequence[MeasuredStart], default_mbps: float) -> float:
        """Return the seconds per byte, beyond the download time, that minimize the sum of relative errors."""
        each = [(it.seconds - base) / it.pulled - 1 / ((it.mbps or default_mbps) * BYTES_PER_MEGABIT) for it in starts]
        return _weighted_median(each, [it.pulled / it.seconds for it in starts])

    stated, unstated = [start for start in cold if start.mbps], [start for start in cold if not start.mbps]
    mbps = defaults.bandwidth_mbps
    if unstated and (whole := time_beyond_download(unstated, math.inf)) > 0:
        if stated and (download_time := whole - max(time_beyond_download(stated, mbps), 0)) > 0:
            mbps = 1 / (download_time * BYTES_PER_MEGABIT)
        elif whole <= 1 / (mbps * BYTES_PER_MEGABIT):
            # The starts are faster than the default bandwidth allows. Only the total is known, so each phase gets half.
            mbps = 2 / (whole * BYTES_PER_MEGABIT)
    seconds_per_byte = max(time_beyond_download(cold, mbps), 1 / _FASTEST_UNPACKING)
    return max(1 / (seconds_per_byte * BYTES_PER_MEGABYTE), UNPACK_RATE.minimum or 0), max(mbps, BANDWIDTH.minimum or 0)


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
