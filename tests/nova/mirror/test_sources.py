"""Tests how the sync reaches Nova's and Placement's databases, and that upgrades and bad cells do not stop it."""

import contextlib
import subprocess
import uuid

import pytest
import sqlalchemy as sa

from harness.deployments import COMMAND, wait_until
from shardsched.adapters.nova.databases.connections import UnreadableSchema
from shardsched.adapters.nova.mirror.readers import cell_database
from shardsched.adapters.nova.mirror.service_check import ServiceChecker
from stack.fleet import Host, uuid_of
from stack.mirrored import cell2_at, new_uuid, small, two_cells

CELL2 = uuid_of("cell2")


@contextlib.contextmanager
def changed(mirror, database, statement, undo):
    mirror.sql(database, statement)
    try:
        yield
    finally:
        mirror.sql(database, undo)


def column_renamed(mirror, database, table, column):
    rename = f"ALTER TABLE {table} RENAME COLUMN"
    return changed(mirror, database, f"{rename} {column} TO renamed", f"{rename} renamed TO {column}")


def config_check(mirror):
    """Run it in a process of its own, because Nova's client changes oslo.messaging's defaults in this one."""
    options = [part for file in mirror.files for part in ("--config-file", file)]
    done = subprocess.run([*COMMAND, *options, "config", "check"], capture_output=True, text=True, check=False)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def wait_for_every_cell(mirror):
    wait_until(lambda: not mirror.run_pass().dead_cells, "every cell to be read")


def test_the_schemas_of_this_release_are_known(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    assert mirror.run_pass().warnings == ()
    status, said = config_check(mirror)
    assert (status, "schema revision" in said, "lacks" in said) == (0, False, False)


@pytest.mark.parametrize(
    ("database", "table"), [("api", "aggregates"), ("cell2", "compute_nodes"), ("placement", "allocations")]
)
def test_a_new_revision_with_a_new_column_is_only_a_warning(quick_mirror_of, database, table):
    mirror = quick_mirror_of(two_cells())
    set_revision = "UPDATE alembic_version SET version_num ="
    with (
        changed(mirror, database, f"ALTER TABLE {table} ADD added INT FIRST", f"ALTER TABLE {table} DROP added"),
        changed(mirror, database, f"{set_revision} CONCAT('new', version_num)", f"{set_revision} MID(version_num, 4)"),
    ):
        mirror.delete(uuid_of("on-b"), "cell2")
        for _ in ("the sync that ran during the upgrade", "one that starts after it"):
            findings = mirror.run_pass()
            [warning] = findings.warnings
            assert "has the unknown schema revision 'new" in warning
            assert (findings.dead_cells, mirror.used()) == ({}, {"a": 1})
            mirror.sync.step_down()
            mirror.sync = mirror.new_sync()
        status, said = config_check(mirror)
        assert (status, "unknown schema revision 'new" in said) == (0, True)
    assert mirror.run_pass().warnings == ()


def test_a_cell_that_lacks_a_column_is_dead_until_it_has_it(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    with column_renamed(mirror, "cell2", "compute_nodes", "pci_stats"):
        mirror.delete(uuid_of("on-a"))
        assert "lacks the column compute_nodes.pci_stats" in mirror.run_pass().dead_cells[CELL2]
        assert (mirror.used(), mirror.hold(mirror.request(new_uuid()))) == ({"b": 2}, "a")
        status, said = config_check(mirror)
        assert (status, "no host would be used in the cell 'cell2'" in said) == (0, True)
    wait_for_every_cell(mirror)


def test_a_column_that_the_api_database_lacks_is_named(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    with column_renamed(mirror, "api", "instance_group_policy", "rules"):
        with pytest.raises(UnreadableSchema, match=r"\[api_database\].* lacks the column instance_group_policy.rules"):
            mirror.run_pass()
        status, said = config_check(mirror)
        assert (status, "lacks the column instance_group_policy.rules" in said) == (2, True)
    assert mirror.run_pass().dead_cells == {}


def test_a_cell_with_a_bad_url_affects_only_itself(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    good = mirror.fleet.databases["cell2"]
    options = ("compress=1", "nonsense=1", "ssl_ca=/nowhere", "connect_timeout=soon", "read_timeout=1&read_timeout=2")
    urls = [f"{good}?{option}" for option in options]
    urls += ["", "sqlite://", f"{good}_gone", good + "{port[0]}", mirror.fleet.databases["placement"]]
    for url in urls:
        with cell2_at(mirror, url), contextlib.closing(ServiceChecker(mirror.settings.nova)) as checker:
            assert list(mirror.run_pass().dead_cells) == [CELL2], url
            assert list(checker.find_unavailable(mirror.ledger.holds.nodes(hosts=["a", "b"]))) == ["b"], url
    assert mirror.run_pass().dead_cells == {}


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("metrics", '[{"value": 1}]'),
        ("metrics", '[{"name": "cpu.frequency", "value": NaN}]'),
        ("pci_stats", "[1]"),
        ("stats", '{"io_workload": "1%s"}' % ("0" * 400)),
        ("stats", '{"name": "\\ud800"}'),
    ],
    ids=["a nameless metric", "not a number", "a number for a pool", "a huge number", "half a character"],
)
def test_a_malformed_row_takes_only_its_own_node_out_of_use(quick_mirror_of, column, value):
    mirror = quick_mirror_of([*two_cells(), Host("c", "cell2", resources=small())])
    mirror.sql("cell2", f"UPDATE compute_nodes SET {column} = :value WHERE host = 'b'", value=value)
    findings = mirror.run_pass()
    [warning] = findings.warnings
    assert warning.startswith("the cell 'cell2': the node 'b'")
    assert warning.endswith(f"has malformed {column}")
    assert {name: node.enabled for name, node in mirror.nodes().items()} == {"a": True, "b": False, "c": True}
    assert (findings.dead_cells, mirror.used()) == ({}, {"a": 1, "b": 2})
    mirror.sql("cell2", f"UPDATE compute_nodes SET {column} = NULL")
    assert (mirror.run_pass().warnings, mirror.hosts()["b"].enabled) == ((), True)


def test_a_node_without_a_uuid_is_left_out(quick_mirror_of):
    mirror = quick_mirror_of([*two_cells(), Host("c", "cell2", resources=small())])
    mirror.sql("cell2", "UPDATE compute_nodes SET uuid = NULL WHERE host = 'c'")
    assert (mirror.run_pass().dead_cells, sorted(mirror.hosts())) == ({}, ["a", "b"])


def test_an_unexpected_error_in_one_cells_rows_affects_only_that_cell(quick_mirror_of, monkeypatch):
    mirror = quick_mirror_of(two_cells())
    mirror.delete(uuid_of("on-a"))
    mirror.sql("cell2", "UPDATE compute_nodes SET vcpus_used = 3")
    mirror.sql("cell2", "UPDATE services SET disabled = 1")
    with monkeypatch.context() as patched:
        patched.setattr(cell_database, "parse_compute_node", lambda _row: 1 / 0)
        assert "ZeroDivisionError" in mirror.run_pass().dead_cells[CELL2]
        assert mirror.used() == {"b": 2}
    wait_for_every_cell(mirror)
    assert not mirror.hosts()["b"].enabled


@pytest.mark.parametrize("query", ["", "?charset=utf8", "?{query}"])
def test_connection_parameters_apply_to_every_cell(quick_mirror_of, fleet, query):
    """Only the parameters have the account's password, so no cell can be read without them."""
    user = f"reader_{uuid.uuid4().hex[:8]}"
    with fleet.connect("api") as connection:
        connection.exec_driver_sql(f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'secret'")
        connection.exec_driver_sql(f"GRANT SELECT ON *.* TO {user}@'127.0.0.1'")
    settings = {"database": {"connection_parameters": f"user={user}&password=secret"}}
    mirror = quick_mirror_of(two_cells(), settings=settings, filled=False)
    url = sa.make_url(fleet.databases["cell2"]).set(username=user)
    with cell2_at(mirror, f"{url}{query}"), contextlib.closing(ServiceChecker(mirror.settings.nova)) as checker:
        assert (mirror.run_pass().dead_cells, mirror.used()) == ({}, {"a": 1, "b": 2})
        assert checker.find_unavailable(mirror.ledger.holds.nodes(hosts=["a", "b"])) == {}


def test_a_cells_password_may_contain_a_brace(quick_mirror_of):
    mirror = quick_mirror_of(two_cells(), filled=False)
    mirror.sql("api", "CREATE USER braces@'127.0.0.1' IDENTIFIED BY 'a{b'")
    mirror.sql("api", "GRANT SELECT ON *.* TO braces@'127.0.0.1'")
    with cell2_at(mirror, mirror.fleet.databases["cell2"].replace("//root@", "//braces:a{b@")):
        assert mirror.run_pass().dead_cells == {}
