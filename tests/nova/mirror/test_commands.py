"""Tests that commands take and show servers' names, and say when the mirror is stale."""

import json
import re
import subprocess

import pytest

from harness.servers import free_port
from shardsched.cli.main import main
from shardsched.cli.server_names import resolve_instance
from stack.fleet import PROJECT, uuid_of
from stack.mirrored import cell2_at, new_uuid, two_cells
from stack.shardsched_service import COMMAND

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


def test_listings_select_by_name_and_by_the_default_zone(run):
    assert [
        json.loads(line)["instance"] for line in run("allocations", "--instance=web", "-fjson").out.splitlines()
    ] == [ON_A]
    assert len(run("host", "list", "--zone=nova", "-fjson").out.splitlines()) == 2


def test_the_config_check_warns_of_route_values_that_match_nothing(mirror, tmp_path):
    size = "vcpus, memory_mb, swap"
    mirror.sql("api", f"INSERT INTO flavors (flavorid, name, {size}) VALUES ('win', 'win.large', 1, 512, 0)")
    (routes := tmp_path / "routes.conf").write_text(
        "[router]\nroutes = r\n[route:r]\nshard = default\nflavor = wn.*, win.*\nzone = az9, nova\n"
        f"project = shop, {PROJECT}\nresources = VCPUS, VCPU\ntraits = COMPUTE_NODE\n"
    )
    try:
        # Nova's client changes oslo.messaging's defaults in this process.
        command = [*COMMAND, *(f"--config-file={file}" for file in (*mirror.files, routes)), "config", "check"]
        mirror.in_ledger("UPDATE mirror SET fresh_at = fresh_at - 600")
        checked = subprocess.run(command, capture_output=True, text=True, check=True)
    finally:
        mirror.sql("api", "DELETE FROM flavors WHERE flavorid = 'win'")
    printed = checked.stdout
    assert (printed + checked.stderr).count("the mirror of Nova's databases is stale") == 1
    assert re.findall(r"\[route:r\] \w+: '(.*?)' matches no", printed) == ["wn.*", "az9", "shop", "VCPUS"]
    assert "did you mean 'win.*'?" in printed
    assert "needs the project's id and not its name" in printed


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


@pytest.mark.parametrize(
    ("change", "state", "advice"),
    [
        ("disabled = 1", "disabled", "service is disabled; `openstack compute service list --long`"),
        ("forced_down = 1", "forced down", "service is forced down; `openstack compute service set --up`"),
        ("last_seen_up = '2001-01-01'", "down", "service is down, as it has not reported"),
    ],
)
def test_a_host_that_is_out_of_service_says_how(mirror, run, change, state, advice):
    mirror.sql("cell1", f"UPDATE services SET {change} WHERE host = 'a'")
    mirror.run_pass()
    assert f"a     default  {state}  " in run("host", "list").out
    [node] = mirror.router.explain(mirror.request("new"), "a").nodes
    assert [(each.rule, advice in each.reason) for each in node.failed_rules] == [("enabled", True)]
    assert mirror.schedule(mirror.request("new", host="a")).message.endswith(f"the last host: a is {state}")


def test_a_host_that_is_not_mapped_to_its_cell_is_named(mirror):
    mirror.sql("api", "DELETE FROM host_mappings WHERE host = 'a'")
    mirror.run_pass()
    assert {name: row.states for name, row in mirror.hosts().items()} == {"a": ("unmapped",), "b": ()}
    [node] = mirror.router.explain(mirror.request("new"), "a").nodes
    assert (node.failed_rules, "discover_hosts" in node.warnings[0]) == ((), True)
    mirror.sql(
        "api", "INSERT INTO host_mappings (host, cell_id) SELECT 'a', id FROM cell_mappings WHERE name = 'cell1'"
    )
    mirror.run_pass()
    assert mirror.hosts()["a"].states == ()


def test_explain_tries_every_flavor_on_a_host(mirror, run):
    insert = (
        "INSERT INTO flavors (flavorid, name, vcpus, memory_mb, root_gb, ephemeral_gb, swap) "
        "VALUES (:name, :name, :vcpus, 512, 0, 0, 0)"
    )
    try:
        for name, vcpus in (("one-cpu", 1), ("four-cpus", 4)):
            mirror.sql("api", insert, name=name, vcpus=vcpus)
        rows = map(json.loads, run("explain", "--host=a", "--format=json").out.splitlines())
        rules = {row["flavor"]: [each["rule"] for each in row["nodes"][0]["failed_rules"]] for row in rows}
        assert (rules["one-cpu"], rules["four-cpus"]) == ([], ["VCPU"])
        # The columns' widths depend on the flavors that other tests have added.
        table = " ".join(run("explain", "--host=a").out.split())
        assert "four-cpus VCPU it has 3 of 4 free, and the request needs 4" in table
        assert "fails 1 rule" in run("explain", "--host=a", "--flavor=four-cpus", status=1).out
    finally:
        mirror.sql("api", "DELETE FROM flavors WHERE name IN ('one-cpu', 'four-cpus')")
