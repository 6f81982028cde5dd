"""Creates, upgrades and checks the schema of shardsched's database."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.migrations.lock import migration_lock
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now
from shardsched.model.errors import InvalidInput, Unreachable

# The tables into which the first migration itself inserts a row.
_FILLED_BY_MIGRATION = (schema.fleet, schema.mirror, schema.queue_head)
# Tables which show that a database belongs to another service.
_OTHER_SERVICES_TABLES = {"cell_mappings": "Nova's", "compute_nodes": "Nova's", "resource_providers": "Placement's"}


class UpgradeResult(NamedTuple):
    database: str  # The database's URL without credentials, or the path of an SQLite file.
    before: str | None  # The old revision, or None if the database had no schema.
    after: str


def sync(url: str) -> UpgradeResult:
    """Upgrade the database to this version's schema."""
    with closing(Database(url)) as database:
        return _sync(database)


def require_current(database: Database) -> None:
    """Raise InvalidInput unless the database has this version's schema. An SQLite file is upgraded instead."""
    _make_sqlite_folder(database)
    revision = database.read(_revision)
    if revision == schema.REVISION:
        return
    if database.backend == "sqlite":
        _sync(database)
    else:
        _reject_newer_schema(database, revision)
        fault = f"has schema {revision}, and this version needs {schema.REVISION}" if revision else "has no schema yet"
        raise InvalidInput(f"the database {database.location} {fault}; run `shardsched db sync`")


def create_or_upgrade(database: Database) -> UpgradeResult:
    """Like `sync`, but for a service that is starting: raise Unreachable while older processes use the database."""
    _make_sqlite_folder(database)
    if database.read(_revision) == schema.REVISION:
        return UpgradeResult(database.location, schema.REVISION, schema.REVISION)
    return _sync(database, require_older_stopped=True)


def recreate_if(database: Database, is_needed: Callable[[sa.Connection], bool]) -> bool:
    """Under the migration lock, drop and recreate the tables if `is_needed` returns True. Return whether it did."""

    def recreate(connection: sa.Connection) -> bool:
        with migration_lock(database, connection):
            if not is_needed(connection):
                return False
            _reject_newer_schema(database, _revision(connection))
            _reject_other_service(database, set(sa.inspect(connection).get_table_names()))
            # The revision is removed first, so that a process that starts meanwhile finds none and waits for the lock.
            version_table = sa.Table(schema.VERSION_TABLE, sa.MetaData())
            version_table.drop(connection, checkfirst=True)
            schema.metadata.drop_all(connection)
            _migrate(connection)
        return True

    return database.write_long(recreate)


def _sync(database: Database, *, require_older_stopped: bool = False) -> UpgradeResult:
    def upgrade(connection: sa.Connection) -> UpgradeResult:
        with migration_lock(database, connection):
            before = _revision(connection)
            _reject_newer_schema(database, before)
            if before is None:
                _drop_unfinished_schema(connection)
                _reject_existing_tables(database, set(sa.inspect(connection).get_table_names()))
            elif require_older_stopped and before != schema.REVISION:
                _require_no_live_process(database, connection, before)
            _migrate(connection)
        return UpgradeResult(database.location, before, schema.REVISION)

    _make_sqlite_folder(database)
    return database.write_long(upgrade)


def _migrate(connection: sa.Connection) -> None:
    # Alembic logs its plugins and each step at INFO. The callers report the result themselves.
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # Import alembic only here, because it takes longer to import than most commands take to run.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "shardsched.db:migrations")
    command.upgrade(config, "head")
    connection.commit()


def _require_no_live_process(database: Database, connection: sa.Connection, revision: str) -> None:
    # These columns exist in every revision of the schema, so they can be read before the upgrade.
    expiries = (schema.processes.c.expires_at, schema.workers.c.expires_at, schema.mirror.c.expires_at)
    if any(connection.execute(sa.select(column).where(column > Now()).limit(1)).first() for column in expiries):
        raise Unreachable(
            f"the database {database.location} needs an upgrade from schema {revision} to {schema.REVISION}, "
            "which starts once the processes of the older shardsched have stopped"
        )


def _drop_unfinished_schema(connection: sa.Connection) -> None:
    """Drop the tables of a first migration that was interrupted, since MySQL cannot roll their creation back."""
    names = set(sa.inspect(connection).get_table_names())
    # Alembic creates its version table first and stores the revision last. An interrupted first migration therefore
    # leaves that table without a revision. If the table is missing, no migration has begun.
    if schema.VERSION_TABLE not in names:
        return
    tables = [table for table in reversed(schema.metadata.sorted_tables) if table.name in names]
    # If any table has a user's data, drop nothing: the schema was once complete, and only its revision is missing.
    counts = (sa.select(sa.func.count()).select_from(table) for table in tables if table not in _FILLED_BY_MIGRATION)
    if not any(map(connection.scalar, counts)):
        for table in tables:
            table.drop(connection)


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(schema.VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.column("version_num", sa.String)).select_from(sa.table(schema.VERSION_TABLE)))


def _reject_newer_schema(database: Database, revision: str | None) -> None:
    # Revisions are numbered in order.
    if revision is not None and revision > schema.REVISION:
        cause = f"the database {database.location} has schema {revision}, from a later version of shardsched"
        raise InvalidInput(f"{cause}; this version supports schemas up to {schema.REVISION}")


def _reject_other_service(database: Database, tables: set[str]) -> None:
    for table, owner in _OTHER_SERVICES_TABLES.items():
        if table in tables:
            raise InvalidInput(f"the database {database.location} is {owner}; give shardsched a database of its own")


def _reject_existing_tables(database: Database, tables: set[str]) -> None:
    _reject_other_service(database, tables)
    if clashing := sorted(tables.intersection(schema.metadata.tables)):
        cause = f"the database {database.location} already has tables named {', '.join(clashing)}"
        raise InvalidInput(f"{cause}, but no shardsched schema; give shardsched an empty database")


def _make_sqlite_folder(database: Database) -> None:
    try:
        if database.backend == "sqlite":
            Path(database.location).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unreachable(f"cannot make the folder of the database {database.location}: {error.strerror}") from None
