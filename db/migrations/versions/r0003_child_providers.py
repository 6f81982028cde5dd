"""Adds the nested resource providers of nodes, and the numbers of full sync passes. The next pass fills them in."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from shardsched.db.types import Document

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name in ("children", "child_uuids"):
        _add_column("nodes", sa.Column(name, Document))
    for name in ("wanted_full", "finished_full"):
        _add_column("mirror", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))


def _add_column(table: str, column: sa.Column[Any]) -> None:
    # MySQL commits each statement, so an interrupted upgrade may have added some of the columns.
    if column.name not in {existing["name"] for existing in sa.inspect(op.get_bind()).get_columns(table)}:
        op.add_column(table, column)
