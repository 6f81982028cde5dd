"""Tests constraints through the client and the ledger: placements, rejected stale claims, and audit findings."""

import contextlib
import threading

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from harness.deployments import host, hosts_of, request, shard, wait_until
from harness.stale_worker import StaleWorker
from shardsched.api import ErrorCode, InvalidInput, Placed
from shardsched.api.validation.requests import parse_request
from shardsched.cli.wiring import build_database, open_scheduler
from shardsched.db import schema
from shardsched.db.affinity import label_index, related_instances

RACKS = {"a1": "a", "a2": "a", "b1": "b", "b2": "b"}
WEB, DB = {"app": "web"}, {"app": "db"}
ANTI_AFFINE = [{"selector": WEB, "over": "rack"}]
SPREAD = {"group": {"name": "g"}, "spread": [{"over": "rack"}]}
KATA = "[runtime_class:kata]\noverhead = MEMORY_MB:256\n"


def racked(name, **fields):
    return host(name, **{"labels": {"rack": RACKS.get(name, name[0])}} | fields)


def loaded(cloud):
    cloud.client.report({"hosts": [racked(name) for name in RACKS]})
    return cloud


@pytest.fixture
def cloud(deploy):
    return loaded(deploy(config=KATA))


@pytest.fixture
def any_cloud(deploy, database_url):
    return loaded(deploy(database_url))


def racks_of(decision):
    return sorted(name[0] for name in hosts_of(decision))


def found(cloud):
    return sorted((finding.level, finding.check) for finding in cloud.findings())


def test_a_claim_rechecks_every_hard_rule_against_what_another_shard_placed(any_cloud):
    cloud = any_cloud
    cloud.client.report({"aggregates": [shard("other", ["a2"])]})
    worker = StaleWorker(cloud)
    apart, together = ({"name": policy, "policy": policy, "over": "rack"} for policy in ("anti-affinity", "affinity"))
    near = {"labels": DB, "affinity": [{"selector": DB, "over": "rack"}]}
    # Each case has the instance already in rack a, the new request, and the rack that the request may use.
    cases = [
        ({"labels": WEB}, {"anti_affinity": ANTI_AFFINE}, "b1"),
        ({"anti_affinity": ANTI_AFFINE}, {"labels": WEB}, "b1"),
        (near, near, "a1"),
        ({"group": apart}, {"group": apart}, "b1"),
        ({"group": together}, {"group": together}, "a1"),
        (SPREAD, SPREAD, "b1"),
        ({"labels": WEB}, {"labels": WEB, "spread": [{"over": "rack", "selector": WEB}]}, "b1"),
        ({}, {"host_selector": "rack!=a"}, "b1"),
    ]
    for number, (first, second, allowed) in enumerate(cases):
        project = {"project": f"p{number}"}
        assert hosts_of(cloud.client.schedule(request(f"first-{number}", host="a2", **first, **project))) == ["a2"]
        sent = [(request(f"{name}-{number}", **second, **project), name) for name in ("a1", "b1")]
        sent.sort(key=lambda each: each[1] == allowed)
        plans = [replace(worker.plan(*each), spread_domains={"rack": ("a", "b")}) for each in sent]
        assert worker.claim(*plans) == [False, True], second
    assert cloud.findings() == ()


def test_a_rule_waits_for_a_labelled_claim_in_another_shard_but_two_labelled_claims_do_not(
    deploy, database_url, monkeypatch
):
    cloud = loaded(deploy(database_url))
    cloud.client.report({"aggregates": [shard("other", ["a2", "b2"])]})
    cloud.client.schedule_many([request(f"old-{name}", host=name, labels=WEB) for name in ("b1", "b2")])
    worker, has_read, may_go_on = StaleWorker(cloud), threading.Event(), threading.Event()
    read, accepted = related_instances.read, []

    def pausing(*arguments):
        counted = read(*arguments)
        if threading.current_thread() is paused:
            has_read.set()
            may_go_on.wait(1)
        return counted

    monkeypatch.setattr(related_instances, "read", pausing)
    plan = worker.plan(request("web", labels=WEB), "a1")
    paused = threading.Thread(target=lambda: accepted.extend(worker.claim(plan)))
    paused.start()
    assert has_read.wait(30)
    if not database_url.startswith("sqlite"):
        keys = sa.select(schema.scopes.c.key).where(schema.scopes.c.parent.is_not(None))
        with contextlib.closing(build_database(cloud.loaded.settings)) as database:
            free = database.write(lambda it: it.scalars(keys.with_for_update(skip_locked=True)).all())
        assert len(free) == 2, "the other shard's rows for app=web and for app"
    refusal = cloud.client.schedule(request("shy", host="a2", anti_affinity=ANTI_AFFINE))
    paused.join()
    assert (accepted, refusal.funnel[-1].step) == ([True], "anti_affinity")


def test_label_sets_and_lock_scopes_are_deleted_with_their_last_instance(any_cloud, monkeypatch):
    cloud = any_cloud

    def rows():
        with contextlib.closing(build_database(cloud.loaded.settings)) as database:
            tables = (schema.kinds, schema.kind_tags, schema.scopes)
            return [len(database.read(lambda it, of=table: it.execute(sa.select(of)).all())) for table in tables]

    cloud.client.schedule_many([request("shy", anti_affinity=ANTI_AFFINE, host="a1"), request("web", labels=WEB)])
    cloud.ledger.clean_up("default")
    assert cloud.client.schedule(request("late", labels=WEB, host="a2")).funnel[-1].step == "others' anti_affinity"
    cloud.client.release(["shy", "web"])
    # One clean-up must delete them all, however many transactions that takes.
    monkeypatch.setattr(label_index, "_DELETED_AT_ONCE", 1)
    cloud.ledger.clean_up("default")
    assert rows() == [0, 0, 0]


def test_counts_of_many_instances_are_complete_and_follow_a_label_change(any_cloud):
    cloud = any_cloud
    cloud.client.report({"hosts": [racked(name, vcpu=1000) for name in RACKS]})
    many = request(*(f"i{number}" for number in range(801)), labels=WEB, **SPREAD)
    emptier = min("ab", key=racks_of(cloud.client.schedule(many)).count)
    assert racks_of(cloud.client.schedule(request("next", **SPREAD))) == [emptier]
    assert cloud.client.schedule(request("shy", anti_affinity=ANTI_AFFINE)).funnel[-1].step == "anti_affinity"
    cloud.client.report({"hosts": [racked(name, vcpu=1000, labels={"rack": "z"}) for name in ("a1", "a2")]})
    cloud.client.report({"hosts": [racked("a3")]})
    assert hosts_of(cloud.client.schedule(request("shy", anti_affinity=ANTI_AFFINE))) == ["a3"]


@pytest.mark.parametrize(
    ("fields", "step", "reason"),
    [
        ({"host_selector": "rakc=a"}, "host_selector", "none has the label 'rakc'; did you mean 'rack'?"),
        ({"host_selector": "rack,rack=z"}, "host_selector", "none matches 'rack=z'"),
        ({"host": "t1"}, "taints", "does not tolerate: DiskPressure:NoSchedule, dedicated=ml:NoSchedule"),
        ({"affinity": [{"selector": DB}]}, "affinity", "the project has no such instance in any host"),
        (
            {"host": "a2", "anti_affinity": ANTI_AFFINE},
            "anti_affinity",
            "is in a rack that holds an instance that matches",
        ),
        ({"host": "a1", "labels": {"noisy": ""}}, "others' anti_affinity", "must be kept apart from"),
        ({"host": "a2", **SPREAD}, "spread", "more than 1 ahead of the emptiest rack (b), which holds 0"),
        ({"group": {"name": "r", "policy": "affinity", "over": "row"}}, "group", "none has the label 'row'"),
    ],
)
def test_a_refusal_and_an_explanation_name_the_constraint(cloud, fields, step, reason):
    cloud.client.report({"hosts": [racked("t1", taints=["dedicated=ml:NoSchedule"], conditions=["DiskPressure"])]})
    cloud.client.schedule(request("web", host="a1", labels=WEB, anti_affinity=[{"selector": "noisy"}], **SPREAD))
    for answer in (cloud.client.schedule(request("i", **fields)), cloud.client.explain(request("i", **fields))):
        assert answer.funnel[-1].step == step
        assert reason in answer.message


def test_preferences_apply_regardless_of_the_shards_weighers(deploy):
    cloud = loaded(deploy(config="[filter_scheduler]\nweight_classes = LeastAllocatedWeigher\n"))
    cloud.client.report({"hosts": [racked("b1", taints=["old:PreferNoSchedule"])]})
    soft = {
        "group": {"name": "g"},
        "spread": [{"over": "rack", "soft": True}],
        "affinity": [ANTI_AFFINE[0] | {"weight": 1}],
    }
    best = cloud.client.explain(request("i", host_preferences=[{"selector": "rack=b"}], **soft)).best[0]
    kinds = ["LeastAllocated", "TaintToleration", "HostPreference", "InstanceAffinity", "Spread"]
    assert (best.host, [share.weigher for share in best.shares]) == ("b2", [f"{kind}Weigher" for kind in kinds])


def test_a_rollout_counts_only_its_own_generation(cloud):
    def generation(number, *names, **fields):
        labels = WEB | {"generation": number}
        return request(*names, labels=labels, spread=[{"over": "rack", "selector": labels}], **fields)

    cloud.client.adopt([generation("1", "old-1", "old-2", "old-3", host="a1")])
    assert racks_of(cloud.client.schedule(generation("2", *"wxyz"))) == list("aabb")


def test_instances_with_affinity_start_in_a_domain_where_all_fit(cloud):
    cloud.client.report({"hosts": [racked("c1", vcpu=12, memory=99999)]})
    group = {"name": "g", "policy": "affinity", "over": "rack"}
    assert len(set(racks_of(cloud.client.schedule(request(*"wxyz", vcpu=4, group=group))))) == 1
    refusal = cloud.client.schedule(request(*"abcde", vcpu=4, group=group | {"name": "h"}))
    assert "all 5 instances in one rack, and the most that fit is 4" in refusal.message


def test_the_audit_reports_a_fault_only_for_rules_that_the_commit_checked(deploy):
    cloud = loaded(deploy(audited=False))
    apart = {"name": "g", "policy": "anti-affinity", "over": "rack"}
    first = request("shy", host="a1", anti_affinity=ANTI_AFFINE, group=apart)
    cloud.client.schedule_many([first, request("web", host="b1", labels=WEB, group=apart, host_selector="rack=b")])
    assert found(cloud) == []
    checks = ["anti_affinity", "group", "host_selector"]

    cloud.run_sql(schema.claims.update().where(schema.claims.c.instance == "web").values(node_id=2))
    off_its_host = ("notice", "rules")
    assert [each for each in found(cloud) if each[1] != "usage"] == [*(("fault", it) for it in checks), off_its_host]
    cloud.run_sql(schema.claims.update().where(schema.claims.c.instance == "web").values(node_id=3))

    cloud.client.report({"hosts": [racked("b1", labels={"rack": "a"}, conditions=["DiskPressure"])]})
    assert found(cloud) == [("notice", check) for check in (*checks, "taints")]

    cloud.client.release(["shy", "web"])
    cloud.client.adopt(
        [request("x", "y", host="a1", labels=WEB, anti_affinity=ANTI_AFFINE, affinity=[{"selector": DB}], **SPREAD)]
    )
    assert found(cloud) == [("notice", check) for check in ("affinity", "anti_affinity", "spread")]


def test_overhead_is_claimed_and_a_repeat_still_matches_after_it_changes(cloud):
    sent = request("i", runtime_class="kata")
    placed = cloud.client.schedule(sent)
    assert [each.resources for each in cloud.client.allocations()] == [{"VCPU": 1, "MEMORY_MB": 256}]
    unknown = cloud.client.schedule(request("j", runtime_class="kta"))
    assert (unknown.error, "did you mean 'kata'" in unknown.message) == (ErrorCode.INVALID_REQUEST, True)
    cloud.configure(KATA.replace("256", "99999"))
    with open_scheduler(cloud.loaded) as client:
        assert client.schedule(sent) == placed
        assert client.schedule(request("j", runtime_class="kata")).funnel[-1].step == "MEMORY_MB"
        client.release(["i"])
    assert not any(amount for row in cloud.client.hosts() for amount in row.used.values())


def test_a_daemon_set_follows_its_hosts_and_its_own_changes(any_cloud):
    cloud, client = any_cloud, any_cloud.client
    logs = {"name": "logs", "resources": {"VCPU": 2}, "host_selector": "rack!=b"}

    def daemons():
        # Any request makes the shard's worker refresh its state.
        client.schedule(request("never", vcpu=99))
        return {it.host: it.resources["VCPU"] for it in client.allocations() if it.instance == f"daemon:logs@{it.host}"}

    client.schedule(request("hog", vcpu=7, host="a2"))
    client.report({"daemon_sets": [logs]})
    assert daemons() == {"a1": 2}
    client.release(["hog"])
    client.report({"hosts": [racked("c1"), racked("d1", taints=["x:NoSchedule"])]})
    assert client.schedule(request("greedy", vcpu=7, host_selector="rack!=b")).funnel[-1].step == "VCPU"
    assert daemons() == {"a1": 2, "a2": 2, "c1": 2}

    assert "belongs to a daemon set" in client.move("daemon:logs@a1").message
    client.schedule(request("tenant", host="a2"))
    client.report({"daemon_sets": [logs | {"resources": {"VCPU": 8}}]})
    assert daemons() == {"a1": 8, "a2": 2, "c1": 8}
    client.release(["tenant"])
    client.report({"hosts": [racked("a2", traits=["CUSTOM_NEW"])]})
    assert daemons() == {"a1": 8, "a2": 8, "c1": 8}
    assert cloud.ledger.dump().daemon_sets[0].resources == {"VCPU": 8}
    client.report({"hosts": [racked("a1", labels={"rack": "b"}), racked("a2", taints=["x:NoExecute"]), racked("d1")]})
    wait_until(lambda: set(cloud.placed().values()) == {"c1", "d1"}, "the idle worker")
    assert client.remove(["c1"]).hosts == ("c1",)
    assert client.remove(daemon_sets=["logs"]).daemon_sets == ("logs",)
    assert daemons() == {}
    assert isinstance(client.schedule(request("whole", vcpu=8, host="d1")), Placed)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"host_selector": "rack in a"}, "host_selector: 'rack in a' is not a selector"),
        ({"host_selector": []}, "at least one selector"),
        ({"host_selector": {}}, "cannot be empty"),
        ({"host_selector": "cores>many"}, "compares with a whole number"),
        ({"tolerations": ["a:NoSchedul"]}, "did you mean 'NoSchedule'"),
        ({"anti_affinity": [{"selector": "app!=web"}]}, "anti_affinity[0].selector: this would match instances"),
        ({"affinity": [{"selector": "a", "weight": 0}]}, "affinity[0].weight: expected a whole number from 1 to 100"),
        ({"spread": [{"over": "rack"}]}, "spread[0]: it counts the members of the request's `group`"),
        (SPREAD | {"spread": [{"over": "rack", "maxSkew": 1}]}, "did you mean 'max_skew'"),
        ({"group": {"name": "g", "over": "rack"}}, "`over` needs a `policy`"),
        ({"own_resources": {"VCPU": 1}}, "unknown field 'own_resources'"),
    ],
)
def test_a_bad_constraint_is_refused_by_name(fields, fault):
    with pytest.raises(InvalidInput) as caught:
        parse_request(request("i", **fields))
    assert fault in str(caught.value)
