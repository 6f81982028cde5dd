"""What a plugin that preempts is given, and the checks that hold whichever victims it picks."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardsched.engine.framework.profile import applying, name_of, run
from shardsched.engine.queue.gang_planner import GangPlanner
from shardsched.engine.queue.preemption_dry_run import Gap, PreemptionDryRun, clearing
from shardsched.model.errors import PluginFailed
from shardsched.model.fleet import PlacedInstance, Plan
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed, DisruptionStatus
from shardsched.model.request import Request

# Each victim that might be spared costs a search for the whole bid.
_MOST_DECISIONS_TO_SPARE = 2000


@dataclass(eq=False)
class Occupant:
    """What is preempted as one: an instance, or a whole gang. One that `is_leaving` is a victim already."""

    tenants: Sequence[PlacedInstance]
    priority: int
    is_leaving: bool

    def frees(self, node_id: int) -> Counter[str]:
        freed: Counter[str] = Counter()
        for tenant in self.tenants:
            if tenant.node_id == node_id:
                freed.update(tenant.request.resources)
        return freed


class Eviction(NamedTuple):
    """`closed` are the nodes on which something other than amounts stood in the way."""

    plans: list[Plan]
    victims: list[PlacedInstance]
    closed: list[int]


class Occupancy:
    """Who may be preempted. The victims of one bid count as leaving for the next."""

    def __init__(
        self,
        tenants: Iterable[PlacedInstance],
        leaving: Collection[str],
        spared: Collection[str],
        budgets: Mapping[str, DisruptionStatus],
    ) -> None:
        self.allowances = DisruptionsAllowed(budgets)
        self.by_node: dict[int, list[Occupant]] = {}
        self._leaving = set(leaving)
        together: dict[object, list[PlacedInstance]] = {}
        for tenant in tenants:
            together.setdefault((tenant.request.gang_key,) if tenant.request.gang else tenant.instance, []).append(
                tenant
            )
        for some in together.values():
            if not any(tenant.instance in spared for tenant in some):
                is_leaving = all(tenant.instance in leaving for tenant in some)
                occupant = Occupant(some, max(tenant.request.priority for tenant in some), is_leaving)
                for node_id in {tenant.node_id for tenant in some}:
                    self.by_node.setdefault(node_id, []).append(occupant)

    def disrupted(self, occupants: Iterable[Occupant]) -> list[Request]:
        return [
            each.request for occupant in occupants for each in occupant.tenants if each.instance not in self._leaving
        ]

    def evict(self, occupants: Sequence[Occupant]) -> None:
        self.allowances.spend(self.disrupted(occupants))
        for occupant in occupants:
            occupant.is_leaving = True
            self._leaving.update(tenant.instance for tenant in occupant.tenants)


class Vacancy:
    """One instance of a queued request that has no host, and the occupants of a lower priority that could make room."""

    def __init__(
        self, gap: Gap, priority: int, occupancy: Occupancy, cleared: PreemptionDryRun, chosen: Sequence[Occupant]
    ) -> None:
        self.hosts, self.request = gap.hosts, gap.request
        self._gap, self._priority, self._occupancy, self._cleared, self._chosen = (
            gap,
            priority,
            occupancy,
            cleared,
            chosen,
        )
        self._on_trial: set[Occupant] = set()

    def rows(self) -> list[int]:
        """The nodes that have occupants, and whose facts suit the request."""
        eligible, hosts = self._gap.eligible, self.hosts
        nodes = filter(None, map(hosts.node_with, self._occupancy.by_node))
        return [row for row in map(hosts.row_of, nodes) if eligible[row]]

    def occupants(self, row: int) -> list[Occupant]:
        return [
            each
            for each in self._occupancy.by_node.get(self.hosts.nodes[row].id, ())
            if each.priority < self._priority and each not in self._chosen and self.allows([each])
        ]

    def shortfall(self, row: int) -> dict[str, float]:
        """The least that victims must free on the node."""
        self.try_without(())
        return self._gap.shortfall(row)

    def allows(self, victims: Iterable[Occupant]) -> bool:
        """Whether disruption budgets do."""
        return not self._occupancy.allowances.broken_by(self._occupancy.disrupted([*self._chosen, *victims]))

    def fits_without(self, row: int, victims: Iterable[Occupant]) -> bool:
        """Whether every filter would pass the node."""
        self.try_without(victims)
        return self._gap.fits(row)

    def try_without(self, victims: Iterable[Occupant]) -> None:
        """Take just these out of `hosts`."""
        wanted = set(victims)
        self._cleared.put_back(tenant for each in self._on_trial - wanted for tenant in each.tenants)
        self._cleared.take_out(tenant for each in wanted - self._on_trial for tenant in each.tenants)
        self._on_trial = wanted


def evict(bidder: GangPlanner, requests: Sequence[Request], priority: int, occupancy: Occupancy) -> Eviction | None:
    """The table is as it was afterwards. Raises what `Engine.decide` does."""
    chosen: list[Occupant] = []
    closed: set[int] = set()

    def make_room(gap: Gap) -> bool:
        for plugin in applying(bidder.preemptors, gap.request):
            vacancy = Vacancy(gap, priority, occupancy, cleared, chosen)
            found = run(plugin, plugin.make_room, vacancy, gives=tuple | None)
            vacancy.try_without(())
            if found:
                row, victims = _checked(plugin, vacancy, found)
                closed.update([] if gap.shortfall(row) else [bidder.hosts.nodes[row].id])
                vacancy.try_without(victims)
                chosen.extend(victims)
                return True
        return False

    with clearing(bidder) as cleared:
        if not (plans := cleared.place(requests, make_room)):
            return None
        instances = sum(len(request.instances) for request in requests)
        if instances > 1 and instances * len(chosen) <= _MOST_DECISIONS_TO_SPARE:
            # A victim for one instance may not be needed beside those for later ones.
            for occupant in sorted(chosen, key=lambda each: (each.is_leaving, -each.priority)):
                cleared.put_back(occupant.tenants)
                if fewer := cleared.place(requests, lambda _gap: False):
                    plans = fewer
                    chosen.remove(occupant)
                else:
                    cleared.take_out(occupant.tenants)
    occupancy.evict(chosen)
    closed &= {pick.node.id for plan in plans for pick in plan.picks}
    return Eviction(plans, [tenant for occupant in chosen for tenant in occupant.tenants], sorted(closed))


def _checked(plugin: object, vacancy: Vacancy, found: tuple[int, Sequence[Occupant]]) -> tuple[int, list[Occupant]]:
    try:
        row, victims = found[0], list(dict.fromkeys(found[1]))
        if not set(victims) <= set(vacancy.occupants(row)) or not vacancy.allows(victims):
            raise ValueError("make_room() must pick among the row's occupants, and within disruption budgets")
    except (TypeError, ValueError, IndexError) as error:
        raise PluginFailed.blaming(name_of(plugin), error) from error
    return row, victims
