"""A group's soft policies."""

from shardsched.api.plugins import Option
from shardsched.api.request import Request
from shardsched.engine.columns import Vector
from shardsched.engine.plugins import Weigher
from shardsched.engine.table import HostTable


class ServerGroupSoftAffinityWeigher(Weigher):
    """Prefers the hosts with the most members of a soft-affinity group."""

    multiplier_option = "soft_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How strongly a soft-affinity group keeps together.", 0),)

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "soft-affinity"

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.members(request)


class ServerGroupSoftAntiAffinityWeigher(Weigher):
    """Prefers the hosts with the fewest members of a soft-anti-affinity group."""

    multiplier_option = "soft_anti_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How strongly a soft-anti-affinity group keeps apart.", 0),)

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "soft-anti-affinity"

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return 0 - hosts.members(request)
