"""SQL statements that are compiled once, for the queries that every claim runs.

If these statements ran in the usual way, SQLAlchemy would spend more time on them than the database does, even with
SQLAlchemy's statement cache. The overhead would be far higher for a statement with a list parameter or many rows.

The statements are prepared only in this process, and not in the database. They bypass SQLAlchemy's types, so parameters
and results are plain strings and numbers.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

# SQLAlchemy leaves this marker in compiled SQL in place of the list of an IN clause.
_LIST_PARAMETER = re.compile(r"__\[POSTCOMPILE_\w+\]")


class _CompiledStatement(NamedTuple):
    # The SQL text, split at each list parameter.
    fragments: list[str]
    placeholder: str
    parameter_names: Sequence[str]
    # The values of the parameters that are fixed in the statement.
    constants: Mapping[str, Any]


class BoundStatement(NamedTuple):
    """SQL text with the driver's placeholders, and the parameters in order."""

    sql: str
    parameters: tuple[Any, ...]


class PreparedStatement:
    def __init__(self, statement: sa.ClauseElement) -> None:
        self._statement = statement
        self._compiled_by_driver: dict[str, _CompiledStatement] = {}

    def run(self, connection: sa.Connection, **values: Any) -> Any:
        """Execute the statement. The result is a CursorResult, whose type parameters vary by SQLAlchemy version."""
        return connection.exec_driver_sql(*self.bind(connection.dialect, **values))

    def bind(self, dialect: sa.Dialect, **values: Any) -> BoundStatement:
        """Return the SQL and parameters for these values. The value of an expanding parameter must be a list."""
        compiled = self._compile(dialect)
        sql, *fragments = compiled.fragments
        parameters: list[Any] = []
        for name in compiled.parameter_names:
            value = values[name] if name in values else compiled.constants[name]
            if isinstance(value, list):
                placeholders = ",".join([compiled.placeholder] * len(value)) or "NULL"  # `IN ()` is not valid SQL.
                sql += placeholders + fragments.pop(0)
                parameters += value
            else:
                parameters.append(value)
        return BoundStatement(sql, tuple(parameters))

    def run_many(self, connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        """Execute the statement once for each row. The statement must have no list parameter."""
        compiled = self._compile(connection.dialect)
        connection.exec_driver_sql(compiled.fragments[0], list(map(itemgetter(*compiled.parameter_names), rows)))

    def _compile(self, dialect: sa.Dialect) -> _CompiledStatement:
        if (compiled := self._compiled_by_driver.get(dialect.driver)) is None:
            positional_dialect: Any = copy.copy(dialect)
            if dialect.paramstyle != "qmark":
                positional_dialect.paramstyle, positional_dialect.positional = "format", True
            compiler: Any = self._statement.compile(dialect=positional_dialect)
            constants = {name: bound.value for bound, name in compiler.bind_names.items() if not bound.required}
            placeholder = "?" if dialect.paramstyle == "qmark" else "%s"
            fragments = _LIST_PARAMETER.split(compiler.string)
            compiled = _CompiledStatement(fragments, placeholder, compiler.positiontup, constants)
            self._compiled_by_driver[dialect.driver] = compiled
        return compiled
