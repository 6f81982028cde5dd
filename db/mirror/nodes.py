"""Transactions that the Nova sync service uses to write nodes and aggregates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.claim_states import ClaimState
from shardsched.db.claims import records
from shardsched.db.documents import decode_usage, encode
from shardsched.db.inventory import aggregates, updates
from shardsched.db.nodes import node_locks
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.pipeline import pipelined
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.hosts.inventory import DEFAULT_SHARD, Aggregate


class NodeColumns(NamedTuple):
    """The columns of `nodes` that the Nova sync service writes."""

    uuid: str
    host: str
    name: str
    cell: str
    enabled: bool
    resources: str
    facts: str
    children: str | None = None
    child_uuids: str | None = None


class StoredNode(NamedTuple):
    id: int
    host: str
    name: str
    cell: str
    digest: int  # The hash of the stored NodeColumns, which shows whether the node needs an update.


class StoredFleet(NamedTuple):
    nodes: dict[str, StoredNode]  # By uuid.
    gauges: dict[int, dict[str, float]]  # Metrics such as `free_ram_mb`, by node id.
    numa_reports: dict[int, str]  # NUMA reports, by node id.
    aggregates: dict[str, Aggregate]  # By name.
    aggregate_uuids: dict[str, str | None]


def read(connection: sa.Connection) -> StoredFleet:
    stored = StoredFleet({}, {}, {}, aggregates.read(connection), aggregates.uuids(connection))
    query = sa.select(nodes.c.id, nodes.c.usage, *(nodes.c[name] for name in NodeColumns._fields))
    for node_id, usage_json, *columns in connection.execute(query).all():
        record = NodeColumns._make(columns)
        stored.nodes[record.uuid] = _to_stored_node(node_id, record)
        usage = decode_usage(usage_json)
        stored.gauges[node_id], stored.numa_reports[node_id] = usage.gauges, usage.numa_report
    return stored


def put_aggregates(
    connection: sa.Connection, changed: Sequence[Aggregate], uuids: Mapping[str, str], removed: Sequence[str]
) -> None:
    version = updates.lock_inventory(connection)
    # Removed aggregates are emptied first, so that their hosts and shards are reported as changed.
    emptied = [Aggregate(name) for name in removed]
    hosts, shards, _ = updates.put_aggregates(connection, [*changed, *emptied])
    aggregates.delete(connection, removed)
    for aggregate in changed:
        update = schema.aggregates.update().where(schema.aggregates.c.name == aggregate.name)
        connection.execute(update.values(uuid=uuids[aggregate.name]))
    node_ids = [node_id for (node_id,) in rows_among(connection, sa.select(nodes.c.id), nodes.c.host, hosts)]
    updates.publish_edits(connection, version, {node_id: {} for node_id in node_ids}, shards)


def put_nodes(
    connection: sa.Connection, updated: Sequence[NodeColumns], gauges: Mapping[str, dict[str, float]]
) -> dict[str, StoredNode]:
    """Add or update nodes by uuid. A node's host and name must not change. `gauges` are stored only for new nodes."""
    version = updates.lock_inventory(connection)
    query = sa.select(nodes.c.uuid, nodes.c.id)
    uuids = [record.uuid for record in updated]
    existing_ids = dict(rows_among(connection, query, nodes.c.uuid, uuids))
    new = [record for record in updated if record.uuid not in existing_ids]
    blank = {"shard": DEFAULT_SHARD, "version": 0}
    rows = [{**blank, "usage": encode(NodeUsage(gauges=gauges[record.uuid])), **record._asdict()} for record in new]
    if rows:
        with pipelined(connection) as pipeline:
            pipeline.insert(nodes, rows)
    ids_by_uuid = dict(rows_among(connection, query, nodes.c.uuid, uuids)) if rows else existing_ids
    edits = {ids_by_uuid[node.uuid]: _mutable_columns(node) if node.uuid in existing_ids else {} for node in updated}
    updates.publish_edits(connection, version, edits, ())
    return {record.uuid: _to_stored_node(ids_by_uuid[record.uuid], record) for record in updated}


def remove_nodes(connection: sa.Connection, node_ids: Sequence[int]) -> None:
    version = updates.lock_inventory(connection)
    locked = node_locks.lock(connection, node_ids)
    # Listing every state lets the query use the index whose first column is `state`.
    in_any_state = claims.c.state.in_([state.value for state in ClaimState])
    connection.execute(claims.delete().where(in_any_state, claims.c.node_id.in_(node_ids)))
    connection.execute(nodes.delete().where(nodes.c.id.in_(node_ids)))
    updates.publish_edits(connection, version, {}, (), [(node_id, node.shard) for node_id, node in locked.items()])


def put_gauges(connection: sa.Connection, gauges: Mapping[int, dict[str, float]]) -> None:
    _put_usage_field(connection, "gauges", gauges)


def put_numa_reports(connection: sa.Connection, reports: Mapping[int, str]) -> None:
    _put_usage_field(connection, "numa_report", reports)


def _put_usage_field(connection: sa.Connection, field: str, values: Mapping[int, object]) -> None:
    locked = node_locks.lock(connection, values)
    for node_id, node in locked.items():
        setattr(node.usage, field, values[node_id])
    node_locks.write_usage(connection, {node_id: node.usage for node_id, node in locked.items()})
    records.log_changes(connection, locked, locked)


def _mutable_columns(record: NodeColumns) -> dict[str, object]:
    return {name: value for name, value in record._asdict().items() if name not in ("uuid", "host", "name")}


def _to_stored_node(node_id: int, record: NodeColumns) -> StoredNode:
    return StoredNode(node_id, record.host, record.name, record.cell, hash(record))
