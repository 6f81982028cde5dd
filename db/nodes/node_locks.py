"""Locks nodes and writes their usage.

To avoid deadlocks, a transaction takes its locks in this order: server groups, labels and quotas first, then nodes,
then claims, and the changelog last.
"""

from collections.abc import Iterable, Mapping

import msgspec
import sqlalchemy as sa

from shardsched.db.documents import decode_resources, decode_usage, encode
from shardsched.db.schema import nodes
from shardsched.db.sql.database import chunks
from shardsched.db.sql.pipeline import Pipeline, fetch, pipelined
from shardsched.db.sql.prepared import BoundStatement, PreparedStatement
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.resources import Resource

# An update has a CASE with a branch for each row. The database tries the branches one by one for each row, so the cost
# grows with the square of this number.
_ROWS_PER_UPDATE = 250

_LOCK = PreparedStatement(
    sa.select(nodes.c.id, nodes.c.shard, nodes.c.enabled, nodes.c.version, nodes.c.resources, nodes.c.usage)
    .where(nodes.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(nodes.c.id)
    .with_for_update()
    # Without the hint, MySQL scans the whole table if it is small. The scan locks every row that it reads, so it would
    # wait for nodes that other shards have locked.
    .with_hint(nodes, "FORCE INDEX (PRIMARY)", "mysql")
)


class LockedNode(msgspec.Struct, frozen=True):
    shard: str
    enabled: bool
    version: int
    resources: Mapping[str, Resource]
    usage: NodeUsage


LockedNodes = Mapping[int, LockedNode]


def lock(connection: sa.Connection, node_ids: Iterable[int]) -> dict[int, LockedNode]:
    """Lock and read the nodes. A node that does not exist is left out."""
    statements = (_LOCK.bind(connection.dialect, ids=list(ids)) for ids in chunks(sorted(set(node_ids))))
    return {
        node_id: LockedNode(shard, bool(enabled), version, decode_resources(resources), decode_usage(usage))
        for statement in statements
        for node_id, shard, enabled, version, resources, usage in fetch(connection, statement)
    }


def write_usage(connection: sa.Connection, usage: Mapping[int, NodeUsage]) -> None:
    """Like `write_usage_in_pipeline`, for a caller that has no pipeline of statements."""
    with pipelined(connection) as pipeline:
        write_usage_in_pipeline(pipeline, usage)


def write_usage_in_pipeline(pipeline: Pipeline, usage: Mapping[int, NodeUsage]) -> None:
    """Write the usage of nodes that are already locked. Each statement updates many nodes.

    The statement is raw SQL, because compiling it with SQLAlchemy would take longer than running it.
    """
    placeholder = "?" if pipeline.dialect.paramstyle == "qmark" else "%s"
    column = "`usage`" if pipeline.dialect.name == "mysql" else "usage"
    for ids in chunks(sorted(usage), _ROWS_PER_UPDATE):
        branches = " ".join(f"WHEN {node_id:d} THEN {placeholder}" for node_id in ids)
        id_list = ", ".join(f"{node_id:d}" for node_id in ids)
        update = f"UPDATE nodes SET {column} = CASE id {branches} END WHERE id IN ({id_list})"
        pipeline.run(BoundStatement(update, tuple([encode(usage[node_id]) for node_id in ids])))
