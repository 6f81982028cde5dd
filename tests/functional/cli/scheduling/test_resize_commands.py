"""`resize`, `move`, `confirm`, `revert` and `reschedule`, as a user runs them."""

import time
from pathlib import Path

import pytest

from harness.deployments import request

pytestmark = pytest.mark.usefixtures("fleet")


def rows(run):
    return [(row["instance"], row["host"], row["state"]) for row in run("allocations -f json").rows]


def test_an_instance_grows_moves_and_is_accounted_for(run):
    with Path("shardsched.conf").open("a") as file:
        file.write("[quota:shop]\nlimits = VCPU:7\n")
    run("schedule", file=[request("vm", id="req", host="small", project="shop")])
    assert "resized" in run("resize req --set VCPU=4,MEMORY_MB=10").out
    refused = run("resize vm --set VCPU=5")
    assert (refused.status, "cannot resize vm on small" in refused.out) == (1, True)
    assert run("move vm --set VCPU=8 -f json").rows[0]["error"] == "over_quota"
    assert run("move vm --set VCPU=6 --flavor ssd.large --spec a=b").status == 0
    assert rows(run) == [("vm", "small", "placed"), ("vm", "ssd-1", "target")]
    assert "target" in run("allocations").out
    status = run("status").out
    assert "Not yet confirmed in ssd: 0 leases, 1 move." in status
    assert "6/7" in status
    assert (run("confirm req").status, run("revert vm").status, run("confirm nobody").status) == (0, 1, 1)
    assert "rescheduled" in run("reschedule vm").out
    assert rows(run) == [("vm", "large", "placed")]
    operations = [line.split()[0] for line in run("why vm").out.splitlines() if ", for vm" in line]
    assert operations == ["Request", "Resize", "Resize", "Move", "Move", "Confirm", "Revert", "Reschedule"]
    assert "1 instance on 3 hosts: 0 faults, 0 notices" in run("audit").out


def test_a_lease_expires_with_no_service_running(run):
    run("schedule", file=[request("short", lease=1), request("x", "y", id="long", lease=600)])
    assert run("confirm long").status == 0
    assert "name one of them" in run("move long").err
    time.sleep(1.1)
    assert [(name, state) for name, _, state in rows(run)] == [("x", "placed"), ("y", "placed")]
    assert "was not confirmed in time" in run("why short").out


@pytest.mark.parametrize(
    ("command", "file", "complaint"),
    [
        ("resize vm", None, "--set VCPU=8"),
        ("resize vm --set VCPU=-1", None, "CLASS=AMOUNT"),
        ("resize vm --set VCPU=1 --set VCPU=2", None, "twice"),
        ("resize vm --set VCPU=0", None, "a positive amount"),
        ("move vm --spec a=b", None, "requires --flavor"),
        ("move vm --lease 99999999", None, "lease: expected 1 to"),
        ("schedule", [request("new", lease=0)], "lease: expected 1 to"),
        ("schedule", [request("new", change={})], "unknown field 'change'"),
        ("adopt", [request("new", host="small", lease=5)], "cannot have a lease"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(run, command, file, complaint):
    run("schedule", file=[request("vm")])
    before = run("allocations").out
    ran = run(command, file=file)
    assert (ran.status, complaint in ran.err) == (2, True), ran
    assert run("allocations").out == before
