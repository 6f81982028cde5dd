"""Provisional claims, which use capacity but are not confirmed until the permit and bind plugins have succeeded.

One request's provisional claims share a token, which is stored in their `holder` column. They are provisional for as
long as the token has a row in the table `holders`. To confirm the claims, only that row is deleted. To cancel them, the
row and the claims are both deleted. A provisional claim has the same primary key as an ordinary claim, so no other
request can claim the instance meanwhile. The token expires unless the worker renews it, and it is never renewed past
the request's deadline, so neither a dead worker nor a hung plugin can keep the capacity.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.claims import records, resize
from shardsched.db.documents import decode_names, encode
from shardsched.db.schema import claims, holders
from shardsched.db.sql.database import Database, chunks, delete_among, rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model import limits
from shardsched.model.hosts.plan import Plan, ProvisionalToken

# A token expires this long after it was created or last renewed.
PROVISIONAL_SECONDS: Final = 5.0

_SET_HOLDER = (
    claims.update()
    .where(claims.c.instance == sa.bindparam("of_instance"), claims.c.fingerprint == sa.bindparam("of_request"))
    .values(holder=sa.bindparam("token"))
)
_UNEXPIRED_TOKENS = sa.select(holders.c.token).where(holders.c.expires_at > Now())


def mark(connection: sa.Connection, plans: Sequence[Plan]) -> None:
    """For each plan with a token, mark its claims as provisional, in the transaction that inserted them.

    For a resize or move, this only stores the token. `resize.ClaimChange` marks the new claim, because the instance's
    existing claim must not become provisional.
    """
    if not (pending := [(plan.request, plan.provisional_token) for plan in plans if plan.provisional_token]):
        return
    now = read_clock(connection)
    token_rows, claim_updates = [], []
    for request, provisional in pending:
        instances, expires_at = encode(provisional.instances), _expiry(provisional, now)
        token_rows.append({"token": provisional.token, "instances": instances, "expires_at": expires_at})
        parameters = {"of_request": request.fingerprint, "token": provisional.token}
        if not request.change:
            claim_updates += [{"of_instance": instance, **parameters} for instance in provisional.instances]
    connection.execute(holders.insert(), token_rows)
    if claim_updates:
        connection.execute(_SET_HOLDER, claim_updates)


class ProvisionalClaims:
    """Renews and ends provisional claims. Every method is idempotent."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def renew(self, pending: Sequence[ProvisionalToken]) -> list[bool]:
        """Renew each token. Return False for a token that has expired or whose instance was released."""
        return self._database.write(lambda connection: _renew(connection, pending))

    def confirm(self, pending: Sequence[ProvisionalToken]) -> list[bool]:
        """Turn each token's claims into ordinary claims, and return whether that succeeded.

        If a token has expired or any of its instances was released, its claims are deleted instead.
        """
        return self._database.write(lambda connection: confirm(connection, pending))

    def drop(self, pending: Sequence[ProvisionalToken]) -> None:
        tokens = [provisional.token for provisional in pending]
        self._database.write(lambda connection: _drop(connection, _lock(connection, tokens)))


def delete_expired(connection: sa.Connection, tokens: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Delete any of `tokens` that have expired, and return their instances. The caller deletes the claims."""
    expired = _lock(connection, tokens, only_expired=True)
    delete_among(connection, holders.c.token, expired)
    return {token: decode_names(instances) for token, instances in expired.items()}


def _expiry(provisional: ProvisionalToken, now: float) -> float:
    return min(now + PROVISIONAL_SECONDS, provisional.deadline)


def _lock(connection: sa.Connection, tokens: Collection[str], *, only_expired: bool = False) -> dict[str, str]:
    """Lock the tokens that still have a row, and return each token's instances as JSON."""
    query = sa.select(holders.c.token, holders.c.instances).order_by(holders.c.token).with_for_update()
    if only_expired:
        query = query.where(holders.c.expires_at <= Now())
    return dict(rows_among(connection, query, holders.c.token, sorted(tokens)))


def _tokens_with_all_claims(connection: sa.Connection, pending: Sequence[ProvisionalToken]) -> set[str]:
    """Return the tokens that still have a claim for each of their instances."""
    names = {instance for provisional in pending for instance in provisional.instances}
    counts = Counter(token for (token,) in rows_among(connection, sa.select(claims.c.holder), claims.c.instance, names))
    return {provisional.token for provisional in pending if counts[provisional.token] >= len(provisional.instances)}


def _unexpired_tokens(connection: sa.Connection, tokens: Collection[str]) -> set[str]:
    return {token for (token,) in rows_among(connection, _UNEXPIRED_TOKENS, holders.c.token, tokens)}


def _renew(connection: sa.Connection, pending: Sequence[ProvisionalToken]) -> list[bool]:
    undecided = _lock(connection, [provisional.token for provisional in pending])
    valid = _unexpired_tokens(connection, undecided) & _tokens_with_all_claims(connection, pending)
    now = read_clock(connection)
    by_expiry: dict[float, list[str]] = {}
    for provisional in pending:
        if provisional.token in valid:
            by_expiry.setdefault(_expiry(provisional, now), []).append(provisional.token)
    for expiry, tokens in by_expiry.items():
        connection.execute(holders.update().where(holders.c.token.in_(tokens)).values(expires_at=expiry))
    return [provisional.token in valid for provisional in pending]


def confirm(connection: sa.Connection, pending: Sequence[ProvisionalToken]) -> list[bool]:
    undecided = _lock(connection, [provisional.token for provisional in pending])
    with_all_claims = _tokens_with_all_claims(connection, pending)
    valid = _unexpired_tokens(connection, undecided) & with_all_claims
    delete_among(connection, holders.c.token, valid)
    resize.apply_deferred(connection, [provisional for provisional in pending if provisional.token in valid])
    _drop(connection, {token: instances for token, instances in undecided.items() if token not in valid})
    # A token with all its claims but no row in `holders` was confirmed by an earlier attempt, whose reply was lost.
    confirmed = valid | with_all_claims.difference(undecided)
    return [provisional.token in confirmed for provisional in pending]


def _drop(connection: sa.Connection, locked_tokens: dict[str, str]) -> None:
    """Delete the tokens and their claims. `locked_tokens` is a result of `_lock`."""
    delete_among(connection, holders.c.token, locked_tokens)
    instances = sorted({name for names_json in locked_tokens.values() for name in decode_names(names_json)})
    for chunk in chunks(instances, limits.INSTANCES_PER_REQUEST):
        nodes, stored_claims = records.lock(connection, chunk)
        dropped = [claim for claim in stored_claims if claim.holder in locked_tokens]
        records.log_changes(connection, nodes, records.replace(connection, nodes, dropped, ()))
