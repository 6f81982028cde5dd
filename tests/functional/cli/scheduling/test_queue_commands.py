"""`submit`, `pending`, `outcome` and `cancel`, as a user runs them with no broker."""

from pathlib import Path

import pytest

from harness.deployments import host, request
from harness.queues import PREEMPTING, member

pytestmark = pytest.mark.usefixtures("fleet")


def waiting(run):
    return [row["instances"][0] for row in run("pending -f json").rows]


@pytest.mark.parametrize(
    ("blocked_by", "command", "file"),
    [
        ("tenant", "release tenant", None),
        ("tenant", "resize tenant --set VCPU=1", None),
        ("tenant", "inventory load", [{"hosts": [host("small", vcpu=16)]}]),
        ("maintenance", "host enable small", None),
    ],
)
def test_a_command_that_frees_capacity_runs_the_queue(run, blocked_by, command, file):
    if blocked_by == "tenant":
        run("schedule", file=[request("tenant", vcpu=4, host="small")])
    else:
        run("host disable small")
    submitted = run("submit -f json", file=[request("vm", vcpu=3, host="small")])
    assert (submitted.status, submitted.rows[0]["status"], waiting(run)) == (0, "waiting", ["vm"])
    assert "placed 1 request" in run(command, file=file).err
    assert (waiting(run), run("outcome vm -f json").rows[0]["placements"][0]["host"]) == ([], "small")


def test_every_report_includes_queued_requests(run):
    with Path("shardsched.conf").open("a") as file:
        file.write(PREEMPTING)
    run("schedule", file=[request("low", vcpu=4, host="small")])
    sent = [request("huge", vcpu=99), member("half", "job", 2), request("urgent", host="small", priority=5)]
    assert "3 requests: 2 waiting, 1 gathering" in run("submit", file=sent).out
    assert waiting(run) == ["urgent", "huge", "half"]
    table = " ".join(run("pending").out.split())
    assert [text in table for text in ("ATTEMPTS", "99 VCPU", "1 of 2 members", "when low is released")] == [True] * 4
    assert "3 requests in the queue" in run("status").out
    assert "99 VCPU" in run("why huge").out
    assert "low on small, of priority 0: not released yet" in run("why low").out
    assert "0 faults, 0 notices" in run("audit").out
    run("release low")
    output = run("why urgent").out
    assert [text in output for text in ("waited", "urgent went to small")] == [True] * 2
    assert (run("cancel huge half").status, run("cancel urgent").status, run("outcome nobody").status) == (0, 1, 1)
    assert "Nothing is waiting" in run("pending").err


@pytest.mark.parametrize(
    ("command", "bad", "complaint"),
    [
        ("submit", member("x", "job", 0), "gang.size"),
        ("submit", request("x", gang={"name": "job"}), "size"),
        ("submit", request("x", priority="high"), "priority"),
        ("submit", request("x", priority=2**70), "priority"),
        ("submit", request("x", disruption_budget={"name": "db", "min_available": -1}), "min_available"),
        ("schedule", member("x", "job", 2), "use `shardsched submit`"),
    ],
)
def test_bad_input_is_named_and_nothing_is_queued(run, command, bad, complaint):
    ran = run(command, file=[request("good"), bad])
    assert (ran.status, complaint in ran.err) == (2, True), ran
    assert waiting(run) == run("allocations -f json").rows == []


def test_capacity_freed_by_removing_a_daemon_set_goes_to_the_queue(run):
    size = {"resources": {"VCPU": 2}}
    run("inventory load", file=[{"hosts": [{"name": "h", **size}], "daemon_sets": [{"name": "logs", **size}]}])
    assert run("submit -f json", file=[{"instances": ["job"], "host": "h", **size}]).rows[0]["status"] == "waiting"
    assert run("daemon-set remove logs").status == 0
    assert [row["instance"] for row in run("allocations -f json").rows] == ["job"]
