"""Creates and upgrades the schema. `versions/` has the migrations, which alembic runs."""
