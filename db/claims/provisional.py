"""Provisional claims: made as any other, but not an answer until the plugins that permit and bind have had their say.

Such a claim names its `holder`, and is provisional for as long as that has a row in `holders`. Whoever deletes the
row decides its fate. It takes its usual slot, so no other request can claim the instance meanwhile. Its worker keeps
renewing the row, though never past the request's deadline, so neither a dead worker nor a hung plugin keeps the room.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.claims import records, resize
from shardsched.db.documents import decode_names, encode
from shardsched.db.schema import claims, holders
from shardsched.db.sql.database import Database, chunks, rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.fleet import Plan, ProvisionalToken

HOLD_SECONDS: Final = 5.0
_AT_ONCE: Final = 1000

_MARK = (
    claims.update()
    .where(claims.c.instance == sa.bindparam("of_instance"), claims.c.fingerprint == sa.bindparam("of_request"))
    .values(holder=sa.bindparam("token"))
)
_LAPSED = sa.select(holders.c.token).where(holders.c.expires_at <= Now())
_LIVE = sa.select(holders.c.token).where(holders.c.expires_at > Now())


def mark(connection: sa.Connection, plans: Sequence[Plan]) -> None:
    """In the transaction that inserted the plans' claims: make those provisional that have a holder.

    A change has marked its own, since the claim that the instance had must stay final.
    """
    if not (held := [(plan.request, plan.holder) for plan in plans if plan.holder]):
        return
    now = read_clock(connection)
    rows, marks = [], []
    for request, holder in held:
        rows.append({"token": holder.token, "instances": encode(holder.instances), "expires_at": _expiry(holder, now)})
        shared = {"of_request": request.fingerprint, "token": holder.token}
        if not request.change:
            marks += [{"of_instance": instance, **shared} for instance in holder.instances]
    connection.execute(holders.insert(), rows)
    if marks:
        connection.execute(_MARK, marks)


class ProvisionalClaims:
    """Every method is safe to repeat."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def renew(self, held: Sequence[ProvisionalToken]) -> list[bool]:
        """False for one that has lapsed, or has lost a claim to a release."""
        return self._database.write(lambda connection: _renew(connection, held))

    def confirm(self, held: Sequence[ProvisionalToken]) -> list[bool]:
        """Make the claims final. False for one that could not have been renewed, whose claims are then gone."""
        return self._database.write(lambda connection: confirm(connection, held))

    def drop(self, held: Sequence[ProvisionalToken]) -> None:
        tokens = [holder.token for holder in held]
        self._database.write(lambda connection: _drop(connection, _lock(connection, tokens)))

    def expire(self) -> None:
        """Free what has lapsed, in any shard."""
        if tokens := self._database.read(lambda connection: connection.scalars(_LAPSED.limit(_AT_ONCE)).all()):
            self._database.write(lambda connection: _drop(connection, _lock(connection, tokens, only_lapsed=True)))


def _expiry(holder: ProvisionalToken, now: float) -> float:
    return min(now + HOLD_SECONDS, holder.deadline)


def _lock(connection: sa.Connection, tokens: Collection[str], *, only_lapsed: bool = False) -> dict[str, str]:
    """The holders that still have a row, with their instances as stored."""
    query = sa.select(holders.c.token, holders.c.instances).order_by(holders.c.token).with_for_update()
    if only_lapsed:
        query = query.where(holders.c.expires_at <= Now())
    return dict(rows_among(connection, query, holders.c.token, sorted(tokens)))


def _whole(connection: sa.Connection, held: Sequence[ProvisionalToken]) -> set[str]:
    """The tokens of those that have a claim for each instance."""
    instances = list({instance for holder in held for instance in holder.instances})
    counts = Counter(
        token for (token,) in rows_among(connection, sa.select(claims.c.holder), claims.c.instance, instances)
    )
    return {holder.token for holder in held if counts[holder.token] >= len(holder.instances)}


def _live(connection: sa.Connection, tokens: Collection[str]) -> set[str]:
    return {token for (token,) in rows_among(connection, _LIVE, holders.c.token, list(tokens))}


def _renew(connection: sa.Connection, held: Sequence[ProvisionalToken]) -> list[bool]:
    good = _live(connection, _lock(connection, [holder.token for holder in held])) & _whole(connection, held)
    now = read_clock(connection)
    by_expiry: dict[float, list[str]] = {}
    for holder in held:
        if holder.token in good:
            by_expiry.setdefault(_expiry(holder, now), []).append(holder.token)
    for expiry, tokens in by_expiry.items():
        connection.execute(holders.update().where(holders.c.token.in_(tokens)).values(expires_at=expiry))
    return [holder.token in good for holder in held]


def confirm(connection: sa.Connection, held: Sequence[ProvisionalToken]) -> list[bool]:
    undecided = _lock(connection, [holder.token for holder in held])
    whole = _whole(connection, held)
    good = _live(connection, undecided) & whole
    _delete(connection, good)
    resize.finish(connection, [holder for holder in held if holder.token in good])
    _drop(connection, {token: instances for token, instances in undecided.items() if token not in good})
    # Claims that outlive their holder's row were confirmed, by an earlier try whose commit went unanswered.
    return [holder.token in (good if holder.token in undecided else whole) for holder in held]


def _drop(connection: sa.Connection, locked: dict[str, str]) -> None:
    _delete(connection, locked)
    for some in chunks(sorted({name for listed in locked.values() for name in decode_names(listed)}), 10 * _AT_ONCE):
        nodes, found = records.lock(connection, some)
        going = [claim for claim in found if claim.holder in locked]
        records.announce(connection, nodes, records.replace(connection, nodes, going, ()))


def _delete(connection: sa.Connection, tokens: Collection[str]) -> None:
    if tokens:
        connection.execute(holders.delete().where(holders.c.token.in_(list(tokens))))
