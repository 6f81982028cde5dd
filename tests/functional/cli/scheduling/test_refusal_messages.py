"""Tests that a refusal names the thing that it is about, and its value."""

import pytest

from harness.deployments import request

pytestmark = pytest.mark.usefixtures("fleet")
PAIR, APART = {"name": "pair", "policy": "affinity"}, {"name": "apart", "policy": "anti-affinity"}
ENDINGS = [
    ({"zone": "az9"}, "zone removed the last 2 hosts: none is in the zone 'az9'; the shard has no zones"),
    ({"zone": "az2", "host": "ssd-1"}, "none is in the zone 'az2'; the shard has only az1"),
    ({"exclude": ["small", "large"]}, "exclude removed the last 2 hosts: the request's `exclude` lists large, small"),
    ({"resources": {"PCPU": 2}}, "PCPU removed the last 2 hosts: none has any PCPU in its inventory"),
    ({"traits": {"required": ["CUSTOM_A", "CUSTOM_B"]}}, "none has the trait CUSTOM_B"),
    ({"traits": {"forbidden": ["CUSTOM_A"]}, "host": "large"}, "all have the forbidden trait CUSTOM_A"),
    ({"group": PAIR, "vcpu": 2}, "none has 2 VCPU free; the most is 1; the affinity group 'pair' is on small"),
    (
        {"group": PAIR, "traits": {"required": ["CUSTOM_A"]}},
        "the affinity group 'pair' is on small; small fails traits: it lacks the trait CUSTOM_A",
    ),
    (
        {"group": PAIR, "host": "ssd-1"},
        "the group is elsewhere, in shard default; the affinity group 'pair' is on small",
    ),
    (
        {"group": APART, "host": "large"},
        "each already holds 1 member of the group 'apart', which is the most that one host may hold",
    ),
]


def test_a_refusal_names_its_values(run):
    members = [request("first", vcpu=3, group=PAIR, host="small"), request("other", group=APART, host="large")]
    assert run("schedule", file=members).status == 0
    requests = [request(f"vm-{number}", **fields) for number, (fields, _) in enumerate(ENDINGS)]
    refusals = run("schedule --format json", file=requests).rows
    endings = [ending for _, ending in ENDINGS]
    assert [row["message"][-len(ending) :] for row, ending in zip(refusals, endings, strict=True)] == endings


def test_capacity_says_what_stops_one_more_instance(run):
    [row] = run("capacity --format json", file=[{"instances": ["a"], "resources": {"PCPU": 2}}]).rows
    assert row["message"] == (
        "no host in shard default for one more instance: "
        "PCPU removed the last 2 hosts: none has any PCPU in its inventory"
    )


def test_a_host_that_is_out_of_service_is_named(run):
    run("host disable small")
    [refusal] = run("schedule --format json", file=[request("vm", host="small")]).rows
    assert refusal["message"].endswith("enabled removed the last host: small is disabled")
    printed = run("status").out
    assert "OUT OF SERVICE" in printed
    assert "run `shardsched host list`" in printed
