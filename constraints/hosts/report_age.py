"""The option `max_report_age`: a host that has not reported recently takes no new instances."""

from collections.abc import Sequence

from shardsched.constraints.base import Constraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Request


class ReportAge(Constraint):
    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        return [ReportAgeFilter(rules)] if rules.max_report_age > 0 else []


class ReportAgeFilter(Filter):
    name = "silent"  # The filter's name in refusals.

    def __init__(self, rules: Rules) -> None:
        self._max_age_seconds = rules.max_report_age

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.recently_reported()

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none has reported in the last {self._max_age_seconds} s, which is the shard's max_report_age"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        return f"it has not reported in the last {self._max_age_seconds} s, which is the shard's max_report_age"
