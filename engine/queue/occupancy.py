"""Tracks the instances that could be preempted, and computes how much capacity they would free on each node.

An "occupant" is an instance, or a whole gang (instances that were placed together and are preempted together). A
"victim" is an occupant that is chosen for preemption. A "row" is a node's row in the host table.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed, DisruptionStatus
from shardsched.model.requests.request import Request

# The cost of a set of victims is their highest priority, their number of instances, and the sum of their priorities.
# Victims that were already leaving cost nothing.
Cost = tuple[float, float, float]
NO_COST: Cost = (-math.inf, 0, 0)

_OTHER_SHARD = -1  # Stands in for the row of a gang member whose node is in another shard.


@dataclass(eq=False)
class Occupant:
    """The unit of preemption, which is an instance or a whole gang."""

    instances: Sequence[PlacedInstance]
    priority: int
    is_leaving: bool  # True if the occupant has already been chosen as a victim.

    @property
    def level(self) -> float:
        """The occupant's priority, or minus infinity if it is already leaving. Lower levels are preempted first."""
        return -math.inf if self.is_leaving else self.priority

    @cached_property
    def has_budget(self) -> bool:
        return any(placed.request.disruption_budget for placed in self.instances)

    def frees(self, node_id: int) -> Counter[str]:
        freed: Counter[str] = Counter()
        for placed in self.instances:
            if placed.node_id == node_id:
                freed.update(placed.request.resources)
        return freed


def cost_of(victims: Iterable[Occupant]) -> Cost:
    priorities = [occupant.priority for occupant in victims if not occupant.is_leaving for _ in occupant.instances]
    return (max(priorities), len(priorities), sum(priorities)) if priorities else NO_COST


class Occupancy:
    """The occupants that may be preempted. A victim chosen for one request counts as leaving for later requests.

    `leaving` names the instances that have already been preempted. `overdue` names the preempted instances that did not
    stop in time. In the methods, `below_priority` is the priority of the preempting request. Only occupants with a
    lower priority can be victims.
    """

    def __init__(
        self,
        hosts: HostTable,
        instances: Iterable[PlacedInstance],
        leaving: Collection[str],
        overdue: Collection[str],
        budgets: Mapping[str, DisruptionStatus],
    ) -> None:
        self._singles, self._gangs = singles, gangs = _group_by_gang(instances, overdue)
        self._budgets_left, self._leaving, self._row_count = DisruptionsAllowed(budgets), set(leaving), len(hosts)
        # These three arrays have a value for each occupant. The gangs come after the single instances.
        self._sizes = np.concatenate((np.ones(len(singles)), [len(gang) for gang in gangs]))
        priorities = [placed.request.priority for placed in singles]
        priorities += [max(placed.request.priority for placed in gang) for gang in gangs]
        self._occupant_priorities = np.array(priorities, float)
        is_leaving = [placed.instance in leaving for placed in singles]
        is_leaving += [all(placed.instance in leaving for placed in gang) for gang in gangs]
        self._is_leaving = np.array(is_leaving, bool)
        # The remaining arrays have an "entry" for each instance in this shard, sorted by row and then by priority.
        # `_owners` has the index of each entry's occupant. `_first_entries` has the index of each row's first entry.
        entries = [*singles, *chain.from_iterable(gangs)]
        owners = np.repeat(np.arange(len(self)), self._sizes.astype(np.intp))
        row_of_id = {node.id: row for row, node in enumerate(hosts.nodes)}
        rows = np.array([row_of_id.get(placed.node_id, _OTHER_SHARD) for placed in entries], np.intp)
        order = np.lexsort((self._occupant_priorities[owners], rows))
        order = order[rows[order] != _OTHER_SHARD]
        self._rows, self._owners = rows[order], owners[order]
        self._priorities = self._occupant_priorities[self._owners]
        self._requests = [entries[index].request for index in order.tolist()]
        self._first_entries = np.searchsorted(self._rows, np.arange(len(hosts) + 1))
        # Most searches examine only a few nodes, so an `Occupant` is created when it is first needed.
        self._by_index: dict[int, Occupant] = {}
        self._index_of: dict[Occupant, int] = {}
        self._amount_columns: dict[str, Vector] = {}

    def __len__(self) -> int:
        return len(self._sizes)

    @cached_property
    def occupants(self) -> list[Occupant]:
        return [self._occupant(index) for index in range(len(self))]

    @property
    def instance_counts(self) -> Vector:
        """For each node, how many of its instances are part of an occupant."""
        return np.diff(self._first_entries).astype(np.float64)

    def on_row(self, row: int) -> list[Occupant]:
        owners = self._owners[self._first_entries[row] : self._first_entries[row + 1]]
        return [self._occupant(index) for index in dict.fromkeys(owners.tolist())]

    def levels(self, below_priority: int) -> list[float]:
        """Return the distinct values of `Occupant.level` among the possible victims, lowest first."""
        levels: list[float] = np.unique(self._levels()[self._priorities < below_priority]).tolist()
        return levels

    def freeable(self, resource_class: str, below_priority: int, level: float) -> Vector:
        """Return the amount that each node would gain if all possible victims up to this `Occupant.level` left."""
        would_leave = (self._priorities < below_priority) & (self._levels() <= level)
        return self._sum_by_row(self._amounts(resource_class) * would_leave)

    def rows_by_least_cost(
        self, eligible: Mask, shortfalls: Mapping[str, Vector], below_priority: int, excluded: Iterable[Occupant]
    ) -> Iterator[tuple[Cost, int]]:
        """Yield (lower bound of the cost, row) for each row where victims could free `shortfalls`, cheapest first."""
        is_excluded = np.zeros(len(self), bool)
        is_excluded[[self._index_of[occupant] for occupant in excluded]] = True
        rows, is_preemptible = self._rows, (self._priorities < below_priority) & ~is_excluded[self._owners]
        is_leaving = is_preemptible & self._is_leaving[self._owners]
        is_staying = is_preemptible & ~is_leaving
        # These amounts will still be missing on each node after its leaving occupants are gone.
        missing = {name: gap - self._sum_by_row(self._amounts(name) * is_leaving) for name, gap in shortfalls.items()}
        # An entry is sufficient if it and the earlier entries of its node together free the missing amounts.
        is_sufficient = is_staying.copy()
        # A node needs no new victim if it has occupants that are already leaving, and they free enough.
        needs_no_victim = self._sum_by_row(is_leaving.astype(np.float64)) > 0
        for name, gap in missing.items():
            totals = np.concatenate(([0], np.cumsum(self._amounts(name) * is_staying)))
            is_sufficient &= totals[1:] - totals[self._first_entries[rows]] >= gap[rows]
            needs_no_victim &= gap <= 0
        yield from ((NO_COST, row) for row in np.flatnonzero(eligible & needs_no_victim).tolist())
        # Compute a lower bound for each of the three parts of `Cost`. The victims' highest priority is at least the
        # priority of the node's first sufficient entry.
        priority_bounds = self._min_by_row(self._priorities, is_sufficient)
        candidates = np.flatnonzero(eligible & ~needs_no_victim & (priority_bounds < math.inf))
        may_be_victim = is_staying & (self._priorities <= priority_bounds[rows])
        # The number of preempted instances is at least the number in the smallest occupant, and at least the missing
        # amount divided by the most that one instance frees.
        counts = self._min_by_row(self._sizes[self._owners], may_be_victim)[candidates]
        for name, gap in missing.items():
            largest = -self._min_by_row(-self._amounts(name), may_be_victim)[candidates]
            counts = np.maximum(counts, np.ceil(gap[candidates] / np.maximum(largest, 1)))
        # To bound the sum of the priorities, assume that one instance has the priority in `priority_bounds`, and that
        # every other instance has the lowest priority among the node's possible victims.
        lowest: Vector = self._min_by_row(self._priorities, may_be_victim)[candidates]
        priority_sums = np.add(priority_bounds[candidates], np.multiply(counts - 1, lowest))
        for index in np.lexsort((priority_sums, counts, priority_bounds[candidates])).tolist():
            row = int(candidates[index])
            yield (float(priority_bounds[row]), float(counts[index]), float(priority_sums[index])), row

    def allows(self, victims: Iterable[Occupant]) -> bool:
        """Return whether the disruption budgets allow these victims."""
        return not self._budgets_left.broken_by(self._new_disruptions(each for each in victims if each.has_budget))

    def preempt(self, occupants: Sequence[Occupant]) -> None:
        """Mark the occupants as leaving, and count them against their disruption budgets."""
        self._budgets_left.spend(self._new_disruptions(occupants))
        for occupant in occupants:
            occupant.is_leaving = self._is_leaving[self._index_of[occupant]] = True
            self._leaving.update(placed.instance for placed in occupant.instances)

    def _occupant(self, index: int) -> Occupant:
        if (occupant := self._by_index.get(index)) is None:
            single_count = len(self._singles)
            instances = [self._singles[index]] if index < single_count else self._gangs[index - single_count]
            occupant = Occupant(instances, int(self._occupant_priorities[index]), bool(self._is_leaving[index]))
            self._by_index[index], self._index_of[occupant] = occupant, index
        return occupant

    def _new_disruptions(self, victims: Iterable[Occupant]) -> list[Request]:
        return [
            placed.request for victim in victims for placed in victim.instances if placed.instance not in self._leaving
        ]

    def _levels(self) -> Vector:
        return np.where(self._is_leaving[self._owners], -math.inf, self._priorities)

    def _amounts(self, name: str) -> Vector:
        if name not in self._amount_columns:
            self._amount_columns[name] = np.array([each.resources.get(name, 0) for each in self._requests], np.float64)
        return self._amount_columns[name]

    def _sum_by_row(self, values: Vector) -> Vector:
        return np.bincount(self._rows, values, self._row_count).astype(np.float64)

    def _min_by_row(self, values: Vector, among: Mask) -> Vector:
        """Return each node's smallest value over its entries that are in `among`, or infinity if there are none."""
        smallest, occupied = np.full(self._row_count, math.inf), np.flatnonzero(self.instance_counts)
        smallest[occupied] = np.minimum.reduceat(np.where(among, values, math.inf), self._first_entries[occupied])
        return smallest


def _group_by_gang(
    instances: Iterable[PlacedInstance], overdue: Collection[str]
) -> tuple[list[PlacedInstance], list[list[PlacedInstance]]]:
    """Return the single instances and the gangs. A victim that did not stop in time is left out, with its gang."""
    singles: list[PlacedInstance] = []
    gangs: dict[str | None, list[PlacedInstance]] = {}
    for placed in instances:
        if placed.request.gang:
            gangs.setdefault(placed.request.gang_key, []).append(placed)
        elif placed.instance not in overdue:
            singles.append(placed)
    return singles, [gang for gang in gangs.values() if not any(placed.instance in overdue for placed in gang)]
