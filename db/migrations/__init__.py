"""Schema migrations, for alembic."""
