"""The planner's options that the command line does not reach: a use that is passed in, and instances that stay."""

from types import SimpleNamespace

import pytest

from harness.deployments import host, request
from shardsched.planning.rebalance.levelling import LevelOptions
from shardsched.planning.rebalance.mover import Mover
from shardsched.planning.rebalance.planner import RebalanceOptions, rebalance
from shardsched.planning.rebalance.use import FleetUse, HostUse
from shardsched.planning.sandbox import snapshot_of


@pytest.fixture
def cloud(deploy):
    cloud = deploy()
    cloud.client.report({"hosts": [host(name) for name in "abcd"]})
    cloud.client.adopt([request(f"{name}1", f"{name}2", f"{name}3", host=name) for name in "abc"])
    return cloud


def plan(cloud, **options):
    with snapshot_of(cloud.ledger) as snapshot, snapshot.sandbox(cloud.loaded.settings) as sandbox:
        return rebalance(Mover(sandbox), RebalanceOptions(20, **options), lambda _: None)


def measured(**by_instance):
    """Return a use that does not list the empty host."""
    used = {name: sum(load for instance, load in by_instance.items() if instance[0] == name) for name in "abc"}
    hosts = {name: HostUse({"cpu": load}, {"cpu": 10}) for name, load in used.items()}
    return LevelOptions(use=FleetUse(hosts, {instance: {"cpu": load} for instance, load in by_instance.items()}))


def test_a_use_that_is_passed_in_replaces_allocations(cloud):
    [move] = plan(cloud, level=measured(a1=5, a2=3.5, a3=0.1, b1=4, c1=1)).moves
    assert (move.instance, move.destination) == ("a2", "c")
    assert move.detail == "is on a, which uses 86% of its cpu while c uses 10%"


def test_idle_instances_do_not_move_in_place_of_a_busy_one_that_must_stay(cloud):
    assert plan(cloud, level=measured(a1=9, a2=0.1, a3=0.1), must_stay={"a1": "it is locked"}).moves == []


def level_with_refusals(deploy, hosts, vcpu_by_host, refused, max_moves=20):
    """Put two instances on each host in `vcpu_by_host`, and level while the scheduler refuses to move some."""
    cloud = deploy()
    cloud.client.report({"hosts": [host(name, 16) for name in hosts]})
    cloud.client.adopt([request(f"{name}1", f"{name}2", vcpu=vcpu, host=name) for name, vcpu in vcpu_by_host.items()])
    with snapshot_of(cloud.ledger) as snapshot, snapshot.sandbox(cloud.loaded.settings) as sandbox:
        shared = {placed.instance: placed.request for placed in sandbox.database.list_instances()}
        complete = shared | dict.fromkeys(refused, "its spec is broken")
        mover = Mover(sandbox, SimpleNamespace(shared_requests=shared, complete_request=complete.get))
        result = rebalance(mover, RebalanceOptions(max_moves, level=LevelOptions()), lambda _: None)
    return [(move.instance, move.destination) for move in result.moves]


def test_a_refused_move_keeps_the_rest_of_its_batch_and_frees_its_destination(deploy):
    assert level_with_refusals(deploy, "abcd", {"a": 7, "b": 6}, ["a1"]) == [("b1", "d"), ("a2", "c")]


def test_the_destination_of_a_refused_move_is_offered_to_the_next_host(deploy):
    assert level_with_refusals(deploy, "abc", {"a": 7, "b": 4}, ["a1", "a2"]) == [("b1", "c")]


def test_the_fullest_host_keeps_its_turn_after_a_refused_move(deploy):
    assert level_with_refusals(deploy, "abc", {"a": 7, "b": 6}, ["a1"], max_moves=2)[0] == ("a2", "c")


def test_a_drain_reports_an_instance_that_must_stay_and_ignores_other_hosts(cloud):
    cloud.ledger.set_enabled(["b"], False)
    result = plan(cloud, drain={"a"}, drain_only=True, must_stay={"a2": "it is locked"})
    assert [move.instance for move in result.moves] == ["a1", "a3"]
    assert [(stuck.instance, stuck.obstacle) for stuck in result.stuck] == [("a2", "it is locked")]


def test_packing_leaves_the_host_of_an_instance_that_must_stay(cloud):
    assert plan(cloud, must_stay={"a1": "it is locked", "b1": "it is locked"}).emptied == ["c"]


def test_packing_tries_no_move_that_the_filters_rule_out(deploy, monkeypatch):
    cloud = deploy()
    cloud.client.report({"hosts": [host(f"h{number}") for number in range(12)]})
    shy = {"labels": {"app": "db"}, "anti_affinity": [{"selector": "app=db"}]}
    cloud.client.schedule(request(*"abcdef", group={"name": "g", "policy": "anti-affinity"}))
    cloud.client.adopt([request(f"db-{name}", host=name, **shy) for name in cloud.placed().values()])
    monkeypatch.setattr(Mover, "start_moves", lambda *arguments: pytest.fail(f"tried {arguments}"))
    assert plan(cloud).moves == []
