"""The scheduler does what `capacity`, `plan` and `rebalance` predict."""

import random
from pathlib import Path

import pytest

from harness.deployments import host, request, shard
from harness.machines import numa_host, pool

CONFIG = """
[router]
routes = ssd
[route:ssd]
flavor = ssd
shard = ssd
fallback = default
[quota:shop]
limits = VCPU:7
"""
SSD = {"flavor": {"name": "ssd"}}
APART = {"group": {"name": "g", "policy": "anti-affinity"}}


@pytest.fixture
def cloud(run):
    Path("shardsched.conf").write_text(CONFIG)
    hosts = [host(name, labels={"rack": name[0]}) for name in ("a1", "a2", "b1", "s1")]
    assert run("inventory load", file=[{"hosts": hosts, "aggregates": [shard("ssd", ["s1"])]}]).status == 0
    return run


def where(run):
    return {row["instance"]: row["host"] for row in run("allocations -f json").rows}


def statuses(run, requests):
    return [row["status"] for row in run("schedule -f json", file=requests).rows]


@pytest.mark.parametrize(
    ("fields", "size", "limited_by"),
    [
        ({}, 1, "VCPU"),
        ({"resources": {"VCPU": 1, "MEMORY_MB": 5000}} | SSD, 1, "MEMORY_MB"),
        ({"vcpu": 3}, 2, "VCPU"),
        (APART, 1, "group"),
        ({"group": {"name": "g"}, "spread": [{"over": "rack"}], "host_selector": "rack"}, 1, None),
        ({"project": "shop", "vcpu": 2}, 1, "quota"),
        ({"vcpu": 2, "cpu_pools": [pool(2)]}, 1, None),
        ({"vcpu": 9, "host_selector": "rack"}, 1, "VCPU"),
    ],
)
def test_as_many_fit_as_capacity_says(cloud, fields, size, limited_by):
    cloud("inventory load", file=[{"hosts": [numa_host("m")]}])
    cloud("schedule", file=[request("old", vcpu=3, host="a1")])

    def copy(number):
        return request(*(f"vm-{number}-{each}" for each in range(size)), **fields)

    [said] = cloud("capacity -f json", file=[copy(0)]).rows
    assert where(cloud) == {"old": "a1"}
    assert said["limited_by"] == (limited_by or said["limited_by"]) is not None
    assert statuses(cloud, [copy(number) for number in range(said["fits"] + 1)]) == ["placed"] * said["fits"] + [
        "refused"
    ]


@pytest.mark.parametrize("seed", [*(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 1)), 2])
def test_the_hosts_that_plan_adds_take_the_requests(cloud, seed):
    rng = random.Random(seed)
    kinds = [{}, {}, SSD, APART]
    requests = [request(f"vm-{n}", vcpu=rng.choice([1, 2, 4, 6]), **rng.choice(kinds)) for n in range(24)]
    [plan] = cloud("plan -f json", file=requests).rows
    assert (plan["unplaced"], where(cloud)) == ([], {})
    wanted = sum(each["resources"]["VCPU"] for each in requests)
    assert wanted - 32 <= 8 * sum(each["count"] for each in plan["add"]) <= 2 * wanted
    assert cloud("inventory load", file=cloud("plan -f yaml", file=requests).out).status == 0
    assert set(statuses(cloud, requests)) == {"placed"}


def test_plan_covers_queued_requests_with_the_given_host_types_and_reports_unplaceable_ones(cloud):
    gang = [request(f"job-{n}", vcpu=12, gang={"name": "job", "size": 3}) for n in range(3)]
    cloud("submit", file=[*gang, request("huge", vcpu=99)])
    Path("kinds.csv").write_text("name,VCPU\nsmall,8\nlarge,24\n")
    ran = cloud("plan --kinds kinds.csv -f json")
    [plan] = ran.rows
    assert (ran.status, plan["waiting"], [each["instances"] for each in plan["unplaced"]]) == (1, 4, [["huge"]])
    assert [(each["like"], each["count"]) for each in plan["add"]] == [("large", 2)]
    cloud("inventory load", file=cloud("plan --kinds kinds.csv -f yaml").out)
    assert where(cloud).keys() == {"job-0", "job-1", "job-2"}


def test_the_hosts_that_plan_would_empty_can_be_emptied(cloud):
    cloud("schedule", file=[request(f"vm-{number}", vcpu=2) for number in range(3)])
    [plan] = cloud("plan -f json").rows
    assert len(plan["empty"]) == 3
    for move in (move for spare in plan["empty"] for move in spare["moves"]):
        assert cloud("move", move["instance"], "--host", move["to"]).status == 0
        cloud("confirm", move["instance"])
    assert cloud("host remove", *(spare["host"] for spare in plan["empty"])).status == 0


def rebalance_until_stable(run, *options):
    """Apply and confirm moves until none is proposed, and return each round's moves."""
    rounds = []
    while '"to":' in (ran := run("rebalance -f json --apply", *options)).out:
        moves = [row for row in ran.rows if "to" in row]
        assert ran.status == 0, ran.err
        assert run("confirm", *(move["instance"] for move in moves)).status == 0
        assert {move["instance"]: move["to"] for move in moves}.items() <= where(run).items()
        rounds.append(moves)
        assert len(rounds) < 20
    return rounds


def test_rebalance_repairs_each_kind_of_violation_and_then_proposes_nothing(cloud):
    even = {"group": {"name": "even"}, "spread": [{"over": "rack"}]}
    shy = {"labels": {"app": "db"}, "anti_affinity": [{"selector": "app=db"}]}
    strays = [request("tainted", host="a2"), request("astray", host="s1")]
    strays += [request("e1", "e2", host="a1", **even), request("d1", "d2", host="b1", **shy)]
    cloud("adopt", file=strays)
    cloud("inventory load", file=[{"hosts": [host("a2", labels={"rack": "a"}, taints=["broken:NoExecute"])]}])
    before = where(cloud)
    assert cloud("rebalance --no-pack").out.endswith("Nothing was changed.\n")
    assert where(cloud) == before
    moves = [move for each in rebalance_until_stable(cloud, "--no-pack") for move in each]
    assert sorted(move["reason"] for move in moves) == ["anti_affinity", "shard", "spread", "taints"]
    assert cloud("audit -f json").rows[0]["findings"] == []


def test_a_drain_respects_the_disruption_budget_and_reports_what_cannot_move(cloud):
    budget = {"disruption_budget": {"name": "db", "max_unavailable": 1}}
    cloud("adopt", file=[request("db-1", "db-2", host="a1", **budget), request("x", host="a1", host_selector="only")])
    cloud("host disable a1")
    assert [len(moves) for moves in rebalance_until_stable(cloud, "--no-pack")] == [1, 1]
    assert [name for name, at in where(cloud).items() if at == "a1"] == ["x"]
    assert "x is on a1, which is disabled, but" in cloud("rebalance").out
    ran = cloud("rebalance --no-pack -f json --drain a1")
    assert (ran.status, [(row["instance"], "host_selector" in row["obstacle"]) for row in ran.rows]) == (
        1,
        [("x", True)],
    )
    assert "did you mean 'a1'" in cloud("rebalance --drain a1x").err


@pytest.mark.parametrize(("added", "destinations", "disabled"), [("c2", "bc", ["a1"]), ("a2", "aa", [])])
def test_a_drained_zone_does_not_count_as_the_emptiest(run, added, destinations, disabled):
    def load(*names):
        run("inventory load", file=[{"hosts": [host(name, 4, labels={"zone": name[0]}) for name in names]}])

    load("a1", "b1", "c1")
    run("schedule", file=[request(*"uvwxyz", group={"name": "g"}, spread=[{"over": "zone"}])])
    load(added)
    ran = run("rebalance --no-pack -f json --drain a1")
    assert sorted(move["to"][0] for move in ran.rows) == list(destinations)
    assert ("Disable a1 first" in ran.err) == bool(disabled)
    assert run("rebalance --no-pack --drain a1 --apply").status == 0
    assert run("confirm", *(move["instance"] for move in ran.rows)).status == 0
    assert [row["name"] for row in run("host list -f json").rows if not row["enabled"]] == disabled
    assert (run("rebalance --no-pack -f json").rows, run("audit -f json").rows[0]["findings"]) == ([], [])


def test_a_host_is_not_drained_until_its_moves_are_confirmed(cloud):
    cloud("adopt", file=[request("x", host="a1")])
    assert cloud("rebalance --no-pack --drain a1 --apply").status == 0
    ran = cloud("rebalance --no-pack --drain a1")
    assert (ran.status, "its move is not yet confirmed" in ran.out) == (1, True)
    cloud("confirm x")
    assert cloud("rebalance --no-pack --drain a1").status == 0


@pytest.mark.parametrize("seed", range(3))
def test_packing_empties_hosts_and_terminates(run, seed):
    rng = random.Random(seed)
    run("inventory load", file=[{"hosts": [host(f"h{number}") for number in range(8)]}])
    run(
        "schedule",
        file=[request(f"vm-{n}", vcpu=rng.randint(1, 3), **rng.choice([{}] * 4 + [APART])) for n in range(14)],
    )
    assert rebalance_until_stable(run, "--limit", "4")
    assert len(set(where(run).values())) <= 6
    assert run("audit").status == 0


def test_packing_leaves_a_member_of_a_split_group_on_its_requested_host(cloud):
    together = {"group": {"name": "g", "policy": "affinity"}}
    cloud("adopt", file=[request("old-1", host="a1", **together), request("old-2", host="a2", **together)])
    assert statuses(cloud, [request("pinned", host="a1", **together)]) == ["placed"]
    cloud("release", "old-1", "old-2")
    assert statuses(cloud, [request("other", vcpu=4, host="a2")]) == ["placed"]
    rebalance_until_stable(cloud)
    assert where(cloud)["pinned"] == "a1"


def test_packing_respects_soft_anti_affinity(cloud):
    cloud("schedule", file=[request("x", "y", group={"name": "g"}, spread=[{"over": "rack", "soft": True}])])
    assert len(set(where(cloud).values())) == 2
    assert cloud("rebalance -f json").rows == []


def test_plans_keep_other_requests_out_of_an_isolated_shard(cloud):
    cloud("schedule", file=[request("stray", host="s1"), request("kept", host="s1", **SSD)])
    aggregates = [shard("ssd", ["s1", "s2", "a2"], **{"shardsched:isolated": "true"}), shard("other", ["a2"])]
    cloud("inventory load", file=[{"hosts": [host("s2")], "aggregates": aggregates}])
    assert cloud("capacity -f json", file=[request("vm")]).rows[0]["fits"] == 16
    assert cloud("capacity -f json", file=[request("vm", host="s2")]).rows[0]["fits"] == 0
    [move] = cloud("rebalance --no-pack -f json").rows
    assert (move["instance"], move["reason"], move["to"] in ("a1", "b1")) == ("stray", "isolation", True)
    [plan] = cloud("plan -f json", file=[request(f"vm-{number}", vcpu=8) for number in range(4)]).rows
    assert [(each["like"] != "a2", each["count"]) for each in plan["add"]] == [(True, 2)]
