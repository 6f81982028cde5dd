"""Connection pools and transactions, with retries after deadlocks and lost connections.

This module uses plain SQLAlchemy engines, because oslo.db's engines ping before every use and cannot set an isolation
level. On SQLite, oslo.db's engines also have no pool and do not take the write lock at BEGIN.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, DisconnectionError, IntegrityError

from shardsched.concurrency.retry import Backoff
from shardsched.db.sql import dialects
from shardsched.db.sql.watchdog import UNREACHABLE_SECONDS, Watchdog
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

# The server ends a transaction that is idle for this long, so that a frozen process cannot keep its locks.
_IDLE_SECONDS: Final = 3
LONG_IDLE_SECONDS: Final = 60
# A pooled connection is replaced if it is this close to the server's idle timeout.
_IDLE_MARGIN_SECONDS: Final = 0.5
_CONTENTION_TIMEOUT_SECONDS: Final = 40
# Few reconnects are needed: after a server restart, the first failure discards all the dead connections in the pool.
_MAX_RECONNECTS: Final = 2


class Database:
    """Runs functions on pooled connections.

    A function must be idempotent, because it is called again after a deadlock or a lock timeout, and if the connection
    is lost or stops answering.
    """

    def __init__(self, url: str, *, pool_size: int = 5, max_overflow: int = 50, recycle_seconds: int = 3600) -> None:
        self.url = _parse_url(url)
        self.backend = self.url.get_backend_name()
        self._before_commit: Work[None] = lambda _connection: None
        self._pool_options = {"pool_size": pool_size, "max_overflow": max_overflow, "pool_recycle": recycle_seconds}
        self._watchdog = Watchdog(self.location, on_silence=self._empty_pools)
        try:
            self._read_engine = self._create_engine("AUTOCOMMIT", _IDLE_SECONDS, sqlite_begin=None)
        except (ImportError, ArgumentError, ValueError, TypeError) as error:
            raise InvalidInput(f"[database] connection: cannot use {self.url.drivername}: {error}") from None
        self._write_engine = self._create_engine("READ COMMITTED", _IDLE_SECONDS, "BEGIN IMMEDIATE")
        self._long_write_engine = self._create_engine("READ COMMITTED", LONG_IDLE_SECONDS, "BEGIN IMMEDIATE")
        self._snapshot_engine = self._create_engine("REPEATABLE READ", LONG_IDLE_SECONDS, "BEGIN")
        if self.backend != "sqlite":
            options = {"connect_args": dialects.connect_arguments(self.url), "isolation_level": "AUTOCOMMIT"}
            self._watchdog.set_probe_engine(sa.create_engine(self.url, poolclass=sa.NullPool, **options))

    @property
    def location(self) -> str:
        """The database's URL without credentials, or the path of a SQLite file."""
        if self.backend == "sqlite":
            return str(self.url.database)
        return str(sa.URL.create(self.backend, host=self.url.host, port=self.url.port, database=self.url.database))

    def read(self, work: Work[T]) -> T:
        """Run `work` without a transaction. Each statement sees everything that was committed before it."""
        return self._run(self._read_engine, work, commit=False)

    def snapshot(self, work: Work[T]) -> T:
        """Run `work` in a read transaction in which all statements see the same snapshot."""
        return self._run(self._snapshot_engine, work, commit=False)

    def write(self, work: Work[T]) -> T:
        return self._run(self._write_engine, work, commit=True)

    def execute(self, statement: sa.Executable) -> int:
        """Run one statement in a transaction of its own, and return how many rows it matched."""
        return self.write(lambda connection: connection.execute(statement).rowcount)

    def write_long(self, work: Work[T]) -> T:
        """Like `write`, but with a longer idle timeout, for work that computes a lot between its statements."""
        return self._run(self._long_write_engine, work, commit=True)

    def write_probably_short(self, work: Work[T]) -> T:
        """Like `write`, but if the server ends the transaction, repeat it with the idle timeout of `write_long`."""
        return self._run(self._write_engine, work, commit=True, reconnect_with=self._long_write_engine)

    def checked_by(self, check: Work[None]) -> "Database":
        """Return a Database that shares these pools and runs `check` just before every commit."""
        checked = copy.copy(self)
        checked._before_commit = check
        return checked

    def close(self) -> None:
        self._watchdog.close()
        self._empty_pools()

    def _empty_pools(self) -> None:
        for engine in (self._read_engine, self._write_engine, self._long_write_engine, self._snapshot_engine):
            engine.dispose()

    def _create_engine(self, isolation: str, idle_seconds: int, sqlite_begin: str | None) -> sa.Engine:
        engine = sa.create_engine(
            self.url,
            connect_args=dialects.connect_arguments(self.url),
            isolation_level=None if self.backend == "sqlite" else isolation,
            hide_parameters=True,
            # `_run` ends every transaction itself, so a rollback on return would be a wasted round trip.
            pool_reset_on_return=None,
            skip_autocommit_rollback=isolation == "AUTOCOMMIT",
            # The connection that was used last is the least likely to have been closed for idleness.
            pool_use_lifo=True,
            **self._pool_options,
        )

        @sa.event.listens_for(engine, "connect")
        def prepare_session(connection: Any, record: Any) -> None:
            idle_timeout = None if isolation == "AUTOCOMMIT" else idle_seconds
            server_closes_when_idle = dialects.prepare_session(self.backend, connection, idle_timeout)
            if server_closes_when_idle:
                record.info["usable_idle_seconds"] = idle_seconds - _IDLE_MARGIN_SECONDS

        if self.backend == "mysql":
            sa.event.listen(engine, "checkin", _note_idle_deadline)
            sa.event.listen(engine, "checkout", _replace_if_idle_too_long)
        if self.backend != "sqlite":
            self._watchdog.watch(engine)
        first_statements = {"sqlite": sqlite_begin, "postgresql": dialects.postgresql_timeouts(idle_seconds)}
        if isolation != "AUTOCOMMIT" and (first_statement := first_statements.get(self.backend)):
            sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(first_statement).close())
        return engine

    def _run(self, engine: sa.Engine, work: Work[T], *, commit: bool, reconnect_with: sa.Engine | None = None) -> T:
        backoff = Backoff(0.002, 0.2, deadline=time.monotonic() + _CONTENTION_TIMEOUT_SECONDS)
        reconnects_left = _MAX_RECONNECTS
        while True:
            connected, unreachable_count_before = False, self._watchdog.unreachable_count
            try:
                with engine.connect() as connection:
                    connected = True
                    result = work(connection)
                    if commit:
                        self._before_commit(connection)
                        _commit(connection)
                return result
            except IntegrityError:
                raise
            except sa.exc.TimeoutError:
                raise Unreachable(f"every connection to the database {self.location} is busy") from None
            except DBAPIError as error:
                if dialects.is_contention(self.backend, error):
                    if not backoff.pause():
                        cause = _driver_message(error)
                        raise Unreachable(f"the database {self.location} stays locked: {cause}") from None
                elif dialects.is_missing_table(self.backend, error):
                    # A restore or a rebuild may be in progress, so raise Unreachable, which makes services wait.
                    cause = _driver_message(error)
                    raise Unreachable(f"the database {self.location} has lost a table: {cause}") from error
                elif connected and not dialects.is_outage(self.backend, error):
                    raise SchedulerError(f"the database {self.location} failed: {_driver_message(error)}") from error
                elif self._watchdog.unreachable_count != unreachable_count_before:
                    # During this attempt the watchdog found that the server does not answer even a new connection.
                    cause = f"it has not answered for {UNREACHABLE_SECONDS:g} s"
                    raise Unreachable(f"cannot reach the database {self.location}: {cause}") from None
                elif connected and reconnects_left > 0:
                    engine, reconnects_left = reconnect_with or engine, reconnects_left - 1
                else:
                    raise Unreachable(f"cannot reach the database {self.location}: {_driver_message(error)}") from None


def _note_idle_deadline(_connection: object, record: Any) -> None:
    if seconds := record.info.get("usable_idle_seconds"):
        record.info["usable_until"] = time.monotonic() + seconds


def _replace_if_idle_too_long(_connection: object, record: Any, _proxy: object) -> None:
    if time.monotonic() > record.info.get("usable_until", math.inf):
        raise DisconnectionError("the server closes a connection that is idle for this long")


def _commit(connection: sa.Connection) -> None:
    try:
        connection.commit()
    except DBAPIError:
        # SQLAlchemy does not roll back after a failed commit, so the transaction could stay open in the pool.
        connection.invalidate()
        raise


def chunks(items: Sequence[T], size: int = 5000) -> Iterator[Sequence[T]]:
    """Split `items` into slices that are small enough to be the parameters of one statement."""
    return (items[start : start + size] for start in range(0, len(items), size))


def rows_among(
    connection: sa.Connection, query: Any, column: sa.ColumnElement[Any], values: Iterable[Any] | None
) -> list[Any]:
    """Return the query's rows whose `column` is in `values`, or all of its rows if `values` is None.

    There may be any number of values, because they are sent in chunks.
    """
    queries = [query] if values is None else (query.where(column.in_(chunk)) for chunk in chunks(list(values)))
    return [row for part in queries for row in connection.execute(part).all()]


def delete_among(connection: sa.Connection, column: sa.Column[Any], values: Iterable[Any]) -> None:
    for chunk in chunks(list(values)):
        connection.execute(column.table.delete().where(column.in_(chunk)))


def _parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        # SQLAlchemy's message is dropped because it contains the password.
        example = "mysql+pymysql://USER:PASSWORD@HOST/NAME"
        raise InvalidInput(f"[database] connection is not a database URL, such as {example}") from None
    try:
        url = dialects.with_driver(url)
    except ValueError as error:
        raise InvalidInput(f"[database] connection: {error}") from None
    if url.get_backend_name() != "sqlite":
        return url
    if not url.database or url.database == ":memory:":
        raise InvalidInput("[database] connection: SQLite needs a file, as in sqlite:////var/lib/shardsched/ledger.db")
    return url.set(database=str(Path(url.database).expanduser().absolute()))


def _driver_message(error: DBAPIError) -> str:
    return " ".join(str(error.orig).split())
