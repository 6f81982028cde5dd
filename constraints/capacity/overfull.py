"""A host that is over capacity in any resource class takes no new instances."""

from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate


class NotOverfull(SimpleConstraint):
    name = "overfull"
    is_count_based = True  # The rule depends only on amounts, so the remaining capacity can be calculated.
    waived_by = ALL_FILTER_WAIVERS | {Waiver.OVERFULL}  # A request with any of these waivers skips the rule.

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.within_capacity

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        rows = left.nonzero()[0].tolist()
        classes = {
            name for row in rows for name in hosts.usage(row).used_in_overfull_classes(hosts.nodes[row].resources)
        }
        return f"each is already over capacity in {' or '.join(sorted(classes))}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        used_by_class = hosts.usage(row).used_in_overfull_classes(hosts.nodes[row].resources)
        amounts = [f"{used} of {int(hosts.capacity_of(name)[row])} {name}" for name, used in used_by_class.items()]
        return f"it is over capacity, as it uses {abbreviate(amounts)}"

    def allows(self, claim: ProposedClaim) -> bool:
        return not claim.usage.used_in_overfull_classes(claim.resources)
