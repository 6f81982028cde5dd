"""Reads an instance's status: its claim, the destination of its move, and whether an operation has taken effect."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT, TARGET_SLOT
from shardsched.db.claims import records
from shardsched.db.claims.records import Claim
from shardsched.db.documents import decode_names, encode, placement_fields
from shardsched.db.schema import holders, nodes, operations
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import Now, upsert
from shardsched.model.decision import Placed, Placement

OPERATION_RETENTION_SECONDS: Final = 600


class ClaimOnHost(NamedTuple):
    claim: Claim
    host: str
    shard: str

    @property
    def as_decision(self) -> Placed:
        claim, assigned = self.claim, placement_fields(self.claim.assignment, self.claim.start)
        return Placed(self.shard, (Placement(claim.instance, self.host, decode_names(claim.alternates), **assigned),))


class InstanceStatus(NamedTuple):
    # The instance's current claim, and the claim on the destination of its move.
    main: ClaimOnHost | None = None
    target: ClaimOnHost | None = None
    # If the queried operation id has taken effect: the digest of that call's arguments, or "confirm" or "revert".
    prior_signature: str | None = None
    # True while plugins are still running for the instance's placement, resize or move.
    is_provisional: bool = False


def read(connection: sa.Connection, instance: str, operation_id: str) -> InstanceStatus:
    """Read one instance's status. The connection must be in a snapshot."""
    return of_claims(connection, records.read(connection, [instance]), operation_id).get(instance, InstanceStatus())


def of_claims(connection: sa.Connection, claims: Sequence[Claim], operation_id: str) -> dict[str, InstanceStatus]:
    query = sa.select(nodes.c.id, nodes.c.host, nodes.c.shard)
    node_rows = {row.id: row for row in rows_among(connection, query, nodes.c.id, {claim.node_id for claim in claims})}
    on_hosts = [ClaimOnHost(claim, node.host, node.shard) for claim in claims if (node := node_rows.get(claim.node_id))]
    mains = {on_host.claim.instance: on_host for on_host in on_hosts if on_host.claim.slot == MAIN_SLOT}
    targets = {on_host.claim.instance: on_host for on_host in on_hosts if on_host.claim.slot == TARGET_SLOT}
    instances = {claim.instance for claim in claims}
    recent = sa.select(operations.c.instance, operations.c.digest).where(operations.c.id == operation_id)
    digests = dict(rows_among(connection, recent, operations.c.instance, instances))
    tokens = {claim.holder for claim in claims if claim.holder}
    undecided = {token for (token,) in rows_among(connection, sa.select(holders.c.token), holders.c.token, tokens)}
    waiting = {claim.instance for claim in claims if claim.holder in undecided}
    return {
        name: InstanceStatus(mains.get(name), targets.get(name), digests.get(name), name in waiting)
        for name in instances
    }


def claim_digest(main: Claim) -> str:
    """Return a digest of an instance's current claim. Every change rewrites the note, and so alters the digest."""
    return hashlib.blake2b(encode(main).encode(), digest_size=16).hexdigest()


def record_operation(
    connection: sa.Connection, operation_id: str, signature: str, instances: Iterable[str], now: float
) -> None:
    """Record a completed operation, so that a delayed duplicate of the operation does nothing."""
    shared = {"id": operation_id, "digest": signature, "done_at": now}
    if rows := [{"instance": name, **shared} for name in sorted(instances)]:
        upsert(connection, operations, rows, {"done_at": Now()})
