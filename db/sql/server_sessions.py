"""Identifies a connection's session on the database server, and asks the server what that session is doing."""

import secrets
from collections.abc import Collection
from typing import Any, Final

import sqlalchemy as sa

_APPLICATION: Final = "shardsched"

# A MySQL session is named by its id and the client's address and port. The id alone is not enough, because another
# server of a cluster, or the same server after a restart, can give the same id to another session.
_MYSQL_NAME: Final = "CONCAT(id, ' from ', host)"
_MYSQL_OWN_NAME: Final = f"SELECT {_MYSQL_NAME} FROM information_schema.processlist WHERE id = CONNECTION_ID()"

# A session counts as busy for two seconds after its last statement, because one call to the database driver can send
# many short statements.
_IS_BUSY: Final = {
    "mysql": f"""
        SELECT {_MYSQL_NAME}, command <> 'Sleep' OR time < 2
        FROM information_schema.processlist WHERE {_MYSQL_NAME} IN :names""",
    "postgresql": """
        SELECT application_name, bool_or(
            state NOT LIKE 'idle%' AND wait_event IS DISTINCT FROM 'ClientRead' OR state_change > now() - interval '2 s'
        )
        FROM pg_stat_activity WHERE application_name IN :names GROUP BY application_name""",
}
_END_FROZEN_BLOCKERS: Final = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity WHERE application_name IN :names)
        AND usename = current_user AND application_name LIKE '%{_APPLICATION}-%'
        AND state = 'active' AND wait_event = 'ClientRead' AND state_change < now() - interval '3 s'"""


def new_postgresql_name(configured_name: str | None) -> str:
    """Return a unique `application_name` for a new connection. It starts with the name that the operator configured.

    The server's process id cannot identify the session, because PgBouncer moves a connection between server processes.
    PgBouncer does set the `application_name` on whichever process serves the connection.
    """
    # PostgreSQL keeps 63 bytes of the name, and replaces any that are not ASCII.
    prefix = (configured_name or "").encode("ascii", "ignore").decode()[:32]
    return f"{prefix} {_APPLICATION}-{secrets.token_hex(8)}".lstrip()


def read_mysql_name(driver_connection: Any) -> str | None:
    """Return the name of the connection's session on a MySQL server, or None if a proxy hides the session."""
    with driver_connection.cursor() as cursor:
        cursor.execute(_MYSQL_OWN_NAME)
        return next((str(name) for (name,) in cursor.fetchall()), None)


def read_busy(connection: sa.Connection, names: Collection[str]) -> dict[str, bool]:
    """Return whether each session is running a statement. A session that this server does not have is left out."""
    rows = connection.execute(_for_names(_IS_BUSY[connection.dialect.name], names))
    return {name: bool(is_busy) for name, is_busy in rows}


def end_frozen_blockers(connection: sa.Connection, names: Collection[str]) -> None:
    """If a named session waits for a lock that a frozen shardsched process holds, end that process's session.

    The timeout for idle transactions usually does this. But PostgreSQL does not apply that timeout while it waits for a
    client to send the rest of a batch of statements.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(_for_names(_END_FROZEN_BLOCKERS, names)).close()


def _for_names(sql: str, names: Collection[str]) -> sa.TextClause:
    return sa.text(sql).bindparams(sa.bindparam("names", list(names), expanding=True))
