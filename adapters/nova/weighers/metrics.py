"""The weigher that sums a host's metrics, each multiplied by its configured ratio.

A host that lacks a required metric gets `metrics_weight_of_unavailable`, whereas Nova fails the whole request.
"""

import contextlib
import math
from collections.abc import Iterable

import numpy as np

from shardsched.adapters.nova.mirror.node_attributes import METRIC
from shardsched.engine import HostTable, Vector, Weigher
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

WEIGHT_SETTING = Option("metrics_weight_setting", list, (), "Metrics and their ratios, such as `cpu.percent=-1`.")
_MULTIPLIER = Option("metrics_weight_multiplier", float, 1.0, "How much the metrics count.")
_REQUIRED = Option(
    "metrics_required", bool, True, "Whether all listed metrics are required, even those with a ratio of 0."
)
_UNAVAILABLE = Option(
    "metrics_weight_of_unavailable", float, -10_000.0, "The weight given to a host that lacks a metric."
)


def parse_ratios(entries: Iterable[str]) -> list[tuple[str, float]]:
    """Parse entries such as `cpu.percent=-1.0`. Like Nova, ignore entries in any other form."""
    ratios = []
    for name, _, text in (entry.partition("=") for entry in entries):
        with contextlib.suppress(ValueError):
            if name and math.isfinite(ratio := float(text)):
                ratios.append((name, ratio))
    return ratios


class MetricsWeigher(Weigher):
    multiplier_option = _MULTIPLIER.name
    options = (_MULTIPLIER, WEIGHT_SETTING, _REQUIRED, _UNAVAILABLE)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._ratios = parse_ratios(self.settings[WEIGHT_SETTING.name])

    def applies(self, request: Request) -> bool:
        return request.is_from_adapter and bool(self._ratios)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        total, unavailable = np.zeros(len(hosts)), np.zeros(len(hosts), bool)
        multiplier = self.multiplier(hosts)
        for name, ratio in self._ratios:
            values = hosts.gauge(METRIC + name, math.nan)
            missing = np.isnan(values)
            total += np.where(missing, 0, values * ratio)
            affects_weight = ratio * multiplier != 0
            unavailable |= missing if self.settings[_REQUIRED.name] else missing & affects_weight
        return np.where(unavailable, self.settings[_UNAVAILABLE.name], total)
