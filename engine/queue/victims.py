"""The arguments of a preemption (MakeRoom) plugin, and the checks on the victims that it chooses."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardsched.engine.framework.profile import applicable_plugins, call_plugin, plugin_name
from shardsched.engine.queue.gang_planner import GangPlanner
from shardsched.engine.queue.preemption_dry_run import PreemptionDryRun, UnplacedInstance
from shardsched.model.errors import PluginFailed
from shardsched.model.fleet import PlacedInstance, Plan
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed, DisruptionStatus
from shardsched.model.request import Request

# The check for unneeded victims replans the whole gang for every victim. Skip it if it needs more searches than this.
_MAX_SEARCHES_TO_SPARE = 2000
Budgets = Mapping[str, DisruptionStatus]


@dataclass(eq=False)
class Occupant:
    """The unit of preemption, which is an instance or a whole gang."""

    instances: Sequence[PlacedInstance]
    priority: int
    is_leaving: bool  # True if the occupant has already been chosen as a victim.

    def frees(self, node_id: int) -> Counter[str]:
        freed: Counter[str] = Counter()
        for placed in self.instances:
            if placed.node_id == node_id:
                freed.update(placed.request.resources)
        return freed


class Eviction(NamedTuple):
    plans: list[Plan]  # These plans fit once the victims have left.
    victims: list[PlacedInstance]
    whole_nodes: list[int]  # The nodes to reserve entirely. They had enough free resources, but failed a filter.


class Occupancy:
    """The occupants that may be preempted, by node. Victims chosen for one gang count as leaving for later gangs."""

    def __init__(
        self, instances: Iterable[PlacedInstance], leaving: Collection[str], overdue: Collection[str], budgets: Budgets
    ) -> None:
        self.budgets_left = DisruptionsAllowed(budgets)
        self.by_node: dict[int, list[Occupant]] = {}
        self._leaving = set(leaving)
        by_gang: dict[object, list[PlacedInstance]] = {}
        for placed in instances:
            key = (placed.request.gang_key,) if placed.request.gang else placed.instance
            by_gang.setdefault(key, []).append(placed)
        for members in by_gang.values():
            if not any(placed.instance in overdue for placed in members):
                is_leaving = all(placed.instance in leaving for placed in members)
                occupant = Occupant(members, max(placed.request.priority for placed in members), is_leaving)
                for node_id in {placed.node_id for placed in members}:
                    self.by_node.setdefault(node_id, []).append(occupant)

    def requests_of(self, victims: Iterable[Occupant]) -> list[Request]:
        return [placed.request for unit in victims for placed in unit.instances if placed.instance not in self._leaving]

    def preempt(self, occupants: Sequence[Occupant]) -> None:
        self.budgets_left.spend(self.requests_of(occupants))
        for occupant in occupants:
            occupant.is_leaving = True
            self._leaving.update(placed.instance for placed in occupant.instances)


class Vacancy:
    """One instance of a queued request that found no host, and the lower-priority occupants that it could preempt."""

    def __init__(
        self,
        unplaced: UnplacedInstance,
        priority: int,
        occupancy: Occupancy,
        dry_run: PreemptionDryRun,
        all_victims: Sequence[Occupant],
    ) -> None:
        self.hosts, self.request = unplaced.hosts, unplaced.request
        self._unplaced, self._priority, self._occupancy = unplaced, priority, occupancy
        self._dry_run, self._victims = dry_run, all_victims
        self._removed: set[Occupant] = set()

    def rows(self) -> list[int]:
        """Return the rows of the nodes that have occupants and whose attributes suit the request."""
        eligible, hosts = self._unplaced.eligible_nodes, self.hosts
        nodes = filter(None, map(hosts.node_by_id, self._occupancy.by_node))
        return [row for row in map(hosts.row_of, nodes) if eligible[row]]

    def occupants(self, row: int) -> list[Occupant]:
        on_node = self._occupancy.by_node.get(self.hosts.nodes[row].id, ())
        lower_priority = (occupant for occupant in on_node if occupant.priority < self._priority)
        return [occupant for occupant in lower_priority if occupant not in self._victims and self.allows([occupant])]

    def shortfall(self, row: int) -> dict[str, float]:
        """Return the amounts that victims must free on the node."""
        self.try_without(())
        return self._unplaced.shortfall(row)

    def allows(self, victims: Iterable[Occupant]) -> bool:
        """Return whether the disruption budgets allow these victims."""
        return not self._occupancy.budgets_left.broken_by(self._occupancy.requests_of([*self._victims, *victims]))

    def fits_without(self, row: int, victims: Iterable[Occupant]) -> bool:
        """Return whether the node would pass every filter without these victims."""
        self.try_without(victims)
        return self._unplaced.fits(row)

    def try_without(self, victims: Iterable[Occupant]) -> None:
        """Remove exactly these occupants from `hosts`, and restore every other occupant."""
        to_remove = set(victims)
        self._dry_run.restore(placed for occupant in self._removed - to_remove for placed in occupant.instances)
        self._dry_run.remove(placed for occupant in to_remove - self._removed for placed in occupant.instances)
        self._removed = to_remove


def preempt(planner: GangPlanner, requests: Sequence[Request], priority: int, occupancy: Occupancy) -> Eviction | None:
    """Choose victims for the requests, and restore the table afterwards. Raises the errors of `Engine.search`."""
    all_victims: list[Occupant] = []
    whole_nodes: set[int] = set()

    def make_room(unplaced: UnplacedInstance) -> bool:
        for plugin in applicable_plugins(planner.preemption_plugins, unplaced.request):
            vacancy = Vacancy(unplaced, priority, occupancy, dry_run, all_victims)
            choice = call_plugin(plugin, plugin.make_room, vacancy, returns=tuple | None)
            vacancy.try_without(())
            if choice:
                row, victims = _validated(plugin, vacancy, choice)
                if not unplaced.shortfall(row):
                    whole_nodes.add(planner.hosts.nodes[row].id)
                vacancy.try_without(victims)
                all_victims.extend(victims)
                return True
        return False

    with PreemptionDryRun(planner) as dry_run:
        if not (plans := dry_run.place(requests, make_room)):
            return None
        count = sum(len(request.instances) for request in requests)
        if count > 1 and count * len(all_victims) <= _MAX_SEARCHES_TO_SPARE:
            # Try to spare each victim, because the victims chosen for later instances may have made it unnecessary.
            for occupant in sorted(all_victims, key=lambda victim: (victim.is_leaving, -victim.priority)):
                dry_run.restore(occupant.instances)
                if fewer := dry_run.place(requests, lambda _unplaced: False):
                    plans = fewer
                    all_victims.remove(occupant)
                else:
                    dry_run.remove(occupant.instances)
    occupancy.preempt(all_victims)
    whole_nodes &= {selection.node.id for plan in plans for selection in plan.selections}
    return Eviction(plans, [placed for occupant in all_victims for placed in occupant.instances], sorted(whole_nodes))


def _validated(plugin: object, vacancy: Vacancy, choice: tuple[int, Sequence[Occupant]]) -> tuple[int, list[Occupant]]:
    try:
        row, victims = choice[0], list(dict.fromkeys(choice[1]))
        if not set(victims) <= set(vacancy.occupants(row)) or not vacancy.allows(victims):
            raise ValueError("make_room() must pick among the row's occupants, and within disruption budgets")
    except (TypeError, ValueError, IndexError) as error:
        raise PluginFailed.from_error(plugin_name(plugin), error) from error
    return row, victims
