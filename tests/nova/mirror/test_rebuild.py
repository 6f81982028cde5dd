"""Tests that the sync rebuilds a mirror whose database is lost, and that running workers follow."""

import contextlib
import subprocess

import pytest
import sqlalchemy as sa
from nova import exception

from harness.deployments import wait_until
from shardsched.adapters.nova.mirror import service
from shardsched.adapters.nova.mirror.service import SyncService
from shardsched.db import schema
from shardsched.db.migrations.lock import migration_lock
from shardsched.db.migrations.migrate import sync
from shardsched.db.sql.database import Database
from shardsched.model.errors import SchedulerError
from stack.fleet import Aggregate, Host, uuid_of
from stack.mirrored import on_every_database, two_cells
from stack.rpc import SchedulerClient, request_spec
from stack.shardsched_service import Shardsched

TABLES = (schema.VERSION_TABLE, *(table.name for table in reversed(schema.metadata.sorted_tables)))


@pytest.fixture
def start_sync(monkeypatch):
    monkeypatch.setattr(service, "_REBUILD_DELAY_SECONDS", 0.5)

    def start(mirror):
        started = SyncService(mirror.ledger, mirror.settings)
        mirror.callback(started.stop)
        return started

    return start


def wait_for_fill(mirror, after_version=0):
    """Wait until `two_cells` is mirrored with a later fleet version than the given one, and return that version."""

    def filled_version():
        # A table or the status row is missing until the mirror has been rebuilt.
        with contextlib.suppress(SchedulerError):
            status = mirror.ledger.mirror.status()
            if status.age is not None and status.fleet_version > after_version and mirror.used() == {"a": 1, "b": 2}:
                return status.fleet_version
        return None

    return wait_until(filled_version, "the mirror to be filled")


def run_uninterrupted(mirror, statements):
    """Run the statements under the schema's lock, so that no rebuild starts between two of them on a slow machine."""

    def run(connection):
        with migration_lock(database, connection):
            for statement in statements:
                connection.exec_driver_sql(statement)
            connection.commit()

    with contextlib.closing(Database(mirror.settings.database.url)) as database:
        database.write_long(run)


def drop_tables(mirror):
    run_uninterrupted(mirror, [f"DROP TABLE {name}" for name in TABLES])


def drop_one_table(mirror):
    run_uninterrupted(mirror, ["DROP TABLE claims"])


def delete_rows(mirror):
    run_uninterrupted(mirror, [f"DELETE FROM {name}" for name in TABLES])


def create_new_tables(mirror):
    drop_tables(mirror)
    sync(mirror.settings.database.url)


@on_every_database
def test_two_syncs_rebuild_a_lost_mirror(mirror_of, start_sync):
    mirror = mirror_of(two_cells(), filled=False)
    syncs = [start_sync(mirror), start_sync(mirror)]
    version = wait_for_fill(mirror)
    for lose in (drop_tables, drop_one_table, delete_rows, create_new_tables):
        lose(mirror)
        version = wait_for_fill(mirror, version)
    assert [each.failure for each in syncs] == [None, None]


def test_a_worker_reloads_a_mirror_that_was_replaced_while_no_sync_ran(quick_mirror_of, start_sync):
    """Both mirrors are filled by the same writes, so counters that began at zero would be equal in both."""
    mirror = quick_mirror_of(two_cells(), filled=False)
    first_sync = start_sync(mirror)
    wait_for_fill(mirror)
    first_sync.stop()
    view = mirror.ledger.shard_view("default")
    before = {node.host: node for node in view.refresh().nodes}
    create_new_tables(mirror)
    mirror.sql("cell1", "UPDATE services SET disabled = 1")
    start_sync(mirror)
    wait_for_fill(mirror)
    after = {node.host: node for node in view.refresh().nodes}
    assert (before["a"].enabled, after["a"].enabled) == (True, False)
    assert after["b"].version > before["b"].version


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE nodes SET cell = ''", "hosts that are not Nova's"),
        ("CREATE TABLE cell_mappings (id INT)", "is Nova's"),
        (f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'", "a later version of shardsched"),
    ],
)
def test_a_database_that_is_no_longer_our_mirror_is_left_alone(quick_mirror_of, start_sync, statement, cause):
    mirror = quick_mirror_of(two_cells())
    mirror.in_ledger(statement)
    mirror.in_ledger("DROP TABLE processes")
    started = start_sync(mirror)
    assert cause in str(wait_until(lambda: started.failure, "the sync to stop"))
    assert mirror.used() == {"a": 1, "b": 2}


@pytest.mark.slow
def test_boots_work_again_after_the_database_is_restored_or_dropped(fleet, mariadb):
    fleet.seed([Host("a"), Host("b")], [Aggregate("edge", ["a"], {"availability_zone": "edge"})])
    with Shardsched(fleet) as scheduler, SchedulerClient(fleet) as client:
        name = sa.make_url(scheduler.ledger_url).database
        server = ["--no-defaults", "--host=127.0.0.1", f"--port={mariadb.port}", "--user=root", name]

        def boot_in_the_zone():
            """Return the host, or None while boots fail."""
            with contextlib.suppress(exception.NoValidHost):
                [selections] = client.select(request_spec(availability_zone="edge"))
                return selections[0].service_host

        def move_the_zone_to(host):
            with fleet.connect("api") as connection:
                connection.execute(sa.text("UPDATE aggregate_hosts SET host = :host"), {"host": host})
            for each in "ab":
                path = f"/resource_providers/{uuid_of(each)}/aggregates"
                zones = [uuid_of("edge")] if each == host else []
                fleet.placement.call("PUT", path, fleet.placement.get(path) | {"aggregates": zones})

        def wait_for_log(text, count):
            wait_until(lambda: scheduler.log.read_text().count(text) >= count, text)

        def first_boot_after_rebuild(count):
            wait_for_log("has new tables", count)
            return wait_until(boot_in_the_zone, "a boot")

        assert boot_in_the_zone() == "a"
        backup = subprocess.check_output([mariadb.dumper, *server, "--single-transaction"])
        move_the_zone_to("b")
        wait_until(lambda: boot_in_the_zone() == "b", "the zone's new host")
        subprocess.run([mariadb.client, *server], input=backup, check=True)
        assert first_boot_after_rebuild(1) == "b"

        with fleet.connect("api") as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name}")
            move_the_zone_to("a")
            wait_for_log("Unknown database", 1)
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        assert first_boot_after_rebuild(2) == "a"
        # These boots created no servers, so each allocation is a leak. The ledger itself must have no fault.
        [report] = scheduler.rows("audit", status=1)
        assert {finding["check"] for finding in report["findings"]} == {"leaked_allocation"}
        assert "starting another" not in scheduler.log.read_text()
