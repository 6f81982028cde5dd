"""MetricsFilter, which passes a host only if the host reports all of MetricsWeigher's metrics."""

import math

import numpy as np

from shardsched.adapters.nova.mirror.node_attributes import METRIC
from shardsched.adapters.nova.weighers.metrics import WEIGHT_SETTING, parse_ratios
from shardsched.engine import Filter, HostTable, Mask
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Request


class MetricsFilter(Filter):
    options = (WEIGHT_SETTING,)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._names = [name for name, _ in parse_ratios(self.settings[WEIGHT_SETTING.name])]

    def applies(self, request: Request) -> bool:
        return request.is_from_adapter and bool(self._names)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        # A missing metric reads as NaN, which makes the host's sum NaN.
        return np.isfinite(sum((hosts.gauge(METRIC + name, math.nan) for name in self._names), np.zeros(len(hosts))))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none reports all of the metrics {', '.join(self._names)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        missing = [name for name in self._names if math.isnan(hosts.gauge(METRIC + name, math.nan)[row])]
        return f"it does not report {', '.join(missing)}"
