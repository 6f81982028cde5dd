from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from harness.deployments import host, hosts_of, request
from shardsched.api import InvalidInput, Unreachable
from shardsched.db import schema
from shardsched.db.migrations import lock as migration_lock
from shardsched.db.migrations.migrate import create_or_upgrade, require_current, sync
from shardsched.db.sql.database import Database


def run_sql(url, statement):
    with closing(Database(url)) as database:
        database.write(lambda connection: connection.exec_driver_sql(statement))


def test_alembic_does_not_log_its_steps(tmp_path, caplog):
    caplog.set_level("NOTSET", "alembic")
    caplog.set_level("INFO")
    assert sync(f"sqlite:///{tmp_path}/ledger.db").after == schema.REVISION
    assert [record.message for record in caplog.records if record.name.startswith("alembic")] == []


def test_the_migrations_build_what_the_models_describe(database_url):
    assert sync(database_url)[1:] == (None, schema.REVISION)
    assert sync(database_url)[1:] == (schema.REVISION, schema.REVISION)

    def compare(connection):
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        keys = {name: sa.inspect(connection).get_pk_constraint(name) for name in schema.metadata.tables}
        return compare_metadata(context, schema.metadata), {
            name: key["constrained_columns"] for name, key in keys.items()
        }

    with closing(Database(database_url)) as database:
        differences, keys = database.snapshot(compare)
    assert differences == []
    assert keys == {name: table.primary_key.columns.keys() for name, table in schema.metadata.tables.items()}


def test_an_interrupted_first_sync_is_finished_by_the_next(mariadb):
    url = mariadb.new_database()
    sync(url)
    run_sql(url, f"DELETE FROM {schema.VERSION_TABLE}")
    run_sql(url, "DROP TABLE processes")
    assert sync(url)[1:] == (None, schema.REVISION)
    run_sql(url, "SELECT * FROM processes")


def test_a_ledger_that_has_lost_its_revision_is_not_emptied(deploy, mariadb):
    url = mariadb.new_database()
    client = deploy(url).client
    client.report({"hosts": [host("a")]})
    run_sql(url, f"DELETE FROM {schema.VERSION_TABLE}")
    with pytest.raises(InvalidInput, match="already has tables named"):
        sync(url)
    assert [row.name for row in client.hosts()] == ["a"]


def test_of_several_syncs_at_once_on_a_galera_cluster_one_creates_the_schema(galera):
    urls = galera.new_database() * 2
    # Alembic keeps global state, so each sync needs its own process.
    with ProcessPoolExecutor(len(urls), get_context("spawn")) as pool:
        found = [result.before for result in pool.map(sync, urls)]
    assert (found.count(None), found.count(schema.REVISION)) == (1, len(urls) - 1)


def test_a_sync_that_does_not_get_the_lock_fails_and_changes_nothing(mariadb, monkeypatch):
    url = mariadb.new_database()
    with closing(Database(url)) as database:

        def sync_while_locked(connection):
            with migration_lock.migration_lock(database, connection), monkeypatch.context() as patch:
                patch.setattr(migration_lock, "_WAIT_SECONDS", 0)
                with pytest.raises(Unreachable, match=r"cannot take the lock on the schema .* another process"):
                    sync(url)
                return sa.inspect(connection).get_table_names()

        assert database.write_long(sync_while_locked) == []
    assert sync(url)[1:] == (None, schema.REVISION)


def test_a_connection_that_does_not_get_the_lock_keeps_its_idle_timeout(mariadb, monkeypatch):
    monkeypatch.setattr(migration_lock, "_WAIT_SECONDS", 0)
    with closing(Database(mariadb.new_database())) as database:

        def timeout_after_failure(connection):
            connection.exec_driver_sql("SET SESSION wait_timeout = 1234")
            with pytest.raises(Unreachable), migration_lock.migration_lock(database, connection):
                pass
            return connection.exec_driver_sql("SELECT @@wait_timeout").scalar_one()

        def try_while_locked(connection):
            with migration_lock.migration_lock(database, connection):
                return database.write_long(timeout_after_failure)

        assert database.write_long(try_while_locked) == 1234


def test_a_starting_service_upgrades_the_schema_only_when_no_older_process_is_live(database_url):
    def create_first_schema(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "shardsched.db:migrations")
        command.upgrade(config, "0001")

    with closing(Database(database_url)) as database:
        database.write_long(create_first_schema)
        database.execute(schema.processes.insert().values(id="old", expires_at=1e12, profile="{}"))
        with pytest.raises(Unreachable, match="once the processes of the older shardsched have stopped"):
            create_or_upgrade(database)
        database.execute(schema.processes.update().values(expires_at=1))
        assert create_or_upgrade(database)[1:] == ("0001", schema.REVISION)


def test_a_schema_from_a_later_version_is_left_alone(database_url):
    sync(database_url)
    run_sql(database_url, f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(InvalidInput, match="later version"):
        sync(database_url)
    with closing(Database(database_url)) as database, pytest.raises(InvalidInput, match="later version"):
        require_current(database)


@pytest.mark.parametrize(("table", "cause"), [("compute_nodes", "is Nova's"), ("nodes", "already has tables named")])
def test_sync_refuses_a_database_of_another_application(database_url, table, cause):
    run_sql(database_url, f"CREATE TABLE {table} (id INTEGER)")
    with pytest.raises(InvalidInput, match=cause):
        sync(database_url)


def test_a_server_without_the_schema_says_what_to_run(mariadb):
    with closing(Database(mariadb.new_database())) as database, pytest.raises(InvalidInput, match="db sync"):
        require_current(database)


def test_a_refused_login_does_not_show_the_password(mariadb):
    with pytest.raises(Unreachable, match="Access denied") as raised:
        sync(mariadb.new_database().replace("root@", "nobody:hunter2@"))
    assert "hunter2" not in str(raised.value)


def test_names_compare_byte_for_byte(deploy, database_url):
    names = ["a", "A", "a ", "á", "a\u0301", "ß", "ss", "😀", "😁", "%s'; --\\", "😀" * 255]
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host(name) for name in names]})
    for name in names:
        group = {"name": name, "policy": "affinity"}
        assert hosts_of(cloud.client.schedule(request(name, id=name, host=name, group=group))) == [name]
    assert [row.name for row in cloud.client.hosts()] == sorted(names, key=str.encode)
    assert cloud.client.release(["a", "😀" * 255]).released == ("a", "😀" * 255)
    assert cloud.placed() == {name: name for name in names[1:-1]}


def test_the_other_postgresql_driver_works_too(deploy, postgresql):
    client = deploy(postgresql.new_database().replace("+psycopg", "+psycopg2")).client
    client.report({"hosts": [host("a")]})
    sent = request("i", group={"name": "g", "policy": "affinity"})
    assert client.schedule(sent) == client.schedule(sent)
    assert client.release(["i"]).released == ("i",)
