"""Only enabled hosts take new instances."""

from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.request import Request


class ComputeFilter(SimpleConstraint):
    name = "enabled"
    reads_use = False
    blocks_new_only = True

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where(ComputeFilter, lambda node: node.enabled)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "none is enabled"

    def allows(self, claim: ProposedClaim) -> bool:
        return claim.is_node_enabled
