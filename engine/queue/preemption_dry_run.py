"""Temporarily removes placed instances from the host table, to find where queued requests would then fit."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from shardsched.engine.columns import Mask
from shardsched.engine.queue.gang_planner import GangPlanner, HostFitsGang, has_numa_topology, needs_other_member
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.topology_counts import label_set_of
from shardsched.model.requests.request import Request

_MAX_NODES = 20


class UnplacedInstance:
    """One instance that found no host. `need` has the amounts that must be free on its node."""

    def __init__(self, planner: GangPlanner, request: Request, filters: Sequence[HostFitsGang]) -> None:
        self.hosts, self.request = planner.hosts, request
        # `filters` is empty unless later members of this instance's server group must share its host. It then has one
        # filter, whose `amounts` are the total resources of this instance and those members.
        amounts = filters[0].amounts if filters else request.resources
        self.need = {name: amount for name, amount in amounts.items() if amount}
        self.eligible_nodes = planner.eligible_nodes(request)
        self._engine, self._filters = planner.engine(request), filters

    def shortfall(self, row: int) -> dict[str, float]:
        return {
            name: missing for name, amount in self.need.items() if (missing := amount - self.hosts.free(name)[row]) > 0
        }

    def fits(self, row: int) -> bool:
        return bool(self._engine.passing_nodes(self.request, self._filters)[row])


class PreemptionDryRun:
    """Removes instances from the host table, and puts them back when the `with` block ends. `removed` lists them."""

    def __init__(self, planner: GangPlanner) -> None:
        self._planner = planner
        self.removed: dict[str, PlacedInstance] = {}

    def __enter__(self) -> "PreemptionDryRun":
        return self

    def __exit__(self, *_error: object) -> None:
        self.restore(list(self.removed.values()))

    def remove(self, instances: Iterable[PlacedInstance]) -> None:
        for placed in instances:
            self.removed[placed.instance] = placed
            self._change_usage(placed, -1)

    def restore(self, instances: Iterable[PlacedInstance]) -> None:
        for placed in instances:
            self._change_usage(self.removed.pop(placed.instance), 1)

    def place(self, requests: Sequence[Request], make_room: Callable[[UnplacedInstance], bool]) -> list[Plan] | None:
        """Return a plan for each request, or None. The host table does not keep the plans' usage.

        The instances are planned in turn. If one finds no host, `make_room` may remove instances and return True, and
        the search is then repeated.
        """
        planner = self._planner
        # Requests with the fewest eligible hosts go first. If a request has a required affinity to another of the
        # `requests`, it goes last.
        ordered = sorted(
            requests, key=lambda request: (needs_other_member(request, requests), planner.eligible_nodes(request).sum())
        )
        singles = [replace(request, instances=(name,)) for request in ordered for name in request.instances]
        plans: list[Plan] = []
        try:
            for index, single in enumerate(singles):
                filters = planner.same_host_filters(singles, index)
                outcome = planner.search(single, filters)
                if not isinstance(outcome, Plan) and make_room(UnplacedInstance(planner, single, filters)):
                    outcome = planner.search(single, filters)
                if not isinstance(outcome, Plan):
                    return None
                plans.append(outcome)
        finally:
            planner.withdraw(plans)
        selections = {plan.request.instances[0]: plan.selections[0] for plan in plans}
        return [Plan(request, tuple(selections[name] for name in request.instances)) for request in requests]

    def _change_usage(self, placed: PlacedInstance, times: int) -> None:
        """Add the instance to the table's usage if `times` is 1, or remove it if `times` is -1."""
        hosts = self._planner.hosts
        if node := hosts.node_by_id(placed.node_id):
            hosts.add(node, placed.request, times, placed.assignment)
            return
        # The instance is in another shard, and is preempted with its gang (the instances that were placed with it).
        # It uses no capacity here, but it counts in its server group and in its topology domains.
        request, counts = placed.request, hosts.domains.topology_counts
        if request.group:
            hosts.group(request).add(request.group, placed.host, times)
            counts.forget_members(request.group_key)
        if label_set := label_set_of(request):
            counts.add_label_set(label_set, {placed.host: times})


def plan_for_reservation(
    planner: GangPlanner, requests: Sequence[Request], instances_on: Callable[[int], Sequence[PlacedInstance]]
) -> list[Plan] | None:
    """Find the nodes that are closest to fitting the requests, and plan as if enough instances there had ended.

    A request that has waited too long can then reserve those nodes, and wait for the instances to end on their own.
    """
    hosts = planner.hosts

    def make_room(unplaced: UnplacedInstance) -> bool:
        # The request will have to wait for the removed instances to end. Members of its server group may run for a long
        # time, so they are removed only as a last resort. If the group's policy is affinity, they are never removed.
        group = unplaced.request.group
        may_wait_for_members_to_leave = group is not None and group.policy != "affinity"
        freed = free_a_node(unplaced, unplaced.request.group_key)
        return freed or (may_wait_for_members_to_leave and free_a_node(unplaced, None))

    def free_a_node(unplaced: UnplacedInstance, spared_group: str | None) -> bool:
        # Skip the nodes on which capacity is already set aside (nominated) for a queued request.
        candidates = unplaced.eligible_nodes & ~hosts.has_nominations
        for row in _rows_closest_to_fitting(hosts, candidates, unplaced.need)[:_MAX_NODES]:
            removed_here: list[PlacedInstance] = []
            for placed in instances_on(hosts.nodes[row].id):
                is_in_spared_group = spared_group and placed.request.group_key == spared_group
                if placed.instance not in dry_run.removed and not is_in_spared_group:
                    removed_here.append(placed)
                    dry_run.remove([placed])
                    if unplaced.fits(row):
                        return True
            dry_run.restore(removed_here)
        return False

    with PreemptionDryRun(planner) as dry_run:
        return dry_run.place(requests, make_room)


def _rows_closest_to_fitting(hosts: HostTable, candidates: Mask, need: Mapping[str, int]) -> list[int]:
    """Return the rows of the nodes that are large enough but too full.

    The rows are sorted by the fraction of capacity that must be freed, smallest first. A node with a NUMA topology is
    included even if its free totals suffice, because its NUMA cells may still be too full.
    """
    distance = np.zeros(len(hosts))
    for name, amount in need.items():
        capacity = hosts.capacity_of(name)
        candidates = candidates & (capacity >= amount)
        distance = np.maximum(distance, (amount - hosts.free(name)) / np.maximum(capacity, 1))
    rows = np.flatnonzero(candidates & ((distance > 0) | has_numa_topology(hosts)))
    nearest: list[int] = rows[np.argsort(distance[rows], kind="stable")].tolist()
    return nearest
