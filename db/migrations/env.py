"""Alembic's environment script. It runs the migrations on the connection that `migrate.py` provides."""

from alembic import context

from shardsched.db import schema

context.configure(connection=context.config.attributes["connection"], version_table=schema.VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
