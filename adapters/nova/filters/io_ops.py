"""Filters that limit how many builds, moves and snapshots a host has in progress."""

import numpy as np

from shardsched.engine import Filter, HostTable, Mask, Vector
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

_LIMIT_HELP = "The IoOps filters reject hosts with this many operations in progress."
_LIMIT = Option("max_io_ops_per_host", int, 8, _LIMIT_HELP, 0)


class IoOpsFilter(Filter):
    """Passes the hosts with fewer than `max_io_ops_per_host` operations in progress.

    Applies only to Nova's requests.
    """

    options = (_LIMIT,)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        # Builds never finish in a dry run, so every host would reach the limit and appear to be full.
        self._is_enabled = not rules.is_dry_run

    def applies(self, request: Request) -> bool:
        return self._is_enabled and request.is_from_adapter

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.gauge("num_io_ops") < self._limit(hosts)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        fewest = hosts.gauge("num_io_ops")[left].min()
        return f"each has reached its {_LIMIT.name}, with at least {fewest:.0f} builds, moves or snapshots in progress"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        count, limit = hosts.gauge("num_io_ops")[row], np.broadcast_to(self._limit(hosts), len(hosts))[row]
        return f"it has {count:.0f} builds, moves or snapshots in progress, and its {_LIMIT.name} is {limit:.0f}"

    def _limit(self, hosts: HostTable) -> float | Vector:
        return float(self.settings[_LIMIT.name])


class AggregateIoOpsFilter(IoOpsFilter):
    """Like IoOpsFilter, but a `max_io_ops_per_host` key on the host's aggregates overrides the option."""

    def _limit(self, hosts: HostTable) -> float | Vector:
        return smallest_number(hosts, _LIMIT.name, self.settings[_LIMIT.name], int)
