"""The Preemption plugin, which chooses the lowest-priority victims and, on a tie, the fewest victims.

An occupant is an instance, or a gang of instances that must be preempted together. A `Vacancy` describes the instance
that found no host, and gives access to the occupants that it may preempt.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, chain, combinations
from typing import NamedTuple

from shardsched.engine.plugins.base import Plugin
from shardsched.engine.queue.occupancy import NO_COST, Cost, Occupant, cost_of
from shardsched.engine.queue.victims import Vacancy

# If the search reaches one of these limits, it sets `Vacancy.is_cut_off`. Otherwise it finds the cheapest victims.
# Each node has a lower bound for the cost of its victims, and the nodes with the lowest bounds are examined first.
_MAX_NODES = 300
_MAX_VICTIM_SETS = 3000


class _NodeChoice(NamedTuple):
    cost: Cost
    row: int
    victims: list[Occupant]


class Preemption(Plugin):
    def make_room(self, vacancy: Vacancy) -> tuple[int, Sequence[Occupant]] | None:
        best: _NodeChoice | None = None
        examined = 0
        for least_cost, row in vacancy.rows_by_least_cost():
            if best and best.cost <= least_cost:
                break
            if examined == _MAX_NODES:
                vacancy.is_cut_off = True
                break
            candidate = _CandidateNode(vacancy, row, vacancy.occupants(row))
            if not candidate.pools:
                continue
            examined += 1
            if best and best.cost <= candidate.least_cost:
                continue
            if (victims := candidate.victims()) and (best is None or cost_of(victims) < best.cost):
                best = _NodeChoice(cost_of(victims), row, victims)
        return (best.row, best.victims) if best else None


class _CandidateNode:
    """Searches for victims on one node. The filters run only for the sets of victims that free enough capacity."""

    def __init__(self, vacancy: Vacancy, row: int, occupants: Sequence[Occupant]) -> None:
        self._vacancy, self.row = vacancy, row
        self._shortfall = vacancy.shortfall(row)
        self._freed_by = {occupant: occupant.frees(vacancy.hosts.nodes[row].id) for occupant in occupants}
        self._leaving = [occupant for occupant in occupants if occupant.is_leaving]
        staying = [occupant for occupant in occupants if not occupant.is_leaving]
        staying.sort(key=lambda occupant: (occupant.priority, self._fraction_freed(occupant)))
        priorities = sorted({occupant.priority for occupant in staying})
        # There is one pool of possible victims for each priority. It has the occupants with at most that priority.
        pools = [[occupant for occupant in staying if occupant.priority <= highest] for highest in priorities]
        # Try an empty pool first if some occupants are already leaving, because their departure may free enough
        # capacity without new victims.
        pools = [[], *pools] if self._leaving else pools
        self.pools = [pool for pool in pools if self._frees_enough([*self._leaving, *pool])]

    @property
    def least_cost(self) -> Cost:
        """A lower bound of the victims' cost: their highest priority, their number, and the sum of their priorities."""
        if not (pool := self.pools[0]):
            return NO_COST
        count = self._min_victim_count(pool)
        return pool[-1].priority, count, pool[-1].priority + (count - 1) * pool[0].priority

    def victims(self) -> list[Occupant] | None:
        """Return the cheapest victims from the first pool that can make room, or None."""
        for pool in self.pools:
            if self._makes_room(pool) and (victims := self._cheapest(pool)) is not None:
                return self._without_unneeded([*self._leaving, *victims], self._leaving)
        return None

    def _cheapest(self, pool: Sequence[Occupant]) -> list[Occupant] | None:
        # Start with every occupant as a victim, and keep as many running as possible: first those with a disruption
        # budget, then those with a high priority, then the small ones.
        order = sorted(
            pool, key=lambda occupant: (not occupant.has_budget, -occupant.priority, self._fraction_freed(occupant))
        )
        needed_victims = self._without_unneeded([*self._leaving, *pool], order)
        greedy = [victim for victim in needed_victims if not victim.is_leaving]
        best = greedy if self._vacancy.allows(greedy) else None  # `allows` checks the disruption budgets.
        # The greedy choice may not be the cheapest, or may break a budget, so also try the subsets of the pool.
        sizes = range(self._min_victim_count(pool), len(pool) + 1)
        for tried, victims in enumerate(chain.from_iterable(combinations(pool, size) for size in sizes)):
            # The sets grow in size, and each occupant has at least one instance. Once the size exceeds the number of
            # instances in `best`, no later set can be cheaper.
            if best is not None and len(victims) > cost_of(best)[1]:
                break
            if tried == _MAX_VICTIM_SETS:
                self._vacancy.is_cut_off = True
                break
            is_better = best is None or self._rank(victims) < self._rank(best)
            if is_better and self._makes_room(victims) and self._vacancy.allows(victims):
                best = list(victims)
        return best

    def _without_unneeded(self, victims: list[Occupant], spared_in_order: Sequence[Occupant]) -> list[Occupant]:
        """Try to spare each of `spared_in_order` in turn, and return the victims that must still leave."""
        for occupant in spared_in_order:
            others = [victim for victim in victims if victim is not occupant]
            if self._frees_enough(others) and self._vacancy.fits_without(self.row, others):
                victims = others
        return victims

    def _makes_room(self, victims: Collection[Occupant]) -> bool:
        removed = [*self._leaving, *victims]
        return self._frees_enough(removed) and self._vacancy.fits_without(self.row, removed)

    def _frees_enough(self, removed: Collection[Occupant]) -> bool:
        """Return whether these occupants together free every amount that the node lacks."""
        return all(
            sum(self._freed_by[victim][name] for victim in removed) >= gap for name, gap in self._shortfall.items()
        )

    def _min_victim_count(self, pool: Sequence[Occupant]) -> int:
        """Return a lower bound of how many of the pool's occupants must leave to cover the node's shortfall."""
        counts = [1]
        for name, missing in self._shortfall.items():
            largest = sorted((self._freed_by[occupant][name] for occupant in pool), reverse=True)
            sums = accumulate(largest, initial=sum(self._freed_by[occupant][name] for occupant in self._leaving))
            counts.append(sum(freed < missing for freed in sums))
        return max(counts)

    def _fraction_freed(self, occupant: Occupant) -> float:
        """Return the fraction of the node's shortfall that the occupant frees, summed over the resource classes."""
        return sum(self._freed_by[occupant][name] / missing for name, missing in self._shortfall.items())

    def _rank(self, victims: Collection[Occupant]) -> tuple[Cost, float]:
        return cost_of(victims), sum(map(self._fraction_freed, victims))
