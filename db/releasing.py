"""The transaction that frees instances."""

from collections.abc import Sequence

import sqlalchemy as sa

from shardsched.db import claim_edits
from shardsched.db.dialects import Now, read_clock, upsert
from shardsched.db.schema import releases


def release(connection: sa.Connection, instances: Sequence[str]) -> set[str]:
    """Free every claim of the instances, and say which had any."""
    nodes, freed = claim_edits.lock_whole(connection, instances)
    if not freed:
        return set()
    changed = claim_edits.replace(connection, nodes, freed, ())
    now = read_clock(connection)
    copies = sorted({(claim.request_id, claim.instance) for claim in freed})
    rows = [{"request_id": request_id, "instance": instance, "released_at": now} for request_id, instance in copies]
    upsert(connection, releases, rows, {"released_at": Now()})
    claim_edits.announce(connection, nodes, changed)
    return {claim.instance for claim in freed}
