"""Reads the changes to a shard, so that a worker can keep its in-memory copy of the shard's nodes up to date.

`db.nodes.changelog` lists the changed nodes in several streams of numbered entries. A stream's head is the number of
its last entry, and a reader's cursor is the number of the last entry that it has read.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

import sqlalchemy as sa

from shardsched.db.documents import (
    decode_attributes,
    decode_names,
    decode_resources,
    decode_topology,
    decode_usage,
)
from shardsched.db.inventory import aggregates, daemon_sets, host_reports, loads
from shardsched.db.nodes import changelog, images
from shardsched.db.nodes.changelog import EntryKind
from shardsched.db.schema import nodes
from shardsched.db.sql.database import Database, chunks, rows_among
from shardsched.model.hosts import isolation
from shardsched.model.hosts.fleet import Metadata, Node, NodeUsage, ShardDelta
from shardsched.model.hosts.images import KnownImage, NodeImages
from shardsched.model.hosts.inventory import Aggregate
from shardsched.model.hosts.load import NodeLoad
from shardsched.model.labels.taints import effective_taints
from shardsched.model.providers import decode_child_providers

_USAGE = sa.select(nodes.c.id, nodes.c.usage).where(nodes.c.id.in_(sa.bindparam("ids", expanding=True)))


class ShardView:
    def __init__(self, database: Database, shard: str, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._database = database
        self._shard = shard
        self._cursors: dict[str, int] | None = None
        self._node_ids: set[int] = set()
        self._ids_to_read_again: set[int] = set()
        self._images: dict[str, KnownImage] = {}
        self._images_version = 0

    def refresh(self, before_long_read: Callable[[], None] = lambda: None) -> ShardDelta:
        """Return every change committed since the last call, and possibly older ones.

        The first call returns the whole shard. `before_long_read` is called if more than usage and images has changed.
        """
        heads, delta = self._database.read(self._read_usage_changes)
        if delta is None:
            before_long_read()
            # A claim commits only if its node still has the version that the filters saw. Read in one snapshot, so
            # that the filters cannot see a node's new version together with its old aggregates.
            heads, delta, self._images_version = self._database.snapshot(self._read_all_changes)
        if delta.images is not None:
            self._images = {image.name: image for image in delta.images}
        self._cursors, self._ids_to_read_again = heads, set()
        self._node_ids.difference_update(delta.removed)
        self._node_ids.update(node.id for node in delta.nodes)
        return delta

    def silent_node_ids(self, seconds: float) -> frozenset[int]:
        """Return the nodes whose hosts have not reported for this long."""
        return self._database.read(lambda connection: host_reports.silent_node_ids(connection, self._shard, seconds))

    def fresh_loads(self) -> dict[int, NodeLoad]:
        """Return the measured load by node id. A node whose measurement is stale is left out."""
        return self._database.read(lambda connection: loads.fresh_in_shard(connection, self._shard))

    @property
    def heads(self) -> Mapping[str, int]:
        """This view's cursors, which are the streams' heads as the view last saw them."""
        return self._cursors or {}

    def head_of(self, stream: str) -> int:
        return self.heads.get(stream, 0)

    def skip_own_entry(self, stream: str) -> None:
        """Mark the changelog entry of this worker's own commit as read, so that the next refresh does not read it."""
        if self._cursors is not None:
            self._cursors[stream] = self.head_of(stream) + 1

    def read_again(self, node_ids: Iterable[int]) -> None:
        """Make the next refresh return these nodes' usage and images, even if the changelog does not list them."""
        self._ids_to_read_again.update(node_ids)

    @property
    def has_nodes_to_read_again(self) -> bool:
        return bool(self._ids_to_read_again)

    def _read_changelog(self, connection: sa.Connection) -> tuple[dict[str, int], dict[EntryKind, set[int]]]:
        """Return each changelog stream's last entry number, and the ids of the nodes to read, by kind of change."""
        heads = changelog.heads(connection, self._shard)
        changed = changelog.changed_nodes(connection, self._shard, self._cursors, heads)
        changed.setdefault(EntryKind.USAGE, set()).update(self._ids_to_read_again)
        return heads, changed

    def _read_images(self, connection: sa.Connection, node_ids: set[int]) -> dict[int, NodeImages]:
        # A plan for a known image may have added pulls to the worker's copy. The ledger omits a node without images.
        again = self._ids_to_read_again if self._images else set()
        return {node_id: {} for node_id in again} | images.of_nodes(connection, node_ids | again)

    def _read_usage_changes(self, connection: sa.Connection) -> tuple[dict[str, int], ShardDelta | None]:
        """Return the new position in the changelog, and the changes to the nodes' usage and images.

        If anything else has changed, such as a node's attributes, return None in place of the changes.
        """
        heads, changed = self._read_changelog(connection)
        if EntryKind.ATTRIBUTES in changed or EntryKind.EVERYTHING in changed:
            return heads, None
        node_images = self._read_images(connection, changed.get(EntryKind.IMAGES, set()))
        return heads, ShardDelta(usage=_usage(connection, changed.get(EntryKind.USAGE, ())), node_images=node_images)

    def _read_all_changes(self, connection: sa.Connection) -> tuple[dict[str, int], ShardDelta, int]:
        """Return the heads, the delta, and the version up to which the known images have now been read."""
        heads, changed = self._read_changelog(connection)
        is_full_reload = EntryKind.EVERYTHING in changed
        updated_ids = self._node_ids if is_full_reload else changed.get(EntryKind.ATTRIBUTES, set())
        new_nodes, usage = read_shard(connection, self._shard, None if is_full_reload else sorted(updated_ids))
        # A node that was not found has been deleted, or has moved to another shard.
        removed = updated_ids.difference(usage)
        if not is_full_reload:
            usage |= _usage(connection, changed.get(EntryKind.USAGE, set()) - updated_ids)
        version, new_images = images.known_since(connection, 0 if is_full_reload else self._images_version)
        all_images = None
        if new_images or is_full_reload:
            old_images = {} if is_full_reload else self._images
            all_images = tuple((old_images | {image.name: image for image in new_images}).values())
        image_node_ids = {*(node.id for node in new_nodes), *changed.get(EntryKind.IMAGES, ())}
        node_images = self._read_images(connection, image_node_ids)
        shard_aggregates, all_daemon_sets = aggregates.of_shard(connection, self._shard), daemon_sets.read(connection)
        delta = ShardDelta(new_nodes, usage, tuple(removed), shard_aggregates, all_images, node_images, all_daemon_sets)
        return heads, delta, version


def read_shard(
    connection: sa.Connection, shard: str, node_ids: Sequence[int] | None = None
) -> tuple[tuple[Node, ...], dict[int, NodeUsage]]:
    """Read the shard's nodes with their usage. `node_ids`, if given, limits which nodes are read."""
    query = sa.select(nodes).where(nodes.c.shard == shard).order_by(nodes.c.id)
    rows = rows_among(connection, query, nodes.c.id, node_ids)
    aggregates_by_host = aggregates.of_hosts(connection, list({row.host for row in rows}))
    # Each distinct tuple of aggregate names maps to itself, so that nodes with the same aggregates share one tuple.
    # They also share one metadata mapping.
    combinations = {names: names for names in ((), *aggregates_by_host.values())}
    by_name = aggregates.read(connection, list({name for names in combinations for name in names}), with_hosts=False)
    metadata = {names: _merge_metadata(by_name[name] for name in names) for names in combinations}
    # An isolated shard or host accepts only the requests that a route sends to the shard.
    isolated_shards = aggregates.isolated_shards(connection)
    is_isolated = {names: isolation.is_host_isolated(metadata[names], isolated_shards) for names in combinations}

    def node(row: sa.Row[tuple[object, ...]]) -> Node:
        attributes, names = decode_attributes(row.facts), combinations[aggregates_by_host.get(row.host, ())]
        return Node(
            id=row.id,
            host=sys.intern(row.host),
            resources=decode_resources(row.resources),
            version=row.version,
            name=row.name,
            uuid=row.uuid,
            cell=row.cell,
            enabled=row.enabled,
            traits=attributes.traits,
            labels=attributes.labels,
            attributes=attributes.attributes,
            aggregates=names,
            metadata=metadata[names],
            taints=effective_taints(attributes.taints, attributes.conditions),
            topology=decode_topology(row.topology),
            architecture=attributes.architecture,
            bandwidth_mbps=attributes.bandwidth_mbps,
            is_isolated=is_isolated[names],
            children=decode_child_providers(row.children),
            child_uuids=decode_names(row.child_uuids or "[]"),
        )

    return tuple(map(node, rows)), {row.id: decode_usage(row.usage) for row in rows}


def _usage(connection: sa.Connection, node_ids: Iterable[int]) -> dict[int, NodeUsage]:
    rows = (row for ids in chunks(list(node_ids)) for row in connection.execute(_USAGE, {"ids": ids}).all())
    return {node_id: decode_usage(usage) for node_id, usage in rows}


def _merge_metadata(host_aggregates: Iterable[Aggregate]) -> Metadata:
    merged: dict[str, frozenset[str]] = {}
    for aggregate in host_aggregates:
        for key, value in aggregate.metadata.items():
            merged[key] = merged.get(key, frozenset()) | {value}
    return merged
