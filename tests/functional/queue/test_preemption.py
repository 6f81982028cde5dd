"""Tests the choice of victims and the reservation of their capacity, without a broker."""

import pytest

from harness.deployments import host, hosts_of, request
from harness.queues import GPU, PREEMPTING, member, pass_time, statuses, submit, ticket_of, victims_of
from shardsched.api import ErrorCode, Refused


def running(name, at, vcpu, priority=0, **fields):
    return request(name, vcpu=vcpu, host=at, priority=priority, **fields)


def test_preemption_is_off_unless_the_shard_turns_it_on(make):
    cloud = make("[shard:gpu]\nplugins = Preemption\n")
    cloud.client.schedule_many([running(f"on-{at}", at, 8) for at in "abg"])
    off, on = submit(cloud, request("off", priority=9), request("on", priority=9, **GPU))
    assert (victims_of(off), victims_of(on)) == ([], ["on-g"])


def test_capacity_is_reserved_for_the_preemptor_while_its_victims_are_released(make, database_url):
    cloud = make(PREEMPTING, database_url)
    cloud.client.schedule_many([running("x", "g", 4), running("y", "g", 4)])
    [urgent] = submit(cloud, request("urgent", vcpu=8, priority=9, **GPU))
    assert (urgent.status, urgent.held, victims_of(urgent)) == ("waiting", ("g",), ["x", "y"])
    assert sorted(cloud.placed()) == ["x", "y"]
    assert cloud.client.why("x")[-1].ticket.id == urgent.id

    cloud.client.release(["x"])
    assert isinstance(cloud.client.schedule(request("thief", **GPU)), Refused)
    assert submit(cloud, request("x-again", **GPU))[0].status == "waiting"
    assert [victim.released for victim in ticket_of(cloud, "urgent").victims] == [True, False]
    cloud.client.release(["y"])
    assert (statuses(cloud, "urgent"), cloud.placed(), cloud.findings()) == (["placed"], {"urgent": "g"}, ())


@pytest.mark.parametrize(
    ("on_a", "on_b", "wanted", "victims"),
    [
        pytest.param([(8, 3)], [(4, 1), (4, 2)], 8, ["b0", "b1"], id="the least important"),
        pytest.param([(8, 1)], [(4, 1), (4, 1)], 8, ["a0"], id="the fewest"),
        pytest.param([(2, 1), (2, 1), (4, 1)], [(8, 5)], 4, ["a2"], id="one large before two small"),
        pytest.param([(1, 0), (4, 1), (3, 2)], [(8, 5)], 4, ["a1"], id="none that is not needed"),
        pytest.param([(8, 5)], [(8, 6)], 1, [], id="no equal or better"),
        pytest.param([(4, 1), (4, 5)], [(8, 5)], 8, [], id="none in vain"),
    ],
)
def test_the_cheapest_set_of_victims_is_chosen(make, on_a, on_b, wanted, victims):
    cloud = make(PREEMPTING)
    sites = {"a": on_a, "b": on_b}
    cloud.client.schedule_many([running(f"{at}{n}", at, *each) for at in sites for n, each in enumerate(sites[at])])
    assert victims_of(submit(cloud, request("urgent", vcpu=wanted, priority=5))[0]) == victims


def test_free_capacity_in_a_fallback_shard_is_used_before_preempting(make):
    cloud = make(PREEMPTING)
    cloud.client.schedule(running("low", "g", 8))
    [urgent] = submit(cloud, request("urgent", priority=9, flavor={"name": "spill"}))
    assert (urgent.shard, urgent.victims) == ("default", ())


@pytest.mark.parametrize("rule", [{"max_unavailable": 1}, {"min_available": 2}])
def test_a_disruption_budget_applies_across_shards_and_after_its_victim_is_released(make, rule):
    cloud = make(PREEMPTING)
    budget = {"disruption_budget": {"name": "db"} | rule}
    cloud.client.schedule_many([running(f"db-{at}", at, 8, **budget) for at in "abg"])
    first, second = submit(cloud, request("first", vcpu=8, priority=9, **GPU), request("second", vcpu=8, priority=9))
    [victim] = victims_of(first) + victims_of(second)
    cloud.client.release([victim])
    assert sorted(statuses(cloud, "first", "second")) == ["placed", "waiting"]
    assert [each.victims for each in cloud.client.pending()] == [()]


def test_a_gang_is_preempted_whole_or_not_at_all(make, database_url):
    cloud = make(PREEMPTING, database_url)
    submit(cloud, member("x", "job", 2, vcpu=8, host="a", priority=3), member("y", "job", 2, vcpu=8, **GPU))
    assert victims_of(submit(cloud, request("middling", priority=2, **GPU))[0]) == []
    assert victims_of(submit(cloud, request("urgent", priority=9, **GPU))[0]) == ["x", "y"]


def test_a_gang_preempts_only_if_all_of_it_would_fit(make):
    cloud = make(PREEMPTING)
    cloud.client.schedule_many([running("on-a", "a", 8), running("on-b", "b", 8, 1), running("on-g", "g", 8, 9)])
    gang = submit(cloud, member("x", "job", 2, vcpu=8, priority=5), member("y", "job", 2, vcpu=8, priority=5, **GPU))
    assert [(each.victims, each.held) for each in gang] == [((), ())] * 2
    cloud.client.release(["on-g"])
    assert [(victims_of(each), each.held) for each in cloud.client.pending()] == [(["on-a"], ("a",)), ([], ("g",))]
    cloud.client.release(["on-a"])
    assert statuses(cloud, "x", "y") == ["placed"] * 2


def test_a_nomination_expires_and_a_victim_that_was_not_released_is_skipped(make, database_url):
    cloud = make(PREEMPTING, database_url)
    cloud.client.schedule_many([running("stubborn", "a", 6), running("willing", "b", 8, 1)])
    assert submit(cloud, request("urgent", vcpu=8, priority=9))[0].held == ("a",)
    pass_time(cloud, 121)
    assert ticket_of(cloud, "urgent").held == ("b",)
    assert hosts_of(cloud.client.schedule(request("small", vcpu=2))) == ["a"]
    assert [(each.level, each.subject) for each in cloud.findings()] == [("notice", "stubborn")]


def test_two_preemptors_do_not_rely_on_the_same_capacity(make):
    cloud = make(PREEMPTING)
    cloud.client.schedule(running("low", "g", 8))
    submitted = submit(cloud, *(request(name, vcpu=4, priority=9, **GPU) for name in "xyz"))
    assert [each.held for each in submitted] == [("g",), ("g",), ()]
    cloud.client.release(["low"])
    assert statuses(cloud, *"xyz") == ["placed", "placed", "waiting"]


def test_a_victim_may_be_chosen_because_of_a_constraint_rather_than_its_size(make):
    cloud = make(PREEMPTING)
    apart = {"group": {"name": "web", "policy": "anti-affinity"}}
    cloud.client.schedule_many([running("rival", "g", 1, **apart), running("bystander", "g", 1, -1)])
    assert victims_of(submit(cloud, request("urgent", priority=9, **apart, **GPU))[0]) == ["rival"]
    cloud.client.release(["rival"])
    assert isinstance(cloud.client.schedule(request("rival-again", **apart, **GPU)), Refused)
    assert statuses(cloud, "urgent") == ["placed"]


def test_nothing_is_preempted_for_a_request_over_its_quota(make):
    cloud = make(f"{PREEMPTING}[quota:shop]\nlimits = VCPU:12\n")
    cloud.client.schedule_many([running("on-a", "a", 8), running("on-b", "b", 8, 1)])
    first, second = submit(cloud, *(request(name, vcpu=8, priority=9, project="shop") for name in "xy"))
    assert (victims_of(first), victims_of(second), second.error) == (["on-a"], [], ErrorCode.OVER_QUOTA)


def test_a_daemon_is_never_a_victim(make):
    daemons = [{"name": "agent", "resources": {"VCPU": 1}}]
    cloud = make(PREEMPTING, fleet={"hosts": [host("a")], "daemon_sets": daemons})
    cloud.client.schedule(request("low", vcpu=7))
    assert len(cloud.placed()) == 2
    assert victims_of(submit(cloud, request("whole", vcpu=8, priority=9))[0]) == []
    assert victims_of(submit(cloud, request("one", priority=9))[0]) == ["low"]


def test_a_flexible_gang_member_leaves_the_only_feasible_host_to_another_member(make):
    fleet = {"hosts": [host("a", labels={"disk": "ssd"}), host("b")]}
    cloud = make(PREEMPTING, fleet=fleet)
    cloud.client.adopt([request("on-a", vcpu=8, host="a"), request("on-b", vcpu=8, host="b", priority=1)])
    urgent = {"vcpu": 8, "priority": 5}
    tickets = submit(cloud, member("any", "job", 2, **urgent), member("ssd", "job", 2, host_selector="disk", **urgent))
    assert victims_of(tickets[0]) == ["on-a", "on-b"]


def test_a_preemption_is_withdrawn_when_its_host_becomes_infeasible(make):
    cloud = make(PREEMPTING)
    cloud.client.adopt([request("on-a", vcpu=8, host="a"), request("on-b", vcpu=8, host="b", priority=1)])
    assert submit(cloud, request("urgent", vcpu=8, priority=5))[0].held == ("a",)
    cloud.client.report({"hosts": [host("a", enabled=False)]})
    ticket = ticket_of(cloud, "urgent")
    assert (ticket.held, victims_of(ticket)) == (("b",), ["on-b"])


def test_a_callers_profile_cannot_turn_preemption_on(make):
    cloud = make("[profile:rude]\nplugins = Preemption\n")
    submit(cloud, request("low", vcpu=8, **GPU))
    assert submit(cloud, request("high", priority=5, profile="rude", **GPU))[0].victims == ()
