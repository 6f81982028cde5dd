"""Creates, upgrades and checks the schema."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.sql.database import Database
from shardsched.model.errors import InvalidInput, Unreachable

_LOCK_NUMBER = 0x7368617264
_FOREIGN_TABLES = {"cell_mappings": "Nova's", "compute_nodes": "Nova's", "resource_providers": "Placement's"}


class UpgradeResult(NamedTuple):
    database: str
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
        has = f"has schema {revision}, and this version needs {schema.REVISION}" if revision else "has no schema yet"
        raise InvalidInput(f"the database {database.location} {has}; run `shardsched db sync`")


def _sync(database: Database) -> UpgradeResult:
    # Import alembic only here, because it takes longer to import than most commands take to run.
    from alembic import command
    from alembic.config import Config

    def upgrade(connection: sa.Connection) -> UpgradeResult:
        _lock(connection)
        try:
            before = _revision(connection)
            _reject_newer_schema(database, before)
            if before is None:
                _reject_foreign_tables(database, set(sa.inspect(connection).get_table_names()))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "shardsched.db:migrations")
            command.upgrade(config, "head")
            connection.commit()
        finally:
            if database.backend == "mysql" and not connection.invalidated:
                connection.execute(sa.select(sa.func.release_lock(schema.VERSION_TABLE)))
        return UpgradeResult(database.location, before, schema.REVISION)

    _make_sqlite_folder(database)
    return database.write_long(upgrade)


def _lock(connection: sa.Connection) -> None:
    """Serialize concurrent schema upgrades. SQLite needs no lock, because it runs one write transaction at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK_NUMBER)))
    elif connection.dialect.name == "mysql" and not _is_galera(connection):
        connection.execute(sa.select(sa.func.get_lock(schema.VERSION_TABLE, 600)))


def _is_galera(connection: sa.Connection) -> bool:
    """Return whether the server is part of a Galera cluster, which has no named locks."""
    row = connection.exec_driver_sql("SHOW VARIABLES LIKE 'wsrep_on'").first()
    return row is not None and row[1] == "ON"


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(schema.VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.column("version_num", sa.String)).select_from(sa.table(schema.VERSION_TABLE)))


def _reject_newer_schema(database: Database, revision: str | None) -> None:
    # Revisions are numbered in order.
    if revision is not None and revision > schema.REVISION:
        cause = f"the database {database.location} has schema {revision}, from a later version of shardsched"
        raise InvalidInput(f"{cause}; this one knows up to {schema.REVISION}")


def _reject_foreign_tables(database: Database, tables: set[str]) -> None:
    for table, owner in _FOREIGN_TABLES.items():
        if table in tables:
            raise InvalidInput(f"the database {database.location} is {owner}; give shardsched a database of its own")
    if clashing := sorted(tables.intersection(schema.metadata.tables)):
        cause = f"the database {database.location} already has tables named {', '.join(clashing)}"
        raise InvalidInput(f"{cause}, but no shardsched schema; give shardsched an empty database")


def _make_sqlite_folder(database: Database) -> None:
    try:
        if database.backend == "sqlite":
            Path(database.location).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unreachable(f"cannot make the folder of the database {database.location}: {error.strerror}") from None
