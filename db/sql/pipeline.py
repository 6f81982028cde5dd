"""Statements that go to the server together, since a round trip costs more than any of a small claim's statements."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError

from shardsched.db.sql.prepared import BoundStatement, PreparedStatement

# Well within a server's max_allowed_packet, even at four bytes a character.
_MOST_CHARACTERS = 250_000


class Reply(NamedTuple):
    matched: int
    rows: Sequence[tuple[Any, ...]]


class _Step(NamedTuple):
    sql: str
    check: Callable[[Reply], None] | None
    clash: type[Exception] | None


@contextmanager
def pipelined(connection: sa.Connection) -> Iterator["Pipeline"]:
    """By the end of the block all has run, in order, and been checked. Within it, flush before any other use."""
    pipeline = _Together(connection) if connection.dialect.driver == "pymysql" else Pipeline(connection)
    yield pipeline
    pipeline.flush()


def fetch(connection: sa.Connection, statement: BoundStatement) -> Sequence[tuple[Any, ...]]:
    """The rows of one statement, by the same short way."""
    replies: list[Reply] = []
    with pipelined(connection) as pipeline:
        pipeline.run(statement, replies.append)
    return replies[0].rows


class Pipeline:
    """For any driver: it runs each statement at once."""

    def __init__(self, connection: sa.Connection) -> None:
        self.dialect, self._connection = connection.dialect, connection

    def run(self, statement: BoundStatement, check: Callable[[Reply], None] | None = None) -> None:
        """`check` may raise. Later statements may have run by then, so the transaction must be undone."""
        result: Any = self._connection.exec_driver_sql(*statement)
        if check:
            check(Reply(result.rowcount, list(map(tuple, result)) if result.returns_rows else ()))

    def insert(self, table: sa.Table, rows: Sequence[Mapping[str, Any]], clash: type[Exception] | None = None) -> None:
        """The rows have the same keys, at least two of them not None. `clash` is raised for a key that is taken."""
        with _raising(clash):
            if self.dialect.driver == "psycopg2":
                # Left to itself, this driver would send each row apart.
                self._connection.execute(table.insert(), rows)
            else:
                _insert_into(table, _filled(rows)).run_each(self._connection, rows)

    def flush(self) -> None:
        pass


class _Together(Pipeline):
    """For PyMySQL. SQLAlchemy reads only the first reply to several statements, so these go to the driver itself."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        if not connection.in_transaction():
            connection.begin()
        self._driver: Any = connection.connection.driver_connection
        self._steps: list[_Step] = []
        self._characters = 0

    def run(self, statement: BoundStatement, check: Callable[[Reply], None] | None = None) -> None:
        self._add(_Step(statement.sql % tuple(map(self._literal, statement.parameters)), check, None))

    def insert(self, table: sa.Table, rows: Sequence[Mapping[str, Any]], clash: type[Exception] | None = None) -> None:
        columns = _filled(rows)
        head = f"INSERT INTO `{table.name}` (`{'`,`'.join(columns)}`) VALUES "
        tuples: list[str] = []
        characters = 0
        for values in zip(*map(self._literals, zip(*map(itemgetter(*columns), rows), strict=True)), strict=True):
            if characters > _MOST_CHARACTERS:
                self._add(_Step(head + ",".join(tuples), None, clash))
                tuples, characters = [], 0
            tuples.append(f"({','.join(values)})")
            characters += len(tuples[-1])
        self._add(_Step(head + ",".join(tuples), None, clash))

    def flush(self) -> None:
        steps, self._steps, self._characters = self._steps, [], 0
        replies, failure = self._send(";".join(step.sql for step in steps)) if steps else ([], None)
        # A check that fails is the cause of whatever went wrong after it.
        for step, reply in zip(steps, replies, strict=False):
            if step.check:
                step.check(reply)
        if failure:
            with _raising(steps[len(replies)].clash):
                raise failure

    def _literal(self, value: object) -> str:
        # The driver is slow over JSON, as it escapes double quotes, which need it in no SQL mode.
        if type(value) is str and "'" not in value and "\\" not in value and value.isprintable():
            return f"'{value}'"
        literal: str = str(value) if type(value) is int else self._driver.escape(value)
        return literal

    def _literals(self, column: Sequence[object]) -> Iterable[str]:
        """Most columns of a batch have one value."""
        if column.count(column[0]) == len(column):
            return [self._literal(column[0])] * len(column)
        return map(self._literal, column)

    def _add(self, step: _Step) -> None:
        if self._characters + len(step.sql) > _MOST_CHARACTERS:
            self.flush()
        self._steps.append(step)
        self._characters += len(step.sql)

    def _send(self, text: str) -> tuple[list[Reply], Exception | None]:
        """The server stops at the first statement that fails."""
        replies: list[Reply] = []
        cursor, base = self._driver.cursor(), self.dialect.loaded_dbapi.Error
        try:
            cursor.execute(text)
            while not replies or cursor.nextset():
                replies.append(Reply(cursor.rowcount, cursor.fetchall()))
        except base as error:
            if is_lost := self.dialect.is_disconnect(error, None, None):
                # The pool's other connections have most likely gone the same way.
                self._connection.invalidate()
                self._connection.engine.dispose()
            return replies, DBAPIError.instance(None, None, error, base, connection_invalidated=is_lost)
        except BaseException:
            # Replies are left unread.
            self._connection.invalidate()
            raise
        return replies, None


@contextmanager
def _raising(clash: type[Exception] | None) -> Iterator[None]:
    try:
        yield
    except IntegrityError:
        if clash:
            raise clash from None
        raise


def _filled(rows: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """A column that no row fills is left out."""
    return tuple([name for name, first in rows[0].items() if first is not None or _is_in_any(name, rows)])


def _is_in_any(name: str, rows: Sequence[Mapping[str, Any]]) -> bool:
    return list(map(itemgetter(name), rows)).count(None) < len(rows)


@functools.lru_cache(maxsize=256)
def _insert_into(table: sa.Table, columns: tuple[str, ...]) -> PreparedStatement:
    return PreparedStatement(table.insert().inline().values({name: sa.bindparam(name) for name in columns}))
