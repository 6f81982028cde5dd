"""Counts the nodes to which an instance could be evacuated, in the fleet as it is before any simulated failure.

The count often shows whether the evacuation would succeed, so that the failover check needs no trial placement.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec.structs import replace

from shardsched.constraints.registry import dependencies_of
from shardsched.engine.framework.no_fit import NoFit
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels import matching
from shardsched.model.labels.topology_counts import required_anti_affinity
from shardsched.model.requests.request import HOST, Request
from shardsched.planning.dry_run import DryRunScheduler
from shardsched.planning.failover.instances import RunningInstance


class FittingNodes(NamedTuple):
    """What is known, without a trial placement, about the nodes that could take an instance."""

    # At least this many nodes could take the instance. Placing another instance can rule out at most one host, so each
    # placement lowers this number by at most `max_nodes_per_host`.
    at_least: int
    # Why each shard refuses the instance. This is set only if no node fits even when server group and anti-affinity
    # rules are ignored.
    refusals: Sequence[NoFit] = ()


# This result promises no node and gives no refusal, so the instance needs a trial placement.
_UNKNOWN: Final = FittingNodes(0)


class FittingNodeCounter:
    """Counts the nodes that fit each instance.

    Do not use this inside `scheduler.trial()`, because the cached counts would outlast the trial's temporary changes.
    """

    def __init__(self, scheduler: DryRunScheduler) -> None:
        self._scheduler = scheduler
        self.max_nodes_per_host = max(map(len, scheduler.nodes_of.values()), default=1)
        self._by_request: dict[tuple[int, str], FittingNodes] = {}
        # A shape is a request without its id and instance names.
        self._by_shape: dict[tuple[bytes, str | None, tuple[str, ...]], FittingNodes] = {}

    def fitting_nodes(self, running: RunningInstance) -> FittingNodes:
        key = id(running.request), self._scheduler.shard_of[running.host]
        if (fitting := self._by_request.get(key)) is None:
            fitting = self._by_request[key] = self._count(running) if isinstance(running.request, Request) else _UNKNOWN
        return fitting

    def _count(self, running: RunningInstance) -> FittingNodes:
        routed, shards = self._scheduler.route(running.evacuation_request())
        if (excluded_count := self._count_excluded_hosts(routed)) is None:
            return _UNKNOWN
        # Remove the server group, the labels and the fields that no filter reads. Most requests then have one of a few
        # shapes, and requests with the same shape can share a count.
        hints = {name: value for name, value in routed.hints.items() if name != "group"}
        simplified = replace(routed, group=None, hints=hints, labels={}, anti_affinity=())
        simplified = self._scheduler.simplifier.without_unused_fields(simplified, shards)
        if (key := (simplified.shape, simplified.overrides.unrouted_shard, shards)) not in self._by_shape:
            self._by_shape[key] = self._count_simplified(simplified, shards)
        node_count, refusals = self._by_shape[key]
        return FittingNodes(node_count - excluded_count * self.max_nodes_per_host, refusals)

    def _count_simplified(self, request: Request, shards: Sequence[str]) -> FittingNodes:
        # A count is useless if a placement on one node can change whether other nodes pass. That can happen with a
        # sharing provider, an external plugin, or a rule that counts instances by topology domain.
        if dependencies_of(request).can_exclude_hosts or request.overrides.sharing_providers:
            return _UNKNOWN
        if not self._scheduler.simplifier.has_only_built_in_plugins(request, shards):
            return _UNKNOWN
        if node_count := self._scheduler.count_passing_nodes(request, shards):
            return FittingNodes(node_count)
        with self._scheduler.trial():
            outcome = self._scheduler.place_in(request, shards)
        return _UNKNOWN if isinstance(outcome, Plan) else FittingNodes(0, outcome)

    def _count_excluded_hosts(self, request: Request) -> int | None:
        """Return the maximum number of hosts that the request's server group and anti-affinity rules can exclude.

        Return None if a single placement could exclude several hosts.
        """
        excluded = 0
        if group := request.group:
            if group.policy == "affinity" or (group.policy == "anti-affinity" and group.over != HOST):
                return None
            excluded += len(self._scheduler.members_of(request).by_host) if group.host_limit else 0
        counts = self._scheduler.topology_counts
        own_terms = [matching.instances_matching(counts, request, term) for term in required_anti_affinity(request)]
        # The request's own anti-affinity terms exclude hosts. So does a placed instance's term, if that term matches
        # the request's labels.
        for matches in (*own_terms, *matching.anti_affine_to(counts, request)):
            if matches.topology_key != HOST:
                return None
            excluded += len(matches.counts.by_domain)
        return excluded
