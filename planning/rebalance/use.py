"""The input of levelling (`rebalance --level`): how much of each resource each host and each instance uses."""

from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

from shardsched.planning.rebalance.planned_fleet import PlannedFleet

_LEVELLED_CLASSES: Final[tuple[str, ...]] = ("VCPU", "PCPU", "MEMORY_MB")

# Amounts by the name of a resource. Any names and units will do, but hosts and instances must use the same ones.
Amounts = Mapping[str, float]


class HostUse(NamedTuple):
    used: Amounts
    capacity: Amounts
    # Optional limits on use, as fractions of capacity. If a resource has a limit, levelling lowers its use only on the
    # hosts that have reached the limit. No move may bring its destination up to a limit.
    limits: Amounts = {}


class FleetUse(NamedTuple):
    """The use before any planned move. Levelling leaves alone the hosts and instances that are not listed."""

    hosts: Mapping[str, HostUse]
    instances: Mapping[str, Amounts]  # The amounts that a move takes from one host and adds to another.
    must_stay: Collection[str] = ()  # The instances that levelling may not move.


def allocated_use(fleet: PlannedFleet) -> FleetUse:
    """Return the allocations of CPU and memory. An instance that is moving counts only on its destination."""
    used = {host: dict.fromkeys(_LEVELLED_CLASSES, 0) for host in fleet.nodes_of}
    instances = {}
    for name, placed in fleet.instances.items():
        resources = placed.request.resources
        instances[name] = amounts = {each: resources[each] for each in _LEVELLED_CLASSES if each in resources}
        for resource, amount in amounts.items():
            used[placed.host][resource] += amount
    hosts = {}
    for host, (node, *other_nodes) in fleet.nodes_of.items():
        # Leave out a host that has several nodes, because a move names only a host and cannot choose among its nodes.
        if not other_nodes:
            capacity = {each: node.resources[each].capacity for each in _LEVELLED_CLASSES if each in node.resources}
            hosts[host] = HostUse(used[host], capacity)
    return FleetUse(hosts, instances)
