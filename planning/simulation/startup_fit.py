"""Estimates the parameters of the start-up time model for each class of host, from measured start-up times.

A cold start pulls an image, and a warm start does not.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import msgspec

from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT, BYTES_PER_MEGABYTE
from shardsched.model.hosts.images import BANDWIDTH, BASE_SECONDS, BASE_SPREAD, PULL_SPREAD, UNPACK_RATE
from shardsched.model.hosts.inventory import Aggregate

# This factor converts a normal distribution's median absolute deviation to its standard deviation.
_MAD_TO_DEVIATION: Final = 1.4826
_FASTEST_UNPACKING: Final = 100_000 * BYTES_PER_MEGABYTE  # In bytes per second.


class MeasuredStart(NamedTuple):
    host: str
    host_class: str
    bytes_pulled: int  # This is 0 if the host had the image.
    mbps: float | None  # The speed of the host's link, or None if it is unknown.
    seconds: float


class StartupParameters(msgspec.Struct, frozen=True, rename={"host_class": "class"}):
    """The parameters of one host class. A spread is the sigma of a log-normal distribution: how much times vary."""

    host_class: str
    hosts: tuple[str, ...]
    warm_starts: int
    cold_starts: int
    base_seconds: float  # The time of a warm start.
    unpack_mb_per_second: float
    bandwidth_mbps: float  # Applies to hosts that report no bandwidth.
    base_spread: float = 0.0
    pull_spread: float = 0.0

    @property
    def is_faster_than_link(self) -> bool:
        """True if the starts were too fast for the hosts' bandwidth, so an image size or a bandwidth is wrong."""
        # The download alone then uses up the measured time, so the fitted unpacking rate reaches its upper limit.
        return self.unpack_mb_per_second * BYTES_PER_MEGABYTE >= _FASTEST_UNPACKING

    def pull_seconds(self, start: MeasuredStart) -> float:
        link = (start.mbps or self.bandwidth_mbps) * BYTES_PER_MEGABIT
        return start.bytes_pulled / link + start.bytes_pulled / (self.unpack_mb_per_second * BYTES_PER_MEGABYTE)

    def relative_error(self, start: MeasuredStart) -> float:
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
    """Fit each host class, using medians because some starts stall. Unmeasured parameters come from `defaults`."""
    by_class: dict[str, list[MeasuredStart]] = {}
    for start in starts:
        by_class.setdefault(start.host_class, []).append(start)
    return [_fit_class(name, by_class[name], defaults) for name in sorted(by_class)]


def estimate_errors(fitted: Iterable[StartupParameters], starts: Sequence[MeasuredStart]) -> EstimateErrors:
    """Return the median errors over the starts, ignoring any start whose class was not fitted."""
    by_class = {params.host_class: params for params in fitted}
    checked = [start for start in starts if start.host_class in by_class]
    warm = [by_class[start.host_class].relative_error(start) for start in checked if not start.bytes_pulled]
    cold = [by_class[start.host_class].relative_error(start) for start in checked if start.bytes_pulled]
    warm_error, cold_error = (round(statistics.median(values), 4) if values else None for values in (warm, cold))
    return EstimateErrors(len(warm), len(cold), warm_error, cold_error)


def _fit_class(name: str, starts: Sequence[MeasuredStart], defaults: StartupParameters) -> StartupParameters:
    warm = [start.seconds for start in starts if not start.bytes_pulled]
    cold = [start for start in starts if start.bytes_pulled]
    base_seconds = statistics.median(warm) if warm else defaults.base_seconds
    unpack_rate, mbps = (
        _fit_rates(cold, base_seconds, defaults) if cold else (defaults.unpack_mb_per_second, defaults.bandwidth_mbps)
    )
    hosts = tuple(sorted({start.host for start in starts}))
    rounded_values = (float(f"{value:.4g}") for value in (base_seconds, unpack_rate, mbps))
    fitted = StartupParameters(name, hosts, len(warm), len(cold), *rounded_values)
    pull_ratios = [
        (start.seconds - base_seconds) / fitted.pull_seconds(start) for start in cold if start.seconds > base_seconds
    ]
    base_spread = _spread([seconds / base_seconds for seconds in warm])
    return msgspec.structs.replace(fitted, base_spread=base_spread, pull_spread=_spread(pull_ratios))


def _fit_rates(cold: Sequence[MeasuredStart], base_seconds: float, defaults: StartupParameters) -> tuple[float, float]:
    """Return the unpacking rate in MB/s, and the bandwidth in Mbit/s of the hosts whose link speed is unknown."""

    def time_beyond_download(starts: Sequence[MeasuredStart], default_mbps: float) -> float:
        """Estimate the seconds per byte that a pull takes in addition to the download.

        The weighted median gives the estimate with the least total relative error.
        """
        per_byte = [
            (start.seconds - base_seconds) / start.bytes_pulled - 1 / ((start.mbps or default_mbps) * BYTES_PER_MEGABIT)
            for start in starts
        ]
        return _weighted_median(per_byte, [start.bytes_pulled / start.seconds for start in starts])

    known_link, unknown_link = [start for start in cold if start.mbps], [start for start in cold if not start.mbps]
    mbps = defaults.bandwidth_mbps
    # With an infinite bandwidth nothing is subtracted for the download, so the result covers download and unpacking.
    if unknown_link and (total_per_byte := time_beyond_download(unknown_link, math.inf)) > 0:
        # The starts with a known link speed give the unpacking time, and the rest of the total is the download.
        if known_link and (download_per_byte := total_per_byte - max(time_beyond_download(known_link, mbps), 0)) > 0:
            mbps = 1 / (download_per_byte * BYTES_PER_MEGABIT)
        elif total_per_byte <= 1 / (mbps * BYTES_PER_MEGABIT):
            # The starts are faster than the default bandwidth allows. Only the total time is known, so assume that the
            # download and the unpacking each take half of it.
            mbps = 2 / (total_per_byte * BYTES_PER_MEGABIT)
    seconds_per_byte = max(time_beyond_download(cold, mbps), 1 / _FASTEST_UNPACKING)
    return max(1 / (seconds_per_byte * BYTES_PER_MEGABYTE), UNPACK_RATE.minimum or 0), max(mbps, BANDWIDTH.minimum or 0)


def _weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    weight_to_middle = sum(weights) / 2
    for value, weight in sorted(zip(values, weights, strict=True)):
        weight_to_middle -= weight
        if weight_to_middle <= 0:
            return value
    return max(values)


def _spread(ratios: Sequence[float]) -> float:
    """Estimate the sigma of a log-normal distribution from ratios of measured to estimated times."""
    return round(_MAD_TO_DEVIATION * statistics.median(abs(math.log(ratio)) for ratio in ratios), 3) if ratios else 0.0
