"""The constraint that a node's resource providers (nested or sharing) satisfy one of a request's Placement queries."""

from collections.abc import Sequence

from shardsched.constraints.base import Constraint, ProposedClaim
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.providers.fit import ProviderFit
from shardsched.engine.providers.reasons import describe_shortage
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Request


class ProviderCapacity(Constraint):
    waived_by = frozenset()  # No request may skip this rule.

    def applies(self, request: Request) -> bool:
        return bool(request.overrides.provider_queries)

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        return [ProvidersFilter(rules)]

    def allows(self, claim: ProposedClaim) -> bool:
        """Check the capacity of the root provider and its children.

        Placement checks the sharing providers. This method cannot, because it sees only one node's usage, and claims on
        other nodes use the same sharing providers.
        """
        node, usage, assignment = claim.selection.node, claim.usage, claim.selection.assignment
        if assignment is None:
            return False
        if any(
            usage.used.get(name, 0) + amount > claim.resources[name].capacity for name, amount in assignment.on_root
        ):
            return False
        used, children = dict(usage.on_children), dict(zip(node.child_uuids, node.children, strict=True))
        return all(
            used.get((uuid, name), 0) + amount <= dict(children[uuid].resources)[name].capacity
            for (uuid, name), amount in assignment.on_children
        )


class ProvidersFilter(Filter):
    name = "providers"
    waived_by = frozenset()

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return ProviderFit(hosts, request).passing_nodes()

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return describe_shortage(hosts, request, left)
