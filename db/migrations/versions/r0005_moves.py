"""Adds the table of the moves that `drain` and `rebalance` start."""

import sqlalchemy as sa
from alembic import op

from shardsched.db.types import Document, Name

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    # MySQL commits each statement, so an interrupted upgrade may have created the table or its index.
    if not sa.inspect(op.get_bind()).has_table("moves"):
        _create_table()
    if not sa.inspect(op.get_bind()).has_index("moves", "ix_moves_ended_at"):
        op.create_index("ix_moves_ended_at", "moves", ["ended_at"])


def _create_table() -> None:
    op.create_table(
        "moves",
        sa.Column("id", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("instance", Name(255), nullable=False),
        sa.Column("source", Name(255), nullable=False),
        sa.Column("destination", Name(255), nullable=False),
        sa.Column("reason", Name(255), nullable=False),
        sa.Column("detail", Document, nullable=False),
        sa.Column("is_live", sa.Boolean, nullable=False),
        sa.Column("project", Name(255)),
        sa.Column("flavor", Name(255)),
        sa.Column("status", Name(16), nullable=False),
        sa.Column("message", Document, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("deadline", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("request_id", Name(255)),
        sa.Column("called_at", sa.Double),
        sa.Column("cell", Name(255), nullable=False),
        sa.Column("previous_migration", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_moves"),
    )
