"""Tests which waiting requests a release wakes, in a queue that keeps its state as a router service does."""

import numpy as np
import pytest

from harness.deployments import host, request
from harness.queues import PREEMPTING, lasting_queue, victims_of
from shardsched.engine.filters.all_hosts import AllHostsFilter

FLEET = {"hosts": [host(name, 4) for name in "abc"]}
NAMES = [f"vm-{number}" for number in range(40)]


def fill(cloud, **fields):
    cloud.client.adopt([request(f"on-{at}", vcpu=4, host=at, **fields) for at in "abc"])


def tickets(cloud, *names):
    """Read the tickets from the ledger, because the client would run a queue of its own."""
    return cloud.ledger.queue.outcomes(names)


@pytest.mark.parametrize("config", ["", PREEMPTING, "[queue]\norder = FairShare\n"])
@pytest.mark.parametrize("has_own_label", [False, True])
def test_a_release_retries_only_the_oldest_of_many_similar_requests(make, config, has_own_label):
    cloud = make(config, fleet=FLEET)
    fill(cloud, priority=9)
    cloud.client.adopt([request("useless-victim", host="c", resources={"MEMORY_MB": 1})])
    similar = [request(name, priority=1, labels={"name": name} if has_own_label else {}) for name in NAMES]
    cloud.client.submit([*similar, request("lower")])
    # The release wakes nine requests, and each of the eight that are placed wakes two more.
    last = NAMES[25:] if has_own_label else NAMES[20:]
    with lasting_queue(cloud) as run:
        before = [each.attempts for each in tickets(cloud, *last)]
        cloud.client.release(["on-a", "on-b"])
        run()
        assert set(cloud.placed()) == {"on-c", "useless-victim", *NAMES[:8]}
        assert [each.attempts for each in tickets(cloud, *last)] == before


@pytest.mark.parametrize("config", ["", PREEMPTING, "[queue]\norder = FairShare\n"])
def test_a_request_that_its_labels_keep_out_does_not_hide_the_requests_behind_it(make, config):
    cloud = make(config, fleet=FLEET)
    fill(cloud, priority=9)
    rule = {"anti_affinity": [{"selector": "noisy=yes"}], "priority": 9}
    cloud.client.adopt([request("quiet", host="a", resources={"MEMORY_MB": 1}, **rule)])
    labels = [{"name": name, "noisy": "yes" if number < 30 else "no"} for number, name in enumerate(NAMES)]
    cloud.client.submit([request(each["name"], vcpu=4, priority=1, labels=each) for each in labels])
    cloud.client.submit([request("lower", vcpu=4)])
    with lasting_queue(cloud) as run:
        cloud.client.release(["on-a"])
        run()
        assert set(cloud.placed()) == {"quiet", "on-b", "on-c", NAMES[30]}


def test_a_request_is_woken_for_a_host_that_a_plugin_allows_only_for_its_labels(make, monkeypatch):
    cloud = make("[filter_scheduler]\nenabled_filters = AllHostsFilter\n", fleet=FLEET)
    monkeypatch.setattr(AllHostsFilter, "__module__", "another_package")
    monkeypatch.setattr(AllHostsFilter, "reads_use", False)
    monkeypatch.setattr(AllHostsFilter, "applies", lambda *_: True)
    monkeypatch.setattr(
        AllHostsFilter, "passes", lambda _, hosts, it: np.array([node.host == it.labels["at"] for node in hosts.nodes])
    )
    fill(cloud)
    cloud.client.submit([request(name, vcpu=4, labels={"at": "b" if name == NAMES[30] else "a"}) for name in NAMES])
    with lasting_queue(cloud) as run:
        cloud.client.release(["on-b"])
        run()
        assert set(cloud.placed()) == {"on-a", "on-c", NAMES[30]}


def test_later_preemptors_see_what_was_placed_released_and_resized_meanwhile(make, database_url):
    cloud = make(PREEMPTING, database_url, {"hosts": [host(name, 4) for name in "abcde"]})
    cloud.client.adopt([request(f"on-{at}", vcpu=4, host=at, priority=n) for n, at in enumerate("abcde", 1)])

    def victims(name, priority):
        cloud.client.submit([request(name, vcpu=4, priority=priority)])
        run()
        return victims_of(tickets(cloud, name)[0])

    with lasting_queue(cloud) as run:
        assert victims("first", 4) == ["on-a"]
        cloud.client.release(["on-b"])
        cloud.client.schedule(request("new-on-b", vcpu=4, priority=2))
        assert victims("second", 4) == ["new-on-b"]
        cloud.client.resize("on-c", {"VCPU": 2})
        assert victims("third", 4) == ["on-c"]
        assert victims("fourth", 9) == ["on-d"]
        assert victims("fifth", 5) == []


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
