"""Asks the preemption (MakeRoom) plugins for victims, for one instance at a time, and checks what they choose.

A victim is an `Occupant` to preempt: an instance, or a gang of instances that must be preempted together.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.framework.profile import applicable_plugins, call_plugin, plugin_name
from shardsched.engine.queue.gang_planner import GangPlanner
from shardsched.engine.queue.occupancy import Cost, Occupancy, Occupant
from shardsched.engine.queue.preemption_dry_run import PreemptionDryRun, UnplacedInstance
from shardsched.model.errors import PluginFailed
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.request import Request


class VictimChoice(NamedTuple):
    plans: list[Plan]  # These plans fit once the victims have left.
    victims: list[Occupant]


class Vacancy:
    """What a preemption plugin is given: one instance that found no host, and the occupants that it may preempt.

    A "row" is a node's row in `hosts`. `earlier_victims` has the victims chosen for the request's earlier instances.
    """

    def __init__(
        self,
        unplaced: UnplacedInstance,
        priority: int,
        occupancy: Occupancy,
        dry_run: PreemptionDryRun,
        earlier_victims: Sequence[Occupant],
    ) -> None:
        self.hosts, self.request = unplaced.hosts, unplaced.request
        self.is_cut_off = False  # A plugin sets this if it left some sets of victims untried.
        self._unplaced, self._priority, self._occupancy = unplaced, priority, occupancy
        self._dry_run, self._earlier_victims = dry_run, set(earlier_victims)
        self._removed: set[Occupant] = set()

    def rows(self) -> list[int]:
        """Return the rows of the nodes that have occupants and whose attributes suit the request."""
        rows: list[int] = np.flatnonzero(self._unplaced.eligible_nodes & (self._occupancy.instance_counts > 0)).tolist()
        return rows

    def rows_by_least_cost(self) -> Iterator[tuple[Cost, int]]:
        """Return (least possible cost, row) for each node where victims could free enough capacity, cheapest first."""
        self.remove_only(())
        shortfalls = {name: amount - self.hosts.free(name) for name, amount in self._unplaced.need.items()}
        eligible = self._unplaced.eligible_nodes
        return self._occupancy.rows_by_least_cost(eligible, shortfalls, self._priority, self._earlier_victims)

    def occupants(self, row: int) -> list[Occupant]:
        """Return the node's occupants that may be preempted, given their priority and their disruption budgets."""
        lower_priority = (occupant for occupant in self._occupancy.on_row(row) if occupant.priority < self._priority)
        not_yet_chosen = (occupant for occupant in lower_priority if occupant not in self._earlier_victims)
        return [occupant for occupant in not_yet_chosen if not occupant.has_budget or self.allows([occupant])]

    def shortfall(self, row: int) -> dict[str, float]:
        """Return the amounts that victims must free on the node."""
        self.remove_only(())
        return self._unplaced.shortfall(row)

    def allows(self, victims: Iterable[Occupant]) -> bool:
        """Return whether the disruption budgets allow these victims."""
        return self._occupancy.allows([*self._earlier_victims, *victims])

    def fits_without(self, row: int, victims: Iterable[Occupant]) -> bool:
        """Return whether the node would pass every filter without these victims."""
        self.remove_only(victims)
        return self._unplaced.fits(row)

    def remove_only(self, victims: Iterable[Occupant]) -> None:
        """Remove exactly these occupants from `hosts`, and restore those that an earlier call removed."""
        to_remove = set(victims)
        self._dry_run.restore(placed for occupant in self._removed - to_remove for placed in occupant.instances)
        self._dry_run.remove(placed for occupant in to_remove - self._removed for placed in occupant.instances)
        self._removed = to_remove


def ask_plugins(
    planner: GangPlanner, requests: Sequence[Request], priority: int, occupancy: Occupancy
) -> tuple[VictimChoice | None, bool]:
    """Return the plugins' choice, and whether other victims might work. The host table is left unchanged."""
    all_victims: list[Occupant] = []
    is_cut_off = False

    def make_room(unplaced: UnplacedInstance) -> bool:
        nonlocal is_cut_off
        for plugin in applicable_plugins(planner.preemption_plugins, unplaced.request):
            vacancy = Vacancy(unplaced, priority, occupancy, dry_run, all_victims)
            choice = call_plugin(plugin, plugin.make_room, vacancy, returns=tuple | None)
            vacancy.remove_only(())
            is_cut_off |= vacancy.is_cut_off
            if choice:
                victims = _validated(plugin, vacancy, choice)
                vacancy.remove_only(victims)
                all_victims.extend(victims)
                return True
        return False

    with PreemptionDryRun(planner) as dry_run:
        plans = dry_run.place(requests, make_room)
    # Even if victims were chosen, there may be no plans, for example because an advisor (a slow filter plugin)
    # rejected the victims' node. Other victims may then work.
    other_victims_may_work = is_cut_off or bool(all_victims)
    return VictimChoice(plans, all_victims) if plans else None, other_victims_may_work


def _validated(plugin: object, vacancy: Vacancy, choice: tuple[int, Sequence[Occupant]]) -> list[Occupant]:
    try:
        row, victims = choice[0], list(dict.fromkeys(choice[1]))
        if not set(victims) <= set(vacancy.occupants(row)) or not vacancy.allows(victims):
            raise ValueError("make_room() must pick among the row's occupants, and stay within disruption budgets")
    except (TypeError, ValueError, IndexError) as error:
        raise PluginFailed.from_error(plugin_name(plugin), error) from error
    return victims
