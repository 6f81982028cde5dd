"""Writing claims, and finding what was answered before."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from shardsched.api.decision import Failed, Placed, Placement
from shardsched.api.errors import ErrorCode, quoted
from shardsched.api.request import Request
from shardsched.db.dialects import Now
from shardsched.db.documents import decode_names, encode
from shardsched.db.schema import claims, nodes, releases

LATE_COPY_SECONDS: Final = 600

_INSERT = claims.insert()
_HELD = (
    sa.select(claims.c.instance, claims.c.fingerprint, claims.c.request_id, claims.c.alternates)
    .add_columns(nodes.c.host, nodes.c.shard)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    .where(claims.c.instance.in_(sa.bindparam("instances", expanding=True)))
)
_RELEASED = sa.select(releases.c.request_id, releases.c.instance).where(
    releases.c.request_id.in_(sa.bindparam("ids", expanding=True)), releases.c.released_at > Now() - LATE_COPY_SECONDS
)


class AlreadyAnswered(Exception):
    """Some request is a repeat or a conflict, so the transaction must be undone. `recall` tells which."""


def rows_for(
    request: Request, places: Sequence[tuple[int, Sequence[str]]], *, excused: bool
) -> Iterator[dict[str, Any]]:
    """A row per instance, from its node's id and its alternates."""
    shared = {
        "request_id": request.id,
        "fingerprint": request.fingerprint,
        "request": request.shape.decode(),
        "group_key": request.group_key,
        "group_rule": request.group.rule if request.group else None,
        "excused": excused,
    }
    for instance, (node_id, alternates) in zip(request.instances, places, strict=True):
        yield {"instance": instance, "node_id": node_id, "alternates": encode(alternates), **shared}


def insert(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    """Repeats are rare, so they are not looked for first: the primary key finds them."""
    try:
        connection.execute(_INSERT, sorted(rows, key=lambda row: row["instance"]))
    except IntegrityError:
        raise AlreadyAnswered from None
    # After the insert, which waited for any release of these instances, so that none is missed.
    released = _released(connection, list({row["request_id"] for row in rows}))
    if released and any((row["request_id"], row["instance"]) in released for row in rows):
        raise AlreadyAnswered


def recall(connection: sa.Connection, requests: Sequence[Request]) -> list[Placed | Failed | None]:
    """For each request: its earlier placement, its conflict, or None if it is to be decided."""
    # One statement, or a commit in between would show a request as half placed.
    instances = list({instance for request in requests for instance in request.instances})
    held = {row.instance: row for row in connection.execute(_HELD, {"instances": instances}).all()}
    released = _released(connection, [request.id for request in requests])
    return [_earlier_answer(request, held, released) for request in requests]


def _released(connection: sa.Connection, request_ids: list[str]) -> set[tuple[str, str]]:
    return {(request_id, instance) for request_id, instance in connection.execute(_RELEASED, {"ids": request_ids})}


def _earlier_answer(
    request: Request, held: dict[str, sa.Row[Any]], released: set[tuple[str, str]]
) -> Placed | Failed | None:
    for instance in request.instances:
        if (request.id, instance) in released:
            return _conflict(
                f"{quoted(instance)} was released in the last {LATE_COPY_SECONDS // 60} minutes, and this is a late "
                f"copy of its request {quoted(request.id)}; to place it again, give the request a new id"
            )
    found = [held[instance] for instance in request.instances if instance in held]
    if not found:
        return None
    fingerprint = request.fingerprint
    for claim in found:
        if claim.fingerprint != fingerprint:
            return _conflict(
                f"{quoted(claim.instance)} is already on {quoted(claim.host)}, "
                f"by the different request {quoted(claim.request_id)}; release it first"
            )
    if len(found) < len(request.instances):
        gone = next(instance for instance in request.instances if instance not in held)
        return _conflict(f"this request was placed, and {quoted(gone)} has since been released; ask for it by itself")
    placements = tuple(Placement(claim.instance, claim.host, decode_names(claim.alternates)) for claim in found)
    return Placed(found[0].shard, placements)


def _conflict(message: str) -> Failed:
    return Failed(ErrorCode.CONFLICT, message)
