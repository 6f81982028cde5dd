"""Adds the table for the parts of RPC messages that are too large for the broker."""

import sqlalchemy as sa
from alembic import op

from shardsched.db.types import Document, Name

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # MySQL commits each statement, so an interrupted upgrade may have created the table.
    if not sa.inspect(op.get_bind()).has_table("message_parts"):
        op.create_table(
            "message_parts",
            sa.Column("token", Name(32), nullable=False),
            sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
            sa.Column("text", Document, nullable=False),
            sa.Column("stored_at", sa.Double, nullable=False),
            sa.PrimaryKeyConstraint("token", "number", name="pk_message_parts"),
        )
