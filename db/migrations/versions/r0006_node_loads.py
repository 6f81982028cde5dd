"""Adds the table for the measured load of nodes."""

import sqlalchemy as sa
from alembic import op

from shardsched.db.types import Document, Id

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # MySQL commits each statement, so an interrupted upgrade may have created the table.
    if not sa.inspect(op.get_bind()).has_table("node_loads"):
        op.create_table(
            "node_loads",
            sa.Column("node_id", Id, nullable=False, autoincrement=False),
            sa.Column("measured_at", sa.Double, nullable=False),
            sa.Column("expires_at", sa.Double, nullable=False),
            sa.Column("summary", Document, nullable=False),
            sa.Column("history", Document, nullable=False),
            sa.PrimaryKeyConstraint("node_id", name="pk_node_loads"),
        )
