"""The hosts of an isolated shard take only the requests whose route leads there."""

import pytest

from harness.deployments import host, hosts_of, request, shard
from harness.queues import submit
from harness.stale_worker import StaleWorker
from shardsched.api import Refused

ROUTES = """
[router]
routes = windows, ssd
[route:windows]
flavor = windows
shard = windows
[route:ssd]
flavor = ssd
shard = ssd
fallback = windows
"""
WINDOWS = {"flavor": {"name": "windows"}}
ISOLATED = {"shardsched:isolated": "true"}


@pytest.fixture
def make(deploy):
    """Makes a fleet with w1 and w2 in the shard windows, through different aggregates, and d in default."""

    def make(metadata=ISOLATED, database_url=None, config=""):
        cloud = deploy(database_url, config=ROUTES + config)
        aggregates = [shard("windows", ["w1"], **metadata), shard("more", ["w2"], shard="windows")]
        cloud.reported = cloud.client.report({"hosts": list(map(host, ("w1", "w2", "d"))), "aggregates": aggregates})
        return cloud

    return make


def isolate(cloud, value="true"):
    cloud.client.report({"aggregates": [shard("windows", ["w1"], **{"shardsched:isolated": value})]})


def is_kept_out(decision):
    return isinstance(decision, Refused) and decision.funnel[-1].step == "isolation"


def test_a_named_host_takes_a_request_only_while_its_route_leads_there(make, database_url):
    cloud = make({}, database_url)
    schedule = cloud.client.schedule
    assert hosts_of(schedule(request("before", host="w2"))) == ["w2"]
    isolate(cloud)
    assert all(is_kept_out(schedule(request("linux", host=name))) for name in ("w1", "w2"))
    assert "route does not lead" in cloud.client.explain(request("linux", host="w1")).message
    assert hosts_of(schedule(request("before", host="w2"))) == ["w2"], "a repeat keeps its answer"
    assert hosts_of(schedule(request("windows", host="w2", **WINDOWS))) == ["w2"]
    assert hosts_of(schedule(request("by-fallback", host="w2", flavor={"name": "ssd"}))) == ["w2"]
    assert hosts_of(cloud.client.adopt([request("adopted", host="w1")])[0]) == ["w1"]
    notices = [(finding.level, finding.check, finding.subject) for finding in cloud.findings()]
    assert notices == [("notice", "isolation", "adopted"), ("notice", "isolation", "before")]
    cloud.client.remove(aggregates=["windows"])
    assert hosts_of(schedule(request("linux", host="w2"))) == ["w2"]


def test_a_misplaced_instance_can_only_shrink_or_leave(make):
    cloud = make({})
    cloud.client.schedule_many([request("linux", vcpu=2, host="w1"), request("windows", host="w1", **WINDOWS)])
    isolate(cloud)
    assert is_kept_out(cloud.client.resize("linux", resources={"VCPU": 3}))
    assert hosts_of(cloud.client.resize("linux", resources={"VCPU": 1})) == ["w1"]
    assert is_kept_out(cloud.client.move("linux", host="w2"))
    assert [hosts_of(cloud.client.move(name)) for name in ("linux", "windows")] == [["d"], ["w2"]]


@pytest.mark.parametrize("name", ["w1", "w2"])
def test_a_host_takes_nothing_while_it_is_also_in_another_shard(make, name):
    cloud = make()
    [warning] = cloud.client.report({"aggregates": [shard("ssd", [name])]}).warnings
    assert warning == f"the host {name} is in the shards ssd and windows, and is isolated, so it takes no instances"
    assert isinstance(cloud.client.schedule(request("a", "b", vcpu=8)), Refused)
    assert all(is_kept_out(cloud.client.schedule(request("c", host=name, **fields))) for fields in ({}, WINDOWS))
    isolate(cloud, "False")
    assert sorted(hosts_of(cloud.client.schedule(request("a", "b", vcpu=8)))) == ["d", name]


def test_mistakes_in_the_metadata_close_the_hosts_and_are_reported(make):
    cloud = make({"shardsched:isolated": "ture"})
    assert "counts as true" in cloud.reported.warnings[0]
    assert is_kept_out(cloud.client.schedule(request("linux", host="w1")))
    without_shard = {"name": "new", "hosts": ["d"], "metadata": ISOLATED}
    assert "names no shard" in cloud.client.report({"aggregates": [without_shard]}).warnings[0]
    assert is_kept_out(cloud.client.schedule(request("linux")))
    [warning] = cloud.client.report({"aggregates": [shard("x", [], **{"shardsched:isolate": "true"})]}).warnings
    assert warning.endswith("did you mean 'shardsched:isolated'?")


def test_the_default_shard_can_be_isolated(make):
    cloud = make({})
    assert hosts_of(cloud.client.schedule(request("before", host="d", **WINDOWS))) == ["d"]
    cloud.client.report({"aggregates": [shard("default", [], **ISOLATED)]})
    assert is_kept_out(cloud.client.schedule(request("after", host="d", **WINDOWS)))
    assert hosts_of(cloud.client.schedule(request("linux", host="d"))) == ["d"]


def test_a_plan_made_before_the_shard_was_isolated_is_not_committed(make, database_url):
    cloud = make({}, database_url)
    cloud.client.report({"aggregates": [shard("ssd", ["w2"])]})
    stale = StaleWorker(cloud)
    assert stale.claim(stale.plan(request("early"), "w2")) == [True]
    isolate(cloud)
    assert stale.claim(stale.plan(request("late"), "w2"), stale.plan(request("other"), "d")) == [False, True]


def test_the_queue_neither_places_nor_preempts_on_a_host_that_its_route_does_not_reach(make):
    cloud = make(config="[filter_scheduler]\nplugins = Preemption\n")
    cloud.client.schedule(request("windows", vcpu=8, host="w1", **WINDOWS))
    tickets = submit(cloud, *(request(f"for-{name}", host=name, priority=9) for name in ("w1", "w2")))
    assert [(ticket.status, ticket.victims, ticket.held) for ticket in tickets] == [("waiting", (), ())] * 2


def test_a_daemon_set_runs_in_an_isolated_shard_only_if_its_route_leads_there(deploy):
    cloud = deploy(config="[router]\nroutes = infra\n[route:infra]\nproject = infra\nshard = default, windows\n")
    size = {"resources": {"VCPU": 1}}
    aggregates = [shard("windows", ["w", "both"], **ISOLATED), shard("ssd", ["both"])]
    daemon_sets = [{"name": "routed", "project": "infra", **size}, {"name": "other", **size}]
    hosts = list(map(host, ("w", "d", "both")))
    cloud.client.report({"hosts": hosts, "aggregates": aggregates, "daemon_sets": daemon_sets})
    # A worker in the test's process places its daemons only when it gets a request.
    cloud.client.schedule_many([request(name, vcpu=99, host=name) for name in "wd"])
    assert sorted(cloud.placed()) == ["daemon:other@d", "daemon:routed@d", "daemon:routed@w"]
