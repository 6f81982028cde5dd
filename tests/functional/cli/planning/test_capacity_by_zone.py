"""`capacity` for several flavors and zones. tests/nova/test_failover.py does the same with Nova's flavors."""

import pytest

from harness.deployments import host, request

SMALL, LARGE = {"vcpu": 1, "flavor": {"name": "small"}}, {"vcpu": 4, "flavor": {"name": "large"}}


@pytest.fixture
def cloud(run):
    zones = {"az1": ["a1", "a2"], "az2": ["b1"]}
    aggregates = [{"name": it, "hosts": hosts, "metadata": {"availability_zone": it}} for it, hosts in zones.items()]
    run("inventory load", file=[{"hosts": [*map(host, ("a1", "a2", "b1")), host("c", 3)], "aggregates": aggregates}])
    run("schedule", file=[request("x", host="a1", **SMALL), request("y", host="b1", **LARGE), request("z", host="c")])
    return run


def fits(ran):
    assert ran.status == 0, ran.err
    return [(row["flavor"], row["zone"], row["fits"]) for row in ran.rows]


def test_every_flavor_in_every_zone_fits_as_often_as_the_table_says(cloud):
    table = fits(cloud("capacity -f json --by zone"))
    assert table == [
        *(("large", "az1", 3), ("large", "az2", 1), ("large", None, 0)),
        *(("small", "az1", 15), ("small", "az2", 4), ("small", None, 2)),
    ]
    assert fits(cloud("capacity -f json")) == [("large", None, 4), ("small", None, 21)]
    lines = cloud("capacity --by zone").out.splitlines()
    assert [line.split()[:3] for line in lines[:2]] == [["FLAVOR", "ZONE", "FITS"], ["large", "az1", "3"]]
    decisions = cloud("schedule -f json", file=[request(f"vm-{n}", zone="az1", **LARGE) for n in range(4)]).rows
    assert [each["status"] for each in decisions] == ["placed"] * 3 + ["refused"]


def test_repeated_flags_add_rows(cloud):
    ran = cloud("capacity -f json --flavor small --flavor large --zone az2 --zone az1")
    assert fits(ran) == [("small", "az2", 4), ("small", "az1", 15), ("large", "az2", 1), ("large", "az1", 3)]


def test_a_request_that_names_a_zone_is_counted_only_there(cloud):
    ran = cloud("capacity -f json --by zone", file=[request("pinned", vcpu=2, zone="az2"), request("free", vcpu=2)])
    assert fits(ran) == [(None, "az2", 2), (None, "az1", 7), (None, "az2", 2), (None, None, 1)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("capacity --zone az9", "no zone is named 'az9'; the zones are az1, az2"),
        ("capacity --flavor smal", "no placed instance has the flavor 'smal'; did you mean 'small'?"),
        ("capacity --project a --project b", "--project takes one value, but got 'a' and 'b'"),
        ("plan --flavor a --flavor b", "--flavor takes one value"),
        ("move x --host a2 --host b1", "--host takes one value"),
        ("worker --shard a --shard b", "--shard takes one value"),
    ],
)
def test_an_unknown_or_ignored_value_is_an_error(cloud, command, message):
    ran = cloud(command)
    assert (ran.status, ran.out, message in ran.err) == (2, "", True), ran.err
