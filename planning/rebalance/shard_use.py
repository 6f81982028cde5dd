"""Tracks resource use on one shard's hosts, and calculates whether a move between two hosts is worthwhile.

Levelling evens out resource use by moving instances from the fullest hosts to the emptiest.
"""

from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.planning.rebalance.use import Amounts, FleetUse, HostUse

_NO_USE = HostUse({}, {})


class SourceHost(NamedTuple):
    """A host on which levelling tries to lower the use of one resource. `row` is its row in the host table."""

    host: str
    row: int
    resource: str


class ShardUse:
    """The level of each resource on each host, which is the fraction of the resource that is in use.

    The level is infinite for a host that levelling must leave alone.
    """

    def __init__(self, hosts: HostTable, use: FleetUse, min_gap: float) -> None:
        self._min_gap = min_gap
        host_uses = [use.hosts.get(node.host, _NO_USE) if node.enabled else _NO_USE for node in hosts.nodes]
        self.levels: dict[str, Vector] = {}
        self._per_unit: dict[str, Vector] = {}  # How much one unit of the resource adds to each host's level.
        # A limit is a level at which a resource counts as overloaded. See `HostUse.limits`.
        self._host_limits = [host.limits for host in host_uses]
        limited = {name for host in host_uses for name in host.limits}
        self._limits = {name: np.array([host.limits.get(name, np.inf) for host in host_uses]) for name in limited}
        for name in sorted({name for host in host_uses for name in host.capacity}):
            capacity = np.array([host.capacity.get(name, 0) for host in host_uses], np.float64)
            used = np.array([host.used.get(name, 0) for host in host_uses], np.float64)
            self._per_unit[name] = np.divide(1, capacity, out=np.zeros(len(host_uses)), where=capacity > 0)
            self.levels[name] = np.where(capacity > 0, used * self._per_unit[name], np.inf)

    def add(self, row: int, amounts: Amounts, count: int) -> None:
        for name in amounts.keys() & self.levels.keys():
            self.levels[name][row] += count * amounts[name] * self._per_unit[name][row]

    def level(self, source: SourceHost) -> float:
        return self.levels[source.resource].item(source.row)

    def relief(self, source: SourceHost, amounts: Amounts) -> float:
        """Return how far the source's level falls if these amounts leave."""
        return amounts.get(source.resource, 0) * self._per_unit[source.resource].item(source.row)

    def lowest_level(self, resource: str, nodes: Mask | None = None) -> float:
        return float(np.min(self.levels[resource], initial=np.inf, where=True if nodes is None else nodes))

    def may_gain(self, source: SourceHost, amounts: Amounts, lowest: float) -> bool:
        """Check cheaply whether a move might be worthwhile. `lowest` is a lower bound on the destinations' levels."""
        has_reached_limit = self.level(source) >= self._host_limits[source.row].get(source.resource, 0)
        return has_reached_limit and self.level(source) - self.relief(source, amounts) / 2 - lowest >= self._min_gap

    def highest_levels_after(self, amounts: Amounts) -> Vector:
        """Return each host's highest level, among the resources in `amounts`, if the host received those amounts."""
        names = (name for name in self.levels if amounts.get(name))
        highest: Vector = np.max([self.levels[name] + amounts[name] * self._per_unit[name] for name in names], axis=0)
        return highest

    def worthwhile_destinations(self, source: SourceHost, amounts: Amounts, highest_levels: Vector) -> Mask:
        """Return the hosts whose level is far enough below the source's, and would stay below the source's old level.

        The gap between the two levels is measured as if half of the amounts had moved. A move that would only swap the
        two levels therefore has a gap of 0.
        """
        name, level = source.resource, self.level(source)
        halfway = self.levels[name] + amounts[name] / 2 * self._per_unit[name]
        gap = level - self.relief(source, amounts) / 2 - halfway
        destinations: Mask = (gap >= self._min_gap) & (highest_levels < level)
        for limited in amounts.keys() & self._limits.keys():
            destinations &= self.levels[limited] + amounts[limited] * self._per_unit[limited] < self._limits[limited]
        return destinations

    def gain(self, source: SourceHost, amounts: Amounts, row: int) -> float:
        """Return how far a move to this row lowers the higher of the two hosts' levels."""
        name = source.resource
        destination_after = self.levels[name].item(row) + amounts[name] * self._per_unit[name].item(row)
        return min(self.relief(source, amounts), self.level(source) - destination_after)
