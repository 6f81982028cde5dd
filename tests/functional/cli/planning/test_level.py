"""`rebalance --level` evens out use, and plain `rebalance` says that it packs."""

import random
from collections import Counter
from pathlib import Path

import pytest

from harness.deployments import host, request, shard


def load(run, *hosts, **inventory):
    assert run("inventory load", file=[{"hosts": hosts} | inventory]).status == 0


def adopt(run, *requests):
    assert run("adopt", file=requests).status == 0


def sized(name, vcpu, memory, at="a", **fields):
    return request(name, host=at, resources={"VCPU": vcpu, "MEMORY_MB": memory}, **fields)


def level(run, *options):
    ran = run("rebalance --level -f json", *options)
    assert ran.status == 0, ran.err
    return [(move["instance"], move["to"]) for move in ran.rows]


def test_one_full_host_and_three_empty_ones_are_levelled_with_the_fewest_moves(run):
    load(run, *map(host, "abcd"))
    adopt(run, request(*"tuvwxyz", host="a"))
    moves = level(run, "--apply")
    assert sorted(Counter(destination for _, destination in moves).values()) == [1, 2, 2]
    assert level(run) == []
    assert run("confirm", *dict(moves)).status == 0
    assert level(run) == []


def test_one_large_instance_moves_and_of_two_the_one_with_less_memory(run):
    load(run, *(host(name, 16, 2**18) for name in "ab"))
    adopt(run, sized("big", 6, 32768), sized("lean", 6, 4096), *(sized(f"small-{n}", 1, 1024) for n in range(2)))
    assert level(run) == [("lean", "b")]


def test_a_small_gap_is_left_alone(run):
    load(run, *(host(name, 100) for name in "ab"))
    adopt(run, request(*"uvwxyz", vcpu=2, host="a"), request("other", vcpu=2, host="b"))
    assert (level(run), len(level(run, "--min-gap", "3"))) == ([], 2)


def test_use_is_a_share_of_each_hosts_size_and_stays_in_its_shard(run):
    load(run, host("a", 8), host("big", 64), host("s"), aggregates=[shard("ssd", ["s"])])
    adopt(run, request(*"wxyz", vcpu=2, host="a"), request("other", vcpu=8, host="big"))
    assert [destination for _, destination in level(run)] == ["big"] * 3


@pytest.mark.parametrize(
    ("fields", "neighbour"),
    [
        ({"host_selector": "rack!=b"}, {}),
        ({"host_preferences": [{"selector": "rack!=b"}]}, {}),
        ({"labels": {"app": "x"}}, {"anti_affinity": [{"selector": "app=x"}]}),
        ({"anti_affinity": [{"selector": "app=y", "weight": 1}]}, {"labels": {"app": "y"}}),
    ],
)
def test_the_emptiest_host_is_passed_over_for_a_rule_or_a_preference(run, fields, neighbour):
    load(run, *(host(name, 16, labels={"rack": name}) for name in "abc"))
    adopt(run, request("x1", "x2", vcpu=7, host="a", **fields), request("y", host="b", **neighbour))
    adopt(run, request("z", vcpu=2, host="c"))
    assert level(run) == [("x1", "c")]


def test_no_move_breaks_another_instances_affinity_or_a_disruption_budget(run):
    load(run, *map(host, "ab"))
    budget = {"disruption_budget": {"name": "db", "max_unavailable": 0}}
    adopt(run, request("cache", vcpu=3, host="a", labels={"app": "cache"}), request("db", vcpu=3, host="a", **budget))
    adopt(run, request("web", host="a", affinity=[{"selector": "app=cache"}]), request("free", host="a"))
    assert level(run) == [("free", "b")]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_repeated_runs_end_and_never_move_an_instance_back(run, seed):
    rng = random.Random(seed)
    load(run, *(host(f"h{n}", rng.choice([16, 32]), 65536, labels={"rack": f"r{n % 2}"}) for n in range(6)))
    apart, even = (
        {"group": {"name": "a", "policy": "anti-affinity"}},
        {"group": {"name": "e"}, "spread": [{"over": "rack"}]},
    )
    sizes = [{"VCPU": rng.choice([1, 2, 4]), "MEMORY_MB": rng.choice([1024, 8192])} for _ in range(24)]
    rules = [rng.choice([{}, {}, apart, even]) for _ in sizes]
    run("host disable h2 h3 h4 h5")
    run("schedule", file=[request(f"vm-{n}", resources=sizes[n], **rules[n]) for n in range(24)])
    run("host enable h2 h3 h4 h5")
    visited = {(row["instance"], row["host"]) for row in run("allocations -f json").rows}
    count = len(visited)
    while moves := level(run, "--apply", "--limit", "8", "--cool-down", "0"):
        assert visited.isdisjoint(moves)
        visited.update(moves)
        assert run("confirm", *dict(moves)).status == 0
    assert (len(visited) > count + 3, run("audit -f json").rows[0]["findings"]) == (True, [])


@pytest.mark.parametrize(
    ("weighers", "spreads"),
    [("", True), ("weight_classes = LeastAllocatedWeigher", True), ("weight_classes = MostAllocatedWeigher", False)],
)
def test_plain_rebalance_says_that_it_packs_and_points_to_level_where_the_weighers_spread(run, weighers, spreads):
    Path("shardsched.conf").write_text(f"[filter_scheduler]\n{weighers}\n")
    load(run, *map(host, "abc"))
    adopt(run, request("x", "y", host="a"), request("z", host="b"))
    ran = run("rebalance")
    assert ("packs instances onto fewer hosts" in ran.err, "--level" in ran.err) == (True, spreads)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--min-gap 5", "requires --level"),
        ("--level --min-gap 0", "from 1 to 100"),
        ("--level --no-pack", "not allowed"),
    ],
)
def test_bad_options_are_refused(run, options, error):
    ran = run(f"rebalance {options}")
    assert (ran.status, error in ran.err) == (2, True)
