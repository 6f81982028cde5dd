"""Tests which waiting requests a release wakes, in a queue that keeps its state as a router service does."""

import pytest

from harness.deployments import host, request
from harness.queues import PREEMPTING, lasting_queue

FLEET = {"hosts": [host(name, 4) for name in "abc"]}
NAMES = [f"vm-{number}" for number in range(40)]


def fill(cloud, **fields):
    cloud.client.adopt([request(f"on-{at}", vcpu=4, host=at, **fields) for at in "abc"])


def tickets(cloud, *names):
    """Read the tickets from the ledger, because the client would run a queue of its own."""
    return cloud.ledger.queue.outcomes(names)


@pytest.mark.parametrize("config", ["", PREEMPTING, "[queue]\norder = FairShare\n"])
def test_a_release_retries_only_the_oldest_of_many_identical_requests(make, config):
    cloud = make(config, fleet=FLEET)
    fill(cloud, priority=9)
    cloud.client.submit([*(request(name, priority=1) for name in NAMES), request("lower")])
    with lasting_queue(cloud) as run:
        before = [each.attempts for each in tickets(cloud, *NAMES[20:])]
        cloud.client.release(["on-a", "on-b"])
        run()
        assert set(cloud.placed()) == {"on-c", *NAMES[:8]}
        assert [each.attempts for each in tickets(cloud, *NAMES[20:])] == before


def test_the_next_identical_requests_are_tried_when_the_woken_ones_leave_the_queue(make):
    cloud = make("[quota:shop]\nlimits = VCPU:4\n", fleet=FLEET)
    fill(cloud)
    cloud.client.submit([request(name, vcpu=4, project="shop") for name in NAMES])
    with lasting_queue(cloud) as run:
        cloud.client.release(["on-a"])
        cloud.client.adopt([request("hog", vcpu=4, host="b", project="shop")])
        run()
        cloud.client.cancel(NAMES[:10])
        run()
        cloud.client.release(["hog"])
        run()
        assert set(cloud.placed()) == {"on-b", "on-c", NAMES[10]}


def test_every_identical_request_preempts_once_it_can(make):
    cloud = make(PREEMPTING, fleet=FLEET)
    fill(cloud, disruption_budget={"name": "db", "min_available": 3})
    cloud.client.submit([request(name, vcpu=4, priority=9) for name in NAMES])
    with lasting_queue(cloud) as run:
        budget = {"disruption_budget": {"name": "db", "min_available": 3}, "priority": 9}
        cloud.client.adopt([request("x", "y", "z", host="a", resources={"MEMORY_MB": 1}, **budget)])
        run()
        assert [bool(each.victims) for each in tickets(cloud, *NAMES[:4])] == [True, True, True, False]


@pytest.mark.parametrize("rule", [{"project": "shop"}, {"anti_affinity": [{"selector": "app", "over": "zone"}]}])
def test_a_preemptor_is_woken_by_a_victim_that_frees_no_capacity_for_it(make, database_url, rule):
    hosts = [host("large", 4, labels={"zone": "a"}), host("small", 1, labels={"zone": "a"})]
    cloud = make(f"{PREEMPTING}[quota:shop]\nlimits = VCPU:4\n", database_url, {"hosts": hosts})
    cloud.client.adopt([request("low", host="small", labels={"app": "web"}, project=rule.get("project"))])
    cloud.client.submit([request("urgent", vcpu=4, priority=9, **rule)])
    with lasting_queue(cloud) as run:
        assert tickets(cloud, "urgent")[0].held == ("large",)
        cloud.client.release(["low"])
        run()
        assert cloud.placed() == {"urgent": "large"}
