"""Places a small gang by trying every host and every order, for use when the greedy gang planner finds no plan.

A gang is a set of requests that must be placed together or not at all.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.framework.colocation import count_fitting
from shardsched.engine.plugins.base import Filter
from shardsched.engine.queue.gang_planner import GangPlanner
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.request import Request, total_resources

_MAX_INSTANCES = 16
_MAX_STEPS = 200


class _UntriedNodesFilter(Filter):
    name = "untried"

    def __init__(self, nodes: Mask) -> None:
        self._nodes = nodes

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._nodes


class Backtracking:
    """One backtracking search.

    When `place` returns None, `is_cut_off` says why: True if the search gave up at its limit of instances or steps, and
    False if no placement exists.
    """

    def __init__(self, planner: GangPlanner, requests: Sequence[Request]) -> None:
        self.steps, self.is_cut_off = 0, False
        self._planner, self._requests = planner, requests
        self._request_order_matters = any(
            planner.depends_on_other_instances(request) or request.needs_assignment for request in requests
        )
        self._plans: list[Plan] = []  # The plan of each instance that has a host so far.
        self._seen: set[object] = set()

    def place(self) -> list[Plan] | None:
        """Return a plan for every request, or None.

        The plans are in the order in which they were made, and their usage is already added to the host table.
        """
        if not has_capacity(self._planner, self._requests, self._planner.hosts.free):
            return None
        if sum(len(request.instances) for request in self._requests) > _MAX_INSTANCES:
            self.is_cut_off = True
            return None
        try:
            is_placed = self._place_requests(self._requests)
        except BaseException:
            self._planner.withdraw(self._plans)
            raise
        return self._merged_plans() if is_placed else None

    def _place_requests(self, waiting: Sequence[Request]) -> bool:
        if not waiting:
            return True
        candidates = waiting if self._request_order_matters else waiting[:1]
        # Requests with the same shape and instance count differ only in their ids and instance names. They are
        # interchangeable, so only one of them is tried next.
        distinct = {(request.shape, len(request.instances)): request for request in candidates}.values()
        return any(
            self._place_instances(request, 0, [other for other in waiting if other is not request])
            for request in distinct
        )

    def _place_instances(self, request: Request, index: int, later_requests: Sequence[Request]) -> bool:
        if index == len(request.instances):
            return self._place_requests(later_requests)
        planner, single_request = self._planner, replace(request, instances=(request.instances[index],))
        untried = planner.engine(single_request).passing_nodes(single_request)
        while untried.any():
            if self.steps == _MAX_STEPS:
                self.is_cut_off = True
                return False
            self.steps += 1
            if not isinstance(plan := planner.search(single_request, [_UntriedNodesFilter(untried)]), Plan):
                return False
            self._plans.append(plan)
            if self._is_new_state(later_requests) and self._place_instances(request, index + 1, later_requests):
                return True
            planner.withdraw([self._plans.pop()])
            untried[planner.hosts.row_of(plan.selections[0].node)] = False
        return False

    def _is_new_state(self, later_requests: Sequence[Request]) -> bool:
        """Record the placements so far, and return False if another order of choices has already led to them."""
        # The sort must keep the order of the instances on each node, because that order decides which CPUs they get.
        by_node = sorted(self._plans, key=lambda plan: plan.selections[0].node.id)
        state = (
            tuple((plan.selections[0].node.id, plan.request.id) for plan in by_node),
            *(request.id for request in later_requests),
        )
        is_new = state not in self._seen
        self._seen.add(state)
        return is_new

    def _merged_plans(self) -> list[Plan]:
        """Merge the plans, which each have one instance, into one plan for each request."""
        plans_by_request: dict[str, list[Plan]] = {}
        for plan in self._plans:
            plans_by_request.setdefault(plan.request.id, []).append(plan)
        requests = {request.id: request for request in self._requests}
        return [
            replace(
                plans[0],
                request=requests[request_id],
                # Drop the alternates, because they may include the hosts of the request's other instances.
                selections=tuple(replace(plan.selections[0], alternates=()) for plan in plans),
                scores=tuple(score for plan in plans for score in plan.scores),
            )
            for request_id, plans in plans_by_request.items()
        ]


def has_capacity(planner: GangPlanner, requests: Sequence[Request], available: Callable[[str], Vector]) -> bool:
    """Return whether the `available` amounts may be enough for the requests. True does not prove that they fit."""
    counts: Counter[bytes] = Counter()
    for request in requests:
        counts[request.shape] += len(request.instances)
    usable = np.zeros(len(planner.hosts), bool)
    for shape, request in {request.shape: request for request in requests}.items():
        by_capacity = count_fitting(planner.hosts, available, request.resources)
        fitting = np.where(planner.eligible_nodes(request), by_capacity, 0)
        if fitting.sum() < counts[shape]:
            return False
        usable |= fitting > 0
    totals = total_resources(requests)
    return all(np.maximum(available(name), 0)[usable].sum() >= amount for name, amount in totals.items())
