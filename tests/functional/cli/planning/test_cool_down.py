"""`rebalance --level --apply` is safe to repeat: it has a cool-down, a pause after failures, and moves nothing back."""

import sqlite3
from contextlib import closing

import pytest

from harness.deployments import host, request

HOUR = 3600


@pytest.fixture
def cloud(run):
    assert run("inventory load", file=[{"hosts": [host("a", 16), host("b", 16)]}]).status == 0
    return run


def adopt(run, name, vcpu, at):
    """Adopt an instance. A disruption budget keeps one whose name begins with `fixed` from moving."""
    budget = {"disruption_budget": {"name": name, "max_unavailable": 0}} if name.startswith("fixed") else {}
    assert run("adopt", file=[request(name, vcpu=vcpu, host=at, **budget)]).status == 0


def level(run, options=""):
    ran = run(f"rebalance --level -f json {options}")
    assert ran.status == 0, ran.err
    return [(row["instance"], row.get("to") or row["obstacle"]) for row in ran.rows]


def let_time_pass(seconds):
    with closing(sqlite3.connect("data/shardsched/shardsched.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE moves SET started_at = started_at - ?, ended_at = ended_at - ?", (seconds, seconds))


def test_an_instance_stays_for_the_cool_down_and_does_not_return_for_a_day(cloud):
    adopt(cloud, "fixed-a", 8, "a")
    adopt(cloud, "vm", 2, "a")
    assert level(cloud, "--apply") == [("vm", "b")]
    assert cloud("confirm vm").status == cloud("release fixed-a").status == 0
    adopt(cloud, "fixed-b", 12, "b")
    assert (level(cloud), level(cloud, "--cool-down 0")) == ([], [("vm", "a")])

    cloud("inventory load", file=[{"hosts": [host("c", 16)]}])
    adopt(cloud, "fixed-c", 2, "c")
    assert level(cloud) == []
    let_time_pass(HOUR)
    assert (level(cloud), level(cloud, "--cool-down 7200")) == ([("vm", "c")], [])
    let_time_pass(23 * HOUR)
    assert level(cloud) == [("vm", "a")]


def test_the_cool_down_is_reported_as_an_obstacle_and_does_not_delay_a_drain(cloud):
    adopt(cloud, "vm", 2, "a")
    assert cloud("drain a --apply").status == cloud("confirm vm").status == 0
    assert cloud("host enable a").status == cloud("host disable b").status == 0
    assert level(cloud) == [("vm", "the cool-down after its last move ends in 60 min")]
    assert [row["to"] for row in cloud("drain b -f json").rows] == ["a"]


def test_three_failures_in_a_row_pause_the_runs_and_a_failed_move_is_not_repeated(cloud):
    for number in range(8):
        adopt(cloud, f"vm-{number}", 2, "a")

    def fail_one_move():
        [(instance, _)] = level(cloud, "--apply --limit 1")
        assert cloud("revert", instance).status == 0
        return instance

    failed = {fail_one_move() for _ in range(3)}
    paused = cloud("rebalance --level --apply")
    assert (len(failed), paused.status, paused.out, "another 60 min" in paused.err) == (3, 1, "", True)
    assert {row["host"] for row in cloud("allocations -f json").rows} == {"a"}

    let_time_pass(HOUR)
    moved = dict(level(cloud, "--apply --limit 1"))
    assert (len(moved), failed.isdisjoint(moved), cloud("confirm", *moved).status) == (1, True, 0)
    fail_one_move()
    assert level(cloud, "--apply")


@pytest.mark.parametrize(
    ("options", "error"), [("--cool-down 5", "requires --level"), ("--level --cool-down -1", "takes a number from 0")]
)
def test_a_bad_cool_down_is_refused(cloud, options, error):
    ran = cloud(f"rebalance {options}")
    assert (ran.status, error in ran.err) == (2, True)
