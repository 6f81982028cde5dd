"""A group's hard rules."""

import numpy as np

from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.request import Request

IN_TRANSIT = "the group is moving, and takes no member until that move is confirmed or reverted"


class ServerGroupAffinityFilter(Filter):
    """The host holds a member of the affinity group, unless the group has none yet."""

    name = "group"

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.binds_host

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if hosts.group(request).is_in_transit:
            return np.zeros(len(hosts), bool)
        return hosts.members(request) > 0 if hosts.group(request).by_host else np.ones(len(hosts), bool)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if hosts.group(request).is_in_transit:
            return IN_TRANSIT
        if hosts.members(request).any():
            return "affinity needs the group's host, which an earlier step removed"
        shards = ", ".join(sorted(set(hosts.group(request).shard_of.values())))
        return f"affinity needs the group's host, and the group is elsewhere, in shard {shards}"


class ServerGroupAntiAffinityFilter(Filter):
    """The host holds fewer members of the group than `max_per_host`, which anti-affinity sets to 1 by default."""

    name = "group"

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.host_limit is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        below = hosts.members(request) < _limit(request)
        return below | hosts.named(request.terms.own_hosts) if request.terms and request.terms.own_hosts else below

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"each already holds as many of the group's members as it may, which is {_limit(request)}"


def _limit(request: Request) -> int:
    return (request.group and request.group.host_limit) or 0
