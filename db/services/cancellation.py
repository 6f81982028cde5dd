"""Cancels RPC calls that the client has abandoned, so that they can no longer take effect.

A token identifies each attempt at a call. A router checks at the end of each of its own transactions that the token is
not cancelled. The router may also have sent work to workers. A cancellation therefore fences every worker: it
increments the worker's epoch, and work that was sent under an older epoch cannot commit. A router rereads the
cancellations whenever an epoch changes, so that it never sends a cancelled call's work under the new epoch.
"""

from collections.abc import Collection
from typing import Final

import sqlalchemy as sa

from shardsched.db.schema import cancelled_calls, workers
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock, upsert
from shardsched.model.errors import Abandoned

RETENTION_SECONDS: Final = 86_400

_FIND = sa.select(cancelled_calls.c.token).where(cancelled_calls.c.token == sa.bindparam("token"))


def cancel(database: Database, tokens: Collection[str]) -> None:
    """Cancel the calls with these tokens.

    After this returns, a cancelled call can commit only a transaction that has already taken its database locks.
    """

    def record(connection: sa.Connection) -> None:
        now = read_clock(connection)
        rows = [{"token": token, "cancelled_at": now} for token in sorted(tokens)]
        upsert(connection, cancelled_calls, rows, {"cancelled_at": Now()})

    database.write(record)
    # Fence each worker in a separate transaction. A frozen worker may be keeping its row locked, and a single
    # transaction would keep other workers' rows locked while it waited for that row.
    all_workers = sa.select(workers.c.shard, workers.c.name)
    for shard, name in database.read(lambda connection: connection.execute(all_workers).all()):
        fence = workers.update().where(workers.c.shard == shard, workers.c.name == name)
        database.execute(fence.values(epoch=workers.c.epoch + 1))


def cancelled(connection: sa.Connection) -> frozenset[str]:
    return frozenset(connection.scalars(sa.select(cancelled_calls.c.token)))


def require_not_cancelled(connection: sa.Connection, token: str) -> None:
    """Raise Abandoned if the RPC call is cancelled.

    Run this check just before the commit. If the call is cancelled after the check and then sent again, the new attempt
    waits for the locks that this transaction already holds. The new attempt therefore cannot overtake this one.
    """
    if connection.scalar(_FIND, {"token": token}):
        raise Abandoned


def delete_old(database: Database, now: float) -> None:
    database.execute(cancelled_calls.delete().where(cancelled_calls.c.cancelled_at < now - RETENTION_SECONDS))
