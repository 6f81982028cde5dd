"""Chooses the victims for a queued request or gang, or says why there are none."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardsched.engine.framework.profile import plugin_name
from shardsched.engine.queue.gang_planner import GangPlanner
from shardsched.engine.queue.occupancy import Occupancy, cost_of
from shardsched.engine.queue.preemption import Preemption
from shardsched.engine.queue.preemption_dry_run import PreemptionDryRun
from shardsched.engine.queue.victim_search import VictimSearch
from shardsched.engine.queue.victim_trials import VictimTrials
from shardsched.engine.queue.victims import VictimChoice, ask_plugins
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import PlacedInstance, Plan
from shardsched.model.labels.relations import has_relations
from shardsched.model.requests.request import Request

NO_VICTIMS = "No instances of a lower priority that may be preempted in this shard would make room"
CUT_OFF = "The search for instances to preempt was cut off at its limit, so some might still make room"

# Asking the plugins for one instance's victims takes about as long as this many searches for a host.
_WORK_PER_INSTANCE = 10


class Eviction(NamedTuple):
    plans: list[Plan]  # These plans fit once the victims have left.
    victims: list[PlacedInstance]
    whole_nodes: list[int]  # The nodes to reserve entirely. They had enough free resources, but failed a filter.


class EvictionPlanner:
    """Plans preemptions on one shard, one after another. `work` counts the searches for a host that they took."""

    def __init__(self, planner: GangPlanner, occupancy: Occupancy) -> None:
        self.work = 0.0
        self._planner, self._occupancy = planner, occupancy

    def preempt(self, requests: Sequence[Request], priority: int, quota_shortfall: Mapping[str, int]) -> Eviction | str:
        """Return an eviction, or a remark for the refusal. The table is restored. Raises as `Engine.search` does."""
        with PreemptionDryRun(self._planner) as dry_run:
            trials = VictimTrials(self._planner, dry_run, requests, quota_shortfall)
            choice = self._choose(trials, priority)
        self.work += trials.work + _WORK_PER_INSTANCE * trials.instance_count
        if isinstance(choice, str):
            return choice
        self._occupancy.preempt(choice.victims)
        victims = [placed for occupant in choice.victims for placed in occupant.instances]
        return Eviction(choice.plans, victims, _nodes_with_capacity(self._planner.hosts, choice.plans, victims))

    def _choose(self, trials: VictimTrials, priority: int) -> VictimChoice | str:
        plugins, requests = self._planner.preemption_plugins, trials.requests
        # The shard-wide search follows the policy of `Preemption`. Another plugin may protect some instances.
        may_search = any(isinstance(plugin, Preemption) for plugin in plugins)
        search = VictimSearch(trials, self._occupancy, priority)
        choice, is_cut_off = ask_plugins(self._planner, requests, priority, self._occupancy)
        # For a single instance that has enough quota and no rules on other instances, only the victims on its own node
        # can make a difference.
        is_local = trials.instance_count == 1 and not has_relations(requests[0]) and not trials.quota_shortfall
        if is_local and (choice or not is_cut_off):
            return choice or (NO_VICTIMS if may_search else _describe_no_choice(plugins))
        choice = choice and trials.try_without(choice.victims)
        if may_search and not (choice and plugins[1:]):
            choice = search.find(cost_of(choice.victims)[0] if choice else math.inf) or choice
        if choice:
            return trials.spare_each(choice)
        if not may_search:
            return _describe_no_choice(plugins)
        return CUT_OFF if search.is_cut_off or trials.is_cut_off else NO_VICTIMS


def _describe_no_choice(plugins: Sequence[object]) -> str:
    return f"{', '.join(map(plugin_name, plugins))} chose no instances to preempt that would make room"


def _nodes_with_capacity(hosts: HostTable, plans: Sequence[Plan], victims: Sequence[PlacedInstance]) -> list[int]:
    """Return the victims' nodes that already have enough free capacity for the plans.

    The victims on these nodes leave for another reason, so reserving amounts alone would not keep the nodes free.
    """
    planned: dict[int, Counter[str]] = {}
    for plan in plans:
        for selection in plan.selections:
            planned.setdefault(hosts.row_of(selection.node), Counter()).update(plan.request.resources)
    victim_nodes = {victim.node_id for victim in victims}
    return sorted(
        hosts.nodes[row].id
        for row, amounts in planned.items()
        # A node that is reserved whole would no longer take the request that has reserved a part of it.
        if hosts.nodes[row].id in victim_nodes and not hosts.has_nominations[row]
        if all(hosts.free(name)[row] >= amount for name, amount in amounts.items())
    )
