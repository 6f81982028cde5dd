from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Rules
from shardsched.model.request import Request


class NotSilent(Filter):
    """The host has reported within `max_report_age`."""

    name = "silent"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._seconds = rules.max_report_age

    def applies(self, request: Request) -> bool:
        return self._seconds > 0

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.heard_from()

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none has reported in the last {self._seconds} s, which is the shard's max_report_age"
