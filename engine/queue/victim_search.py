"""Searches the whole shard for instances to preempt (victims), so that all requests of a gang fit at once.

A gang is a set of requests that are placed together or not at all. An occupant is a possible victim: an instance, or
all instances of a placed gang. An occupant's "level" is its priority, or minus infinity if it is already leaving.

A search of one node at a time, for one instance at a time, would miss three kinds of victims: those in another topology
domain, those that block the gang only by a rule such as anti-affinity, and those that block it only by using its quota.

Removing an occupant usually cannot harm the gang. The search therefore removes many occupants at once, and then spares
those that need not leave. Two kinds of occupants cannot simply all be removed, so the search tries subsets of them:

- "Counted" occupants match an affinity or spread rule of the gang, so the gang may need some of them to stay.
- Occupants under a disruption budget might exceed that budget if they all left together.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import Vector
from shardsched.engine.framework.colocation import count_fitting
from shardsched.engine.queue.backtracking import has_capacity
from shardsched.engine.queue.occupancy import Occupancy, Occupant, cost_of
from shardsched.engine.queue.victim_trials import VictimTrials, WorkLimitReached
from shardsched.engine.queue.victims import VictimChoice
from shardsched.model.labels import relations
from shardsched.model.requests.request import Request

# In `_small_sets`, the number of nodes to empty grows by this factor from one set of victims to the next.
_NODE_COUNT_FACTOR = 4
# The search has a limit on its work. One unit of work is the cost of finding a host for one instance.
_WORK_PER_BUDGET_CHECK = 0.1
_OCCUPANTS_SCANNED_PER_WORK_UNIT = 200


class _VictimCandidates(NamedTuple):
    """The occupants whose removal could make a difference. A removal can harm the gang only if it is from `counted`."""

    counted: list[Occupant]  # These match an affinity or spread rule of the gang.
    repelling: list[Occupant]  # Anti-affinity keeps the gang away from these.
    holding_quota: list[Occupant]  # These belong to the gang's project, which is short of quota.
    by_node: list[list[Occupant]]  # One list per node that could host a gang instance, the emptiest node first.

    @property
    def uncounted(self) -> list[Occupant]:
        return _distinct(self.repelling, self.holding_quota, *self.by_node)


class VictimSearch:
    def __init__(self, trials: VictimTrials, occupancy: Occupancy, priority: int) -> None:
        self.is_cut_off = False  # True once the search has stopped at its work limit.
        self._trials, self._occupancy, self._priority = trials, occupancy, priority
        self._hosts = trials.planner.hosts
        # A shape is a request without its id and instance names.
        self._distinct_requests = list({request.shape: request for request in trials.requests}.values())
        # The free amounts are copied now, so the search must be created before any occupant is removed from the table.
        self._free = {
            name: self._hosts.free(name).copy() for request in self._distinct_requests for name in request.resources
        }

    def find(self, below_level: float = math.inf) -> VictimChoice | None:
        """Return victims whose highest priority is as low as possible, and lower than `below_level`."""
        levels = [level for level in self._occupancy.levels(self._priority) if level < below_level]
        # This is a binary search over the levels. To try a level is to allow victims up to that level. The lower bound
        # is the lowest level at which the victims would free enough capacity.
        low, high = bisect.bisect_left(levels, True, key=self._has_capacity), len(levels)
        # The highest level is tried first, because if it fails, no lower level can succeed.
        best, index = None, high - 1
        try:
            while low < high:
                if choice := self._find_up_to(levels[index]):
                    best, high = choice, bisect.bisect_left(levels, cost_of(choice.victims)[0])
                else:
                    low = index + 1
                index = (low + high) // 2
        except WorkLimitReached:
            self.is_cut_off = True
        return best

    def _available(self, name: str, level: float) -> Vector:
        return self._free[name] + self._occupancy.freeable(name, self._priority, level)

    def _has_capacity(self, level: float) -> bool:
        available = {name: self._available(name, level) for name in self._free}
        return has_capacity(self._trials.planner, self._trials.requests, available.__getitem__)

    def _find_up_to(self, level: float) -> VictimChoice | None:
        trials, allows, candidates = self._trials, self._occupancy.allows, self._candidates(level)
        uncounted = candidates.uncounted
        if not trials.frees_enough_quota([*candidates.holding_quota, *candidates.counted]):
            return None
        for victims in self._small_sets(candidates):
            if choice := trials.try_without(victims):
                return trials.spare_in_bulk(choice)
        with_budget = [occupant for occupant in uncounted if occupant.has_budget]
        without_budget = [occupant for occupant in uncounted if not occupant.has_budget]
        for counted in self._subsets_of_counted(candidates.counted):
            # First ignore the disruption budgets. If the gang still does not fit, fewer victims cannot help.
            if not (choice := trials.try_without([*uncounted, *counted])):
                continue
            if allows((choice := trials.spare_in_bulk(choice)).victims):
                return choice
            for budgeted in self._allowed_subsets(with_budget, counted):
                if choice := trials.try_without([*without_budget, *budgeted, *counted]):
                    return trials.spare_in_bulk(choice)
        return None

    def _small_sets(self, candidates: _VictimCandidates) -> Iterator[list[Occupant]]:
        """Yield sets of victims that empty only some of the nodes. Such sets are quick to try, and tend to be small."""
        holding_quota = (occupant for occupant in candidates.holding_quota if not occupant.has_budget)
        for_quota, _ = self._trials.take_for_quota(holding_quota)
        node_count = self._trials.instance_count
        while node_count < len(candidates.by_node):
            occupants = _distinct(candidates.repelling, for_quota, *candidates.by_node[:node_count])
            yield [occupant for occupant in occupants if not occupant.has_budget]
            node_count *= _NODE_COUNT_FACTOR

    def _subsets_of_counted(self, counted: Sequence[Occupant]) -> Iterator[Sequence[Occupant]]:
        yield ()
        # A large shard has too many subsets to try. Removing all of the counted occupants often succeeds at once, so
        # that is tried early.
        if counted:
            yield counted
        yield from (subset for subset in self._allowed_subsets(counted, ()) if 0 < len(subset) < len(counted))

    def _allowed_subsets(self, pool: Sequence[Occupant], others: Sequence[Occupant]) -> Iterator[Sequence[Occupant]]:
        """Yield subsets of `pool`, smallest first.

        Skip a subset if removing both the subset and `others` would exceed a disruption budget.
        """
        for size in range(len(pool) + 1):
            has_allowed_subset = False
            for subset in combinations(pool, size):
                self._trials.spend(_WORK_PER_BUDGET_CHECK)
                if self._occupancy.allows([*others, *subset]):
                    has_allowed_subset = True
                    yield subset
            if not has_allowed_subset:
                return

    def _candidates(self, level: float) -> _VictimCandidates:
        occupancy, planner = self._occupancy, self._trials.planner
        up_to_level = (each for each in occupancy.occupants if each.priority < self._priority and each.level <= level)
        allowed = [occupant for occupant in up_to_level if not occupant.has_budget or occupancy.allows([occupant])]
        self._trials.spend(len(occupancy.occupants) / _OCCUPANTS_SCANNED_PER_WORK_UNIT)
        # Equal requests are one Python object. Keyed by `id()`, each is therefore compared with the gang only once.
        requests = {id(placed.request): placed.request for occupant in allowed for placed in occupant.instances}
        counted_ids = {key for key, other in requests.items() if self._is_counted_by_gang(other)}
        counted = _occupants_with_requests(allowed, counted_ids)
        uncounted = set(allowed).difference(counted)
        repelling_ids = {key for key, other in requests.items() if self._is_repelled_by(other)}
        repelling = _occupants_with_requests(allowed, repelling_ids)
        project = self._distinct_requests[0].project
        holding_quota = [
            occupant
            for occupant in allowed
            if self._trials.quota_shortfall and occupant.instances[0].request.project == project
        ]
        holding_quota.sort(
            key=lambda occupant: (occupant.level, -sum(occupant.instances[0].request.resources.values()))
        )
        usable = np.zeros(len(self._hosts), bool)
        available = {name: self._available(name, level) for name in self._free}
        for request in self._distinct_requests:
            fitting = count_fitting(self._hosts, available.__getitem__, request.resources)
            usable |= planner.eligible_nodes(request) & (fitting > 0)
        rows = sorted(np.flatnonzero(usable).tolist(), key=occupancy.instance_counts.__getitem__)
        groups = [repelling, holding_quota, *map(occupancy.on_row, rows)]
        repelling, holding_quota, *by_node = ([each for each in group if each in uncounted] for group in groups)
        return _VictimCandidates(counted, repelling, holding_quota, by_node)

    def _is_counted_by_gang(self, other: Request) -> bool:
        """Return whether an affinity or spread rule of the gang counts the other request's instances."""
        return any(
            relations.affinity_keys(request, other) or relations.spread_keys(request, other)
            for request in self._distinct_requests
        )

    def _is_repelled_by(self, other: Request) -> bool:
        """Return whether anti-affinity keeps the gang away from the other request's instances."""
        return any(relations.anti_affinity_keys(request, other) for request in self._distinct_requests)


def _occupants_with_requests(occupants: Sequence[Occupant], request_ids: set[int]) -> list[Occupant]:
    """Return the occupants that have an instance whose request object has one of these ids."""
    if not request_ids:
        return []
    return [each for each in occupants if any(id(placed.request) in request_ids for placed in each.instances)]


def _distinct(*groups: Sequence[Occupant]) -> list[Occupant]:
    return list(dict.fromkeys(occupant for group in groups for occupant in group))
