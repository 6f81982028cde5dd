"""A group's soft policies."""

from shardsched.api.domain_rules import fellows
from shardsched.api.plugins import Option
from shardsched.api.request import HOST, Request
from shardsched.engine.columns import Vector
from shardsched.engine.plugins import Weigher
from shardsched.engine.table import HostTable
from shardsched.engine.topology import NOWHERE


class ServerGroupSoftAffinityWeigher(Weigher):
    """Prefers the hosts with the most members of a soft-affinity group."""

    multiplier_option = "soft_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How strongly a soft-affinity group keeps together.", 0),)

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "soft-affinity"

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return _members(hosts, request, 1)


class ServerGroupSoftAntiAffinityWeigher(Weigher):
    """Prefers the hosts with the fewest members of a soft-anti-affinity group."""

    multiplier_option = "soft_anti_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How strongly a soft-anti-affinity group keeps apart.", 0),)

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "soft-anti-affinity"

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return _members(hosts, request, -1)


def _members(hosts: HostTable, request: Request, sign: int) -> Vector:
    """A host without the label that the group is over comes last."""
    if request.group is None or request.group.over == HOST:
        return hosts.members(request) if sign > 0 else 0 - hosts.members(request)
    topology, over = hosts.topology, request.group.over
    counts = 0 + sign * topology.counts(fellows(topology.census, request, hosts.group(request).by_host, over))
    counts[NOWHERE] = counts.min() - 1
    return counts.take(topology.codes(over))
