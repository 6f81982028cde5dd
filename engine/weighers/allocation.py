"""Weighers that score how full a host would be with the instance on it, from 0 to 100."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

_ALWAYS_WEIGHED = ("VCPU", "MEMORY_MB", "DISK_GB")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _parse_weights(items: Sequence[str]) -> dict[str, float]:
    weights = {}
    for item in items:
        name, colon, text = (part.strip() for part in item.partition(":"))
        weight = _number(text) if colon else 1.0
        if len(name.split()) != 1 or name in weights or not 0 < weight <= 100:
            rule = "a weight is above 0 and at most 100, and no class may be repeated"
            raise ValueError(f"expected CLASS or CLASS:WEIGHT, got {quoted(item)}; {rule}")
        weights[name] = weight
    if not weights:
        raise ValueError("list at least one resource class, such as VCPU")
    return weights


def _parse_curve(items: Sequence[str]) -> list[tuple[float, float]]:
    points = []
    for item in items:
        percent_text, _, score_text = item.partition(":")
        percent, score = _number(percent_text), _number(score_text)
        if not (0 <= percent <= 100 and 0 <= score <= 10):
            rule = "a percent is from 0 to 100, and a score is from 0 to 10"
            raise ValueError(f"expected PERCENT:SCORE, got {quoted(item)}; {rule}")
        points.append((percent, score))
    if not points or any(before[0] >= after[0] for before, after in pairwise(points)):
        raise ValueError("list the points in order of rising percent, as in '0:0, 100:10'")
    return points


_RESOURCES_HELP = (
    "The resource classes to average in LeastAllocatedWeigher, MostAllocatedWeigher and UtilizationCurveWeigher, as "
    "CLASS or CLASS:WEIGHT."
)
_RESOURCES = Option("allocation_resources", list, ("VCPU", "MEMORY_MB"), _RESOURCES_HELP, check=_parse_weights)
_BALANCED_HELP = "The resource classes that BalancedAllocationWeigher keeps equally full."
_BALANCED = Option("balanced_allocation_resources", list, ("VCPU", "MEMORY_MB"), _BALANCED_HELP, check=_parse_weights)
_CURVE_HELP = "PERCENT:SCORE points, with scores from 0 to 10. Straight lines join them, and the ends are flat."
_CURVE = Option("utilization_curve", list, ("0:0", "100:10"), _CURVE_HELP, check=_parse_curve)


class _FullnessWeigher(Weigher):
    minval = 0.0
    _classes_option = _RESOURCES

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._weights = _parse_weights(self.settings[self._classes_option.name])

    def applies(self, request: Request) -> bool:
        return bool(self._classes(request))

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        classes = self._classes(request)
        capacity = np.array([hosts.capacity_of(name) for name in classes])
        free_after = np.array([hosts.free(name) - request.resources.get(name, 0) for name in classes])
        fullness = np.minimum(1 - free_after / np.maximum(capacity, 1), 1)
        # A resource class that a host lacks is left out of its average.
        class_weights = np.array([[self._weights[name]] for name in classes]) * (capacity > 0)
        total = class_weights.sum(axis=0)
        return self._score(fullness, class_weights / np.where(total > 0, total, 1))

    def _score(self, fullness: Vector, class_weights: Vector) -> Vector:
        """Return each node's score.

        Both arguments have a row for each resource class and a column for each node. A node's `class_weights` sum to 1.
        """
        raise NotImplementedError

    def _classes(self, request: Request) -> list[str]:
        """Return the classes to weigh. A host's idle GPU must not affect an instance that uses no GPU."""
        return [name for name in self._weights if name in _ALWAYS_WEIGHED or request.resources.get(name)]


class LeastAllocatedWeigher(_FullnessWeigher):
    multiplier_option = "least_allocated_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much LeastAllocatedWeigher counts."), _RESOURCES)

    def _score(self, fullness: Vector, class_weights: Vector) -> Vector:
        return 100 * _weighted_mean(1 - fullness, class_weights)


class MostAllocatedWeigher(_FullnessWeigher):
    multiplier_option = "most_allocated_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much MostAllocatedWeigher counts."), _RESOURCES)

    def _score(self, fullness: Vector, class_weights: Vector) -> Vector:
        return 100 * _weighted_mean(fullness, class_weights)


class UtilizationCurveWeigher(_FullnessWeigher):
    """Scores each resource class by its position on `utilization_curve`."""

    multiplier_option = "utilization_curve_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much UtilizationCurveWeigher counts."), _RESOURCES, _CURVE)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._percents, self._scores = np.array(_parse_curve(self.settings[_CURVE.name])).T

    def _score(self, fullness: Vector, class_weights: Vector) -> Vector:
        return 10 * _weighted_mean(np.asarray(np.interp(100 * fullness, self._percents, self._scores)), class_weights)


class BalancedAllocationWeigher(_FullnessWeigher):
    """Prefers the host whose resource classes would be most evenly used."""

    multiplier_option = "balanced_allocation_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much BalancedAllocationWeigher counts."), _BALANCED)
    _classes_option = _BALANCED

    def applies(self, request: Request) -> bool:
        # Skip an instance that uses none of the classes. Placing it changes no host's score, so this weigher would
        # send all such instances to the same host.
        return any(request.resources.get(name) for name in self._weights)

    def _score(self, fullness: Vector, class_weights: Vector) -> Vector:
        mean = _weighted_mean(fullness, class_weights)
        deviation: Vector = np.sqrt(_weighted_mean((fullness - mean) ** 2, class_weights))
        return 100 * (1 - deviation)


def _weighted_mean(values: Vector, class_weights: Vector) -> Vector:
    mean: Vector = (values * class_weights).sum(axis=0)
    return mean
