"""A spread with `honor_taints` leaves out the domains whose hosts all have a taint that is not tolerated."""

import pytest

from harness.deployments import host, hosts_of, request
from harness.queues import statuses, submit
from harness.stale_worker import StaleWorker
from shardsched.adapters.nova.request_spec.constraints import add_spread
from shardsched.api.validation.requests import parse_request
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.request import Spread

PLAIN, HONORING = {"over": "host"}, {"over": "host", "honor_taints": True}
TAINTED = {"taints": ["dedicated=ml:NoSchedule"]}


def member(name, *rules, **fields):
    return request(name, group={"name": "g"}, spread=list(rules), **fields)


@pytest.fixture
def cloud(deploy):
    cloud = deploy()
    cloud.client.report({"hosts": [host("a", 4), host("b", 4), host("t", 4, **TAINTED)]})
    return cloud


def test_a_refusal_suggests_the_field_and_then_all_six_are_placed(cloud):
    *placed, refusal = cloud.client.schedule_many([member(f"vm-{number}", PLAIN) for number in range(3)])
    assert (sorted(map(hosts_of, placed)), '"honor_taints": true' in refusal.message) == ([["a"], ["b"]], True)
    cloud.client.release(["vm-0", "vm-1"])
    cloud.client.schedule_many([member(f"new-{number}", HONORING) for number in range(6)])
    assert (sorted(cloud.placed().values()), cloud.findings()) == (list("aaabbb"), ())


def test_a_tolerated_taint_leaves_the_domain_in_and_is_not_blamed(cloud):
    cloud.client.schedule(request("hog", vcpu=4, host="t", tolerations=["dedicated"]))
    for rule in (PLAIN, HONORING):
        requests = [member(f"vm-{len(rule)}-{number}", rule, tolerations=["dedicated"]) for number in range(3)]
        refusal = cloud.client.schedule_many(requests)[-1]
        assert (refusal.funnel[-1].step, "honor_taints" in refusal.message) == ("spread", False)


def test_the_commit_keeps_apart_two_rules_over_one_label(cloud):
    cloud.client.schedule_many([member(f"vm-{number}", HONORING) for number in range(2)])
    worker, hosts = StaleWorker(cloud), HostTable()
    hosts.apply(cloud.ledger.shard_view("default").refresh())
    rules = [(PLAIN, HONORING), (HONORING, PLAIN), (HONORING, PLAIN | {"max_skew": 9}), (HONORING,)]
    plans = [worker.plan(member(f"late-{number}", *each), "a") for number, each in enumerate(rules)]
    assert worker.claim(*(CONSTRAINTS.add_to_plan(hosts, plan) for plan in plans)) == [False, False, True, False]


def test_a_queued_request_is_placed_when_the_emptiest_host_gets_a_taint(cloud):
    cloud.client.report({"hosts": [host("t", 4)]})
    cloud.client.schedule(request("hog", vcpu=4, host="t"))
    tickets = submit(cloud, *(member(f"vm-{number}", HONORING) for number in range(3)))
    assert [ticket.status for ticket in tickets] == ["placed", "placed", "waiting"]
    cloud.client.report({"hosts": [host("t", 4, **TAINTED)]})
    assert statuses(cloud, "vm-2") == ["placed"]


def test_a_request_without_the_field_keeps_its_fingerprint():
    for rule in (PLAIN, PLAIN | {"honor_taints": False}):
        assert parse_request(member("vm", rule)).fingerprint == "0b0652e14a4a7d7e9b9a1057bec88393"


def test_nova_hints_take_the_field_as_a_word():
    parsed = add_spread(parse_request(request("vm")), ("rack honor_taints max_skew 2 soft; app=db over honor_taints",))
    assert parsed.spread == (Spread("rack", 2, soft=True, honor_taints=True), Spread("honor_taints", selector="app=db"))
