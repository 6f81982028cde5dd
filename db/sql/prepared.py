"""The statements that every claim runs, compiled once.

SQLAlchemy's own cache still costs more for each run, and far more for each list or row, than the server does. These
go past its types too, so their parameters and results are plain text and numbers.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

_LIST = re.compile(r"__\[POSTCOMPILE_\w+\]")


class _Text(NamedTuple):
    """The SQL around each list, the names of its parameters in order, and the values that are part of it."""

    pieces: list[str]
    marker: str
    names: Sequence[str]
    constants: Mapping[str, Any]


class BoundStatement(NamedTuple):
    """SQL in the driver's own style, with its parameters in order."""

    sql: str
    parameters: tuple[Any, ...]


class PreparedStatement:
    def __init__(self, statement: sa.ClauseElement) -> None:
        self._statement = statement
        self._texts: dict[str, _Text] = {}

    def run(self, connection: sa.Connection, **values: Any) -> Any:
        """It gives a CursorResult, whose type varies by SQLAlchemy version."""
        return connection.exec_driver_sql(*self.bind(connection.dialect, **values))

    def bind(self, dialect: sa.Dialect, **values: Any) -> BoundStatement:
        """An expanding parameter takes a list."""
        text = self._text(dialect)
        sql, *rest = text.pieces
        flat: list[Any] = []
        for name in text.names:
            value = values[name] if name in values else text.constants[name]
            if isinstance(value, list):
                sql += (",".join([text.marker] * len(value)) or "NULL") + rest.pop(0)
                flat += value
            else:
                flat.append(value)
        return BoundStatement(sql, tuple(flat))

    def run_each(self, connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        text = self._text(connection.dialect)
        connection.exec_driver_sql(text.pieces[0], list(map(itemgetter(*text.names), rows)))

    def _text(self, dialect: sa.Dialect) -> _Text:
        if (text := self._texts.get(dialect.driver)) is None:
            by_position: Any = copy.copy(dialect)
            if dialect.paramstyle != "qmark":
                by_position.paramstyle, by_position.positional = "format", True
            compiled: Any = self._statement.compile(dialect=by_position)
            constants = {name: bound.value for bound, name in compiled.bind_names.items() if not bound.required}
            marker = "?" if dialect.paramstyle == "qmark" else "%s"
            text = _Text(_LIST.split(compiled.string), marker, compiled.positiontup, constants)
            self._texts[dialect.driver] = text
        return text
