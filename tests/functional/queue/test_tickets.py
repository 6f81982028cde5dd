"""Submitting, order, outcomes and starvation, with no broker."""

import pytest

from harness.deployments import host, hosts_of, request
from harness.queues import GPU, pass_time, statuses, submit, ticket_of
from shardsched.api import ErrorCode, Refused
from shardsched.model.errors import InvalidInput


def test_a_request_waits_with_its_reason_and_is_placed_when_capacity_is_freed(make, database_url):
    cloud = make(database_url=database_url)
    first, second = submit(cloud, request("first", vcpu=8, **GPU), request("second", vcpu=4, id="req-2", **GPU))
    assert (hosts_of(first), second.status, second.attempts) == (["g"], "waiting", 1)
    assert (second.error, second.funnel[-1].step) == (ErrorCode.NO_VALID_HOST, "VCPU")
    assert [ticket.id for ticket in cloud.client.pending()] == ["req-2"]
    cloud.client.release(["first"])
    placed = ticket_of(cloud, "req-2")
    assert (hosts_of(placed), placed.attempts, placed.wait_seconds > 0) == (["g"], 2, True)
    assert (list(cloud.client.pending()), cloud.placed()) == ([], {"second": "g"})
    [account] = cloud.client.why("second")
    assert (account.operation, account.ticket.wait_seconds) == ("submit", placed.wait_seconds)


def test_higher_priority_goes_first_and_then_older(make):
    cloud = make()
    cloud.client.schedule(request("blocker", vcpu=8, **GPU))
    priorities = {"low": -1, "old": 0, "new": 0, "high": 5}
    submit(cloud, *(request(name, vcpu=8, priority=priority, **GPU) for name, priority in priorities.items()))
    order = ["blocker"]
    for _ in priorities:
        cloud.client.release(order[-1:])
        list(cloud.client.pending())
        order += cloud.placed()
    assert order == ["blocker", "high", "old", "new", "low"]


def test_priority_also_applies_in_a_fallback_shard(make):
    cloud = make()
    cloud.client.schedule_many([request("full-g", vcpu=8, **GPU), request("full-a", vcpu=8)])
    low, high = submit(cloud, request("low", vcpu=8), request("high", vcpu=8, priority=1, flavor={"name": "spill"}))
    assert (low.status, high.status, high.shard) == ("waiting", "placed", "default")


@pytest.mark.parametrize(("order", "shares"), [("Priority", [10, 0]), ("FairShare", [2, 8])])
def test_fair_share_prefers_the_project_that_uses_least(make, order, shares):
    cloud = make(f"[queue]\norder = {order}\n")
    cloud.client.schedule(request("held", vcpu=6, project="greedy"))
    projects = ("greedy", "modest")
    submit(cloud, *(request(f"{project}-{n}", project=project) for project in projects for n in range(12)))
    assert [sum(name.startswith(project) for name in cloud.placed()) for project in projects] == shares


def test_submit_handles_repeats_conflicts_and_cancellation(make, database_url):
    cloud = make(database_url=database_url)
    big = request("big", vcpu=9, id="req-big")
    submit(cloud, big, request("small"))
    again, renamed, clash, same_id, placed, taken = cloud.client.submit(
        [
            big,
            big | {"id": "other"},
            request("big"),
            request("else", id="req-big"),
            request("small"),
            request("small", vcpu=2),
        ]
    )
    assert (again.id, renamed.id, placed.status) == ("req-big", "req-big", "placed")
    assert [each.error for each in (clash, same_id, taken)] == [ErrorCode.CONFLICT] * 3
    cancelled = cloud.client.cancel(["req-big", "small", "nobody", "big"])
    assert [each.status for each in cancelled] == ["cancelled", "placed", "unknown", "cancelled"]
    cloud.client.report({"hosts": [host("huge", vcpu=64)]})
    assert (statuses(cloud, "big"), list(cloud.placed())) == (["cancelled"], ["small"])
    assert hosts_of(submit(cloud, big)[0]) == ["huge"]


def test_a_queued_instance_that_is_placed_another_way_ends_its_ticket(make):
    cloud = make()
    submit(cloud, request("vm", vcpu=9))
    cloud.client.adopt([request("vm", host="a")])
    assert (ticket_of(cloud, "vm").error, list(cloud.client.pending())) == (ErrorCode.CONFLICT, [])


def test_a_bad_request_fails_alone_and_a_full_queue_is_reported(make):
    cloud = make("[queue]\nmax_waiting = 2\n")
    bad, *rest = cloud.client.submit([request("bad", prioritty=1), *(request(f"vm-{n}", vcpu=9) for n in range(3))])
    assert (bad.error, "priority" in bad.message) == (ErrorCode.INVALID_REQUEST, True)
    assert [each.error for each in rest] == [None, None, ErrorCode.OVERLOADED]
    with pytest.raises(InvalidInput, match="expected a list"):
        cloud.client.cancel("vm-0")


def test_a_request_over_its_quota_waits_until_the_project_uses_less(make):
    cloud = make("[quota:shop]\nlimits = VCPU:4\n")
    first, second = submit(cloud, request("one", vcpu=3, project="shop"), request("two", vcpu=3, project="shop", **GPU))
    assert (first.status, second.status, second.error) == ("placed", "waiting", ErrorCode.OVER_QUOTA)
    cloud.client.resize("one", {"VCPU": 1})
    assert statuses(cloud, "two") == ["placed"]


def test_a_queued_request_can_be_leased_and_its_outcome_expires(make):
    cloud = make("[queue]\nkeep_outcomes = 100\n")
    submit(cloud, request("vm", lease=600))
    assert [each.state for each in cloud.client.allocations()] == ["leased"]
    pass_time(cloud, 101)
    assert (statuses(cloud, "vm"), list(cloud.placed())) == (["unknown"], ["vm"])


@pytest.mark.parametrize(("reserve_after", "status"), [(60, "placed"), (0, "waiting")])
def test_a_large_request_does_not_starve_behind_a_stream_of_small_ones(make, reserve_after, status):
    cloud = make(f"[queue]\nreserve_after = {reserve_after}\n")
    submit(cloud, *(request(f"small-{n}", vcpu=2, **GPU) for n in range(4)), request("large", vcpu=8, **GPU))
    pass_time(cloud, 61)
    for n in range(4):
        cloud.client.release([f"small-{n}"])
        submit(cloud, request(f"small-{n + 4}", vcpu=2, **GPU))
    assert statuses(cloud, "large") == [status]


def test_reserved_capacity_is_unavailable_to_schedule_and_freed_by_cancel(make, database_url):
    cloud = make(database_url=database_url)
    submit(cloud, request("tenant", vcpu=2, **GPU), request("large", vcpu=8, **GPU), request("never", vcpu=9))
    pass_time(cloud, 61)
    assert [each.held for each in cloud.client.pending()] == [("g",), ()]
    refusal = cloud.client.schedule(request("small", **GPU))
    assert (type(refusal), "reserved for queued" in refusal.message, cloud.findings()) == (Refused, True, ())
    cloud.client.cancel(["large"])
    assert hosts_of(cloud.client.schedule(request("small", **GPU))) == ["g"]


def test_reserved_capacity_yields_to_higher_priority_for_a_limited_time(make):
    cloud = make()
    submit(cloud, request("tenant", vcpu=2, **GPU), request("large", vcpu=8, **GPU))
    pass_time(cloud, 61)
    assert submit(cloud, request("urgent", priority=1, **GPU))[0].status == "placed"
    pass_time(cloud, 600)
    pass_time(cloud, 61)
    assert submit(cloud, request("late", priority=1, **GPU))[0].status == "waiting"
    cloud.client.release(["tenant", "urgent"])
    assert statuses(cloud, "large", "late") == ["placed", "waiting"]


@pytest.mark.parametrize(
    "fields",
    [{"group": {"name": "g", "policy": "soft-anti-affinity"}} | GPU, {"project": "shop"}],
    ids=["group", "quota"],
)
def test_a_request_does_not_starve_behind_its_own_group_or_under_its_quota(make, fields):
    cloud = make("[quota:shop]\nlimits = VCPU:8\n")
    submit(cloud, *(request(f"small-{n}", vcpu=4, **fields) for n in range(2)), request("large", vcpu=8, **fields))
    pass_time(cloud, 61)
    for n in range(2):
        cloud.client.release([f"small-{n}"])
        submit(cloud, request(f"small-{n + 2}", vcpu=4, **fields))
    assert statuses(cloud, "large", "small-2") == ["placed", "waiting"]
