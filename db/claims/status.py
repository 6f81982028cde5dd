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

# An operation is a resize, move, reschedule, confirmation or revert. Its id is remembered this long, to detect repeats.
OPERATION_RETENTION_SECONDS: Final = 600


class ClaimOnHost(NamedTuple):
    claim: Claim
    host: str
    shard: str

    @property
    def as_decision(self) -> Placed:
        claim, fields = self.claim, placement_fields(self.claim.assignment, self.claim.start)
        return Placed(self.shard, (Placement(claim.instance, self.host, decode_names(claim.alternates), **fields),))


class InstanceStatus(NamedTuple):
    # The instance's current claim, and the claim on the destination of its move.
    main: ClaimOnHost | None = None
    target: ClaimOnHost | None = None
    # The `digest` column of an earlier call with the same operation id, or None if no such call has taken effect. It
    # holds the digest of the arguments of a resize, move or reschedule, or else the word "confirm" or "revert".
    prior_digest: str | None = None
    # True while plugins are still running for the instance's placement, resize or move.
    is_provisional: bool = False


def read(connection: sa.Connection, instance: str, operation_id: str) -> InstanceStatus:
    """Read one instance's status. The connection must be in a snapshot."""
    return of_claims(connection, records.read(connection, [instance]), operation_id).get(instance, InstanceStatus())


def of_claims(connection: sa.Connection, claims: Sequence[Claim], operation_id: str) -> dict[str, InstanceStatus]:
    """Return the status of each instance that has any of these claims."""
    query = sa.select(nodes.c.id, nodes.c.host, nodes.c.shard)
    node_rows = {row.id: row for row in rows_among(connection, query, nodes.c.id, {claim.node_id for claim in claims})}
    by_slot = {
        (claim.instance, claim.slot): ClaimOnHost(claim, node.host, node.shard)
        for claim in claims
        if (node := node_rows.get(claim.node_id))
    }
    instances = {claim.instance for claim in claims}
    with_same_id = sa.select(operations.c.instance, operations.c.digest).where(operations.c.id == operation_id)
    prior_digests = dict(rows_among(connection, with_same_id, operations.c.instance, instances))
    # A claim is provisional while the token in its `holder` column has a row in the table `holders`.
    tokens = {claim.holder for claim in claims if claim.holder}
    open_tokens = {token for (token,) in rows_among(connection, sa.select(holders.c.token), holders.c.token, tokens)}
    provisional_instances = {claim.instance for claim in claims if claim.holder in open_tokens}
    return {
        name: InstanceStatus(
            main=by_slot.get((name, MAIN_SLOT)),
            target=by_slot.get((name, TARGET_SLOT)),
            prior_digest=prior_digests.get(name),
            is_provisional=name in provisional_instances,
        )
        for name in instances
    }


def claim_digest(main: Claim) -> str:
    """Return a digest of an instance's current claim. Every resize, move or reschedule alters the digest."""
    return hashlib.blake2b(encode(main).encode(), digest_size=16).hexdigest()


def record_operation(
    connection: sa.Connection, operation_id: str, digest: str, instances: Iterable[str], now: float
) -> None:
    """Record a completed operation, so that a delayed duplicate of the operation does nothing."""
    columns = {"id": operation_id, "digest": digest, "done_at": now}
    if rows := [{"instance": name, **columns} for name in sorted(instances)]:
        upsert(connection, operations, rows, {"done_at": Now()})
