"""Creating, copying and inspecting databases, without knowledge of any schema."""

import contextlib
import sqlite3

import sqlalchemy as sa


@contextlib.contextmanager
def connect(url):
    with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        yield connection


class Databases:
    """Makes databases of one kind. `server` is None for SQLite."""

    def __init__(self, server, tmp_path_factory):
        self._server, self._folders = server, tmp_path_factory

    def create(self):
        """Return the URL of an empty database."""
        if self._server is None:
            return f"sqlite:///{self._folders.mktemp('sqlite') / 'ledger.db'}"
        return self._server.new_database()

    def copy(self, url):
        """Return the URL of a new database with the same tables, indexes, counters and rows."""
        new_url = self.create()
        source, target = sa.make_url(url), sa.make_url(new_url)
        copy = {"sqlite": _copy_sqlite, "mysql": _copy_mariadb, "postgresql": _copy_postgresql}
        copy[source.get_backend_name()](source, target)
        return new_url


def _copy_sqlite(source, target):
    with (
        contextlib.closing(sqlite3.connect(source.database)) as reading,
        contextlib.closing(sqlite3.connect(target.database)) as writing,
    ):
        reading.backup(writing)


def _copy_mariadb(source, target):
    with connect(target) as connection:
        run = connection.exec_driver_sql
        run("SET foreign_key_checks = 0")
        for table in run(f"SHOW TABLES FROM `{source.database}`").scalars().all():
            run(run(f"SHOW CREATE TABLE `{source.database}`.`{table}`").one()[1])
            run(f"INSERT INTO `{table}` SELECT * FROM `{source.database}`.`{table}`")


def _copy_postgresql(source, target):
    with connect(source.set(database="postgres")) as connection:
        connection.exec_driver_sql(f'DROP DATABASE "{target.database}"')
        connection.exec_driver_sql(f'CREATE DATABASE "{target.database}" TEMPLATE "{source.database}"')


def run_sql(url, statement):
    with connect(url) as connection:
        result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


def count_values(url):
    """Return the number of values that are not NULL, for each `table.column` in the database's own catalogue."""
    counts = {}
    with connect(url) as connection:
        catalogue = sa.MetaData()
        catalogue.reflect(connection)
        for table in catalogue.tables.values():
            row = connection.execute(sa.select(*map(sa.func.count, table.c))).one()
            counts.update(zip(map(str, table.c), row, strict=True))
    return counts
