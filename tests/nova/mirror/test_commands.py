"""Tests that commands take and show servers' names, and say when the mirror is stale."""

import json

import pytest

from harness.servers import free_port
from shardsched.cli.main import main
from shardsched.cli.server_names import resolve_instance
from stack.fleet import uuid_of
from stack.mirrored import cell2_at, new_uuid, two_cells

ON_A, ON_B = uuid_of("on-a"), uuid_of("on-b")
ODD_NAME = "[red]it's\x1b[2J %_"


def rename(mirror, cell, instance, name):
    mirror.sql(cell, "UPDATE instances SET display_name = :name WHERE uuid = :uuid", uuid=instance, name=name)


@pytest.fixture
def mirror(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    rename(mirror, "cell1", ON_A, "web")
    rename(mirror, "cell2", ON_B, ODD_NAME)
    yield mirror
    mirror.sql("cell0", "DELETE FROM instances")


@pytest.fixture
def run(mirror, capsys):
    def run(*command, status=0):
        capsys.readouterr()
        assert main([*(f"--config-file={file}" for file in mirror.files), *command]) == status
        return capsys.readouterr()

    return run


def unreachable_url():
    return f"mysql+pymysql://nobody@127.0.0.1:{free_port()}/cell2"


def test_listings_show_names_as_text(mirror, run):
    rows = map(json.loads, run("allocations", "--format=json").out.splitlines())
    assert {row["instance"]: row["name"] for row in rows} == {ON_A: "web", ON_B: ODD_NAME}
    assert f"{ON_B}  [red]it's\\x1b[2J %_  b" in run("allocations").out
    with cell2_at(mirror, unreachable_url()):
        printed = run("allocations")
    assert f"{ON_A}  web" in printed.out
    assert "some servers' names are not shown: the cell 'cell2'" in printed.err


def test_a_name_must_belong_to_one_server(mirror, run):
    assert resolve_instance(mirror.settings, "web") == ON_A
    assert resolve_instance(mirror.settings, ON_A.upper()) == ON_A
    assert [resolve_instance(mirror.settings, text) for text in ("WEB", "w%", "req-1")] == ["WEB", "w%", "req-1"]

    mirror.run(failed := new_uuid(), None, cell="cell0")
    rename(mirror, "cell0", failed, "web")
    error = run("explain", "--instance=web", status=2).err
    assert f"2 servers are named 'web'; give one of their UUIDs:\n  {failed} on no host\n  {ON_A} on a\n" in error

    mirror.delete(ON_A)
    assert resolve_instance(mirror.settings, "web") == failed
    assert "has been deleted" in run("explain", f"--instance={ON_A}", status=2).err


def test_commands_say_once_that_the_mirror_is_stale(mirror, run):
    commands = (["host", "list"], ["inventory", "dump"], ["allocations"], ["status"], ["audit"])
    mirror.in_ledger("UPDATE mirror SET expires_at = 1e12")
    assert [command for command in commands if "stale" in run(*command).err] == []
    mirror.in_ledger("UPDATE mirror SET fresh_at = fresh_at - 600")
    for command in commands:
        assert run(*command).err.count("warning: the mirror of Nova's databases is stale, 6") == 1, command

    with cell2_at(mirror, unreachable_url()):
        mirror.run_pass()
    assert run("status").err.count("the mirror is stale for the hosts and servers of the cell 'cell2'") == 1
