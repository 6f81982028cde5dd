"""Choosing victims: the least important that will do, and of those the fewest."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain, combinations, islice

from shardsched.engine.framework.plugins import Plugin
from shardsched.engine.queue.victims import Occupant, Vacancy

# The choice is exact within these bounds. Nodes with the least important occupants are looked at first.
_NODES_COMPARED = 300
_SETS_TRIED = 3000

# The highest priority among the new victims, how many instances they are, and the sum of their priorities.
Cost = tuple[float, int, int]
_FREE: Cost = (float("-inf"), 0, 0)


class Preemption(Plugin):
    def make_room(self, vacancy: Vacancy) -> tuple[int, Sequence[Occupant]] | None:
        best: tuple[Cost, int, list[Occupant]] | None = None
        for site in sorted(islice(_sites(vacancy), _NODES_COMPARED), key=lambda site: site.least_cost):
            if best and best[0] <= site.least_cost:
                break
            if (victims := site.victims()) and (best is None or _cost(victims) < best[0]):
                best = _cost(victims), site.row, victims
        return best and best[1:]


class _Site:
    """One node. Amounts only bound the search; the filters have the last word."""

    def __init__(self, vacancy: Vacancy, row: int, occupants: Sequence[Occupant]) -> None:
        self._vacancy, self.row = vacancy, row
        self._short = vacancy.shortfall(row)
        self._frees = {each: each.frees(vacancy.hosts.nodes[row].id) for each in occupants}
        self._leaving = [each for each in occupants if each.is_leaving]
        self._staying = sorted((each for each in occupants if not each.is_leaving), key=self._importance)
        levels = sorted({each.priority for each in self._staying})
        self._pools = [[each for each in self._staying if each.priority <= level] for level in levels]
        self._pools = [pool for pool in ([], *self._pools) if self._covers([*self._leaving, *pool])]
        self._pools = [pool for pool in self._pools if pool or self._leaving]

    @property
    def is_promising(self) -> bool:
        return bool(self._pools)

    @property
    def least_cost(self) -> Cost:
        if not (pool := self._pools[0]):
            return _FREE
        count = self._fewest(pool)
        return pool[-1].priority, count, pool[-1].priority + (count - 1) * pool[0].priority

    def victims(self) -> list[Occupant] | None:
        for pool in self._pools:
            if self._fits(pool) and (found := self._cheapest(pool)) is not None:
                return self._needed([*self._leaving, *found], self._leaving)
        return None

    def _cheapest(self, pool: Sequence[Occupant]) -> list[Occupant] | None:
        # Spared first are those under a budget, then the important, then the small, so that few have to go.
        order = sorted(pool, key=lambda each: (not _has_budget(each), -each.priority, self._size(each)))
        greedy = [each for each in self._needed([*self._leaving, *pool], order) if not each.is_leaving]
        best = greedy if self._vacancy.allows(greedy) else None
        sizes = range(self._fewest(pool), len(pool) + 1)
        for victims in islice(chain.from_iterable(combinations(pool, size) for size in sizes), _SETS_TRIED):
            if best is not None and len(victims) > _cost(best)[1]:
                break
            is_better = best is None or self._rank(victims) < self._rank(best)
            if is_better and self._fits(victims) and self._vacancy.allows(victims):
                best = list(victims)
        return best

    def _needed(self, victims: list[Occupant], spared_in_order: Sequence[Occupant]) -> list[Occupant]:
        for occupant in spared_in_order:
            others = [each for each in victims if each is not occupant]
            if self._covers(others) and self._vacancy.fits_without(self.row, others):
                victims = others
        return victims

    def _fits(self, victims: Collection[Occupant]) -> bool:
        going = [*self._leaving, *victims]
        return self._covers(going) and self._vacancy.fits_without(self.row, going)

    def _covers(self, going: Collection[Occupant]) -> bool:
        return all(sum(self._frees[each][name] for each in going) >= short for name, short in self._short.items())

    def _fewest(self, pool: Sequence[Occupant]) -> int:
        counts = [1]
        for name, short in self._short.items():
            largest = sorted((self._frees[each][name] for each in pool), reverse=True)
            sums = accumulate(largest, initial=sum(self._frees[each][name] for each in self._leaving))
            counts.append(sum(freed < short for freed in sums))
        return max(counts)

    def _size(self, occupant: Occupant) -> float:
        freed: Counter[str] = self._frees[occupant]
        return sum(freed[name] / short for name, short in self._short.items())

    def _importance(self, occupant: Occupant) -> tuple[int, float]:
        return occupant.priority, self._size(occupant)

    def _rank(self, victims: Collection[Occupant]) -> tuple[Cost, float]:
        return _cost(victims), sum(map(self._size, victims))


def _sites(vacancy: Vacancy) -> Iterator[_Site]:
    occupied = [(row, occupants) for row in vacancy.rows() if (occupants := vacancy.occupants(row))]
    occupied.sort(key=lambda pair: min((not each.is_leaving, each.priority) for each in pair[1]))
    return (site for pair in occupied if (site := _Site(vacancy, *pair)).is_promising)


def _cost(victims: Collection[Occupant]) -> Cost:
    priorities = [each.priority for each in victims if not each.is_leaving for _ in each.tenants]
    return (max(priorities), len(priorities), sum(priorities)) if priorities else _FREE


def _has_budget(occupant: Occupant) -> bool:
    return any(tenant.request.disruption_budget for tenant in occupant.tenants)
