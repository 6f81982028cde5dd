"""`drain` outside Nova mode."""

import pytest

from harness.deployments import host, request, shard

RACK = {"name": "rack", "hosts": ["a1", "a2"], "metadata": {"availability_zone": "az1"}}


@pytest.fixture
def cloud(run):
    hosts = [host(name) for name in ("a1", "a2", "b1", "b2")]
    assert run("inventory load", file=[{"hosts": hosts, "aggregates": [RACK, {"name": "empty"}]}]).status == 0
    assert run("adopt", file=[request(f"on-{name}", host=name) for name in ("a1", "a2", "b2")]).status == 0
    run("host disable b2")
    return run


def enabled_hosts(run):
    return [row["name"] for row in run("host list -f json").rows if row["enabled"]]


def test_a_drain_plans_only_the_moves_off_its_hosts(cloud):
    for selection in ("a1 a2", "--aggregate rack", "--zone az1"):
        moves = [(row["instance"], row["to"], row["reason"]) for row in cloud(f"drain {selection} -f json").rows]
        assert moves == [("on-a1", "b1", "drain"), ("on-a2", "b1", "drain")]
    assert enabled_hosts(cloud) == ["a1", "a2", "b1"]


def test_apply_disables_the_hosts_and_starts_the_moves_and_reports_what_is_stuck(cloud):
    cloud("adopt", file=[request("pinned", host="a1", zone="az1")])
    ran = cloud("drain --zone az1 --apply")
    assert (ran.status, "pinned is on a1, which is to be drained, but" in ran.out) == (1, True)
    assert enabled_hosts(cloud) == ["b1"]
    assert cloud("confirm on-a1 on-a2").status == cloud("release pinned").status == 0
    ran = cloud("drain --zone az1")
    assert (ran.status, ran.out) == (0, "No move to propose.\n")


def test_a_small_instance_does_not_take_the_only_room_of_a_large_one(run):
    run("inventory load", file=[{"hosts": [host("a1"), host("a2"), host("four", 4), host("one", 1, 1024)]}])
    run("adopt", file=[request("small", host="a1"), request("tall", vcpu=4, host="a2")])
    assert {row["instance"]: row.get("to") for row in run("drain a1 a2 -f json").rows} == {
        "small": "one",
        "tall": "four",
    }


def test_an_instance_stays_in_its_shard_if_the_shard_of_its_route_is_full(run):
    hosts = [host("a1"), host("a2"), host("routed", 1)]
    run("inventory load", file=[{"hosts": hosts, "aggregates": [shard("old", ["a1", "a2"])]}])
    run("adopt", file=[request("first", "second", host="a1")])
    moves = {row["instance"]: row.get("to") for row in run("drain a1 -f json").rows}
    assert moves == {"first": "routed", "second": "a2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--apply", "exactly one way"),
        ("a1 --zone az1 --apply", "exactly one way"),
        ("a1 a2x --apply", "did you mean 'a2'"),
        ("--aggregate empty --apply", "has no host"),
        ("--zone az2 --apply", "no zone is named 'az2'"),
        ("a1 --apply --timeout 5", "--timeout needs Nova mode"),
        ("a1 --lease 5", "--lease requires --apply"),
        ("a1 --format shell", "needs Nova mode"),
    ],
)
def test_bad_arguments_change_nothing(cloud, arguments, message):
    ran = cloud(f"drain {arguments}")
    assert (ran.status, message in ran.err, enabled_hosts(cloud)) == (2, True, ["a1", "a2", "b1"])
