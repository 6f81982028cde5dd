"""Sends several SQL statements to the server in one round trip, where the driver allows it.

When few instances are claimed, a round trip costs more than any one statement, so pipelining makes a single `schedule`
call about a tenth faster (see "Optimizations" in docs/performance.md). Pipelining needs a version of PyMySQL that
`dialects.py` lists. With any other driver the statements run one at a time through SQLAlchemy.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError

from shardsched.db.sql.dialects import is_known_pymysql
from shardsched.db.sql.prepared import BoundStatement, PreparedStatement
from shardsched.db.sql.watchdog import end_wait, start_wait

Rows = Sequence[Mapping[str, Any]]

# This is well below a server's max_allowed_packet, even at four bytes a character.
_MAX_QUERY_CHARACTERS = 250_000


class StatementResult(NamedTuple):
    """The result of one statement: how many rows it matched, and the rows that it returned."""

    rowcount: int
    rows: Sequence[tuple[Any, ...]]


class _BufferedStatement(NamedTuple):
    sql: str
    check: Callable[[StatementResult], None] | None
    on_duplicate: type[Exception] | None


@contextmanager
def pipelined(connection: sa.Connection) -> Iterator["Pipeline"]:
    """Yield a pipeline. When the block ends, all its statements have run in order and their results are checked.

    Inside the block, call `flush` before using the connection directly.
    """
    pipeline = _MultiStatementPipeline(connection) if is_known_pymysql(connection.dialect) else Pipeline(connection)
    yield pipeline
    pipeline.flush()


def fetch(connection: sa.Connection, statement: BoundStatement) -> Sequence[tuple[Any, ...]]:
    """Return the rows of one statement. With PyMySQL, this bypasses SQLAlchemy's result handling."""
    replies: list[StatementResult] = []
    with pipelined(connection) as pipeline:
        pipeline.run(statement, replies.append)
    return replies[0].rows


class Pipeline:
    """Runs statements in order. This base class works with any driver, and runs each statement immediately."""

    def __init__(self, connection: sa.Connection) -> None:
        self.dialect, self._connection = connection.dialect, connection

    def run(self, statement: BoundStatement, check: Callable[[StatementResult], None] | None = None) -> None:
        """Run the statement and pass its result to `check`.

        If `check` raises, the caller must roll back, because later statements may already have run.
        """
        result: Any = self._connection.exec_driver_sql(*statement)
        if check:
            check(StatementResult(result.rowcount, list(map(tuple, result)) if result.returns_rows else ()))

    def insert(self, table: sa.Table, rows: Rows, on_duplicate: type[Exception] | None = None) -> None:
        """Insert the rows, and raise `on_duplicate` if any row has a duplicate key.

        All rows must have the same columns, and at least two columns must have a value other than None.
        """
        with _translate_duplicate_key(on_duplicate):
            if self.dialect.driver == "psycopg2":
                # This driver's executemany sends each row separately, whereas SQLAlchemy combines them.
                self._connection.execute(table.insert(), rows)
            else:
                _prepare_insert(table, _non_null_columns(rows)).run_many(self._connection, rows)

    def flush(self) -> None:
        """Send any buffered statements and check their results."""


class _MultiStatementPipeline(Pipeline):
    """Buffers statements and sends them to MySQL as one multi-statement query.

    SQLAlchemy reads only the first result of such a query, so this class uses the PyMySQL connection directly.
    """

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        if not connection.in_transaction():
            connection.begin()
        self._driver_connection: Any = connection.connection.driver_connection
        self._buffer: list[_BufferedStatement] = []
        self._buffered_characters = 0

    def run(self, statement: BoundStatement, check: Callable[[StatementResult], None] | None = None) -> None:
        self._add(_BufferedStatement(statement.sql % tuple(self._quote_all(statement.parameters)), check, None))

    def insert(self, table: sa.Table, rows: Rows, on_duplicate: type[Exception] | None = None) -> None:
        columns = _non_null_columns(rows)
        prefix = f"INSERT INTO `{table.name}` (`{'`,`'.join(columns)}`) VALUES "
        literals_by_column = [self._quote_column(list(map(itemgetter(name), rows))) for name in columns]
        row_literals: list[str] = []
        characters = 0
        for literal in map(",".join, zip(*literals_by_column, strict=True)):
            if characters > _MAX_QUERY_CHARACTERS:
                self._add(_BufferedStatement(f"{prefix}({'),('.join(row_literals)})", None, on_duplicate))
                row_literals, characters = [], 0
            row_literals.append(literal)
            characters += len(literal)
        self._add(_BufferedStatement(f"{prefix}({'),('.join(row_literals)})", None, on_duplicate))

    def flush(self) -> None:
        if not (statements := self._buffer):
            return
        self._buffer, self._buffered_characters = [], 0
        replies, failure = self._send(";".join(statement.sql for statement in statements))
        # Run the checks first. If a check fails, the server's error in a later statement may be only a consequence.
        for statement, reply in zip(statements, replies, strict=False):
            if statement.check:
                statement.check(reply)
        if failure:
            failed_statement = statements[len(replies)]
            with _translate_duplicate_key(failed_statement.on_duplicate):
                raise failure

    def _quote(self, value: object) -> str:
        if type(value) is str and _needs_no_escaping(value):
            return f"'{value}'"
        literal: str = str(value) if type(value) is int else self._driver_connection.escape(value)
        return literal

    def _quote_column(self, column: Sequence[Any]) -> Iterable[str]:
        # In most columns, every row of a batch has the same value.
        if column.count(column[0]) == len(column):
            return [self._quote(column[0])] * len(column)
        return self._quote_all(column)

    def _quote_all(self, values: Sequence[Any]) -> Iterable[str]:
        types = set(map(type, values))
        if types == {str} and _needs_no_escaping("".join(values)):
            return [f"'{text}'" for text in values]
        return map(str if types == {int} else self._quote, values)

    def _add(self, statement: _BufferedStatement) -> None:
        if self._buffered_characters + len(statement.sql) > _MAX_QUERY_CHARACTERS:
            self.flush()
        self._buffer.append(statement)
        self._buffered_characters += len(statement.sql)

    def _send(self, text: str) -> tuple[list[StatementResult], Exception | None]:
        """Return the results of the statements that succeeded, and the error at which the server stopped, if any."""
        replies: list[StatementResult] = []
        cursor, driver_error = self._driver_connection.cursor(), self.dialect.loaded_dbapi.Error
        start_wait(self._connection)
        try:
            cursor.execute(text)
            while not replies or cursor.nextset():
                replies.append(StatementResult(cursor.rowcount, cursor.fetchall()))
        except driver_error as error:
            if is_disconnected := self.dialect.is_disconnect(error, None, None):
                # The pool's other connections are most likely dead too.
                self._connection.invalidate()
                self._connection.engine.dispose()
            return replies, DBAPIError.instance(None, None, error, driver_error, connection_invalidated=is_disconnected)
        except BaseException:
            # The connection has unread results, so it cannot be used again.
            self._connection.invalidate()
            raise
        end_wait(self._connection)
        return replies, None


def _needs_no_escaping(text: str) -> bool:
    """Return whether the text may be put in single quotes as it is.

    The driver is slow to escape JSON, because it also escapes double quotes, which need no escaping there.
    """
    return "'" not in text and "\\" not in text and text.isprintable()


@contextmanager
def _translate_duplicate_key(on_duplicate: type[Exception] | None) -> Iterator[None]:
    try:
        yield
    except IntegrityError:
        if on_duplicate:
            raise on_duplicate from None
        raise


def _non_null_columns(rows: Rows) -> tuple[str, ...]:
    def has_value(name: str) -> bool:
        return rows[0][name] is not None or list(map(itemgetter(name), rows)).count(None) < len(rows)

    return tuple(filter(has_value, rows[0]))


@functools.lru_cache(maxsize=256)
def _prepare_insert(table: sa.Table, columns: tuple[str, ...]) -> PreparedStatement:
    return PreparedStatement(table.insert().inline().values({name: sa.bindparam(name) for name in columns}))
