"""Tracks where every instance will be after the planned moves, and which rules are then violated."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.constraints.registry import CONSTRAINTS, dependencies_of
from shardsched.db.inventory import updates
from shardsched.db.sql.database import chunks
from shardsched.model.hosts.daemon_sets import INSTANCE_PREFIX
from shardsched.model.hosts.fleet import Node, PlacedInstance
from shardsched.model.hosts.load import HostLoadSettings, LoadRecord
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request
from shardsched.planning.rebalance.relations import InstanceRelations
from shardsched.planning.request_simplifier import RequestSimplifier
from shardsched.planning.sandbox import Sandbox


class MoveCause(NamedTuple):
    """Why an instance should move."""

    rule: str  # Machine-readable, such as "drain".
    detail: str  # Text that follows the instance's name in a sentence.


class LoadReadings(NamedTuple):
    """The stored load of every node, with the time at which it was read."""

    records: Mapping[int, LoadRecord]  # By node id. Stale records are included.
    now: float
    settings: HostLoadSettings


class PlannedFleet:
    """The fleet after the planned moves.

    The instances of daemon sets never move and never block a drain, but affinity rules count them.

    In Nova mode, `move_requests` has the request that Nova would send to move each instance. It is used instead of the
    instance's stored request.
    """

    def __init__(self, sandbox: Sandbox, move_requests: Mapping[str, Request] | None = None) -> None:
        self._sandbox = sandbox
        self._read_nodes()
        all_instances = sandbox.database.list_instances()
        self.instances = {placed.instance: placed for placed in all_instances if placed.node_id in self.nodes}
        if move_requests is not None:
            for name, placed in self.instances.items():
                request = move_requests.get(name)
                # An instance that has no move request is marked as unconfirmed, which stops it from being moved.
                self.instances[name] = (
                    placed._replace(request=request) if request else placed._replace(is_confirmed=False)
                )
        self.instances_on: dict[str, set[str]] = {host: set() for host in self.nodes_of}
        self._groups: dict[str, list[str]] = {}
        for name, placed in self.instances.items():
            if not name.startswith(INSTANCE_PREFIX):
                self.instances_on[self.host_of(name)].add(name)
            if placed.group_key:
                self._groups.setdefault(placed.group_key, []).append(name)

    @functools.cached_property
    def relations(self) -> InstanceRelations:
        return InstanceRelations(self.instances)

    def disable(self, hosts: Collection[str]) -> None:
        """Disable hosts in the sandbox, even hosts that were copied from Nova. Call this before any move."""
        self._sandbox.database.write(lambda connection: updates.set_enabled(connection, sorted(hosts), False))
        self._read_nodes()

    def read_loads(self) -> LoadReadings:
        ledger = self._sandbox.ledger
        return LoadReadings(ledger.loads.read_all(), ledger.now(), self._sandbox.settings.router.load)

    def route(self, request: Request) -> Request:
        """Route the request, and return it with the scheduling profile that its route selects."""
        [(routed, _)] = self._sandbox.route_all([request])
        return routed

    def host_of(self, instance: str) -> str:
        return self.nodes[self.instances[instance].node_id].host

    def hosts_of_group(self, placed: PlacedInstance) -> set[str]:
        return set(map(self.host_of, self._groups.get(placed.group_key or "", ())))

    def put(self, placed: PlacedInstance) -> None:
        """Replace the record of an instance, which may now be on another host."""
        self.instances_on[self.host_of(placed.instance)].remove(placed.instance)
        self.instances[placed.instance] = placed
        self.instances_on[self.host_of(placed.instance)].add(placed.instance)

    def find_misplaced(self, names: Iterable[str]) -> dict[str, MoveCause]:
        """Return the instances that are in the wrong shard or fail a filter.

        Rules between instances, such as affinity, are checked by `find_conflicts` instead.
        """
        causes: dict[str, MoveCause] = {}
        confirmed = (placed for name in names if (placed := self.instances[name]).is_confirmed)
        movable = (placed for placed in confirmed if not placed.instance.startswith(INSTANCE_PREFIX))
        simplifier = RequestSimplifier(self.shards)
        # Keep the instances that share a Request object together, so that each request is routed and prepared once.
        for chunk in chunks(sorted(movable, key=lambda placed: id(placed.request))):
            requests = [self._as_new(placed) for placed in chunk]
            distinct = {id(request): request for request in requests}
            routed = dict(zip(distinct, self._sandbox.route_all([*distinct.values()]), strict=True))
            simplified: dict[tuple[int, str], Request] = {}
            for placed, identity in zip(chunk, map(id, requests), strict=True):
                node, (request, shards) = self.nodes[placed.node_id], routed[identity]
                if (shard := self.shard_of[node.host]) not in shards:
                    detail = f"is in the shard {shard}, and its route leads to {', '.join(sorted(shards))}"
                    causes[placed.instance] = MoveCause("shard", detail)
                    continue
                if (identity, shard) not in simplified:
                    simplified[identity, shard] = simplifier.for_attribute_filters(replace(request, host=None), [shard])
                failed = self.shards[shard].engine(request.profile).failed_filters(simplified[identity, shard], node)
                # The instance limit applies only to new instances, not to those that are already on the host.
                if failed := [name for name in failed if name != "max_instances_per_host"]:
                    causes[placed.instance] = MoveCause(failed[0], f"would not pass {', '.join(failed)} on {node.host}")
        return dict(sorted(causes.items()))

    def dependents_of(self, names: Iterable[str]) -> set[str]:
        """Return the instances whose rules, such as affinity or spread, could break if the named instances moved."""
        with_rules = self.relations.instances_with_rules_about(names)
        return {name for name in with_rules if dependencies_of(self.instances[name].request).is_broken_by_moves}

    def find_conflicts(self, names: Collection[str]) -> dict[str, MoveCause]:
        """Return those instances that violate an inter-instance rule, such as affinity."""
        if not (wanted := set(names)):
            return {}
        related = [self.instances[name] for name in wanted | self.relations.instances_counted_by_rules_of(wanted)]
        tables = {shard: state.hosts for shard, state in self.shards.items()}
        violations = CONSTRAINTS.violations(related, {shard: hosts.nodes for shard, hosts in tables.items()}, tables)
        causes = {violation.instance: MoveCause(violation.rule, violation.detail) for violation in reversed(violations)}
        for key in {placed.group_key for placed in related if placed.group_key}:
            causes.update(self._group_conflicts(self._groups[key]))
        return {name: causes[name] for name in sorted(causes.keys() & wanted) if not name.startswith(INSTANCE_PREFIX)}

    def _read_nodes(self) -> None:
        self.shards = self._sandbox.shards()
        self.nodes = {node.id: node for state in self.shards.values() for node in state.hosts.nodes}
        self.shard_of = {node.host: shard for shard, state in self.shards.items() for node in state.hosts.nodes}
        self.nodes_of: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            self.nodes_of.setdefault(node.host, []).append(node)

    def _group_conflicts(self, members: list[str]) -> Iterator[tuple[str, MoveCause]]:
        """Yield the violations of a server group's policy.

        Only an instance that was forced onto a host or adopted (recorded when already running) can cause a violation.
        """
        counts = Counter(map(self.host_of, members))
        main_host = max(sorted(counts), key=counts.__getitem__)
        for instance in members:
            group, host = self.instances[instance].request.group, self.host_of(instance)
            if group and group.requires_one_host and host != main_host:
                yield instance, MoveCause("group", f"is on {host}, and the group {group.name} is on {main_host}")
            elif group and group.host_limit and counts[host] > group.host_limit:
                yield (
                    instance,
                    MoveCause("group", f"is one of {counts[host]} members of the group {group.name} on {host}"),
                )

    def _as_new(self, placed: PlacedInstance) -> Request:
        """Return a request that would place the instance anew. It names a host only if `is_on_requested_host`."""
        request = placed.request
        if request.is_from_adapter:
            return request.with_overrides(source_host=None) if request.overrides.source_host else request
        host = request.host if self.is_on_requested_host(placed) else None
        return replace(request, instances=(placed.instance,), host=host)

    def is_on_requested_host(self, placed: PlacedInstance) -> bool:
        """Return whether the scheduler placed the instance on the host that its request named.

        This is false for an instance that was adopted, forced onto a host or mirrored from Nova.
        """
        was_forced = Waiver.AUDIT in placed.request.waivers
        return placed.was_scheduled and not was_forced and placed.request.host == self.nodes[placed.node_id].host
