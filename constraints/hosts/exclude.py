"""The request's `exclude`: the listed hosts do not pass."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.overrides import Waiver
from shardsched.model.request import Request


class ExcludedHosts(SimpleConstraint):
    name = "exclude"
    reads_use = False
    waived_by = frozenset({Waiver.SHRINK})

    def applies(self, request: Request) -> bool:
        return bool(request.exclude)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return ~hosts.named(request.exclude)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if request.change and request.change.current_host in request.exclude:
            return "the instance is there now, or its build failed there, or its request excludes them"
        return "the request excludes them all"
