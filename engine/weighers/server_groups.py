"""Weighers that prefer the hosts with the most (soft-affinity) or fewest (soft-anti-affinity) server group members."""

from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.domains import NO_DOMAIN
from shardsched.engine.table.host_table import HostTable
from shardsched.model.labels.matching import group_members
from shardsched.model.plugins import Option
from shardsched.model.requests.request import HOST, Request


class ServerGroupSoftAffinityWeigher(Weigher):
    multiplier_option = "soft_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "The weight of a server group's soft-affinity policy.", 0),)

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "soft-affinity"

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return _signed_member_counts(hosts, request, 1)


class ServerGroupSoftAntiAffinityWeigher(Weigher):
    multiplier_option = "soft_anti_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "The weight of a server group's soft-anti-affinity policy.", 0),)

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "soft-anti-affinity"

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return _signed_member_counts(hosts, request, -1)


def _signed_member_counts(hosts: HostTable, request: Request, sign: int) -> Vector:
    """Return `sign` times the number of members in each node's topology domain, such as its host or its rack.

    The server group's `over` field is the topology key. If a host has no label with that key, it gets the lowest value.
    """
    # `-x` and `-1 * x` would turn a count of zero into -0.0. Writing `0 - x` and `0 + ...` avoids that.
    if request.group is None or request.group.over == HOST:
        return hosts.members(request) if sign > 0 else 0 - hosts.members(request)
    domains, topology_key = hosts.domains, request.group.over
    members = group_members(domains.topology_counts, request, hosts.group(request).by_host, topology_key)
    counts = 0 + sign * domains.counts(members)
    counts[NO_DOMAIN] = counts.min() - 1
    return counts.take(domains.codes(topology_key))
