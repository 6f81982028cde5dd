"""Routes and places requests in memory without committing them, for commands that place very many requests.

It works on the host tables of a sandbox, which is a private copy of the fleet. The routes, constraints, filters and
weighers are the real ones. Nothing is committed, so one sandbox can be used for any number of trials, and a placement
costs much less than it does through the sandbox's router.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from shardsched.db.affinity.related_instances import RelatedInstances
from shardsched.engine.framework.advice_results import AdviceNeeded, AdvisorResults
from shardsched.engine.framework.no_fit import NoFit
from shardsched.model.decision import Failed, FunnelStep, ShardTrial
from shardsched.model.errors import Conflict, SchedulerError
from shardsched.model.hosts.fleet import GroupMembers, Node, ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.requests.request import Request
from shardsched.planning.request_simplifier import RequestSimplifier
from shardsched.planning.sandbox import Sandbox
from shardsched.router.routing.routes import RouteTable
from shardsched.shards.state.shard_state import ShardState

T = TypeVar("T")

_FIRST_ATTEMPT = 0


class DryRunScheduler:
    """Places requests by changing the sandbox's host tables. Make every such change inside `with trial()`."""

    def __init__(self, sandbox: Sandbox) -> None:
        routes = sandbox.settings.router.routes
        self._states = sandbox.shards(shard for route in routes for shard in route.all_shards)
        self.nodes_of: dict[str, list[Node]] = {}
        self.shard_of: dict[str, str] = {}
        for shard, state in self._states.items():
            for node in state.hosts.nodes:
                self.nodes_of.setdefault(node.host, []).append(node)
                self.shard_of[node.host] = shard
        self._routes = RouteTable(routes, self)
        self._groups: dict[str, GroupMembers] = {}
        self.topology_counts = TopologyCounts()
        self.simplifier = RequestSimplifier(self._states)
        self._undo = contextlib.ExitStack()

    def set_related_instances(self, related: RelatedInstances) -> None:
        """Tell every shard which placed instances matter for server groups, affinity and spread constraints."""
        self._groups, self.topology_counts = related
        for state in self._states.values():
            state.hosts.set_topology_counts(related.counts)

    def trial(self) -> contextlib.ExitStack:
        """Return a context manager. On exit, it undoes every change that was made inside the `with` block."""
        return self._undo

    def disable(self, hosts: Sequence[str]) -> None:
        nodes_by_shard: dict[str, list[Node]] = {}
        for host in hosts:
            nodes_by_shard.setdefault(self.shard_of[host], []).extend(self.nodes_of[host])
        for shard, nodes in nodes_by_shard.items():
            table = self._states[shard].hosts
            table.apply(ShardDelta(tuple(replace(node, enabled=False) for node in nodes)))
            self._undo.callback(table.apply, ShardDelta(tuple(nodes)))

    def stop_counting(self, request: Request, host: str) -> None:
        """Remove an instance from the counts of server groups and labels. Its host's usage does not change."""
        self._adjust_counts(request, host, -1)
        self._undo.callback(self._adjust_counts, request, host, 1)

    def route(self, request: Request) -> tuple[Request, tuple[str, ...]]:
        """Return the request in the form that workers would receive, and the shards to try, in order."""
        [shard_order] = self._routes.choose_shards([request])
        if isinstance(shard_order, Failed):
            raise SchedulerError(shard_order.message)
        return shard_order.apply_to(request), shard_order.shards

    def place(self, request: Request) -> Plan | list[NoFit]:
        """Place the request, or return why each shard of its route refused it."""
        routed, shards = self.route(request)
        return self.place_in(self.simplifier.without_unused_fields(routed, shards), shards)

    def place_in(self, routed: Request, shards: Sequence[str]) -> Plan | list[NoFit]:
        """Place a routed request in the first of the shards that has room, or return why each shard refused it."""
        refusals = []
        for shard in shards:
            engine = self._state_for(shard, routed).engine(routed.profile)
            try:
                outcome = _with_advice(functools.partial(engine.search, routed, _FIRST_ATTEMPT))
            except Conflict as conflict:
                return [NoFit(shard, 0, (FunnelStep("group", 0),), str(conflict))]
            if isinstance(outcome, Plan):
                self._undo.callback(self._withdraw, shard, outcome)
                return outcome
            refusals.append(outcome)
        return refusals

    def explain(self, shard: str, routed: Request) -> ShardTrial:
        try:
            return _with_advice(
                functools.partial(self._state_for(shard, routed).engine(routed.profile).explain, routed)
            )
        except Conflict as conflict:
            return ShardTrial(shard, False, str(conflict))

    def count_passing_nodes(self, routed: Request, shards: Sequence[str]) -> int:
        engines = (self._state_for(shard, routed).engine(routed.profile) for shard in shards)
        return sum(int(np.count_nonzero(engine.passing_nodes(routed))) for engine in engines)

    def fill(self, shard: str, routed: Request) -> int:
        """Calculate how many instances of the request fit in the shard, add them all, and return that number.

        If the number cannot be calculated, add none and return 0. The caller must then place them one at a time.
        """
        if (capacities := self._state_for(shard, routed).engine(routed.profile).instance_capacity(routed)) is None:
            return 0
        table = self._states[shard].hosts
        counts = [(table.nodes[row], int(capacities.item(row))) for row in capacities.nonzero()[0].tolist()]
        self._adjust_usage(shard, routed, counts, 1)
        self._undo.callback(self._adjust_usage, shard, routed, counts, -1)
        return sum(count for _, count in counts)

    # RouteTable calls the next two methods, which make up its FleetLookups protocol.
    def shards_of_hosts(self, hosts: Sequence[str]) -> dict[str, str]:
        return {host: self.shard_of[host] for host in hosts if host in self.shard_of}

    def group_members(self, requests: Sequence[Request]) -> dict[str, GroupMembers]:
        return {request.group_key: self.members_of(request) for request in requests if request.group_key}

    def members_of(self, request: Request) -> GroupMembers:
        members = self._groups.setdefault(request.group_key or "", GroupMembers())
        if request.group and request.group.prefers_colocation:
            members.shard_of = self.shards_of_hosts(list(members.by_host))
        return members

    def _state_for(self, shard: str, request: Request) -> ShardState:
        """Return a shard's state. If the request has a server group, first copy the group's members to the shard."""
        state = self._states[shard]
        if request.group:
            state.hosts.set_groups(self.group_members([request]))
        return state

    def _adjust_counts(self, request: Request, host: str, count: int) -> None:
        if request.group:
            self.members_of(request).add(request.group, host, count)
        self.topology_counts.add(request, host, self.nodes_of[host][0].labels, count)

    def _adjust_usage(self, shard: str, request: Request, counts: Sequence[tuple[Node, int]], sign: int) -> None:
        """Add the usage of `count` instances to each node in `counts`. If `sign` is -1, subtract that usage instead."""
        table = self._state_for(shard, request).hosts
        for node, count in counts:
            table.add(node, request, sign * count)

    def _withdraw(self, shard: str, plan: Plan) -> None:
        self._state_for(shard, plan.request).engine(plan.request.profile).withdraw(plan)


def _with_advice(decide: Callable[[AdvisorResults | None], T]) -> T:
    """Call `decide` until it returns. Whenever it needs an answer from advisor plugins, ask them and call it again."""
    advice = None
    while True:
        try:
            return decide(advice)
        except AdviceNeeded as needed:
            advice = needed.advice_request.ask()
