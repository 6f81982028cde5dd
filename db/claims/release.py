"""The transaction that releases instances."""

from collections.abc import Sequence

import sqlalchemy as sa

from shardsched.db.claims import records
from shardsched.db.schema import releases
from shardsched.db.sql.dialects import Now, read_clock, upsert


def release(connection: sa.Connection, instances: Sequence[str]) -> set[str]:
    """Delete every claim of the instances, and return the instances that had any."""
    nodes, freed = records.lock_following_moves(connection, instances)
    if not freed:
        return set()
    changed = records.replace(connection, nodes, freed, ())
    now = read_clock(connection)
    copies = sorted({(claim.request_id, claim.instance) for claim in freed})
    rows = [{"request_id": request_id, "instance": instance, "released_at": now} for request_id, instance in copies]
    upsert(connection, releases, rows, {"released_at": Now()})
    records.log_changes(connection, nodes, changed)
    return {claim.instance for claim in freed}
