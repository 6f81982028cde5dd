"""Column types under which text compares byte for byte on every database."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from shardsched.model import limits

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class Name(sa.String):
    """A short string that can be part of a key or an index."""

    def __init__(self, length: int = limits.NAME_LENGTH) -> None:
        super().__init__(length)


class Document(sa.Text):
    """Text of any length."""


def sparse_index(table: str, column: str, *also: str) -> sa.Index:
    """Return an index that omits rows where `column` is NULL. MySQL has no partial indexes, and indexes every row."""
    has_value = sa.text(f"{column} IS NOT NULL")
    return sa.Index(f"ix_{table}_{column}", column, *also, sqlite_where=has_value, postgresql_where=has_value)


def _exact_collation(compiler: Any) -> str:
    # The plain utf8mb4_bin would ignore trailing spaces.
    collation = "utf8mb4_nopad_bin" if compiler.dialect.is_mariadb else "utf8mb4_0900_bin"
    return f"CHARACTER SET utf8mb4 COLLATE {collation}"


@compiles(Name, "mysql")
def _mysql_name(kind: Name, compiler: Any, **_: Any) -> str:
    return f"VARCHAR({kind.length}) {_exact_collation(compiler)}"


@compiles(Document, "mysql")
def _mysql_document(_kind: Document, compiler: Any, **_: Any) -> str:
    return f"LONGTEXT {_exact_collation(compiler)}"


@compiles(Name, "postgresql")
def _postgresql_name(kind: Name, _compiler: Any, **_: Any) -> str:
    return f'VARCHAR({kind.length}) COLLATE "C"'
