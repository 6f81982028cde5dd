"""Runs the filters in memory to find where an instance could move, which costs far less than a trial move.

The result may include a host that the scheduler then refuses, because this module does not run advisors (slow filter
plugins) and does not count the pinned CPUs of planned moves. Only a trial move with `Mover` shows that a host accepts
the instance.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from shardsched.constraints.base import PreferenceWeigher
from shardsched.engine.columns import Mask
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import call_plugin
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.weighers.server_groups import ServerGroupSoftAffinityWeigher, ServerGroupSoftAntiAffinityWeigher
from shardsched.model.hosts.fleet import GroupMembers, PlacedInstance
from shardsched.model.labels.host_labels import HostLabels
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.requests.request import Request
from shardsched.planning.rebalance.mover import Move, Mover
from shardsched.planning.request_simplifier import RequestSimplifier, without_instance_rules

_PREFERENCE_WEIGHERS = (PreferenceWeigher, ServerGroupSoftAffinityWeigher, ServerGroupSoftAntiAffinityWeigher)


class DestinationFinder:
    """Finds an instance's possible destinations, as masks over the host table of its own shard.

    It adds the mover's moves to the fleet's host tables, so a second finder for the same mover would count them twice.
    """

    def __init__(self, mover: Mover) -> None:
        self._mover, self._fleet = mover, mover.fleet
        self._counted_moves: list[Move] = []
        self._simplifier = RequestSimplifier(mover.fleet.shards)
        self._routed: dict[int, Request] = {}  # The results of `_route`, by the `id()` of the original request.
        fleet, sources = mover.fleet, {move.instance: move.source for move in mover.moves}
        labels = {host: nodes[0].labels for host, nodes in fleet.nodes_of.items()}
        counts = TopologyCounts(HostLabels().with_labels(labels))
        groups: dict[str, GroupMembers] = {}
        for name in fleet.relations.related():
            request, host = fleet.instances[name].request, sources.get(name) or fleet.host_of(name)
            counts.add(request, host, labels[host])
            if request.group and request.group_key:
                groups.setdefault(request.group_key, GroupMembers()).add(request.group, host)
        for state in fleet.shards.values():
            state.hosts.set_groups(groups)
            state.hosts.set_topology_counts(counts)

    def allowed(self, instance: str) -> Mask:
        """Return the nodes, other than the instance's own, that pass every filter."""
        placed = self._fleet.instances[instance]
        with self._not_counting(placed) as (engine, hosts, request):
            nodes = engine.passing_nodes(self._simplifier.without_unused_fields(request, [placed.shard]))
        return nodes & ~hosts.named([self._fleet.host_of(instance)])

    def at_least_as_preferred(self, instance: str) -> Mask:
        """Return the other nodes that meet each of the instance's preferences at least as well as its own node does."""
        placed = self._fleet.instances[instance]
        with self._not_counting(placed) as (engine, hosts, request):
            nodes, row = ~hosts.named([placed.host]), hosts.row_of(self._fleet.nodes[placed.node_id])
            for weigher in engine.framework.weighers:
                if isinstance(weigher, _PREFERENCE_WEIGHERS) and weigher.applies_to_hosts(hosts, request):
                    scores = call_plugin(weigher, weigher.weigh, hosts, request) * weigher.multiplier(hosts)
                    nodes &= scores >= scores[row]
        return nodes

    def request_without_instance_rules(self, instance: str) -> Request:
        """Return the instance's request, leaving out its excluded hosts and its rules about other instances.

        The result is the same for many instances, so one run of the filters serves them all. If the filters reject
        a node for this request, the node cannot take any of those instances.
        """
        placed = self._fleet.instances[instance]
        request = without_instance_rules(replace(self._route(placed), exclude=()))
        return self._simplifier.without_unused_fields(request, [placed.shard])

    def passing(self, shard: str, request: Request) -> Mask:
        self._count_new_moves()
        return self._fleet.shards[shard].engine(request.profile).passing_nodes(request)

    @contextmanager
    def _not_counting(self, placed: PlacedInstance) -> Iterator[tuple[Engine, HostTable, Request]]:
        """Take the instance out of the server group and label counts during the block, so its rules do not count it."""
        self._count_new_moves()
        state, node = self._fleet.shards[placed.shard], self._fleet.nodes[placed.node_id]
        request = self._route(placed)
        without_resources = replace(request, resources={})
        state.hosts.add(node, without_resources, -1)
        try:
            yield state.engine(request.profile), state.hosts, request
        finally:
            state.hosts.add(node, without_resources, 1)

    def _route(self, placed: PlacedInstance) -> Request:
        """Return the request with its route's profile, and without the `host` that it may have asked for."""
        if (request := self._routed.get(id(placed.request))) is None:
            request = self._fleet.route(replace(placed.request, instances=(placed.instance,), host=None))
            # In a request from Nova, `current_hosts` makes the filters leave the instance out of its server group's
            # counts. Clear that field, because `_not_counting` has already removed the instance from those counts.
            request = request.with_overrides(current_hosts=()) if request.is_from_adapter else request
            self._routed[id(placed.request)] = request
        return request

    def _count_new_moves(self) -> None:
        """Update the host tables for the moves that the mover has made or undone since the last call.

        As in the ledger, an instance that is moving counts on both of its hosts.
        """
        moves, counted = self._mover.moves, self._counted_moves
        while counted and (len(counted) > len(moves) or counted[-1] is not moves[len(counted) - 1]):
            self._count(counted.pop(), -1)
        for move in moves[len(counted) :]:
            self._count(move, 1)
            counted.append(move)

    def _count(self, move: Move, count: int) -> None:
        hosts = self._fleet.shards[self._fleet.shard_of[move.destination]].hosts
        hosts.add(self._fleet.nodes_of[move.destination][0], self._fleet.instances[move.instance].request, count)
