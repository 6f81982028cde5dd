"""Connections and transactions.

The engines are SQLAlchemy's own rather than oslo.db's, which ping before every use, cannot set an isolation
level, and on SQLite neither pool nor take the write lock at BEGIN.
"""

import copy
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError

from shardsched.db.sql import dialects
from shardsched.db.sql.connection_cache import Lender
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

# A frozen process must not keep its locks, so the server ends its transaction after this long.
IDLE_SECONDS: Final = 3
_LONG_IDLE_SECONDS: Final = 60
_CONTENTION_SECONDS: Final = 40
# A restart leaves dead connections in the pool, and the first failure discards them all.
_RECONNECTS: Final = 2


class Database:
    """Runs a piece of work on a connection, again if it lost a race or its connection. So work must be idempotent."""

    def __init__(self, url: str, *, pool_size: int = 5, max_overflow: int = 50, recycle_seconds: int = 3600) -> None:
        self.url = _parse(url)
        self.backend = self.url.get_backend_name()
        self._last_step: Work[None] = lambda _connection: None
        self._pool = {"pool_size": pool_size, "max_overflow": max_overflow, "pool_recycle": recycle_seconds}
        try:
            self._reads = Lender(self._engine("AUTOCOMMIT", IDLE_SECONDS, None))
        except (ImportError, ArgumentError, ValueError, TypeError) as error:
            raise InvalidInput(f"[database] connection: cannot use {self.url.drivername}: {error}") from None
        self._writes = Lender(self._engine("READ COMMITTED", IDLE_SECONDS, "BEGIN IMMEDIATE"))
        self._long_writes = Lender(self._engine("READ COMMITTED", _LONG_IDLE_SECONDS, "BEGIN IMMEDIATE"))
        self._snapshots = Lender(self._engine("REPEATABLE READ", _LONG_IDLE_SECONDS, "BEGIN"))

    @property
    def where(self) -> str:
        """Names the database without its credentials."""
        if self.backend == "sqlite":
            return str(self.url.database)
        return sa.URL.create(self.backend, host=self.url.host, port=self.url.port, database=self.url.database).__str__()

    def read(self, work: Work[T]) -> T:
        """Each statement sees all that was committed before it. No transaction is left open."""
        return self._run(self._reads, work, commit=False)

    def snapshot(self, work: Work[T]) -> T:
        """All statements see the same moment."""
        return self._run(self._snapshots, work, commit=False)

    def write(self, work: Work[T]) -> T:
        """One transaction, durable when this returns."""
        return self._run(self._writes, work, commit=True)

    def write_long(self, work: Work[T]) -> T:
        """The same, for a transaction that computes at length between its statements."""
        return self._run(self._long_writes, work, commit=True)

    def checked_by(self, check: Work[None]) -> "Database":
        """The same connections, with `check` as the last step of every transaction that writes."""
        checked = copy.copy(self)
        checked._last_step = check
        return checked

    def close(self) -> None:
        for lender in (self._reads, self._writes, self._long_writes, self._snapshots):
            lender.close()

    def _engine(self, isolation: str, idle_seconds: int, sqlite_begin: str | None) -> sa.Engine:
        engine = sa.create_engine(
            self.url,
            connect_args=dialects.connect_arguments(self.url),
            isolation_level=None if self.backend == "sqlite" else isolation,
            hide_parameters=True,
            # `_run` ends every transaction itself, so a rollback on return would be a wasted round trip.
            pool_reset_on_return=None,
            skip_autocommit_rollback=isolation == "AUTOCOMMIT",
            **self._pool,
        )

        @sa.event.listens_for(engine, "connect")
        def prepare(connection: Any, _record: object) -> None:
            dialects.prepare_session(self.backend, connection, idle_seconds)

        if engine.driver == "pymysql":
            from shardsched.db.sql import mysql_tls

            sa.event.listen(engine, "do_connect", mysql_tls.connect)
        if self.backend == "sqlite" and sqlite_begin:
            sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(sqlite_begin))
        return engine

    def _run(self, lender: Lender, work: Work[T], *, commit: bool) -> T:
        give_up_at = time.monotonic() + _CONTENTION_SECONDS
        reconnects, pause = _RECONNECTS, 0.002
        while True:
            connected = False
            try:
                connection, since = lender.take()
                connected = True
                try:
                    result = work(connection)
                    if commit:
                        self._last_step(connection)
                        _commit(connection)
                    lender.give_back(connection, since)
                except BaseException:
                    connection.close()
                    raise
                return result
            except IntegrityError:
                raise
            except sa.exc.TimeoutError:
                raise Unreachable(f"every connection to the database {self.where} is busy") from None
            except DBAPIError as error:
                if dialects.is_contention(self.backend, error):
                    if time.monotonic() > give_up_at:
                        raise Unreachable(f"the database {self.where} stays locked: {_cause(error)}") from None
                    time.sleep(random.uniform(0, pause))
                    pause = min(2 * pause, 0.2)
                elif connected and not dialects.is_outage(self.backend, error):
                    raise SchedulerError(f"the database {self.where} failed: {_cause(error)}") from error
                elif not connected or (reconnects := reconnects - 1) < 0:
                    raise Unreachable(f"cannot reach the database {self.where}: {_cause(error)}") from None


def _commit(connection: sa.Connection) -> None:
    try:
        connection.commit()
    except DBAPIError:
        # SQLAlchemy does not roll back after a failed commit, so the transaction might live on in the pool.
        connection.invalidate()
        raise


def chunks(items: Sequence[T], size: int = 5000) -> Iterator[Sequence[T]]:
    """Pieces that are small enough for one statement's parameters."""
    return (items[start : start + size] for start in range(0, len(items), size))


def rows_among(
    connection: sa.Connection, query: Any, column: sa.ColumnElement[Any], among: Sequence[Any] | None
) -> list[Any]:
    """The query's rows whose `column` is one of any number of values, or all its rows if `among` is None."""
    queries = [query] if among is None else (query.where(column.in_(values)) for values in chunks(among))
    return [row for part in queries for row in connection.execute(part).all()]


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        # The library's message would quote the password.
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


def _cause(error: DBAPIError) -> str:
    return " ".join(str(error.orig).split())
