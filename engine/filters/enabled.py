from shardsched.api.request import Request
from shardsched.engine.columns import Mask
from shardsched.engine.plugins import Filter
from shardsched.engine.table import HostTable


class ComputeFilter(Filter):
    """The host is enabled."""

    name = "enabled"
    reads_use = False

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where(ComputeFilter, lambda node: node.enabled)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "none is enabled"
