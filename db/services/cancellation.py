"""Copies of calls that their callers gave up on, and that must no longer take effect.

A router does its own transactions only if they end with the call still wanted. For work that it hands to workers, a
cancellation raises every worker's epoch, and a router reads the cancellations whenever it finds an epoch changed.
"""

from collections.abc import Collection
from typing import Final

import sqlalchemy as sa

from shardsched.db.schema import cancelled_calls, workers
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock, upsert
from shardsched.model.errors import Abandoned

KEPT_SECONDS: Final = 86_400

_FIND = sa.select(cancelled_calls.c.token).where(cancelled_calls.c.token == sa.bindparam("token"))


def cancel(database: Database, tokens: Collection[str]) -> None:
    """When this returns, each of the calls has had all the effect that it ever will, or holds the locks for it."""

    def record(connection: sa.Connection) -> None:
        now = read_clock(connection)
        rows = [{"token": token, "cancelled_at": now} for token in sorted(tokens)]
        upsert(connection, cancelled_calls, rows, {"cancelled_at": Now()})

    database.write(record)
    # One at a time, so that waiting for a frozen worker's row keeps no other worker waiting.
    everyone = sa.select(workers.c.shard, workers.c.name)
    for shard, name in database.read(lambda connection: connection.execute(everyone).all()):
        fence = workers.update().where(workers.c.shard == shard, workers.c.name == name)
        _execute(database, fence.values(epoch=workers.c.epoch + 1))


def cancelled(connection: sa.Connection) -> frozenset[str]:
    return frozenset(connection.scalars(sa.select(cancelled_calls.c.token)))


def require_wanted(connection: sa.Connection, token: str) -> None:
    """Call it last in a transaction: a later copy then waits for this one's locks, and so comes after it."""
    if connection.scalar(_FIND, {"token": token}):
        raise Abandoned


def forget_old(database: Database, now: float) -> None:
    _execute(database, cancelled_calls.delete().where(cancelled_calls.c.cancelled_at < now - KEPT_SECONDS))


def _execute(database: Database, statement: sa.Executable) -> None:
    database.write(lambda connection: connection.execute(statement))
