"""When each host last reported. It is kept off the nodes' rows, so that an agent's heartbeat waits for no claim."""

from collections.abc import Sequence

import sqlalchemy as sa

from shardsched.db.schema import host_reports, nodes
from shardsched.db.sql.database import chunks
from shardsched.db.sql.dialects import Now, read_clock, upsert

_SILENT = (
    sa.select(nodes.c.id)
    .join_from(host_reports, nodes, host_reports.c.host == nodes.c.host)
    .where(host_reports.c.reported_at < Now() - sa.bindparam("seconds", type_=sa.Double))
    .where(nodes.c.shard == sa.bindparam("shard"))
)


def note(connection: sa.Connection, hosts: Sequence[str]) -> None:
    for some in chunks(hosts):
        now = read_clock(connection)
        upsert(connection, host_reports, [{"host": host, "reported_at": now} for host in some], {"reported_at": Now()})


def forget(connection: sa.Connection, hosts: Sequence[str]) -> None:
    for some in chunks(hosts):
        connection.execute(host_reports.delete().where(host_reports.c.host.in_(some)))


def silent(connection: sa.Connection, shard: str, seconds: float) -> frozenset[int]:
    """The shard's nodes whose hosts last reported longer ago than that."""
    return frozenset(connection.scalars(_SILENT, {"shard": shard, "seconds": seconds}))
