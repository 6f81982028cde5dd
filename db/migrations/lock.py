"""The lock that lets one process at a time change the schema."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.concurrency.retry import Backoff
from shardsched.db import schema
from shardsched.db.sql.database import LONG_IDLE_SECONDS, Database
from shardsched.db.sql.dialects import Now
from shardsched.model.errors import Unreachable

_POSTGRESQL_LOCK_ID = 0x7368617264  # "shard" in ASCII.
_WAIT_SECONDS = 600
_LEASE_SECONDS = 30.0
# On Galera, the lock is this table's one row. No migration creates the table, because every migration needs the lock.
_LEASE = sa.Table(
    "shardsched_migration_lease",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("owner", sa.String(32), nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)


@contextmanager
def migration_lock(database: Database, connection: sa.Connection) -> Iterator[None]:
    """Hold the lock for `connection`. SQLite needs none, because it runs one write transaction at a time."""
    if database.backend != "mysql":
        if database.backend == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_LOCK_ID)))
        yield
    elif _is_galera(connection):
        with _lease(database):
            yield
    else:
        # A MySQL named lock outlasts transactions. If the process that holds the lock freezes, the lock is freed only
        # when the connection closes. `wait_timeout` makes the server close such an idle connection.
        usual_timeout = connection.exec_driver_sql("SELECT @@wait_timeout").scalar_one()
        connection.exec_driver_sql(f"SET SESSION wait_timeout = {LONG_IDLE_SECONDS}")
        try:
            _take_named_lock(database, connection)
            yield
        finally:
            if not connection.invalidated:
                # RELEASE_LOCK does nothing if another connection has the lock.
                connection.execute(sa.select(sa.func.release_lock(schema.VERSION_TABLE)))
                connection.exec_driver_sql(f"SET SESSION wait_timeout = {int(usual_timeout)}")


def _take_named_lock(database: Database, connection: sa.Connection) -> None:
    # GET_LOCK raises no error. It returns 0 after the timeout, and NULL if the server ended the wait.
    result = connection.scalar(sa.select(sa.func.get_lock(schema.VERSION_TABLE, _WAIT_SECONDS)))
    if result != 1:
        cause = f"another process has held it for {_WAIT_SECONDS} s" if result == 0 else "the server ended the wait"
        raise Unreachable(
            f"cannot take the lock on the schema of the database {database.location}, because {cause}; "
            f"nothing was changed, and `SELECT IS_USED_LOCK('{schema.VERSION_TABLE}')` shows which connection has it"
        )


def _is_galera(connection: sa.Connection) -> bool:
    row = connection.exec_driver_sql("SHOW VARIABLES LIKE 'wsrep_on'").first()
    return row is not None and row[1] == "ON"


@contextmanager
def _lease(database: Database) -> Iterator[None]:
    """Hold the lock as a lease on a row, because Galera shares no named locks between its servers."""
    owner = secrets.token_hex(16)
    is_ours, expiry = _LEASE.c.owner == owner, Now() + _LEASE_SECONDS
    database.execute(sa.schema.CreateTable(_LEASE, if_not_exists=True))
    with suppress(IntegrityError):
        database.execute(_LEASE.insert().values(id=1, owner="", expires_at=0))
    take = _LEASE.update().where(is_ours | (_LEASE.c.expires_at <= Now())).values(owner=owner, expires_at=expiry)
    backoff = Backoff(0.2, deadline=time.monotonic() + _WAIT_SECONDS)
    while not database.execute(take):
        if not backoff.pause():
            raise Unreachable(
                f"cannot take the lock on the schema of the database {database.location}, because another process has "
                f"held it for {_WAIT_SECONDS} s; nothing was changed"
            )
    tasks, renew = PeriodicTasks(), _LEASE.update().where(is_ours).values(expires_at=expiry)
    tasks.start("renew the lock on the schema", _LEASE_SECONDS / 10, lambda: database.execute(renew))
    try:
        yield
    finally:
        tasks.stop()
        database.execute(_LEASE.update().where(is_ours).values(owner="", expires_at=0))
