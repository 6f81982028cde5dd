"""The transactions by which a pass changes nodes and aggregates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.claims import node_locks, records
from shardsched.db.claims.records import ClaimState
from shardsched.db.documents import decode_usage, encode
from shardsched.db.inventory import aggregates, updates
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model.fleet import NodeUsage
from shardsched.model.inventory import DEFAULT_SHARD, Aggregate


class NodeRecord(NamedTuple):
    """The columns of `nodes` that a pass decides."""

    uuid: str
    host: str
    name: str
    cell: str
    enabled: bool
    resources: str
    facts: str


class StoredNode(NamedTuple):
    """Enough of a node's row to tell whether it needs writing. `digest` is the hash of its record."""

    id: int
    host: str
    name: str
    cell: str
    digest: int


class StoredFleet(NamedTuple):
    """Nodes are by uuid, their gauges and reports by id, and aggregates and their uuids by name."""

    nodes: dict[str, StoredNode]
    gauges: dict[int, dict[str, float]]
    reports: dict[int, str]
    aggregates: dict[str, Aggregate]
    aggregate_uuids: dict[str, str | None]


def read(connection: sa.Connection) -> StoredFleet:
    stored = StoredFleet({}, {}, {}, aggregates.read(connection), aggregates.uuids(connection))
    query = sa.select(nodes.c.id, nodes.c.usage, *(nodes.c[name] for name in NodeRecord._fields))
    for node_id, usage, *columns in connection.execute(query).all():
        record = NodeRecord._make(columns)
        stored.nodes[record.uuid] = _stored(node_id, record)
        use = decode_usage(usage)
        stored.gauges[node_id], stored.reports[node_id] = use.gauges, use.report
    return stored


def put_aggregates(
    connection: sa.Connection, wanted: Sequence[Aggregate], uuids: Mapping[str, str], going: Sequence[str]
) -> None:
    version = updates.take_turn(connection)
    # Emptied first, so that their hosts and shards count as touched.
    emptied = [Aggregate(name) for name in going]
    touched, shards, _ = updates.put_aggregates(connection, [*wanted, *emptied])
    aggregates.delete(connection, going)
    for aggregate in wanted:
        named = schema.aggregates.update().where(schema.aggregates.c.name == aggregate.name)
        connection.execute(named.values(uuid=uuids[aggregate.name]))
    node_ids = [node_id for (node_id,) in rows_among(connection, sa.select(nodes.c.id), nodes.c.host, list(touched))]
    updates.publish(connection, version, {node_id: {} for node_id in node_ids}, shards)


def put_nodes(
    connection: sa.Connection, records: Sequence[NodeRecord], gauges: Mapping[str, dict[str, float]]
) -> dict[str, StoredNode]:
    """Add or replace nodes, by uuid. One that exists must keep its host and name, and `gauges` are for the others."""
    version = updates.take_turn(connection)
    listed, uuids = sa.select(nodes.c.uuid, nodes.c.id), [record.uuid for record in records]
    present = dict(rows_among(connection, listed, nodes.c.uuid, uuids))
    rows = [
        {
            "shard": DEFAULT_SHARD,
            "version": 0,
            "usage": encode(NodeUsage(gauges=gauges[record.uuid])),
            **record._asdict(),
        }
        for record in records
        if record.uuid not in present
    ]
    if rows:
        connection.execute(nodes.insert(), rows)
    id_of = dict(rows_among(connection, listed, nodes.c.uuid, uuids)) if rows else present
    edits = {id_of[record.uuid]: _mutable(record) if record.uuid in present else {} for record in records}
    updates.publish(connection, version, edits, ())
    return {record.uuid: _stored(id_of[record.uuid], record) for record in records}


def remove_nodes(connection: sa.Connection, node_ids: Sequence[int]) -> None:
    """Their claims go with them."""
    version = updates.take_turn(connection)
    locked = node_locks.lock(connection, node_ids)
    # Every state is listed so that the index, which begins with it, is used.
    in_any_state = claims.c.state.in_([state.value for state in ClaimState])
    connection.execute(claims.delete().where(in_any_state, claims.c.node_id.in_(node_ids)))
    connection.execute(nodes.delete().where(nodes.c.id.in_(node_ids)))
    updates.publish(connection, version, {}, (), [(node_id, node.shard) for node_id, node in locked.items()])


def put_gauges(connection: sa.Connection, gauges: Mapping[int, dict[str, float]]) -> None:
    _put_use(connection, "gauges", gauges)


def put_reports(connection: sa.Connection, reports: Mapping[int, str]) -> None:
    _put_use(connection, "report", reports)


def _put_use(connection: sa.Connection, field: str, values: Mapping[int, object]) -> None:
    locked = node_locks.lock(connection, values)
    for node_id, node in locked.items():
        setattr(node.usage, field, values[node_id])
    node_locks.save_usage(connection, {node_id: node.usage for node_id, node in locked.items()})
    records.announce(connection, locked, locked)


def _mutable(record: NodeRecord) -> dict[str, object]:
    return {"cell": record.cell, "enabled": record.enabled, "resources": record.resources, "facts": record.facts}


def _stored(node_id: int, record: NodeRecord) -> StoredNode:
    return StoredNode(node_id, record.host, record.name, record.cell, hash(record))
