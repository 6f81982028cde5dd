"""Holds one resource's level on each host of a shard, and calculates what a move gains for that resource.

A level is the fraction of the resource that is in use. It is infinite for a host that levelling must leave alone.
A `row` is a host's row in the shard's host table.
"""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from shardsched.engine.columns import Vector
from shardsched.engine.table.expected_load import DEVIATIONS, usual_peak_cpus
from shardsched.planning.rebalance.use import HostUse, high_peak

# Lowering the sum of two hosts' peaks by some amount gains as much as moving that amount across a gap of this size.
_SUM_OF_PEAKS_WEIGHT: Final = 0.35
# A move must gain as much as moving this fraction of the mean use of its source's instances across the minimum gap.
_MIN_GAIN_SHARE_OF_MEAN: Final = 0.5


class InstanceUse(NamedTuple):
    """One instance's use of one resource."""

    amount: float
    variance: float


class SteadyLevels:
    """The levels of a resource whose use does not vary, such as an allocation."""

    def __init__(self, name: str, hosts: Sequence[HostUse], min_gap: float) -> None:
        self._min_gap = min_gap
        capacity = np.array([host.capacity.get(name, 0) for host in hosts], np.float64)
        used = np.array([host.used.get(name, 0) for host in hosts], np.float64)
        # How much one unit of the resource adds to each host's level.
        self._per_unit: Vector = np.divide(1, capacity, out=np.zeros(len(hosts)), where=capacity > 0)
        self.levels: Vector = np.where(capacity > 0, used * self._per_unit, np.inf)
        self.limits: Vector = np.array([host.limits.get(name, np.inf) for host in hosts])

    def add(self, row: int, use: InstanceUse, count: int) -> None:
        self.levels[row] += count * use.amount * self._per_unit[row]

    def relief(self, row: int, use: InstanceUse) -> float:
        """Return how far the host's level falls if the instance leaves."""
        return use.amount * self._per_unit.item(row)

    def rises(self, use: InstanceUse) -> Vector:
        """Return how far each host's level rises if it receives the instance."""
        return use.amount * self._per_unit

    def needs_relief(self, row: int, lowest: float) -> bool:
        """Return whether to look for a move off the host, given the shard's lowest level."""
        level, limit = self.levels.item(row), self.limits.item(row)
        return level >= lowest + self._min_gap and (math.isinf(limit) or level >= limit)

    def max_gain(self, row: int, use: InstanceUse, lowest: float, instance_count: int) -> float:
        """Return an upper bound on `gains` among the hosts whose level is `lowest` or more. This is cheap."""
        relief = self.relief(row, use)
        return relief if self.levels.item(row) - relief / 2 - lowest >= self._min_gap else 0.0

    def gains(self, row: int, use: InstanceUse, instance_count: int) -> Vector:
        """Return what a move from the row to each host gains, or 0 if that is too little.

        The gain is how far the higher of the two levels falls. `instance_count` is the source's.
        """
        relief, rises = self.relief(row, use), self.rises(use)
        gains = np.minimum(relief, self.levels.item(row) - (self.levels + rises))
        return np.where(self._halfway_gaps(row, relief, rises) >= self._min_gap, gains, 0.0)

    def preferences(self, gains: Vector, highest_levels: Vector) -> Vector:
        """Return a score for each destination, given the highest level of any resource there after the move."""
        return -highest_levels

    def _halfway_gaps(self, row: int, relief: float, rises: Vector) -> Vector:
        """Measure the gap halfway through the move, so that a move that would only reverse the gap gains nothing."""
        return self.levels.item(row) - relief / 2 - (self.levels + rises / 2)


class PeakLevels(SteadyLevels):
    """The levels of a resource whose use varies. A host's level is its usual peak.

    Variances add up and deviations do not, so an instance adds less to the peak of a host whose use already varies
    more. A move can therefore lower the sum of the two peaks, which helps even when all hosts are equally high.
    """

    def __init__(self, name: str, hosts: Sequence[HostUse], min_gap: float) -> None:
        super().__init__(name, hosts, min_gap)
        self._means = self.levels
        self._variances: Vector = np.array([host.variances.get(name, 0.0) for host in hosts])
        self.levels = self._means + DEVIATIONS * np.sqrt(self._variances) * self._per_unit
        self._min_per_unit = float(np.min(self._per_unit, where=self._per_unit > 0, initial=1.0))
        self._max_limit = float(np.max(self.limits, where=self._per_unit > 0, initial=0.0))

    def add(self, row: int, use: InstanceUse, count: int) -> None:
        self._means[row] += count * use.amount * self._per_unit[row]
        self._variances[row] = max(self._variances[row] + count * use.variance, 0.0)
        self.levels[row] = usual_peak_cpus(*self._mean_and_variance(row))

    def relief(self, row: int, use: InstanceUse) -> float:
        variance = self._variances.item(row)
        fall = math.sqrt(variance) - math.sqrt(max(variance - use.variance, 0.0))
        return (use.amount + DEVIATIONS * fall) * self._per_unit.item(row)

    def rises(self, use: InstanceUse) -> Vector:
        growth = np.sqrt(self._variances + use.variance) - np.sqrt(self._variances)
        rises: Vector = (use.amount + DEVIATIONS * growth) * self._per_unit
        return rises

    def needs_relief(self, row: int, lowest: float) -> bool:
        return high_peak(*self._mean_and_variance(row)) >= self.limits.item(row)

    def max_gain(self, row: int, use: InstanceUse, lowest: float, instance_count: int) -> float:
        relief, rise = self.relief(row, use), use.amount * self._min_per_unit
        gain = relief * (self.levels.item(row) - relief / 2 - (lowest + rise / 2))
        gain += _SUM_OF_PEAKS_WEIGHT * (relief - rise)
        return gain if gain >= self._min_gain(row, instance_count) and lowest + rise < self._max_limit else 0.0

    def gains(self, row: int, use: InstanceUse, instance_count: int) -> Vector:
        """The gain is the relief times the gap that it crosses, plus a part for the fall in the sum of the peaks."""
        relief, rises = self.relief(row, use), self.rises(use)
        gains = relief * self._halfway_gaps(row, relief, rises) + _SUM_OF_PEAKS_WEIGHT * (relief - rises)
        return np.where(gains >= self._min_gain(row, instance_count), gains, 0.0)

    def preferences(self, gains: Vector, highest_levels: Vector) -> Vector:
        return gains

    def _min_gain(self, row: int, instance_count: int) -> float:
        return self._min_gap * _MIN_GAIN_SHARE_OF_MEAN * self.levels.item(row) / instance_count

    def _mean_and_variance(self, row: int) -> tuple[float, float]:
        return self._means.item(row), self._variances.item(row) * self._per_unit.item(row) ** 2
