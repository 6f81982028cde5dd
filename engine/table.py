"""A shard's hosts as columns: a row per node."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardsched.api.assignment import Assignment
from shardsched.api.census import Census
from shardsched.api.fleet import Delta, Members, Metadata, Node, Usage
from shardsched.api.inventory import Resource
from shardsched.api.request import Request
from shardsched.engine import gauges
from shardsched.engine.alike import Alike, State
from shardsched.engine.columns import Column, Journal, Key, Mask, Recent, Vector, read_only
from shardsched.engine.fitting.mix import Mix
from shardsched.engine.images import ImageTable
from shardsched.engine.topology import Topology

_COLUMNS_KEPT = 128
_RESOURCE_CLASSES_KEPT = 64
# Every pick rereads one row of each of these.
_STATE_COLUMNS_KEPT = 16
# For all profiles together. Each has a byte for every node, and each group or set of labels is a shape of its own.
_SHAPES_KEPT = 2048

Ceiling = Callable[[Resource], float]


def capacity(resource: Resource) -> float:
    return resource.capacity


class HostTable:
    """Other packages' plugins may use what docs/interface.md lists. The arrays that they get are read-only.

    A column is built when it is first asked for and then kept up to date, so a `key` must cover everything
    that its function depends on, other than the node.
    """

    def __init__(self) -> None:
        self.facts_version = 0
        self.images = ImageTable()
        self.journal = Journal()
        self.shapes: Recent[Any] = Recent(_SHAPES_KEPT)
        self._nodes: list[Node] = []
        self._usage: list[Usage] = []
        self._row_of_id: dict[int, int] = {}
        self._rows_of_host: dict[str, list[int]] = {}
        self._facts: Recent[Column] = Recent(_COLUMNS_KEPT)
        self._from_metadata: Recent[NDArray[Any]] = Recent(_COLUMNS_KEPT)
        self._metadata_codes: dict[frozenset[tuple[str, frozenset[str]]], int] = {}
        self._remaining: dict[str, dict[tuple[Ceiling, bool], Column]] = {}
        self._states: Recent[Column] = Recent(_STATE_COLUMNS_KEPT)
        self._gauges: Recent[Column] = Recent(_COLUMNS_KEPT)
        self._indexes: dict[Callable[[Node], str], dict[str, list[int]]] = {}
        self._instances = Column(lambda row: gauges.instances(self._usage[row]), np.zeros(0))
        self._within_capacity = Column(self._is_within_capacity, np.zeros(0, bool))
        self.mix = Mix()
        self._silent: frozenset[int] = frozenset()
        self._groups: dict[str, Members] = {}
        self._member_counts: Recent[Vector] = Recent(_COLUMNS_KEPT)
        self.topology = Topology(lambda key, read: self._fact_column(key, read, np.intp))

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._nodes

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

    def column(self, key: Key, read: Callable[[Node], float]) -> Vector:
        """A number for each node."""
        return self._fact_column(key, read, np.float64)

    def where(self, key: Key, test: Callable[[Node], bool]) -> Mask:
        """The nodes that pass a test of their facts."""
        return self._fact_column(key, test, np.bool_)

    def by_metadata(self, key: Key, read: Callable[[Metadata], float]) -> Vector:
        """A number for each node from its aggregates' metadata, read once for all nodes that share it."""
        return self._metadata_column(key, read, np.float64)

    def where_metadata(self, key: Key, test: Callable[[Metadata], bool]) -> Mask:
        """The nodes whose aggregates' metadata passes a test."""
        return self._metadata_column(key, test, np.bool_)

    def by_state(self, key: Key, read: Callable[[Node, Usage], float]) -> Vector:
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

    def distinct_metadata(self) -> list[Metadata]:
        """Each different metadata that some node has."""
        codes = np.unique(self._node_codes())
        known = list(self._metadata_codes)
        return [dict(known[code]) for code in codes.tolist()]

    def sum_by_host(self, values: Vector) -> Vector:
        """For each node, the sum of the values of all its host's nodes."""
        if len(self._rows_of_host) == len(self):
            return values
        sums = values.copy()
        for rows in self._rows_of_host.values():
            if len(rows) > 1:
                sums[rows] = values[rows].sum()
        return sums

    def named(self, hosts: Iterable[str]) -> Mask:
        """The nodes of the given hosts."""
        mask = np.zeros(len(self), bool)
        mask[[row for host in hosts for row in self._rows_of_host.get(host, ())]] = True
        return mask

    def rows_by(self, key_of: Callable[[Node], str]) -> Mapping[str, list[int]]:
        """The rows of the nodes with each key. `key_of` must be a module-level function."""
        if key_of not in self._indexes:
            index: dict[str, list[int]] = {}
            for row, node in enumerate(self._nodes):
                index.setdefault(key_of(node), []).append(row)
            self._indexes[key_of] = index
        return self._indexes[key_of]

    def keyed(self, key_of: Callable[[Node], str], keys: Iterable[str]) -> Mask:
        """The nodes that have one of the keys."""
        index, mask = self.rows_by(key_of), np.zeros(len(self), bool)
        mask[[row for key in keys for row in index.get(key, ())]] = True
        return mask

    def free(self, resource_class: str, ceiling: Ceiling = capacity, *, reported: bool = False) -> Vector:
        """Capacity less use and held room. Another `ceiling`, a module-level function, stands in for capacity.

        With `reported`, a mirrored node's own figure wins.
        """
        if resource_class not in self._remaining and len(self._remaining) == _RESOURCE_CLASSES_KEPT:
            self._remaining.popitem()
        columns = self._remaining.setdefault(resource_class, {})
        if (column := columns.get((ceiling, reported))) is None:

            def read(row: int) -> float:
                usage = self._usage[row]
                if reported and usage.gauges and (own := gauges.reported_free(usage, resource_class)) is not None:
                    return own
                resource = self._nodes[row].resources.get(resource_class)
                return (ceiling(resource) if resource else 0) - usage.unavailable(resource_class)

            column = columns[ceiling, reported] = self._use_column(read)
        return column.view

    def members(self, request: Request) -> Vector:
        """How many members of the request's group each node's host holds."""
        return read_only(self._counts_of(request))

    def group(self, request: Request) -> Members:
        """Where the request's group is, in every shard."""
        return self._groups.setdefault(request.group_key or "", Members())

    def row_of(self, node: Node) -> int:
        return self._row_of_id[node.id]

    def node_with(self, node_id: int) -> Node | None:
        row = self._row_of_id.get(node_id)
        return None if row is None else self._nodes[row]

    def held(self, row: int) -> Mapping[str, int]:
        """The room that a node keeps for queued requests."""
        return self._usage[row].held

    def usage(self, row: int) -> Usage:
        """Do not change it."""
        return self._usage[row]

    def alike(self, key: Key, describe: Callable[[Node, Usage], tuple[Hashable, State]]) -> Alike[State]:
        """The nodes by their state, so that a question is asked once of each. `describe` must not raise."""
        column = self._states.get(
            key, lambda: Alike(lambda row: describe(self._nodes[row], self._usage[row]), len(self))
        )
        return cast(Alike[State], column)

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
                self.topology.census.forget_members(request.group_key)

    def heard_from(self) -> Mask:
        """False for the nodes that were last said to be silent."""
        silent = self._silent
        return self.where(("silent", silent), lambda node: node.id not in silent)

    def set_silent(self, node_ids: frozenset[int]) -> None:
        if node_ids != self._silent:
            self._facts.forget((np.bool_, ("silent", self._silent)))
            self._silent = node_ids

    def set_groups(self, groups: Mapping[str, Members]) -> None:
        """Replace what is known of groups. They span shards, so they are read anew for each batch of requests."""
        self._groups = dict(groups)
        self._member_counts.clear()
        self.topology.census.forget_members()

    def set_census(self, census: Census) -> None:
        """The same for labelled instances, and for the domains that groups are in."""
        self.topology.replace(census)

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
            self.topology.census.add(request, node.host, self._nodes[row].labels, count)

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
            self.apply(Delta(usage={node_id: usage}))

    def apply(self, delta: Delta) -> None:
        if delta.removed or delta.nodes or delta.images is not None:
            self._remove(delta.removed)
            self._put(delta.nodes)
            self.facts_version += 1
            self.shapes.clear()
            self._from_metadata.clear()
            self._indexes.clear()
            self._member_counts.clear()
            self.topology.renew(delta.nodes)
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

    def _use_columns(self) -> list[Column]:
        remaining = (column for columns in self._remaining.values() for column in columns.values())
        read_lately = (*self._states.values(), *self._gauges.values())
        return [self._instances, self._within_capacity, *remaining, *read_lately]

    def _all_columns(self) -> list[Column]:
        return self._use_columns() + list(self._facts.values())

    def _fact_column(self, key: Key, read: Callable[[Node], Any], dtype: type[np.generic]) -> NDArray[Any]:
        def build() -> Column:
            return Column(read, np.fromiter(map(read, self._nodes), dtype, len(self)))

        return self._facts.get((dtype, key), build).view

    def _metadata_column(self, key: Key, read: Callable[[Metadata], Any], dtype: type[np.generic]) -> NDArray[Any]:
        def build() -> Any:
            codes = self._node_codes()
            values = np.array([read(dict(metadata)) for metadata in self._metadata_codes], dtype)
            return read_only(values.take(codes))

        return self._from_metadata.get((dtype, key), build)

    def _node_codes(self) -> NDArray[np.intp]:
        return self._fact_column("metadata code", self._code_of, np.intp)

    def _code_of(self, node: Node) -> int:
        return self._metadata_codes.setdefault(frozenset(node.metadata.items()), len(self._metadata_codes))

    def _counts_of(self, request: Request) -> Vector:
        def build() -> Vector:
            counts = np.zeros(len(self))
            for host, count in self.group(request).by_host.items():
                for row in self._rows_of_host.get(host, ()):
                    counts[row] = count
            return counts

        return self._member_counts.get(request.group_key, build)

    def _remove(self, node_ids: Iterable[int]) -> None:
        gone = {self._row_of_id[node_id] for node_id in node_ids if node_id in self._row_of_id}
        if not gone:
            return
        kept = [row for row in range(len(self)) if row not in gone]
        self._nodes = [self._nodes[row] for row in kept]
        self._usage = [self._usage[row] for row in kept]
        for column in self._all_columns():
            column.replace(column.values[kept])
        self._row_of_id, self._rows_of_host = {}, {}
        for row, node in enumerate(self._nodes):
            self._index(node, row)

    def _put(self, nodes: Sequence[Node]) -> None:
        before = len(self)
        for node in nodes:
            if (row := self._row_of_id.get(node.id)) is None:
                self._index(node, len(self))
                self._nodes.append(node)
                self._usage.append(Usage())
            else:
                self._nodes[row] = node
        if len(self) > before:
            for column in self._all_columns():
                column.replace(np.pad(column.values, (0, len(self) - before)))
        if len(self._metadata_codes) > 2 * len(self):
            # Most codes are for metadata that no host has any more.
            self._metadata_codes.clear()
            self._facts.clear()
        rows = [self._row_of_id[node.id] for node in nodes]
        for key, column in self._facts.items():
            try:
                column.values[rows] = [column.read(node) for node in nodes]
            except Exception:
                # The function is a plugin's. It will raise again when it is next asked, and be blamed by name.
                self._facts.forget(key)

    def _index(self, node: Node, row: int) -> None:
        self._row_of_id[node.id] = row
        self._rows_of_host.setdefault(node.host, []).append(row)
