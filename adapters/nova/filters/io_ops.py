"""A cap on the builds, moves and snapshots that a host has under way."""

from shardsched.engine import Filter, HostTable, Mask, Vector
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.model.plugins import Option, Rules
from shardsched.model.request import Request

_LIMIT = Option("max_io_ops_per_host", int, 8, "The IoOps filters pass hosts with fewer operations under way.", 0)


class IoOpsFilter(Filter):
    """The host has fewer than `max_io_ops_per_host` under way."""

    options = (_LIMIT,)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        # A trial's builds never end, so the cap would pass for a lack of room.
        self._is_on = not rules.rehearsal

    def applies(self, request: Request) -> bool:
        return self._is_on and request.terms is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.gauge("num_io_ops") < self._limit(hosts)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"each already has its {_LIMIT.name} under way"

    def _limit(self, hosts: HostTable) -> float | Vector:
        return float(self.settings[_LIMIT.name])


class AggregateIoOpsFilter(IoOpsFilter):
    """The same, but a `max_io_ops_per_host` key on the host's aggregates wins."""

    def _limit(self, hosts: HostTable) -> float | Vector:
        return smallest_number(hosts, _LIMIT.name, self.settings[_LIMIT.name], int)
