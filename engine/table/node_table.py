"""A shard's nodes, and the columns that depend only on their attributes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardsched.engine.columns import Column, Mask, Vector, read_only
from shardsched.engine.lru_cache import Key, LruCache
from shardsched.model.hosts.fleet import Metadata, Node

T = TypeVar("T")

MAX_CACHED_COLUMNS = 128
_MAX_CACHED_VALUES = 256


class NodeTable:
    """The part of the host table that does not change with usage.

    A column is built on first use and then kept up to date, so its `key` must include everything that its function
    depends on, other than the node.
    """

    def __init__(self) -> None:
        self.attributes_version = 0
        # This is called before each pass over the nodes. A worker sets it to a function that raises after a deadline.
        self.check_time: Callable[[], None] = lambda: None
        self._nodes: list[Node] = []
        self._row_of_id: dict[int, int] = {}
        self._rows_of_host: dict[str, list[int]] = {}
        self._attribute_columns: LruCache[Column] = LruCache(MAX_CACHED_COLUMNS)
        self._from_metadata: LruCache[NDArray[Any]] = LruCache(MAX_CACHED_COLUMNS)
        # A code (a number) for each distinct set of aggregate metadata. Nodes with equal metadata share a code.
        self._metadata_codes: dict[frozenset[tuple[str, frozenset[str]]], int] = {}
        self._derived: LruCache[Any] = LruCache(_MAX_CACHED_VALUES)
        self._indexes: dict[Callable[[Node], str], dict[str, list[int]]] = {}
        self._silent: frozenset[int] = frozenset()  # The ids of the nodes whose reports are overdue.

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def column(self, key: Key, read: Callable[[Node], float]) -> Vector:
        """Return a number for each node."""
        return self._attribute_column(key, read, np.float64)

    def where(self, key: Key, test: Callable[[Node], bool]) -> Mask:
        """Return the nodes whose attributes pass a test."""
        return self._attribute_column(key, test, np.bool_)

    def capacity_of(self, name: str) -> Vector:
        """Return each node's capacity of a resource class."""
        return self.column((NodeTable, name), lambda node: getattr(node.resources.get(name), "capacity", 0))

    def by_metadata(self, key: Key, read: Callable[[Metadata], float]) -> Vector:
        """Return a number for each node from its aggregate metadata. Nodes with equal metadata share a `read` call."""
        return self._metadata_column(key, read, np.float64)

    def where_metadata(self, key: Key, test: Callable[[Metadata], bool]) -> Mask:
        """Return the nodes whose aggregates' metadata passes a test."""
        return self._metadata_column(key, test, np.bool_)

    def distinct_metadata(self) -> list[Metadata]:
        """Return the nodes' aggregate metadata, without duplicates."""
        codes = np.unique(self._node_codes())
        metadata_by_code = list(self._metadata_codes)
        return [dict(metadata_by_code[code]) for code in codes.tolist()]

    def cached(self, key: Key, derive: Callable[[], T]) -> T:
        """Return a value that depends only on the key and the nodes' attributes, cached until an attribute changes."""
        value: T = self._derived.get(key, derive)
        return value

    def named(self, hosts: Iterable[str]) -> Mask:
        """Return the nodes of the given hosts."""
        mask = np.zeros(len(self), bool)
        mask[[row for host in hosts for row in self._rows_of_host.get(host, ())]] = True
        return mask

    def rows_by(self, key_of: Callable[[Node], str]) -> Mapping[str, list[int]]:
        """Group the rows by `key_of(node)`. The result is cached per function object, so do not pass a new lambda."""
        if key_of not in self._indexes:
            index: dict[str, list[int]] = {}
            for row, node in enumerate(self._nodes):
                index.setdefault(key_of(node), []).append(row)
            self._indexes[key_of] = index
        return self._indexes[key_of]

    def where_key_in(self, key_of: Callable[[Node], str], keys: Iterable[str]) -> Mask:
        """Return the nodes for which `key_of` gives one of the keys."""
        index, mask = self.rows_by(key_of), np.zeros(len(self), bool)
        mask[[row for key in keys for row in index.get(key, ())]] = True
        return mask

    def row_of(self, node: Node) -> int:
        return self._row_of_id[node.id]

    def node_by_id(self, node_id: int) -> Node | None:
        row = self._row_of_id.get(node_id)
        return None if row is None else self._nodes[row]

    def recently_reported(self) -> Mask:
        """Return all nodes except the silent ones, whose reports are overdue. See `set_silent_nodes`."""
        silent = self._silent
        return self.where(("silent", silent), lambda node: node.id not in silent)

    def set_silent_nodes(self, node_ids: frozenset[int]) -> None:
        if node_ids != self._silent:
            self._attribute_columns.forget((np.bool_, ("silent", self._silent)))
            self._silent = node_ids

    def _update_nodes(self, removed: Iterable[int], nodes: Sequence[Node]) -> None:
        self._remove(removed)
        self._put(nodes)
        self.attributes_version += 1
        for stale in (self._from_metadata, self._derived, self._indexes):
            stale.clear()

    def _keep_rows(self, kept: list[int]) -> None:
        self._nodes = [self._nodes[row] for row in kept]
        for column in self._all_columns():
            column.replace(column.values[kept])

    def _add_rows(self, count: int) -> None:
        for column in self._all_columns():
            column.replace(np.pad(column.values, (0, count)))

    def _all_columns(self) -> list[Column]:
        return list(self._attribute_columns.values())

    def _attribute_column(self, key: Key, read: Callable[[Node], Any], dtype: type[np.generic]) -> NDArray[Any]:
        def build() -> Column:
            self.check_time()
            return Column(read, np.fromiter(map(read, self._nodes), dtype, len(self)))

        return self._attribute_columns.get((dtype, key), build).view

    def _metadata_column(self, key: Key, read: Callable[[Metadata], Any], dtype: type[np.generic]) -> NDArray[Any]:
        def build() -> Any:
            codes = self._node_codes()
            values = np.array([read(dict(metadata)) for metadata in self._metadata_codes], dtype)
            return read_only(values.take(codes))

        return self._from_metadata.get((dtype, key), build)

    def _node_codes(self) -> NDArray[np.intp]:
        return self._attribute_column("metadata code", self._code_of, np.intp)

    def _code_of(self, node: Node) -> int:
        return self._metadata_codes.setdefault(frozenset(node.metadata.items()), len(self._metadata_codes))

    def _remove(self, node_ids: Iterable[int]) -> None:
        gone = {self._row_of_id[node_id] for node_id in node_ids if node_id in self._row_of_id}
        if not gone:
            return
        self._keep_rows([row for row in range(len(self)) if row not in gone])
        self._row_of_id, self._rows_of_host = {}, {}
        for row, node in enumerate(self._nodes):
            self._index(node, row)

    def _put(self, nodes: Sequence[Node]) -> None:
        before = len(self)
        for node in nodes:
            if (row := self._row_of_id.get(node.id)) is None:
                self._index(node, len(self))
                self._nodes.append(node)
            else:
                self._nodes[row] = node
        if len(self) > before:
            self._add_rows(len(self) - before)
        if len(self._metadata_codes) > 2 * len(self):
            # Most codes are for metadata that no host has any more, so renumber from scratch.
            self._metadata_codes.clear()
            self._attribute_columns.clear()
        rows = [self._row_of_id[node.id] for node in nodes]
        for key, column in self._attribute_columns.items():
            try:
                column.values[rows] = [column.read(node) for node in nodes]
            except Exception:
                # A plugin's function raised. Drop the column, so that its next use raises again and names the plugin.
                self._attribute_columns.forget(key)

    def _index(self, node: Node, row: int) -> None:
        self._row_of_id[node.id] = row
        self._rows_of_host.setdefault(node.host, []).append(row)
