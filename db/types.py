"""Column types under which text compares byte for byte on every database."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from shardsched.model import limits

# SQLite generates ids only for a primary key whose type is exactly INTEGER.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class Name(sa.String):
    """A short string that can be part of a key or an index."""

    def __init__(self, length: int = limits.NAME_LENGTH) -> None:
        super().__init__(length)


class Document(sa.Text):
    """Text of any length."""


def sparse_index(table: str, column: str, *other_columns: str) -> sa.Index:
    """Return an index that omits rows where `column` is NULL. MySQL has no partial indexes, and indexes every row."""
    has_value = sa.text(f"{column} IS NOT NULL")
    return sa.Index(f"ix_{table}_{column}", column, *other_columns, sqlite_where=has_value, postgresql_where=has_value)


def _exact_collation(compiler: Any) -> str:
    # The plain utf8mb4_bin would ignore trailing spaces.
    collation = "utf8mb4_nopad_bin" if compiler.dialect.is_mariadb else "utf8mb4_0900_bin"
    return f"CHARACTER SET utf8mb4 COLLATE {collation}"


@compiles(Name, "mysql")
def _mysql_name(column_type: Name, compiler: Any, **_: Any) -> str:
    return f"VARCHAR({column_type.length}) {_exact_collation(compiler)}"


@compiles(Document, "mysql")
def _mysql_document(_column_type: Document, compiler: Any, **_: Any) -> str:
    return f"LONGTEXT {_exact_collation(compiler)}"


@compiles(Name, "postgresql")
def _postgresql_name(column_type: Name, _compiler: Any, **_: Any) -> str:
    return f'VARCHAR({column_type.length}) COLLATE "C"'
