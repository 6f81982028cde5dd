"""Chooses the instances to preempt (victims) for a queued request or gang, or says why there are none.

A gang is a set of requests that must be placed together or not at all.
"""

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
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.request import Request

NO_VICTIMS = "This shard has no preemptible instances of a lower priority whose removal would make room"
CUT_OFF = "The search for instances to preempt was cut off at its limit, so preemption might still make room"

# Asking the plugins to choose victims for one instance takes about as long as this many searches for a host.
_WORK_PER_INSTANCE = 10


class Eviction(NamedTuple):
    plans: list[Plan]  # These plans fit once the victims have left.
    victims: list[PlacedInstance]
    # The nodes to reserve entirely, because their victims leave to satisfy a rule such as anti-affinity.
    whole_nodes: list[int]


class EvictionPlanner:
    """Plans preemptions on one shard, one after another. `work` is the effort so far, where one host search is 1."""

    def __init__(self, planner: GangPlanner, occupancy: Occupancy) -> None:
        self.work = 0.0
        self._planner, self._occupancy = planner, occupancy

    def preempt(self, requests: Sequence[Request], priority: int, quota_shortfall: Mapping[str, int]) -> Eviction | str:
        """Return an eviction. If none is found, return a sentence that says why, for the refusal's message.

        The host table is left unchanged. Raises the same exceptions as `Engine.search`.
        """
        with PreemptionDryRun(self._planner) as dry_run:
            trials = VictimTrials(self._planner, dry_run, requests, quota_shortfall)
            choice = self._choose(trials, priority)
        self.work += trials.work + _WORK_PER_INSTANCE * trials.instance_count
        if isinstance(choice, str):
            return choice
        self._occupancy.preempt(choice.victims)
        victims = [placed for occupant in choice.victims for placed in occupant.instances]
        return Eviction(choice.plans, victims, _nodes_to_reserve(self._planner.hosts, choice.plans, victims))

    def _choose(self, trials: VictimTrials, priority: int) -> VictimChoice | str:
        plugins, requests = self._planner.preemption_plugins, trials.requests
        # First ask the plugins, which look at one node for one instance. Then search the whole shard for better
        # victims. That search follows the policy of the `Preemption` plugin, so it runs only if that plugin is enabled.
        # Otherwise it could choose instances that the enabled plugins protect.
        may_search_whole_shard = any(isinstance(plugin, Preemption) for plugin in plugins)
        search = VictimSearch(trials, self._occupancy, priority)
        choice, other_victims_may_work = ask_plugins(self._planner, requests, priority, self._occupancy)
        # Victims on other nodes cannot help if there is only one instance to place, no rule can link it to other
        # instances, and no quota needs to be freed.
        only_one_node_matters = (
            trials.instance_count == 1
            and not self._planner.depends_on_other_instances(requests[0])
            and not trials.quota_shortfall
        )
        if only_one_node_matters and (choice or not other_victims_may_work):
            return choice or (NO_VICTIMS if may_search_whole_shard else _describe_no_choice(plugins))
        choice = choice and trials.try_without(choice.victims)
        # If several plugins are enabled, the choice may be another plugin's, which the search must not override.
        if may_search_whole_shard and not (choice and len(plugins) > 1):
            highest_victim_priority = cost_of(choice.victims)[0] if choice else math.inf
            choice = search.find(below_level=highest_victim_priority) or choice
        if choice:
            return trials.spare_each(choice)  # Drop the victims that the requests can do without.
        if not may_search_whole_shard:
            return _describe_no_choice(plugins)
        return CUT_OFF if search.is_cut_off or trials.is_cut_off else NO_VICTIMS


def _describe_no_choice(plugins: Sequence[object]) -> str:
    return f"{', '.join(map(plugin_name, plugins))} chose no instances to preempt that would make room"


def _nodes_to_reserve(hosts: HostTable, plans: Sequence[Plan], victims: Sequence[PlacedInstance]) -> list[int]:
    """Return the nodes to reserve entirely: those that have a victim but already have room for the planned instances.

    On such a node, the victim leaves to satisfy a rule such as anti-affinity. Reserving only the planned amounts would
    not keep other instances off the node, and one of them could break the rule again.
    """
    planned: dict[int, Counter[str]] = {}
    for plan in plans:
        for selection in plan.selections:
            planned.setdefault(hosts.row_of(selection.node), Counter()).update(plan.request.resources)
    victim_nodes = {victim.node_id for victim in victims}
    return sorted(
        hosts.nodes[row].id
        for row, amounts in planned.items()
        # Skip a node on which another request has reserved capacity. Reserving the whole node would block that request.
        if hosts.nodes[row].id in victim_nodes and not hosts.has_nominations[row]
        if all(hosts.free(name)[row] >= amount for name, amount in amounts.items())
    )
