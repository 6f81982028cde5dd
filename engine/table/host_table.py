"""A shard's hosts as columns: a row per node, with its facts and its use."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from shardsched.engine.numa.request_mix import RequestMix
from shardsched.engine.table import gauges
from shardsched.engine.table.columns import ChangedRows, Column, Key, LruCache, Mask, ThresholdMask, Vector, read_only
from shardsched.engine.table.domains import DomainColumns
from shardsched.engine.table.fact_table import COLUMNS_KEPT, FactTable
from shardsched.engine.table.images import ImageTable
from shardsched.engine.table.state_cache import State, StateCache
from shardsched.model.fleet import GroupMembers, Node, NodeUsage, ShardDelta
from shardsched.model.inventory import Resource
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.numa.assignment import Assignment
from shardsched.model.request import Request

_RESOURCE_CLASSES_KEPT = 64
_AMOUNTS_KEPT = 64
# Every pick rereads one row of each of these.
_STATE_COLUMNS_KEPT = 16
# For all profiles together. Each has a byte for every node, and each group or set of labels is a shape of its own.
_SHAPES_KEPT = 2048

Ceiling = Callable[[Resource], float]


def capacity(resource: Resource) -> float:
    return resource.capacity


class HostTable(FactTable):
    """Other packages' plugins may use what docs/interface.md lists. The arrays that they get are read-only."""

    def __init__(self) -> None:
        super().__init__()
        self.images = ImageTable()
        self.journal = ChangedRows()
        self.shapes: LruCache[Any] = LruCache(_SHAPES_KEPT)
        self._usage: list[NodeUsage] = []
        self._remaining: dict[str, dict[tuple[Ceiling, bool], Column]] = {}
        self._states: LruCache[Column] = LruCache(_STATE_COLUMNS_KEPT)
        self._gauges: LruCache[Column] = LruCache(COLUMNS_KEPT)
        self._enough: LruCache[ThresholdMask] = LruCache(_AMOUNTS_KEPT)
        self._instances = Column(lambda row: gauges.instances(self._usage[row]), np.zeros(0))
        self._within_capacity = Column(self._is_within_capacity, np.zeros(0, bool))
        self.mix = RequestMix()
        self._groups: dict[str, GroupMembers] = {}
        self._member_counts: LruCache[Vector] = LruCache(COLUMNS_KEPT)
        self.domains = DomainColumns(lambda key, read: self._fact_column(key, read, np.intp))

    @property
    def instances(self) -> Vector:
        """How many instances each node holds."""
        return self._instances.view

    @property
    def within_capacity(self) -> Mask:
        """False for a node that holds more of something than it has."""
        return self._within_capacity.view

    @property
    def holding(self) -> Mask:
        """True for a node that keeps room for queued requests."""
        flags = self._gauges.get(
            (HostTable, "holding"), lambda: self._use_column(lambda row: bool(self._usage[row].held))
        )
        return flags.view > 0

    def by_state(self, key: Key, read: Callable[[Node, NodeUsage], float]) -> Vector:
        """A number for each node from its facts and its use. `read` must not raise."""
        return self._states.get(
            key, lambda: self._use_column(lambda row: read(self._nodes[row], self._usage[row]))
        ).view

    def gauge(self, name: str, missing: float = 0.0) -> Vector:
        """A figure that mirrored nodes report, such as `failed_builds`."""

        def read(row: int) -> float:
            value = gauges.reading(self._usage[row], name)
            return missing if value is None else value

        columns = self._states if gauges.moves_with_claims(name) else self._gauges
        return columns.get((HostTable, name, repr(missing)), lambda: self._use_column(read)).view

    def free(self, resource_class: str, ceiling: Ceiling = capacity, *, reported: bool = False) -> Vector:
        """Capacity less use and held room. Another `ceiling`, a module-level function, stands in for capacity.

        With `reported`, a mirrored node's own figure wins.
        """
        if (columns := self._remaining.get(resource_class)) is None:
            if len(self._remaining) == _RESOURCE_CLASSES_KEPT:
                self._remaining.popitem()
            columns = self._remaining[resource_class] = {}
        if (column := columns.get((ceiling, reported))) is None:
            column = columns[ceiling, reported] = self._free_column(resource_class, ceiling, reported)
        return column.view

    def has_free(self, resource_class: str, amount: int) -> Mask:
        """The nodes with at least that much `free`. A later call may change the mask."""
        if (enough := self._enough.peek((resource_class, amount))) is None:
            self._enough.put((resource_class, amount), enough := ThresholdMask(amount, self.journal))
        return enough.of(self.free(resource_class))

    def members(self, request: Request) -> Vector:
        """How many members of the request's group each node's host holds."""
        return read_only(self._counts_of(request))

    def group(self, request: Request) -> GroupMembers:
        """Where the request's group is, in every shard."""
        key = request.group_key or ""
        return self._groups.get(key) or self._groups.setdefault(key, GroupMembers())

    def held(self, row: int) -> Mapping[str, int]:
        """The room that a node keeps for queued requests."""
        return self._usage[row].held

    def usage(self, row: int) -> NodeUsage:
        """Do not change it."""
        return self._usage[row]

    def alike(self, key: Key, describe: Callable[[Node, NodeUsage], tuple[Hashable, State]]) -> StateCache[State]:
        """The nodes by their state, so that a question is asked once of each. `describe` must not raise."""
        column = self._states.get(
            key, lambda: StateCache(lambda row: describe(self._nodes[row], self._usage[row]), len(self))
        )
        return cast(StateCache[State], column)

    def unclaimed_instances(self, row: int) -> float:
        """How many more instances a mirrored node reports than the ledger has claims for."""
        usage = self._usage[row]
        return gauges.instances(usage) - usage.instances

    def include_members(self, request: Request, at_least: Mapping[str, int]) -> None:
        """Add to the request's group the members that the request knows of and the ledger does not."""
        by_host = self.group(request).by_host
        for host, count in at_least.items():
            if count > by_host.get(host, 0):
                self._counts_of(request)[self._rows_of_host.get(host, [])] = count
                by_host[host] = count
                self.domains.census.forget_members(request.group_key)

    def set_groups(self, groups: Mapping[str, GroupMembers]) -> None:
        """Replace what is known of groups. They span shards, so they are read anew for each batch of requests."""
        self._groups = dict(groups)
        self._member_counts.clear()
        self.domains.census.forget_members()

    def set_census(self, census: TopologyCounts) -> None:
        """The same for labelled instances, and for the domains that groups are in."""
        self.domains.replace(census)

    def add(self, node: Node, request: Request, count: int = 1, assignment: Assignment | None = None) -> None:
        """Count an instance of the request as being on the node. A negative count takes it back."""
        row = self.row_of(node)
        self.journal.note(row)
        self._usage[row].add(request.resources, count)
        if assignment:
            self._usage[row].assign(assignment, count)
        self._instances.values[row] += count
        if count < 0:
            self._within_capacity.values[row] = self._is_within_capacity(row)
        for resource_class, amount in request.resources.items():
            for column in self._remaining.get(resource_class, {}).values():
                column.values[row] -= amount * count
        if self._states:
            for column in self._states.values():
                column.values[row] = column.read(row)
        if request.group:
            if self._member_counts and (counts := self._member_counts.peek(request.group_key)) is not None:
                counts[self._rows_of_host[node.host]] += count
            self.group(request).add(request.group, node.host, count)
        if request.group or request.labels or request.anti_affinity:
            self.domains.census.add(request, node.host, self._nodes[row].labels, count)

    def hold(self, node: Node, amounts: Mapping[str, int], count: int = 1) -> None:
        """Keep room on the node from every request. A negative count frees it."""
        row = self.row_of(node)
        self._usage[row].hold(amounts, count)
        self._reread(row, self._use_columns())

    def shift(self, node_id: int, resources: Mapping[str, int], assignment: Assignment | None, count: int) -> None:
        """Change a node's use and nothing else, if the node is in this shard."""
        if (row := self._row_of_id.get(node_id)) is not None:
            usage = copy.deepcopy(self._usage[row])
            usage.add(resources, count)
            usage.assign(assignment, count)
            self.apply(ShardDelta(usage={node_id: usage}))

    def apply(self, delta: ShardDelta) -> None:
        if delta.removed or delta.nodes or delta.images is not None:
            self._renew(delta.removed, delta.nodes)
            self.shapes.clear()
            self._member_counts.clear()
            self.domains.renew(delta.nodes)
        self.images.apply(delta, self._nodes, self._row_of_id)
        renewed = {node.id for node in delta.nodes}
        columns = self._use_columns()
        for node_id, usage in delta.usage.items():
            row = self._row_of_id.get(node_id)
            if row is not None and (node_id in renewed or usage != self._usage[row]):
                self._usage[row] = usage
                self._reread(row, columns)

    def owns(self, values: Vector) -> bool:
        """Whether it is one of the table's columns, which change only with `facts_version` or by the `journal`."""
        return any(values is column.view for column in self._all_columns())

    def _reread(self, row: int, columns: Sequence[Column]) -> None:
        self.journal.note(row)
        for column in columns:
            column.values[row] = column.read(row)

    def _is_within_capacity(self, row: int) -> bool:
        return not self._usage[row].excess(self._nodes[row].resources)

    def _use_column(self, read: Callable[[int], float]) -> Column:
        return Column(read, np.fromiter(map(read, range(len(self))), np.float64, len(self)))

    def _free_column(self, resource_class: str, ceiling: Ceiling, reported: bool) -> Column:
        def read(row: int) -> float:
            usage = self._usage[row]
            if reported and usage.gauges and (own := gauges.reported_free(usage, resource_class)) is not None:
                return own
            resource = self._nodes[row].resources.get(resource_class)
            return (ceiling(resource) if resource else 0) - usage.unavailable(resource_class)

        return self._use_column(read)

    def _use_columns(self) -> list[Column]:
        remaining = (column for columns in self._remaining.values() for column in columns.values())
        read_lately = (*self._states.values(), *self._gauges.values())
        return [self._instances, self._within_capacity, *remaining, *read_lately]

    def _all_columns(self) -> list[Column]:
        return self._use_columns() + super()._all_columns()

    def _keep_rows(self, kept: list[int]) -> None:
        super()._keep_rows(kept)
        self._usage = [self._usage[row] for row in kept]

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
