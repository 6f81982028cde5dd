"""Tracks where every instance will be after the planned moves, and which rules are then violated."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.constraints.registry import CONSTRAINTS, dependencies_of
from shardsched.db.sql.database import chunks
from shardsched.model.daemon_sets import INSTANCE_PREFIX
from shardsched.model.fleet import Node, PlacedInstance
from shardsched.model.request import Request
from shardsched.planning.sandbox import Sandbox


class Cause(NamedTuple):
    """Why an instance should move. `rule` is machine-readable, and `detail` is text to follow the instance's name."""

    rule: str
    detail: str


class PlannedFleet:
    """The fleet after the planned moves. Daemons never move or block a drain, but other instances' rules see them.

    In Nova mode, `move_requests` has the request that Nova would send to move each instance.
    """

    def __init__(self, sandbox: Sandbox, move_requests: Mapping[str, Request] | None = None) -> None:
        self._sandbox = sandbox
        self.shards = sandbox.shards()
        self.nodes = {node.id: node for state in self.shards.values() for node in state.hosts.nodes}
        self.shard_of = {node.host: shard for shard, state in self.shards.items() for node in state.hosts.nodes}
        self.nodes_of: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            self.nodes_of.setdefault(node.host, []).append(node)
        placed = sandbox.database.list_instances()
        self.instances = {each.instance: each for each in placed if each.node_id in self.nodes}
        for instance, each in self.instances.items() if move_requests is not None else ():
            request = move_requests and move_requests.get(instance)
            self.instances[instance] = each._replace(request=request) if request else each._replace(is_final=False)
        self.instances_on: dict[str, set[str]] = {host: set() for host in self.nodes_of}
        self._groups: dict[str, list[str]] = {}
        for each in self.instances.values():
            if not each.instance.startswith(INSTANCE_PREFIX):
                self.instances_on[self.host_of(each.instance)].add(each.instance)
            if each.group_key:
                self._groups.setdefault(each.group_key, []).append(each.instance)
        self._related = [name for name, each in self.instances.items() if dependencies_of(each.request).exist]

    def host_of(self, instance: str) -> str:
        return self.nodes[self.instances[instance].node_id].host

    def hosts_of_group(self, placed: PlacedInstance) -> set[str]:
        return set(map(self.host_of, self._groups.get(placed.group_key or "", ())))

    def put(self, placed: PlacedInstance) -> None:
        self.instances_on[self.host_of(placed.instance)].remove(placed.instance)
        self.instances[placed.instance] = placed
        self.instances_on[self.host_of(placed.instance)].add(placed.instance)

    def misplaced(self) -> dict[str, Cause]:
        """Return the instances that are in the wrong shard or fail a filter on their host, ignoring other instances."""
        causes: dict[str, Cause] = {}
        final = (each for each in self.instances.values() if each.is_final)
        movable = (each for each in final if not each.instance.startswith(INSTANCE_PREFIX))
        # Keep the instances that share a Request object together, so that the engine prepares each request once.
        for chunk in chunks(sorted(movable, key=lambda each: id(each.request))):
            routed = self._sandbox.routed([self._as_new(each) for each in chunk])
            for each, (request, shards) in zip(chunk, routed, strict=True):
                node = self.nodes[each.node_id]
                if (shard := self.shard_of[node.host]) not in shards:
                    detail = f"is in the shard {shard}, and its route leads to {', '.join(sorted(shards))}"
                    causes[each.instance] = Cause("shard", detail)
                    continue
                steps = self.shards[shard].engine(request.profile).failed_filters(replace(request, host=None), node)
                # The instance limit applies only to new instances, not to those that are already on the host.
                if steps := [step for step in steps if step != "max_instances_per_host"]:
                    causes[each.instance] = Cause(steps[0], f"would not pass {', '.join(steps)} on {node.host}")
        return dict(sorted(causes.items()))

    def in_conflict(self, projects: Collection[str | None] | None = None) -> dict[str, Cause]:
        """Return the instances that violate an inter-instance rule, such as affinity. No such rule spans projects."""
        related = [self.instances[name] for name in self._related]
        related = [each for each in related if projects is None or each.request.project in projects]
        found = CONSTRAINTS.violations(related, {shard: state.hosts.nodes for shard, state in self.shards.items()})
        causes = {violation.instance: Cause(violation.rule, violation.detail) for violation in reversed(found)}
        for key in {each.group_key for each in related if each.group_key}:
            causes.update(self._group_conflicts(self._groups[key]))
        return {name: cause for name, cause in sorted(causes.items()) if not name.startswith(INSTANCE_PREFIX)}

    def _group_conflicts(self, members: list[str]) -> Iterator[tuple[str, Cause]]:
        """Yield the violations of a server group's policy, which only adoption and forced hosts can cause."""
        counts = Counter(map(self.host_of, members))
        main_host = max(sorted(counts), key=counts.__getitem__)
        for instance in members:
            group, host = self.instances[instance].request.group, self.host_of(instance)
            if group and group.requires_one_host and host != main_host:
                yield instance, Cause("group", f"is on {host}, and the group {group.name} is on {main_host}")
            elif group and group.host_limit and counts[host] > group.host_limit:
                yield instance, Cause("group", f"is one of {counts[host]} members of the group {group.name} on {host}")

    def _as_new(self, placed: PlacedInstance) -> Request:
        """Return the instance's request as if it were new. A requested host counts only if the instance is on it."""
        request = placed.request
        if request.is_external:
            return request.with_overrides(source_host=None)
        return replace(request, instances=(placed.instance,), host=request.host if self.is_pinned(placed) else None)

    def is_pinned(self, placed: PlacedInstance) -> bool:
        return not placed.is_excused and placed.request.host == self.nodes[placed.node_id].host
