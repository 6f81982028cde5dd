"""Tests holds under each order of a claim, a mirror pass, a move and a crash."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from shardsched.adapters.nova.mirror.readers.change_tracker import ReadScope
from shardsched.adapters.nova.request_spec import node_rules
from shardsched.api import Refused
from shardsched.model.providers import SHARING_TRAIT, ProviderQuery, RequestGroup
from stack.clients import ApiError
from stack.fleet import Aggregate, Host, uuid_of
from stack.mirrored import new_uuid, on_every_database, small
from stack.provider_trees import ExtraProvider, add_providers

ONE, TWO = {"VCPU": 1}, {"VCPU": 2}


@pytest.fixture
def mirror(mirror_of):
    hosts = [Host(name, resources=small()) for name in "ab"]
    return mirror_of(hosts, [Aggregate("zone", ["a"], {"availability_zone": "az1"})])


@pytest.fixture
def vm():
    return new_uuid()


def running_on_a(mirror, vm, policy="anti-affinity"):
    group = mirror.group(policy, vm)
    mirror.allocate(vm, {"a": ONE})
    mirror.run(vm, "a")
    mirror.run_pass()
    return group


@on_every_database
def test_a_boot_counts_once_at_every_step(mirror, vm):
    group = mirror.group("anti-affinity", vm)
    request = mirror.request(vm, host="a", group=group)
    steps = [
        (lambda: mirror.hold(request), ["held"]),
        (lambda: mirror.allocate(vm, {"a": ONE}), ["held", "placed"]),
        (lambda: mirror.ledger.holds.confirm([request]), ["held", "placed"]),
        (lambda: mirror.run(vm, None), ["held", "placed"]),
        (lambda: mirror.run(vm, "a"), ["placed"]),
    ]
    for step, states in steps:
        for act in (step, mirror.run_pass):
            act()
            assert (mirror.used(), mirror.hosts()["a"].instances, mirror.members(group)) == ({"a": 1}, 1, {"a": 1})
            assert [(row.instance, row.resources) for row in mirror.ledger.allocations().items] == [(vm, ONE)]
            assert mirror.faults() == []
        assert [state for _, state in mirror.states(vm)] == states
    mirror.delete(vm)
    mirror.run_pass()
    assert (mirror.used(), mirror.members(group), mirror.states(vm)) == ({}, {}, [])


def test_a_hold_that_a_quick_pass_kept_ends_in_the_next_full_pass(mirror, vm):
    mirror.run(vm, "a")
    mirror.run_pass()
    mirror.hold_and_confirm(mirror.request(vm, host="a"))
    for _ in range(2):
        mirror.sync.run_pass(ReadScope(is_quick_pass=True))
    assert mirror.states(vm) == [("a", "held"), ("a", "placed")]
    mirror.run_pass()
    assert mirror.states(vm) == [("a", "placed")]


@on_every_database
def test_a_confirmed_hold_ends_if_its_allocation_was_released_before_any_pass_saw_it(mirror, vm):
    mirror.hold_and_confirm(mirror.request(vm, host="a"))
    mirror.fleet.placement.release(vm)
    mirror.run_pass()
    assert (mirror.states(vm), mirror.used()) == ([], {})


def test_a_hold_counts_for_groups_and_is_dropped_when_placement_refuses(mirror, vm):
    group = mirror.group("anti-affinity")
    first, second = (mirror.request(each, vcpu=2, host="a", group=group) for each in (vm, new_uuid()))
    mirror.hold(first)
    assert isinstance(mirror.schedule(second), Refused)
    mirror.allocate(new_uuid(), {"a": {"VCPU": 3}})
    with pytest.raises(ApiError):
        mirror.allocate(vm, {"a": TWO})
    mirror.ledger.holds.drop([first])
    assert (mirror.used(), mirror.members(group)) == ({}, {})
    assert mirror.ledger.holds.confirm([first]) == [False]


def test_a_pass_that_began_before_the_claim_leaves_the_hold_alone(mirror, vm):
    request = mirror.request(vm, host="a")
    mirror.hold(request)
    mirror.run_pass(after_reading=lambda: mirror.hold_and_confirm(request))
    assert (mirror.used(), mirror.states(vm)) == ({"a": 1}, [("a", "held")])
    mirror.fleet.placement.release(vm)
    mirror.run_pass()
    assert (mirror.used(), mirror.states(vm)) == ({}, [])


def test_a_hold_that_is_dropped_and_taken_again_during_a_pass_survives_it(mirror, vm):
    request = mirror.request(vm, host="a")
    mirror.hold_and_confirm(request)
    mirror.fleet.placement.release(vm)
    mirror.run_pass(after_reading=lambda: (mirror.ledger.holds.drop([request]), mirror.hold_and_confirm(request)))
    assert mirror.used() == {"a": 1}


@on_every_database
def test_placement_decides_the_holds_of_a_router_that_died(mirror):
    claimed, unclaimed = mirror.request(new_uuid(), host="a"), mirror.request(new_uuid(), host="b")
    mirror.hold(claimed)
    mirror.hold(unclaimed)
    mirror.allocate(claimed.instances[0], {"a": ONE})
    mirror.run_pass()
    assert mirror.used() == {"a": 1, "b": 1}
    mirror.expire_holds()
    mirror.ledger.clean_up("default")
    assert mirror.used() == {"a": 1, "b": 1}
    mirror.run_pass()
    assert mirror.used() == {"a": 1}
    assert mirror.ledger.holds.confirm([claimed, unclaimed]) == [True, False]


def test_a_late_confirmation_beats_a_pass_that_saw_no_allocation(mirror, vm):
    request = mirror.request(vm, host="a")
    mirror.hold(request)
    mirror.expire_holds()
    mirror.run_pass(after_reading=lambda: mirror.hold_and_confirm(request))
    assert mirror.used() == {"a": 1}


def test_an_allocation_is_counted_when_the_hold_that_stood_for_it_is_dropped(mirror, vm):
    request = mirror.request(vm, host="a")
    mirror.hold(request)
    mirror.allocate(vm, {"a": ONE})
    mirror.run_pass()
    mirror.ledger.holds.drop([request])
    mirror.run_pass()
    assert mirror.used() == {"a": 1}


def test_a_repeat_has_the_same_id_and_spec_and_anything_else_is_a_move(mirror, vm):
    request = mirror.request(vm, idempotency_key="spec")
    first = mirror.schedule(request)
    host, other = first.placements[0].host, first.placements[0].alternates[0]
    assert first.placements[0].nodes == (uuid_of(host), uuid_of(other))
    retry = request.with_overrides(node_rules=(node_rules.exclude_rejected([uuid_of(host)]),))
    for step in (lambda: mirror.hold_and_confirm(request), lambda: mirror.run(vm, host)):
        step()
        mirror.run_pass()
        assert mirror.schedule(request) == mirror.schedule(retry) == first
    assert mirror.states(vm) == [(host, "placed")]
    [(held,)] = mirror.ledger.holds.find([request])
    assert {node.host: node.zone for node in (held.node, *held.alternates)} == {"a": "az1", "b": None}
    assert (held.node.host, held.node.cell, held.confirmed) == (host, uuid_of("cell1"), True)
    other_spec = request.with_overrides(idempotency_key="other")
    for move in (other_spec, msgspec.structs.replace(request, id="req-other")):
        assert mirror.ledger.holds.find([move]) == [None]
        assert mirror.hold(msgspec.structs.replace(move, exclude=(host,))) == other


def test_a_pending_move_keeps_both_hosts_for_its_group(mirror, vm):
    group, migration = running_on_a(mirror, vm), new_uuid()
    mirror.allocate(vm, {}, **{migration: {"a": ONE}})
    assert mirror.hold_and_confirm(mirror.request(vm, vcpu=2, host="b", group=group)) == "b"
    mirror.run(vm, "a", "resize_prep")
    mirror.run_pass()
    assert (mirror.used(), mirror.members(group)) == ({"a": 1, "b": 2}, {"a": 1, "b": 1})
    assert mirror.states(vm) == [("a", "placed"), ("b", "held"), ("b", "target")]
    assert mirror.cloud.hosts_of([vm]) == {vm: "a"}
    mirror.run(vm, "b", "resize_migrated")
    mirror.run_pass()
    assert mirror.states(vm) == [("b", "held"), ("b", "placed")]
    mirror.run(vm, "b")
    mirror.fleet.placement.release(migration)
    mirror.run_pass()
    assert (mirror.used(), mirror.members(group), mirror.states(vm)) == ({"b": 2}, {"b": 1}, [("b", "placed")])


@pytest.mark.parametrize("outcome", [TWO, ONE], ids=["finished", "failed"])
def test_a_resize_in_place_is_held_until_the_instance_has_its_new_size(mirror, vm, outcome):
    group, migration = running_on_a(mirror, vm), new_uuid()
    mirror.run(vm, "a", "resize_prep")
    mirror.allocate(vm, {}, **{migration: {"a": ONE}})
    mirror.hold_and_confirm(mirror.request(vm, vcpu=2, host="a", group=group, current_hosts=("a",)))
    mirror.run_pass()
    assert (mirror.used(), mirror.members(group)) == ({"a": 3}, {"a": 1})
    assert ("a", "held") in mirror.states(vm)
    mirror.allocate(vm, {"a": outcome}, **{migration: {}})
    mirror.run(vm, "a")
    mirror.run_pass()
    assert (mirror.used(), mirror.states(vm)) == ({"a": outcome["VCPU"]}, [("a", "placed")])


def test_an_evacuated_instance_keeps_its_source_allocation_but_not_its_group_membership_there(mirror, vm):
    group = running_on_a(mirror, vm)
    request = mirror.request(vm, host="b", group=group)
    mirror.hold(request)
    mirror.allocate(vm, {"a": ONE, "b": ONE})
    mirror.ledger.holds.confirm([request])
    mirror.run_pass()
    assert mirror.members(group) == {"a": 1, "b": 1}
    mirror.run(vm, "b")
    mirror.run_pass()
    assert (mirror.used(), mirror.members(group)) == ({"a": 1, "b": 1}, {"b": 1})
    assert sorted(row.host for row in mirror.ledger.allocations(limit=1).items) == ["a", "b"]


def test_a_hold_ends_when_the_conductor_moves_on_to_an_alternate(mirror, vm):
    group = mirror.group("anti-affinity", vm)
    mirror.hold_and_confirm(mirror.request(vm, host="a", group=group))
    mirror.run_pass()
    mirror.allocate(vm, {"b": ONE})
    mirror.run_pass()
    assert (mirror.used(), mirror.members(group)) == ({"b": 1}, {"b": 1})


@on_every_database
def test_a_boot_counts_once_on_its_child_provider_at_every_step(mirror_of, vm):
    mirror = mirror_of([Host("a", resources=small(), children={"card": {"VGPU": 2}})])
    query = ProviderQuery((RequestGroup((("VCPU", 1), ("VGPU", 1))),), root_classes=frozenset(ONE))
    request = mirror.request(vm, provider_queries=(query,))
    steps = [
        lambda: mirror.hold(request),
        lambda: mirror.allocate(vm, {"a": ONE, "a_card": {"VGPU": 1}}),
        lambda: mirror.ledger.holds.confirm([request]),
        lambda: mirror.run(vm, "a"),
    ]
    for step in steps:
        for act in (step, mirror.run_pass):
            act()
            assert (mirror.hosts()["a"].used, mirror.faults()) == ({"VCPU": 1, "MEMORY_MB": 0, "VGPU": 1}, [])
    mirror.delete(vm)
    mirror.run_pass()
    assert not any(mirror.hosts()["a"].used.values())


def test_a_hold_that_is_already_in_placement_counts_once_on_a_sharing_provider(mirror, vm):
    pool = ExtraProvider("pool", None, {"DISK_GB": 100}, (SHARING_TRAIT,), ("storage",))
    add_providers(mirror.fleet, [pool, ExtraProvider("a", aggregates=("storage",))])
    query = ProviderQuery((RequestGroup((("DISK_GB", 50), ("VCPU", 1))),), root_classes=frozenset(ONE))

    def request_for(instance):
        sharing = mirror.run_pass().sharing_providers
        return mirror.request(instance, provider_queries=(query,), sharing_providers=sharing)

    mirror.hold(request_for(vm))
    mirror.allocate(vm, {"a": ONE, "pool": {"DISK_GB": 50}})
    assert mirror.hold(request_for(new_uuid())) == "a"
    assert isinstance(mirror.schedule(request_for(new_uuid())), Refused)


@on_every_database
def test_boots_and_deletions_that_race_with_passes_break_no_group(mirror_of):
    mirror = mirror_of([Host(f"h{number}", resources=small()) for number in range(12)])
    instances = [new_uuid() for _ in range(12)]
    group, finished = mirror.group("anti-affinity", *instances), threading.Event()

    def boot(instance):
        host = mirror.hold_and_confirm(mirror.request(instance, group=group))
        if random.Random(host).random() < 0.5:
            mirror.run(instance, host)
        return host

    def keep_passing():
        while not finished.is_set():
            mirror.run_pass()

    with ThreadPoolExecutor(7) as pool:
        passing = pool.submit(keep_passing)
        try:
            hosts = list(pool.map(boot, instances))
            assert len(set(hosts)) == 12
            list(pool.map(mirror.delete, instances[:6]))
        finally:
            finished.set()
        passing.result()
    mirror.run_pass()
    assert mirror.used() == mirror.members(group) == dict.fromkeys(hosts[6:], 1)
