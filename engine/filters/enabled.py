from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.request import Request


class ComputeFilter(Filter):
    """The host is enabled."""

    name = "enabled"
    reads_use = False

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where(ComputeFilter, lambda node: node.enabled)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "none is enabled"
