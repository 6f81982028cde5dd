"""Records when each host last reported.

The times have their own table. If they were in `nodes`, an agent's heartbeat would have to wait whenever a claim had
locked the node's row.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from shardsched.db.schema import host_reports, nodes
from shardsched.db.sql.database import chunks
from shardsched.db.sql.dialects import Now, read_clock, upsert

_SILENT_NODE_IDS = (
    sa.select(nodes.c.id)
    .join_from(host_reports, nodes, host_reports.c.host == nodes.c.host)
    .where(host_reports.c.reported_at < Now() - sa.bindparam("seconds", type_=sa.Double))
    .where(nodes.c.shard == sa.bindparam("shard"))
)


def record(connection: sa.Connection, hosts: Sequence[str]) -> None:
    for chunk in chunks(hosts):
        now = read_clock(connection)
        upsert(connection, host_reports, [{"host": host, "reported_at": now} for host in chunk], {"reported_at": Now()})


def silent_node_ids(connection: sa.Connection, shard: str, seconds: float) -> frozenset[int]:
    """Return the shard's nodes whose hosts last reported more than `seconds` ago."""
    return frozenset(connection.scalars(_SILENT_NODE_IDS, {"shard": shard, "seconds": seconds}))
