"""The host table: a row for each node of a shard, with columns for its attributes and its usage."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from shardsched.engine.columns import ChangedRows, Column, Mask, Vector, read_only
from shardsched.engine.lru_cache import Key, LruCache
from shardsched.engine.numa.request_mix import RequestMix
from shardsched.engine.table import gauges
from shardsched.engine.table.domains import DomainColumns
from shardsched.engine.table.fit_version import FitVersion
from shardsched.engine.table.images import ImageTable
from shardsched.engine.table.node_table import MAX_CACHED_COLUMNS, NodeTable
from shardsched.engine.table.state_cache import State, StateCache
from shardsched.model.hosts.fleet import GroupMembers, Node, NodeUsage, ShardDelta
from shardsched.model.hosts.load import NodeLoad
from shardsched.model.labels.topology_counts import TopologyCounts, label_set_of
from shardsched.model.numa.assignment import Assignment
from shardsched.model.queue.nominees import Nominees
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource

_MAX_RESOURCE_CLASSES = 64
# Only a few `by_state` columns are cached, because placing an instance recomputes its node's row in each of them.
_MAX_STATE_COLUMNS = 16
# A shape is a request without its id and instance names. Requests with different server groups or labels therefore
# have different shapes.
# Each cached shape takes two bytes per node. The limit covers all profiles together.
_MAX_SHAPES = 2048

# A function that returns how much of a resource may be used, such as `capacity`. `free` subtracts the usage from it.
Ceiling = Callable[[Resource], float]


def capacity(resource: Resource) -> float:
    return resource.capacity


class HostTable(NodeTable):
    """A shard's nodes as read-only columns. Plugins may use the members that docs/interface.md lists."""

    def __init__(self) -> None:
        super().__init__()
        self.images = ImageTable()
        self.changed_rows = ChangedRows()
        self.shape_cache: LruCache[Any] = LruCache(_MAX_SHAPES)
        # The results of `has_free` and `within_capacity` stay valid for as long as this version does not change.
        self.fit_version = FitVersion()
        # The amounts that this shard's temporary claims ("holds") take from sharing providers, by provider uuid and
        # resource class. Such a claim lasts until Placement has the allocation.
        self.held_on_sharing: Counter[tuple[str, str]] = Counter()
        self._usage: list[NodeUsage] = []
        self._loads: Mapping[int, NodeLoad] = {}  # By node id.
        self._free_columns: dict[str, dict[tuple[Ceiling, bool], Column]] = {}
        self._states: LruCache[Column] = LruCache(_MAX_STATE_COLUMNS)
        self._gauges: LruCache[Column] = LruCache(MAX_CACHED_COLUMNS)
        self._instances = Column(lambda row: gauges.instance_count(self._usage[row]), np.zeros(0))
        self._within_capacity = Column(self._is_within_capacity, np.zeros(0, bool))
        self.request_mix = RequestMix()
        # The queued requests that wait for preempted instances to leave, in any shard. Each batch reads them again.
        self.nominees = Nominees()
        self._groups: dict[str, GroupMembers] = {}
        self._member_counts: LruCache[Vector] = LruCache(MAX_CACHED_COLUMNS)
        self.domains = DomainColumns(lambda key, read: self._attribute_column(key, read, np.intp))

    @property
    def instances(self) -> Vector:
        """The number of instances on each node."""
        return self._instances.view

    @property
    def within_capacity(self) -> Mask:
        """False for a node whose usage of some resource class exceeds its capacity."""
        return self._within_capacity.view

    @property
    def has_nominations(self) -> Mask:
        """True for a node with capacity set aside for queued requests."""
        return self._cached_column(self._gauges, "nominated", lambda row: bool(self._usage[row].nominated)) > 0

    def by_state(self, key: Key, read: Callable[[Node, NodeUsage], float]) -> Vector:
        """Return a number for each node from its attributes and its usage. `read` must not raise."""
        return self._cached_column(self._states, key, lambda row: read(self._nodes[row], self._usage[row]))

    def by_load(self, key: Key, read: Callable[[Node, NodeUsage, NodeLoad | None], float]) -> Vector:
        """Like `by_state`, but `read` also gets the node's measured load, or None if that is missing or stale."""

        def read_row(row: int) -> float:
            node = self._nodes[row]
            return read(node, self._usage[row], self.load_of(node))

        return self._cached_column(self._states, key, read_row)

    def load_of(self, node: Node) -> NodeLoad | None:
        return self._loads.get(node.id)

    def set_loads(self, loads: Mapping[int, NodeLoad]) -> None:
        """Replace the measured load of all nodes. Load is not an attribute, so `Node.version` does not change."""
        before, self._loads = self._loads, loads
        columns = list(self._states.values())
        for node_id in before.keys() | loads.keys():
            if before.get(node_id) != loads.get(node_id) and (row := self._row_of_id.get(node_id)) is not None:
                self._reread(row, columns)

    def gauge(self, name: str, missing: float = 0.0) -> Vector:
        """Return a usage figure, such as `failed_builds`, for each node. Only nodes mirrored from Nova report these."""

        def read(row: int) -> float:
            value = gauges.adjusted_value(self._usage[row], name)
            return missing if value is None else value

        columns = self._states if name in gauges.CHANGED_BY_CLAIMS else self._gauges
        return self._cached_column(columns, (HostTable, name, repr(missing)), read)

    def free(self, resource_class: str, ceiling: Ceiling = capacity, *, reported: bool = False) -> Vector:
        """Return each node's capacity, minus its usage and minus what is set aside for queued requests.

        `ceiling` computes the limit to use in place of capacity. It is a cache key, so pass a module-level function.
        With `reported`, a node that reports its free amount through Nova gets that figure instead.
        """
        if (columns := self._free_columns.get(resource_class)) is None:
            if len(self._free_columns) == _MAX_RESOURCE_CLASSES:
                self._free_columns.popitem()
                # `add` no longer tracks the evicted class's free amounts, so results that used them must expire.
                self.fit_version.increment()
            columns = self._free_columns[resource_class] = {}
        if (column := columns.get((ceiling, reported))) is None:
            column = columns[ceiling, reported] = self._free_column(resource_class, ceiling, reported)
        return column.view

    def has_free(self, resource_class: str, amount: int) -> Mask:
        """Return the nodes with at least this amount `free`."""
        self.fit_version.watch(resource_class, amount)
        return self.free(resource_class) >= amount

    def members(self, request: Request) -> Vector:
        """Return the number of members of the request's server group on each node's host."""
        return read_only(self._counts_of(request))

    def group(self, request: Request) -> GroupMembers:
        """Return where the members of the request's server group are, in all shards."""
        key = request.group_key or ""
        return self._groups.get(key) or self._groups.setdefault(key, GroupMembers())

    def usage(self, row: int) -> NodeUsage:
        """Return a node's usage. The caller must not modify it."""
        return self._usage[row]

    def distinct_states(self, key: Key, read: Callable[[Node, NodeUsage], tuple[Hashable, State]]) -> StateCache[State]:
        """Group nodes that are in the same state, so that a check runs once for each state, not for each node.

        `read` returns a node's key and state, and must not raise. Nodes with equal keys share one state.
        """
        column = self._states.get(
            key, lambda: StateCache(lambda row: read(self._nodes[row], self._usage[row]), len(self))
        )
        return cast(StateCache[State], column)

    def unclaimed_instances(self, row: int) -> float:
        """Return the number of instances that Nova reports on the node, minus the number that have claims."""
        usage = self._usage[row]
        return gauges.instance_count(usage) - usage.instances

    def include_members(self, request: Request, at_least: Mapping[str, int]) -> None:
        """Raise the server group's member count on each host to `at_least[host]`, if it is lower.

        Nova's request can list members that shardsched's database does not have yet.
        """
        by_host = self.group(request).by_host
        for host, count in at_least.items():
            if count > by_host.get(host, 0):
                self._counts_of(request)[self._rows_of_host.get(host, [])] = count
                by_host[host] = count
                self.domains.topology_counts.forget_members(request.group_key)

    def set_groups(self, groups: Mapping[str, GroupMembers]) -> None:
        """Replace the members of all server groups. Groups span shards, so they are read again for each batch."""
        self._groups = dict(groups)
        self._member_counts.clear()
        self.domains.topology_counts.forget_members()

    def set_topology_counts(self, counts: TopologyCounts) -> None:
        """Replace the counts by topology domain, which are also read again for each batch."""
        self.domains.replace_counts(counts)

    def add(self, node: Node, request: Request, count: int = 1, assignment: Assignment | None = None) -> None:
        """Count an instance of the request on the node. A negative count removes the instance."""
        row = self.row_of(node)
        self.changed_rows.append(row)
        self._usage[row].add(request.resources, count)
        if assignment:
            self._usage[row].assign(assignment, count)
        self._instances.values[row] += count
        if count < 0:
            self._within_capacity.values[row] = self._is_within_capacity(row)
            self.fit_version.increment()
        self._subtract_from_free(row, request.resources, count)
        if assignment and assignment.on_sharing:
            self.held_on_sharing.update({key: amount * count for key, amount in assignment.on_sharing})
        if assignment and assignment.on_root:
            self._reread(row, self._usage_columns())
        if self._states:
            for column in self._states.values():
                column.values[row] = column.read(row)
        if request.group or label_set_of(request):
            self.add_related(self._nodes[row], request, count)

    def add_related(self, node: Node, request: Request, count: int = 1) -> None:
        """Count an instance in its server group and its topology domains, but not in the node's usage."""
        if request.group:
            if self._member_counts and (counts := self._member_counts.peek(request.group_key)) is not None:
                counts[self._rows_of_host[node.host]] += count
            self.group(request).add(request.group, node.host, count)
        self.domains.topology_counts.add(request, node.host, node.labels, count)

    def nominate(self, node: Node, amounts: Mapping[str, int], count: int = 1) -> None:
        """Set capacity on the node aside for a queued request. A negative count frees the capacity."""
        row = self.row_of(node)
        self._usage[row].nominate(amounts, count)
        self._reread(row, self._usage_columns())

    def adjust_usage(self, node_id: int, amounts: Mapping[str, int], assignment: Assignment | None, count: int) -> None:
        """Change a node's usage without changing server groups' member counts. A node outside this shard is ignored."""
        if (row := self._row_of_id.get(node_id)) is not None:
            usage = copy.deepcopy(self._usage[row])
            usage.add(amounts, count)
            usage.assign(assignment, count)
            self.apply(ShardDelta(usage={node_id: usage}))

    def apply(self, delta: ShardDelta) -> None:
        if delta.removed or delta.nodes or delta.images is not None:
            self._update_nodes(delta.removed, delta.nodes)
            self.shape_cache.clear()
            self._member_counts.clear()
            self.domains.update_nodes(delta.nodes)
        self.images.apply(delta, self._nodes, self._row_of_id)
        updated_ids = {node.id for node in delta.nodes}
        columns = self._usage_columns()
        for node_id, usage in delta.usage.items():
            row = self._row_of_id.get(node_id)
            if row is not None and (node_id in updated_ids or usage != self._usage[row]):
                if usage.on_sharing or self._usage[row].on_sharing:
                    self.held_on_sharing.subtract(dict(self._usage[row].on_sharing))
                    self.held_on_sharing.update(dict(usage.on_sharing))
                self._usage[row] = usage
                self._reread(row, columns)

    def owns_column(self, values: Vector) -> bool:
        """Return whether an array is one of the table's own columns, whose changes the table tracks."""
        return any(values is column.view for column in self._all_columns())

    def _subtract_from_free(self, row: int, amounts: Mapping[str, int], count: int) -> None:
        for resource_class, amount in amounts.items():
            for (ceiling, _), column in self._free_columns.get(resource_class, {}).items():
                free_before = column.values.item(row)
                column.values[row] = free_after = free_before - amount * count
                if ceiling is capacity:
                    self.fit_version.record_change(resource_class, free_before, free_after)

    def _reread(self, row: int, columns: Sequence[Column]) -> None:
        self.changed_rows.append(row)
        self.fit_version.increment()
        for column in columns:
            column.values[row] = column.read(row)

    def _is_within_capacity(self, row: int) -> bool:
        return not self._usage[row].used_in_overfull_classes(self._nodes[row].resources)

    def _cached_column(self, cache: LruCache[Column], key: Key, read: Callable[[int], float]) -> Vector:
        return cache.get(key, lambda: self._usage_column(read)).view

    def _usage_column(self, read: Callable[[int], float]) -> Column:
        return Column(read, np.fromiter(map(read, range(len(self))), np.float64, len(self)))

    def _free_column(self, resource_class: str, ceiling: Ceiling, reported: bool) -> Column:
        def read(row: int) -> float:
            usage = self._usage[row]
            if reported and usage.gauges and (reported_free := gauges.reported_free(usage, resource_class)) is not None:
                return reported_free
            resource = self._nodes[row].resources.get(resource_class)
            return (ceiling(resource) if resource else 0) - usage.used_or_nominated(resource_class)

        return self._usage_column(read)

    def _usage_columns(self) -> list[Column]:
        free = (column for columns in self._free_columns.values() for column in columns.values())
        return [self._instances, self._within_capacity, *free, *self._states.values(), *self._gauges.values()]

    def _all_columns(self) -> list[Column]:
        return self._usage_columns() + super()._all_columns()

    def _keep_rows(self, kept: list[int]) -> None:
        super()._keep_rows(kept)
        self._usage = [self._usage[row] for row in kept]
        self.held_on_sharing = Counter()
        for usage in self._usage:
            self.held_on_sharing.update(dict(usage.on_sharing))

    def _add_rows(self, count: int) -> None:
        super()._add_rows(count)
        self._usage += [NodeUsage() for _ in range(count)]

    def _counts_of(self, request: Request) -> Vector:
        def build() -> Vector:
            counts = np.zeros(len(self))
            for host, count in self.group(request).by_host.items():
                for row in self._rows_of_host.get(host, ()):
                    counts[row] = count
            return counts

        return self._member_counts.get(request.group_key, build)
