"""Tests hosts, aggregates, shards and the workers' views of them."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.deployments import host, hosts_of, request, shard
from shardsched.api import Conflict, InvalidInput
from shardsched.db import cleanup, schema
from shardsched.db.sql.database import Database


@pytest.fixture
def cloud(deploy, database_url):
    return deploy(database_url)


def shards(cloud):
    return {row.name: row.shard for row in cloud.client.hosts()}


def findings(cloud):
    return {(finding.level, finding.check) for finding in cloud.findings()}


def test_aggregates_decide_the_shard(cloud):
    aggregates = [shard("x", "abd"), shard("y", "b"), shard("x", "a") | {"name": "x-too"}]
    reported = cloud.client.report({"hosts": [host(name) for name in "abcd"], "aggregates": aggregates})
    assert shards(cloud) == {"a": "x", "b": "default", "c": "default", "d": "x"}
    assert reported.warnings == ("the host b is in the shards x and y, so it is put in the shard default",)
    assert findings(cloud) == {("notice", "shard")}
    cloud.client.remove(aggregates=["x"])
    assert shards(cloud) == {"a": "x", "b": "y", "c": "default", "d": "default"}


@pytest.mark.parametrize(
    ("aggregate", "cause"),
    [
        (shard("x", ["New"]), r"aggregates\[0\].hosts\[0\]: no host is named 'New'; did you mean 'new'"),
        (shard("x", ["new"], **{"conf:ram_weight_multiplier": "heavy"}), "heavy"),
        (shard("x", ["new"], **{"conf:ram_weight_multipler": "1"}), "did you mean"),
        (shard("SSD", ["new"]), "not a shard name"),
    ],
)
def test_a_bad_report_changes_nothing(cloud, aggregate, cause):
    with pytest.raises(InvalidInput, match=cause):
        cloud.client.report({"hosts": [host("new")], "aggregates": [aggregate]})
    assert shards(cloud) == {}


def test_a_report_keeps_the_disabled_state_and_allocations(cloud):
    cloud.client.report({"hosts": [host("a")]})
    cloud.client.schedule(request("i", vcpu=2))
    cloud.ledger.set_enabled(["a"], False)
    assert cloud.client.report({"hosts": [host("a")]}).changed == 0
    assert cloud.client.report({"hosts": [host("a", vcpu=16)]}).changed == 1
    [row] = cloud.client.hosts()
    assert (row.enabled, row.used["VCPU"], row.capacity["VCPU"]) == (False, 2, 16)


def test_a_host_that_shrinks_below_its_usage_accepts_nothing_and_is_an_audit_notice(cloud):
    cloud.client.report({"hosts": [host("a")]})
    cloud.client.schedule(request("i", "j", "k", vcpu=2))
    cloud.client.report({"hosts": [host("a", vcpu=3)]})
    memory_only = request("l", resources={"MEMORY_MB": 1})
    assert cloud.client.schedule(memory_only).funnel[-1].step == "overfull"
    cloud.client.release(["i"])
    assert findings(cloud) == {("notice", "capacity")}
    cloud.client.release(["j"])
    assert hosts_of(cloud.client.schedule(memory_only)) == ["a"]
    assert findings(cloud) == set()


def test_a_host_that_holds_instances_cannot_be_removed(cloud):
    cloud.client.report({"hosts": [host("a"), host("b")], "aggregates": [shard("x", "ab")]})
    cloud.client.schedule(request("i", host="b"))
    with pytest.raises(Conflict, match="'b' holds 1 instance"):
        cloud.client.remove(["a", "b"], ["x"])
    assert shards(cloud) == {"a": "x", "b": "x"}
    assert cloud.client.remove(["a", "nobody"]).unknown == ("nobody",)
    assert cloud.ledger.dump().aggregates[0].hosts == ("b",)


def test_a_host_with_several_nodes_is_dumped_with_its_architecture_and_bandwidth(cloud):
    cloud.client.report({"hosts": [host(name, architecture="arm64", bandwidth_mbps=500) for name in "ab"]})
    with closing(Database(cloud.loaded.settings.database.url)) as database:
        database.execute(schema.nodes.update().values(host="a"))
    [dumped] = cloud.ledger.dump().hosts
    assert (dumped.architecture, dumped.bandwidth_mbps) == ("arm64", 500)


def test_adoption_ignores_the_rules_and_the_audit_says_so(cloud):
    cloud.client.report({"hosts": [host("a", vcpu=2), host("b", enabled=False)]})
    apart = {"name": "g", "policy": "anti-affinity"}
    running = request("i", "j", vcpu=2, host="a", group=apart, traits={"required": ["X"]})
    decisions = cloud.client.adopt([running, running, request("i", host="b"), request("k", host="c"), request("l")])
    assert hosts_of(decisions[0]) == hosts_of(decisions[1]) == ["a", "a"]
    assert [decision.error for decision in decisions[2:]] == ["conflict", "invalid_request", "invalid_request"]
    assert findings(cloud) == {("notice", "capacity"), ("notice", "group"), ("notice", "rules")}
    assert cloud.client.schedule(request("m")).error == "no_valid_host"


def test_the_audit_finds_corruption_from_direct_database_edits(deploy, database_url):
    cloud = deploy(database_url, audited=False)
    cloud.client.report({"hosts": [host("a", vcpu=2), host("b", vcpu=2)]})
    cloud.client.schedule(request("i", "j", vcpu=2, group={"name": "g", "policy": "anti-affinity"}))
    assert findings(cloud) == set()
    cloud.run_sql(schema.claims.update().values(node_id=1))
    cloud.run_sql(schema.nodes.update().values(shard="wrong"))
    assert findings(cloud) == {("fault", check) for check in ("usage", "capacity", "group", "shard")}


class Follower:
    """Builds the state that a worker would have from a view's deltas alone."""

    def __init__(self, view):
        self.view, self.nodes, self.usage = view, {}, {}

    def refresh(self):
        delta = self.view.refresh()
        self.nodes |= {node.id: node for node in delta.nodes}
        self.nodes = {key: node for key, node in self.nodes.items() if key not in delta.removed}
        self.usage = {key: usage for key, usage in (self.usage | dict(delta.usage)).items() if key in self.nodes}
        return self.nodes, self.usage


def test_a_refresh_reads_only_what_changed(cloud):
    cloud.client.report({"hosts": [host(name) for name in "abc"]})
    view = cloud.ledger.shard_view("default")
    assert len(view.refresh().nodes) == 3
    assert view.refresh().usage == {}
    cloud.client.schedule(request("i"))
    delta = view.refresh()
    assert (len(delta.nodes), len(delta.usage)) == (0, 1)
    cloud.client.report({"hosts": [host("a", traits=["X"]), host("b")]})
    assert [node.host for node in view.refresh().nodes] == ["a"]


def test_a_view_misses_nothing_while_others_commit_in_any_order(deploy, database_url):
    clouds = [deploy(database_url) for _ in range(3)]
    names = [f"h{number}" for number in range(12)]
    clouds[0].client.report({"hosts": [host(name, vcpu=100) for name in names]})

    def churn(number):
        client, rng = clouds[number].client, random.Random(number)
        for step in range(40):
            client.schedule(request(f"{number}-{step}"))
            if rng.random() < 0.4:
                client.release([f"{number}-{rng.randrange(step + 1)}"])
            if rng.random() < 0.2:
                client.report({"aggregates": [shard("away", rng.sample(names, 3))]})

    follower = Follower(clouds[0].ledger.shard_view("default"))
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(churn, number) for number in range(3)]
        while not all(each.done() for each in running):
            follower.refresh()
        for each in running:
            each.result()
    assert follower.refresh() == Follower(clouds[0].ledger.shard_view("default")).refresh()


def test_a_view_recovers_when_the_log_is_pruned_past_it(cloud, monkeypatch):
    cloud.client.report({"hosts": [host(name) for name in "abcd"]})
    follower = Follower(cloud.ledger.shard_view("default"))
    follower.refresh()
    for name in "abc":
        cloud.client.schedule(request(name, host=name))
    cloud.client.remove(["d"])
    monkeypatch.setattr(cleanup, "ENTRIES_KEPT", 1)
    cloud.ledger.clean_up("default")
    nodes, usage = follower.refresh()
    assert {node.host: usage[key].instances for key, node in nodes.items()} == {"a": 1, "b": 1, "c": 1}


def test_a_view_recovers_when_an_expired_worker_is_deleted(deploy, cloud):
    cloud.client.report({"hosts": [host("a")]})
    follower = Follower(cloud.ledger.shard_view("default"))
    follower.refresh()
    with deploy(cloud.database_url, audited=False) as brief:
        brief.client.schedule(request("i"))
    cloud.run_sql(schema.workers.update().values(expires_at=0))
    cloud.ledger.clean_up("default")
    assert [usage.instances for usage in follower.refresh()[1].values()] == [1]
