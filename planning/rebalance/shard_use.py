"""Holds the levels of all resources on one shard's hosts, and finds the destinations that are worth a move."""

from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.planning.rebalance.resource_levels import InstanceUse, PeakLevels, SteadyLevels
from shardsched.planning.rebalance.use import FleetUse, HostUse

_NO_USE = HostUse({}, {})


class SourceHost(NamedTuple):
    """A host on which levelling tries to lower the use of one resource. `row` is its row in the host table."""

    host: str
    row: int
    resource: str


class Destinations(NamedTuple):
    """What each host of the shard is worth as the destination of one instance."""

    worthwhile: Mask
    gains: Vector
    preferences: Vector  # The highest is the best.


class ShardUse:
    """The level of each resource on each host. A level is a fraction of the resource's capacity."""

    def __init__(self, hosts: HostTable, use: FleetUse, min_gap: float) -> None:
        self._use = use
        host_uses = [use.hosts.get(node.host, _NO_USE) if node.enabled else _NO_USE for node in hosts.nodes]
        varying_resources = {name for host in host_uses for name in host.variances}
        self.resources = {
            name: (PeakLevels if name in varying_resources else SteadyLevels)(name, host_uses, min_gap)
            for name in sorted({name for host in host_uses for name in host.capacity})
        }

    def add(self, row: int, instance: str, count: int) -> None:
        for name, resource in self.resources.items():
            resource.add(row, self._use_of(instance, name), count)

    def level(self, source: SourceHost) -> float:
        return self.resources[source.resource].levels.item(source.row)

    def relief(self, source: SourceHost, instance: str) -> float:
        """Return how far the source's level falls if the instance leaves."""
        return self.resources[source.resource].relief(source.row, self._use_of(instance, source.resource))

    def lowest_level(self, resource: str, nodes: Mask | None = None) -> float:
        return float(np.min(self.resources[resource].levels, initial=np.inf, where=True if nodes is None else nodes))

    def max_gain(self, source: SourceHost, instance: str, lowest: float, instance_count: int) -> float:
        use = self._use_of(instance, source.resource)
        return self.resources[source.resource].max_gain(source.row, use, lowest, instance_count)

    def destinations(self, source: SourceHost, instance: str, instance_count: int) -> Destinations:
        """A destination must gain enough, stay below its limits, and not end up as high as the source is."""
        relieved = self.resources[source.resource]
        gains = relieved.gains(source.row, self._use_of(instance, source.resource), instance_count)
        worthwhile, highest_levels = gains > 0, np.zeros(len(gains))
        for name in self.resources.keys() & self._use.instances[instance].keys():
            resource, use = self.resources[name], self._use_of(instance, name)
            after = resource.levels + resource.rises(use)
            worthwhile &= (after < resource.limits) | np.isinf(resource.limits)
            if any(use):
                highest_levels = np.maximum(highest_levels, after)
        worthwhile &= highest_levels < self.level(source)
        return Destinations(worthwhile, gains, relieved.preferences(gains, highest_levels))

    def _use_of(self, instance: str, resource: str) -> InstanceUse:
        amounts, variances = self._use.instances.get(instance, {}), self._use.variances.get(instance, {})
        return InstanceUse(amounts.get(resource, 0), variances.get(resource, 0))
