"""A host that is over capacity in any resource class takes no new instances."""

from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS
from shardsched.engine.table.host_table import HostTable
from shardsched.model.overrides import Waiver
from shardsched.model.request import Request


class NotOverfull(SimpleConstraint):
    name = "overfull"
    is_count_based = True
    waived_by = ALL_FILTER_WAIVERS | {Waiver.OVERFULL}

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.within_capacity

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each is already over capacity in some resource"

    def allows(self, claim: ProposedClaim) -> bool:
        return not claim.usage.excess(claim.resources)
