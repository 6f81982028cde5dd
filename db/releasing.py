"""The transaction that frees instances."""

from collections.abc import Sequence

import sqlalchemy as sa

from shardsched.db import changes, node_locks
from shardsched.db.dialects import Now, read_clock, upsert
from shardsched.db.documents import decode_shape
from shardsched.db.schema import claims, releases

_NAMED = claims.c.instance.in_(sa.bindparam("instances", expanding=True))
_NODES = sa.select(claims.c.node_id).where(_NAMED)
_CLAIMS = sa.select(claims.c.instance, claims.c.node_id, claims.c.request_id, claims.c.request).where(_NAMED)
_DELETE = claims.delete().where(_NAMED)


def release(connection: sa.Connection, instances: Sequence[str]) -> set[str]:
    """Free those of the instances that are placed, and say which they were."""
    nodes = node_locks.lock(connection, connection.scalars(_NODES, {"instances": instances}))
    if not nodes:
        return set()
    # Read again, now that the locks keep these claims still. One on another node was made after this call began.
    freed = [claim for claim in connection.execute(_CLAIMS, {"instances": instances}).all() if claim.node_id in nodes]
    if not freed:
        return set()
    for claim in freed:
        nodes[claim.node_id].usage.add(decode_shape(claim.request).resources, -1)
    changed = {claim.node_id: nodes[claim.node_id] for claim in freed}
    for node in changed.values():
        excess = node.usage.excess(node.resources) if node.usage.excused else {}
        node.usage.excused = {
            name: min(most, excess[name]) for name, most in node.usage.excused.items() if name in excess
        }
    node_locks.save_usage(connection, {node_id: node.usage for node_id, node in changed.items()})
    connection.execute(_DELETE, {"instances": [claim.instance for claim in freed]})
    now = read_clock(connection)
    rows = [{"request_id": claim.request_id, "instance": claim.instance, "released_at": now} for claim in freed]
    upsert(connection, releases, rows, {"released_at": Now()})
    shards = changes.by_shard((node_id, node.shard) for node_id, node in changed.items())
    changes.announce(connection, changes.Kind.USAGE, shards)
    return {claim.instance for claim in freed}
