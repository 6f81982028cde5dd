"""The differences between SQLite, MariaDB or MySQL, and PostgreSQL: URLs, session settings, errors and SQL."""

import functools
import importlib
from collections.abc import Mapping
from importlib import metadata
from typing import Any, Final

import sqlalchemy as sa
from packaging.specifiers import SpecifierSet
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles

CONNECT_SECONDS: Final = 5
LOCK_WAIT_SECONDS: Final = 10

_DEFAULT_DRIVERS = {"mysql": "pymysql", "postgresql": "psycopg", "sqlite": "pysqlite"}
_ALIASES = {"mariadb": "mysql", "postgres": "postgresql"}
# The MySQL client flag that pipeline.py needs.
_CLIENT_MULTI_STATEMENTS = 1 << 16
# Before adding a version, check what pipeline.py and mysql_tls.py assume of the driver, and run the database tests.
_KNOWN_PYMYSQL_VERSIONS = ">=1.1,<1.3"

# These error codes mean: record changed since it was read, lock wait timeout, deadlock, and table altered since the
# snapshot began. Galera reports a write conflict as a deadlock.
_MYSQL_CONTENTION = {1020, 1205, 1213, 1412}
# These mean: too many connections, Galera node not ready, database dropped, server shutting down, connection killed or
# timed out, and the client's connection errors (2xxx).
_MYSQL_OUTAGE = {1040, 1047, 1049, 1053, 1180, 1317, 1927, 2002, 2003, 2006, 2013, 2055, 4031}
# These SQLSTATEs mean: serialization failure, deadlock, and lock timeout.
_POSTGRESQL_CONTENTION = {"40001", "40P01", "55P03"}
# These prefixes of SQLSTATEs mean: connection error, idle transaction timeout, too many connections, and shutdown.
_POSTGRESQL_OUTAGE = ("08", "25P03", "53300", "57P")
_MYSQL_NO_SUCH_TABLE, _POSTGRESQL_NO_SUCH_TABLE = 1146, "42P01"


class Now(sa.sql.expression.FunctionElement[float]):
    """The database's clock, in seconds since the epoch."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400)"


@compiles(Now, "mysql")
def _mysql_now(*_: Any, **__: Any) -> str:
    return "(UNIX_TIMESTAMP(NOW(6)) + 0e0)"


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


def plus_one(column: sa.Column[int]) -> sa.ColumnElement[int]:
    """Return `column + 1` without a bound parameter, so that it can be used in the `update` argument of `upsert`."""
    return column + sa.literal_column("1", sa.Integer)


def with_driver(url: sa.URL) -> sa.URL:
    """Add a driver to the URL, because SQLAlchemy's default varies. Raises ValueError for an unsupported database."""
    backend, _, driver = url.drivername.partition("+")
    backend = _ALIASES.get(backend, backend)
    if backend not in _DEFAULT_DRIVERS:
        raise ValueError(f"{backend} is not one of sqlite, mysql and postgresql")
    url = url.set(drivername=f"{backend}+{driver or _DEFAULT_DRIVERS[backend]}")
    # OpenStack's URLs often say charset=utf8, which in MySQL cannot store every character.
    url = url.update_query_dict({"charset": "utf8mb4"}) if backend == "mysql" else url
    if url.get_driver_name() == "pymysql":
        flags = int(str(url.query.get("client_flag", 0))) | _CLIENT_MULTI_STATEMENTS
        url = url.update_query_dict({"client_flag": str(flags)})
    return url


def is_known_pymysql(dialect: sa.Dialect) -> bool:
    """Return whether the driver is a version of PyMySQL for which our optimizations were written."""
    return dialect.driver == "pymysql" and _has_known_pymysql_version()


@functools.cache
def _has_known_pymysql_version() -> bool:
    return metadata.version("PyMySQL") in SpecifierSet(_KNOWN_PYMYSQL_VERSIONS)


def connect_arguments(url: sa.URL) -> dict[str, Any]:
    by_backend: dict[str, dict[str, Any]] = {
        "sqlite": {"timeout": LOCK_WAIT_SECONDS, "check_same_thread": False},
        "mysql": {"connect_timeout": CONNECT_SECONDS},
        "postgresql": {"connect_timeout": CONNECT_SECONDS, "client_encoding": "utf8"},
    }
    defaults = by_backend[url.get_backend_name()]
    if url.get_driver_name() == "psycopg":
        # A prepared statement belongs to a server session, and PgBouncer can change the session between transactions.
        defaults["prepare_threshold"] = None
    return {name: value for name, value in defaults.items() if name not in url.query}


def prepare_session(backend: str, connection: Any, idle_seconds: int | None) -> bool:
    """Configure a new driver connection, so that MariaDB and MySQL end a transaction that is idle for `idle_seconds`.

    Return whether the server will also close the connection when it is idle for that long between transactions.
    """
    cursor, closes_when_idle = connection.cursor(), False
    if backend == "sqlite":
        connection.isolation_level = None
        cursor.execute("PRAGMA journal_mode = WAL")
        cursor.execute("PRAGMA synchronous = FULL")
        cursor.execute("PRAGMA foreign_keys = ON")
    elif backend == "mysql":
        variables = {
            "time_zone": "'+00:00'",
            "sql_mode": "'TRADITIONAL'",
            "default_storage_engine": "InnoDB",
            "innodb_lock_wait_timeout": LOCK_WAIT_SECONDS,
            # A long IN list must stay an index range, or a locking read would lock other shards' rows.
            "in_predicate_conversion_threshold": 0,
            # Estimate the rows of a long IN list from the index itself. By default the server uses the table's
            # statistics, and if those are out of date it scans a whole table while a claim has its nodes locked.
            "eq_range_index_dive_limit": 0,
            # MemberCache reads many node ids as one value, which the default limit would silently truncate.
            "group_concat_max_len": 2**30,
            # On Galera, each statement must see everything that other servers committed before it.
            "wsrep_sync_wait": 7,
        }
        if idle_seconds:
            # The `net_*` timeouts are for a client that freezes while it sends a statement or reads a result.
            timeouts = ("idle_transaction_timeout", "net_read_timeout", "net_write_timeout")
            variables |= dict.fromkeys(timeouts, idle_seconds)
        cursor.execute("SHOW VARIABLES WHERE Variable_name IN %s", (tuple(variables),))
        supported = {name: variables[name] for name, _ in cursor.fetchall()}
        if idle_seconds and "idle_transaction_timeout" not in supported:
            # MySQL lacks MariaDB's `idle_transaction_timeout`, so `wait_timeout` is set for the whole session. Setting
            # it for each transaction would add two round trips to every claim.
            supported["wait_timeout"], closes_when_idle = idle_seconds, True
        cursor.execute("SET SESSION " + ", ".join(f"{name} = {value}" for name, value in supported.items()))
    cursor.close()
    return closes_when_idle


def postgresql_timeouts(idle_seconds: int) -> str:
    """Return the statement that sets the timeouts at the start of each transaction.

    They are not set once for the session, because behind PgBouncer a session's settings would reach other clients.
    """
    timeouts = {"idle_in_transaction_session_timeout": idle_seconds, "lock_timeout": LOCK_WAIT_SECONDS}
    # A session that is stuck sending a large result to a frozen client is not idle, so it needs another timeout.
    timeouts["tcp_user_timeout"] = idle_seconds
    return "SELECT " + ", ".join(f"set_config('{name}', '{seconds}s', true)" for name, seconds in timeouts.items())


def is_contention(backend: str, error: DBAPIError) -> bool:
    """Return whether the transaction conflicted with another transaction, and can be retried."""
    if backend == "sqlite":
        return str(getattr(error.orig, "sqlite_errorname", "")).startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
    return _error_code(error) in (_MYSQL_CONTENTION if backend == "mysql" else _POSTGRESQL_CONTENTION)


def is_outage(backend: str, error: DBAPIError) -> bool:
    """Return whether the server is down or dropped the connection, as opposed to rejecting a statement."""
    if error.connection_invalidated:
        return True
    if backend == "mysql":
        return _error_code(error) in _MYSQL_OUTAGE
    if backend == "postgresql" and isinstance(error, sa.exc.OperationalError | sa.exc.InternalError):
        return _error_code(error) is None or str(_error_code(error)).startswith(_POSTGRESQL_OUTAGE)
    return False


def is_missing_table(backend: str, error: DBAPIError) -> bool:
    if backend == "sqlite":
        return str(error.orig).startswith("no such table")
    return _error_code(error) == (_MYSQL_NO_SUCH_TABLE if backend == "mysql" else _POSTGRESQL_NO_SUCH_TABLE)


def _error_code(error: DBAPIError) -> object:
    driver_error: Any = error.orig
    for attribute in ("sqlstate", "pgcode"):
        if type(driver_error).__module__.startswith("psycopg") and hasattr(driver_error, attribute):
            return getattr(driver_error, attribute)
    return driver_error.args[0] if driver_error.args else None


def upsert(
    connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], update: Mapping[str, Any] | None = None
) -> None:
    """Insert the rows in order. Where a row already exists, apply `update` to it instead, or by default replace it.

    `update` must have no bound parameters, because PyMySQL cannot fill them in when it inserts many rows at once.
    """
    # The import is here so that a process loads only its own dialect.
    insert = importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    if update is None:
        new_row = insert.inserted if connection.dialect.name == "mysql" else insert.excluded
        update = {column.name: new_row[column.name] for column in table.columns if not column.primary_key}
    if connection.dialect.name == "mysql":
        connection.execute(insert.on_duplicate_key_update(dict(update)), rows)
    else:
        connection.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=update), rows)


def read_clock(connection: sa.Connection) -> float:
    return connection.execute(sa.select(Now())).scalar_one()
