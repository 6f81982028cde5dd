"""Where an instance stands: its claim, the target of its move, and what has lately been done to it."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.claims import records
from shardsched.db.claims.records import MAIN_SLOT, TARGET_SLOT, Claim
from shardsched.db.documents import decode_names, encode, placement_fields
from shardsched.db.schema import holders, nodes, operations
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import Now, upsert
from shardsched.model.decision import Placed, Placement

REMEMBERED_SECONDS: Final = 600


class ClaimOnHost(NamedTuple):
    claim: Claim
    host: str
    shard: str

    @property
    def answer(self) -> Placed:
        claim, exact = self.claim, placement_fields(self.claim.assignment, self.claim.start)
        return Placed(self.shard, (Placement(claim.instance, self.host, decode_names(claim.alternates), **exact),))


class InstanceStatus(NamedTuple):
    """`done` is the digest of the operation that was asked about, if that has taken effect.

    `is_provisional` says that plugins are still deciding on the instance's placement, or on a change to it.
    """

    main: ClaimOnHost | None = None
    target: ClaimOnHost | None = None
    done: str | None = None
    is_provisional: bool = False


def read(connection: sa.Connection, instance: str, operation: str) -> InstanceStatus:
    """Call it in a snapshot."""
    return of_claims(connection, records.read(connection, [instance]), operation).get(instance, InstanceStatus())


def of_claims(connection: sa.Connection, claims: Sequence[Claim], operation: str) -> dict[str, InstanceStatus]:
    """For each instance that has any of the claims."""
    named = sa.select(nodes.c.id, nodes.c.host, nodes.c.shard)
    places = {row.id: row for row in rows_among(connection, named, nodes.c.id, list({it.node_id for it in claims}))}
    located = {
        (claim.instance, claim.slot): ClaimOnHost(claim, place.host, place.shard)
        for claim in claims
        if (place := places.get(claim.node_id))
    }
    instances = list({claim.instance for claim in claims})
    lately = sa.select(operations.c.instance, operations.c.digest).where(operations.c.id == operation)
    done = dict(rows_among(connection, lately, operations.c.instance, instances))
    tokens = list({claim.holder for claim in claims if claim.holder})
    undecided = {token for (token,) in rows_among(connection, sa.select(holders.c.token), holders.c.token, tokens)}
    waiting = {claim.instance for claim in claims if claim.holder in undecided}
    return {
        name: InstanceStatus(
            located.get((name, MAIN_SLOT)), located.get((name, TARGET_SLOT)), done.get(name), name in waiting
        )
        for name in instances
    }


def basis(main: Claim) -> str:
    """Every change rewrites the note of the instance's main claim, so this differs after any."""
    return hashlib.blake2b(encode(main).encode(), digest_size=16).hexdigest()


def remember(connection: sa.Connection, operation: str, digest: str, instances: Iterable[str], now: float) -> None:
    """So that a late copy of the operation does nothing, whatever has been done to the instances since."""
    if rows := [{"instance": name, "id": operation, "digest": digest, "done_at": now} for name in sorted(instances)]:
        upsert(connection, operations, rows, {"done_at": Now()})
