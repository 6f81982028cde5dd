"""The Preemption plugin, which chooses the lowest-priority victims and, on a tie, the fewest victims."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain, combinations, islice

from shardsched.engine.plugins.base import Plugin
from shardsched.engine.queue.victims import Occupant, Vacancy

# The choice is optimal within these limits. Nodes with the lowest-priority instances are examined first.
_MAX_NODES = 300
_MAX_VICTIM_SETS = 3000

# The highest priority among the new victims, their number of instances, and the sum of their priorities.
Cost = tuple[float, int, int]
_NO_COST: Cost = (float("-inf"), 0, 0)


class Preemption(Plugin):
    def make_room(self, vacancy: Vacancy) -> tuple[int, Sequence[Occupant]] | None:
        best: tuple[Cost, int, list[Occupant]] | None = None
        for candidate in sorted(islice(_candidate_nodes(vacancy), _MAX_NODES), key=lambda node: node.least_cost):
            if best and best[0] <= candidate.least_cost:
                break
            if (victims := candidate.victims()) and (best is None or _cost(victims) < best[0]):
                best = _cost(victims), candidate.row, victims
        return best and best[1:]


class _CandidateNode:
    """Searches for victims on one node. It skips the sets that free too little, and runs the filters on the rest."""

    def __init__(self, vacancy: Vacancy, row: int, occupants: Sequence[Occupant]) -> None:
        self._vacancy, self.row = vacancy, row
        self._shortfall = vacancy.shortfall(row)
        self._frees = {occupant: occupant.frees(vacancy.hosts.nodes[row].id) for occupant in occupants}
        self._leaving = [occupant for occupant in occupants if occupant.is_leaving]
        staying = [occupant for occupant in occupants if not occupant.is_leaving]
        staying.sort(key=lambda occupant: (occupant.priority, self._size(occupant)))
        levels = sorted({occupant.priority for occupant in staying})
        pools = [[occupant for occupant in staying if occupant.priority <= level] for level in levels]
        # A pool lists the possible victims up to a priority level. Try an empty pool first if some occupants are
        # already leaving, because their departure may free enough capacity without new victims.
        pools = [[], *pools] if self._leaving else pools
        self.pools = [pool for pool in pools if self._covers([*self._leaving, *pool])]

    @property
    def least_cost(self) -> Cost:
        if not (pool := self.pools[0]):
            return _NO_COST
        count = self._fewest(pool)
        return pool[-1].priority, count, pool[-1].priority + (count - 1) * pool[0].priority

    def victims(self) -> list[Occupant] | None:
        for pool in self.pools:
            if self._fits(pool) and (victims := self._cheapest(pool)) is not None:
                return self._without_unneeded([*self._leaving, *victims], self._leaving)
        return None

    def _cheapest(self, pool: Sequence[Occupant]) -> list[Occupant] | None:
        # Start with every occupant as a victim, and keep as many running as possible: first those with a disruption
        # budget, then those with a high priority, then the small ones.
        order = sorted(pool, key=lambda occupant: (not _has_budget(occupant), -occupant.priority, self._size(occupant)))
        needed_victims = self._without_unneeded([*self._leaving, *pool], order)
        greedy = [victim for victim in needed_victims if not victim.is_leaving]
        best = greedy if self._vacancy.allows(greedy) else None
        sizes = range(self._fewest(pool), len(pool) + 1)
        for victims in islice(chain.from_iterable(combinations(pool, size) for size in sizes), _MAX_VICTIM_SETS):
            if best is not None and len(victims) > _cost(best)[1]:
                break
            is_better = best is None or self._rank(victims) < self._rank(best)
            if is_better and self._fits(victims) and self._vacancy.allows(victims):
                best = list(victims)
        return best

    def _without_unneeded(self, victims: list[Occupant], spared_in_order: Sequence[Occupant]) -> list[Occupant]:
        for occupant in spared_in_order:
            others = [victim for victim in victims if victim is not occupant]
            if self._covers(others) and self._vacancy.fits_without(self.row, others):
                victims = others
        return victims

    def _fits(self, victims: Collection[Occupant]) -> bool:
        removed = [*self._leaving, *victims]
        return self._covers(removed) and self._vacancy.fits_without(self.row, removed)

    def _covers(self, removed: Collection[Occupant]) -> bool:
        return all(sum(self._frees[victim][name] for victim in removed) >= gap for name, gap in self._shortfall.items())

    def _fewest(self, pool: Sequence[Occupant]) -> int:
        counts = [1]
        for name, missing in self._shortfall.items():
            largest = sorted((self._frees[occupant][name] for occupant in pool), reverse=True)
            sums = accumulate(largest, initial=sum(self._frees[occupant][name] for occupant in self._leaving))
            counts.append(sum(freed < missing for freed in sums))
        return max(counts)

    def _size(self, occupant: Occupant) -> float:
        return sum(self._frees[occupant][name] / missing for name, missing in self._shortfall.items())

    def _rank(self, victims: Collection[Occupant]) -> tuple[Cost, float]:
        return _cost(victims), sum(map(self._size, victims))


def _candidate_nodes(vacancy: Vacancy) -> Iterator[_CandidateNode]:
    occupied = [(row, occupants) for row in vacancy.rows() if (occupants := vacancy.occupants(row))]
    occupied.sort(key=lambda pair: min((not occupant.is_leaving, occupant.priority) for occupant in pair[1]))
    return (candidate for pair in occupied if (candidate := _CandidateNode(vacancy, *pair)).pools)


def _cost(victims: Collection[Occupant]) -> Cost:
    priorities = [occupant.priority for occupant in victims if not occupant.is_leaving for _ in occupant.instances]
    return (max(priorities), len(priorities), sum(priorities)) if priorities else _NO_COST


def _has_budget(occupant: Occupant) -> bool:
    return any(placed.request.disruption_budget for placed in occupant.instances)
