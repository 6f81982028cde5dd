"""Tests preemption under rules over topology domains, quotas and daemon sets, through the queue."""

import pytest

from harness.deployments import host, hosts_of, request, shard
from harness.queues import GPU, PREEMPTING, member, statuses, submit, ticket_of, victims_of
from shardsched.api import ErrorCode, Placed, Refused

WEB = {"labels": {"app": "web"}}
OVER_ZONE = [{"selector": "app=web", "over": "zone"}]
SHOP = {"project": "shop"}


def fleet(topology_key, **domains):
    """Return hosts of 4 VCPU. Each keyword is a domain, and its value has a letter for each of its hosts."""
    return {
        "hosts": [host(name, 4, labels={topology_key: domain}) for domain, names in domains.items() for name in names]
    }


def on(at, name=None, vcpu=4, **fields):
    return request(name or f"on-{at}", vcpu=vcpu, host=at, **fields)


def with_quota(vcpu):
    return f"{PREEMPTING}[quota:shop]\nlimits = VCPU:{vcpu}\n"


def group(policy, topology_key):
    return {"group": {"name": "g", "policy": policy, "over": topology_key}}


@pytest.mark.parametrize("rule", [group("affinity", "rack"), WEB | {"affinity": [{"selector": "app", "over": "rack"}]}])
def test_victims_are_found_in_the_only_rack_that_is_large_enough(make, rule):
    cloud = make(PREEMPTING, fleet=fleet("rack", a="f", b="xy"))
    cloud.client.adopt([on("x"), on("y")])
    assert victims_of(submit(cloud, request("one", "two", vcpu=4, priority=9, **rule))[0]) == ["on-x", "on-y"]
    cloud.client.release(["on-x", "on-y"])
    assert sorted(hosts_of(ticket_of(cloud, "one"))) == ["x", "y"]


def test_the_one_suitable_rack_is_found_among_hundreds(make):
    hosts = [host(f"h{n}", 4, labels={"rack": f"r{min(n, 398)}"}) for n in range(400)]
    cloud = make(PREEMPTING, fleet={"hosts": hosts})
    cloud.client.adopt([on(f"h{n}", priority=n // 398) for n in range(400)])
    [urgent] = submit(cloud, request("one", "two", vcpu=4, priority=9, **group("affinity", "rack")))
    assert victims_of(urgent) == ["on-h398", "on-h399"]


@pytest.mark.parametrize("way", ["submit", "schedule"])
@pytest.mark.parametrize(
    ("urgent", "later"),
    [
        pytest.param(WEB | {"spread": OVER_ZONE}, WEB, id="its spread"),
        pytest.param({"anti_affinity": OVER_ZONE}, WEB, id="its anti-affinity"),
        pytest.param(WEB, {"anti_affinity": OVER_ZONE}, id="the other's anti-affinity"),
        pytest.param(group("anti-affinity", "zone"), group("anti-affinity", "zone"), id="group anti-affinity"),
    ],
)
def test_a_later_request_cannot_take_the_preemptors_zone(make, way, urgent, later):
    cloud = make(PREEMPTING, fleet=fleet("zone", a="xs", b="y"))
    cloud.client.adopt([on("x"), on("s", vcpu=3, priority=9), on("y", priority=9)])
    assert victims_of(submit(cloud, request("urgent", vcpu=4, priority=9, **urgent))[0]) == ["on-x"]
    sent = request("later", **later)
    refusal = cloud.client.schedule(sent) if way == "schedule" else submit(cloud, sent)[0]
    assert "reserves each host's zone for a request that awaits its victims" in refusal.message
    assert hosts_of(cloud.client.schedule(request("other-project", project="other", **later))) == ["s"]
    cloud.client.release(["on-x"])
    assert statuses(cloud, "urgent") == ["placed"]


@pytest.mark.parametrize("rule", [group("affinity", "zone"), WEB | {"affinity": OVER_ZONE}])
def test_a_later_request_cannot_start_the_preemptors_affinity_in_another_zone(make, rule):
    cloud = make(PREEMPTING, fleet=fleet("zone", a="xs", b="y"))
    cloud.client.adopt([on("x"), on("s", vcpu=3, priority=9), on("y", vcpu=1, priority=9)])
    submit(cloud, request("urgent", vcpu=4, priority=9, **rule))
    assert hosts_of(cloud.client.schedule(request("later", **rule))) == ["s"]
    cloud.client.release(["on-x"])
    assert statuses(cloud, "urgent") == ["placed"]


def test_a_preemptors_zone_is_reserved_in_other_shards_and_within_one_call(make, database_url):
    cloud = make(PREEMPTING, database_url, fleet("zone", a="xsg") | {"aggregates": [shard("gpu", "g")]})
    cloud.client.adopt([on("x"), on("s", vcpu=3, priority=9)])
    tickets = submit(cloud, request("urgent", vcpu=4, priority=9, anti_affinity=OVER_ZONE), request("near", **WEB))
    assert [each.status for each in tickets] == ["waiting"] * 2
    assert isinstance(cloud.client.schedule(request("far", **WEB, **GPU)), Refused)
    cloud.client.cancel(["urgent"])
    assert statuses(cloud, "near") == ["placed"]


def test_a_preemptor_that_is_blocked_after_its_victims_left_preempts_again_at_once(make):
    cloud = make(PREEMPTING, fleet=fleet("zone", a="xs"))
    cloud.client.adopt([on("x"), on("s", vcpu=3, priority=9)])
    submit(cloud, request("urgent", vcpu=4, priority=9, anti_affinity=OVER_ZONE))
    cloud.client.adopt([on("s", "intruder", 1, **WEB)])
    cloud.client.release(["on-x"])
    assert victims_of(ticket_of(cloud, "urgent")) == ["intruder", "on-x"]


def test_a_preemptor_that_can_no_longer_fit_frees_its_reservation(make):
    cloud = make(PREEMPTING, fleet=fleet("zone", a="xs"))
    cloud.client.adopt([on("x"), on("s", vcpu=3, priority=9)])
    submit(cloud, request("urgent", vcpu=4, priority=9, anti_affinity=OVER_ZONE))
    cloud.client.adopt([on("s", "intruder", 1, priority=9, **WEB)])
    cloud.client.release(["on-x"])
    assert (ticket_of(cloud, "urgent").held, hosts_of(cloud.client.schedule(request("other", vcpu=4)))) == ((), ["x"])


@pytest.mark.parametrize(
    ("urgent", "blocker"),
    [
        pytest.param({"anti_affinity": OVER_ZONE}, WEB, id="its anti-affinity"),
        pytest.param(WEB, {"anti_affinity": OVER_ZONE}, id="the other's anti-affinity"),
        pytest.param(group("anti-affinity", "zone"), group("anti-affinity", "zone"), id="group anti-affinity"),
        pytest.param(WEB | {"spread": [OVER_ZONE[0] | {"min_domains": 2}]}, WEB, id="spread"),
    ],
)
def test_the_victim_may_be_on_another_host_of_the_zone(make, urgent, blocker):
    zone = {"labels": {"zone": "a"}}
    cloud = make(PREEMPTING, fleet={"hosts": [host("large", 4, **zone), host("small", 2, **zone)]})
    cloud.client.adopt([on("small", "blocker", 1, **blocker), on("small", "bystander", 1)])
    [ticket] = submit(cloud, request("urgent", vcpu=4, priority=9, **urgent))
    assert (victims_of(ticket), ticket.held) == (["blocker"], ("large",))
    cloud.client.release(["blocker"])
    assert statuses(cloud, "urgent") == ["placed"]


def test_a_gang_that_is_preempted_stops_blocking_in_every_shard(make):
    cloud = make(PREEMPTING, fleet=fleet("zone", a="xg") | {"aggregates": [shard("gpu", "g")]})
    submit(cloud, member("here", "job", 2, vcpu=4), member("there", "job", 2, **WEB, **GPU))
    [urgent] = submit(cloud, request("urgent", priority=9, anti_affinity=OVER_ZONE))
    assert victims_of(urgent) == ["here", "there"]


def test_one_victim_frees_both_the_host_and_the_quota(make, database_url):
    cloud = make(with_quota(4), database_url, fleet("zone", a="x"))
    cloud.client.schedule_many([request(f"low-{n}", **SHOP) for n in range(4)])
    [victim] = victims_of(submit(cloud, request("urgent", priority=9, **SHOP))[0])
    cloud.client.release([])
    assert (ticket_of(cloud, "urgent").held, victims_of(ticket_of(cloud, "urgent"))) == (("x",), [victim])
    cloud.client.release([victim])
    assert statuses(cloud, "urgent") == ["placed"]


def test_the_quota_that_a_victim_frees_is_kept_for_the_preemptor(make):
    cloud = make(with_quota(4), fleet=fleet("zone", a="xyz"))
    cloud.client.adopt([on("x", **SHOP), on("y", "foreign", priority=-1)])
    assert victims_of(submit(cloud, request("urgent", vcpu=2, priority=9, **SHOP))[0]) == ["on-x"]
    cloud.client.release(["on-x"])
    assert "reserved for its preemptors" in cloud.client.schedule(request("thief", vcpu=3, **SHOP)).message
    assert isinstance(cloud.client.schedule(request("modest", vcpu=2, **SHOP)), Placed)
    assert statuses(cloud, "urgent") == ["placed"]


def test_preemptors_of_one_project_each_free_their_own_quota(make):
    cloud = make(with_quota(3), fleet=fleet("zone", a="xy"))
    cloud.client.schedule_many([request(f"low-{n}", priority=n, **SHOP) for n in range(3)])
    tickets = submit(cloud, *(request(name, priority=2, **SHOP) for name in "abc"))
    assert list(map(victims_of, tickets)) == [["low-0"], ["low-0", "low-1"], []]
    assert tickets[2].error is ErrorCode.OVER_QUOTA
    cloud.client.release(["low-0", "low-1"])
    assert statuses(cloud, *"abc") == ["placed", "placed", "waiting"]


@pytest.mark.parametrize("at", ["a", "g"])
@pytest.mark.parametrize(
    "sent",
    [
        pytest.param([request("x", vcpu=2, flavor={"name": "spill"})], id="a route with a fallback"),
        pytest.param([member("x", "job", 2), member("y", "job", 2, **GPU)], id="a gang"),
    ],
)
def test_quota_is_freed_in_any_shard_that_is_asked(make, at, sent):
    cloud = make(with_quota(2))
    cloud.client.adopt([on(at, "low", 2, **SHOP)])
    assert victims_of(submit(cloud, *(each | SHOP | {"priority": 9} for each in sent))[0]) == ["low"]
    cloud.client.release(["low"])
    assert statuses(cloud, "x") == ["placed"]


def test_without_preemption_a_request_over_quota_only_waits(make):
    cloud = make("[quota:shop]\nlimits = VCPU:1\n")
    cloud.client.schedule(request("low", **SHOP))
    [urgent] = submit(cloud, request("urgent", priority=9, flavor={"name": "spill"}, **SHOP))
    assert (urgent.error, urgent.victims, urgent.message.count("of its quota")) == (ErrorCode.OVER_QUOTA, (), 1)


@pytest.mark.parametrize(("vcpu", "status"), [(4, "waiting"), (3, "placed")])
def test_a_daemon_takes_freed_capacity_before_a_queued_request(make, vcpu, status):
    cloud = make(fleet=fleet("zone", a="x"))
    cloud.client.schedule(on("x"))
    cloud.client.report({"daemon_sets": [{"name": "agent", "resources": {"VCPU": 1}}]})
    submit(cloud, request("queued", vcpu=vcpu))
    cloud.client.release(["on-x"])
    assert statuses(cloud, "queued") == [status]
    assert [name for name in cloud.placed() if "agent" in name] != []


def test_a_refusal_says_whether_the_search_for_victims_was_complete(make):
    cloud = make(PREEMPTING, fleet={"hosts": [host(f"h{n}", 4, labels={"zone": f"z{n % 2}"}) for n in range(40)]})
    cloud.client.adopt([on(f"h{n}", priority=9 * (n < 2)) for n in range(40)])
    apart = request("a", "b", "c", vcpu=4, priority=9, **group("anti-affinity", "zone"))
    too_many = request(*(f"vm-{n}" for n in range(39)), vcpu=4, priority=9)
    cut_off, complete = submit(cloud, apart, too_many)
    assert cut_off.message.endswith("was cut off at its limit, so preemption might still make room")
    assert complete.message.endswith(
        "This shard has no preemptible instances of a lower priority whose removal would make room"
    )
