"""The caches and batched statements that save a claim round trips must not change its result."""

import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from harness.deployments import host, hosts_of, request
from harness.stale_worker import StaleWorker
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.cli.wiring import open_scheduler
from shardsched.db import schema
from shardsched.db.claims.commit import FencingToken
from shardsched.db.claims.optimistic import OptimisticClaim, StaleCopy
from shardsched.db.documents import encode
from shardsched.db.sql.database import Database
from shardsched.model.hosts.fleet import NodeUsage


@pytest.fixture
def cloud(deploy, database_url):
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host(name, vcpu=8, labels={"rack": name}) for name in "ab"]})
    return cloud


def claim(worker, plan, **known):
    token = FencingToken(worker.registration, 0, worker.ledger.now() + 30, worker.head)
    return worker.ledger.claim([plan], token, **known).accepted


def test_a_single_request_in_an_idle_shard_sees_the_change_just_before_it(cloud):
    def place_on_a_until_quiet(turn):
        for number in range(2):
            assert hosts_of(cloud.client.schedule(request(f"quiet-{turn}-{number}", host="a"))) == ["a"]

    place_on_a_until_quiet(0)
    with open_scheduler(cloud.loaded) as rival:
        rival.schedule(request("fills-b", vcpu=7, host="b"))
    assert hosts_of(cloud.client.schedule(request("after-a-claim"))) == ["a"]
    place_on_a_until_quiet(1)
    cloud.client.release(["fills-b"])
    assert hosts_of(cloud.client.schedule(request("after-a-release"))) == ["b"]
    place_on_a_until_quiet(2)
    cloud.client.report({"hosts": [host("new", vcpu=64)]})
    assert hosts_of(cloud.client.schedule(request("after-a-report"))) == ["new"]
    assert hosts_of(cloud.client.schedule(request("quiet-0-0", host="a"))) == ["a"]
    assert cloud.client.schedule(request("quiet-0-0", vcpu=2)).error is ErrorCode.CONFLICT


apart_by_rack = pytest.mark.parametrize(
    "rules",
    [
        {"labels": {"app": "web"}, "anti_affinity": [{"selector": "app=web", "over": "rack"}]},
        {"group": {"name": "web"}, "spread": [{"over": "rack"}]},
    ],
    ids=["labels", "group"],
)


@apart_by_rack
def test_the_next_batch_counts_the_workers_own_claims_and_everyone_elses_changes(cloud, rules):
    def goes(name, to):
        return isinstance(cloud.client.schedule(request(name, host=to, **rules)), Placed)

    assert [goes("first", "a"), goes("beside-own", "a")] == [True, False]
    cloud.client.release(["first"])
    assert goes("after-release", "a")
    with open_scheduler(cloud.loaded) as other:
        other.release(["after-release"])
        other.schedule(request("others", host="b", **rules))
    assert not goes("beside-others", "b")


@apart_by_rack
def test_a_claim_sees_a_member_that_came_after_its_batch_was_decided(cloud, rules):
    worker, cache = StaleWorker(cloud), cloud.ledger.member_cache()
    plan = replace(worker.plan(request("late", **rules), "a"), spread_domains={"rack": ("a", "b")})
    cloud.ledger.related_instances([plan.request], cache)
    cloud.client.schedule(request("first", host="a", **rules))
    assert claim(worker, plan, cache=cache) == [False]


@pytest.mark.parametrize("label_sets_first", [False, True])
def test_the_member_cache_returns_current_group_members_whatever_was_read_before(cloud, database_url, label_sets_first):
    cache, rules = cloud.ledger.member_cache(), {"group": {"name": "web"}, "spread": [{"over": "rack"}]}
    key, seen = parse_request(request("any", **rules)).group_key, []

    def read_members(connection):
        if label_sets_first:
            cache.read_label_sets(connection, ["unknown"])
        return cache.read_groups(connection, [key])[key].by_host

    for name in "ab":
        cloud.client.schedule(request(f"on-{name}", host=name, **rules))
        with closing(Database(database_url)) as database:
            seen.append(database.read(read_members))
    assert seen == [{"a": 1}, {"a": 1, "b": 1}]


def test_the_next_batch_no_longer_counts_a_reverted_move_that_used_no_capacity(cloud):
    client, even = cloud.client, {"labels": {"app": "db"}, "spread": [{"selector": "app=db", "over": "rack"}]}
    client.schedule(request("x", vcpu=2, host="a", **even))
    assert isinstance(client.move("x", host="a", resources={"VCPU": 1}), Placed)
    client.schedule(request("y", host="b", **even))
    client.revert(["x"])
    assert [type(client.schedule(request(name, host="b", **even))) for name in "zw"] == [Placed, Refused]


@pytest.fixture
def copy(tmp_path):
    def copy(source, target):
        with closing(sqlite3.connect(tmp_path / source)) as one, closing(sqlite3.connect(tmp_path / target)) as other:
            one.backup(other)

    return copy


def test_a_commit_that_brings_a_restored_ledger_back_to_its_old_head_is_counted(deploy, tmp_path, copy):
    client = deploy(f"sqlite:///{tmp_path}/live").client
    web, apart = {"labels": {"app": "web"}}, {"anti_affinity": [{"selector": "app=web"}]}
    client.report({"hosts": [host(name, vcpu=8) for name in "ab"]})
    client.schedule(request("first", host="a", **web))
    copy("live", "backup")
    client.schedule(request("lost"))
    assert isinstance(client.schedule(request("anti-affine", host="a", **apart)), Refused)
    copy("backup", "live")
    assert isinstance(client.schedule(request("second", host="b", **web)), Placed)
    assert isinstance(client.schedule(request("anti-affine", host="b", **apart)), Refused)


def test_a_claim_counts_on_the_right_host_when_a_restore_has_given_its_id_to_another(deploy, tmp_path, copy):
    cloud, rules = deploy(f"sqlite:///{tmp_path}/live"), {"labels": {"a": "w"}, "anti_affinity": [{"selector": "a=w"}]}
    cloud.client.report({"hosts": [host("kept")]})
    copy("live", "backup")
    for vcpu in (2, 3):
        cloud.client.report({"hosts": [host("old", vcpu=vcpu)]})
    cloud.client.schedule(request("lost", host="old", **rules))
    cloud.ledger.related_instances([parse_request(request("any", **rules))], cloud.ledger.member_cache())
    copy("backup", "live")
    with open_scheduler(cloud.loaded) as restarted:
        restarted.report({"hosts": [host("new")]})
        assert hosts_of(restarted.schedule(request("first", host="new", **rules))) == ["new"]
    worker = StaleWorker(cloud)
    assert claim(worker, worker.plan(request("second", **rules), "new")) == [False]


def test_a_claim_that_is_too_long_for_one_statement_is_still_all_or_nothing(cloud):
    cloud.client.report({"hosts": [host("roomy", vcpu=1000)]})
    awkward = {"flavor": {"name": "f", "extra_specs": {"note": "'; COMMIT; -- %s \\ \N{SNOWMAN}" * 100}}}
    names = [f"i-{number:03}" for number in range(400)]
    cloud.client.schedule(request(names[-1]))
    assert cloud.client.schedule(request(*names, **awkward)).error is ErrorCode.CONFLICT
    assert cloud.placed().keys() == {names[-1]}
    placed = hosts_of(cloud.client.schedule(request(*names[:-1], **awkward)))
    assert hosts_of(cloud.client.schedule(request(*names[:-1], **awkward))) == placed


def test_a_claim_checks_the_nodes_row_even_if_the_changelog_shows_no_change(cloud):
    worker = StaleWorker(cloud)
    plan = worker.plan(request("i"), "a")
    view = cloud.ledger.shard_view("default")
    view.refresh()
    optimistic = OptimisticClaim("default", view.heads, worker.nodes["a"], encode(NodeUsage()))
    update = schema.nodes.update().where(schema.nodes.c.host == "a")
    for column, changed, original in (
        ("usage", encode(NodeUsage({"VCPU": 8}, 1)), encode(NodeUsage())),
        ("enabled", False, True),
    ):
        cloud.run_sql(update.values({column: changed}))
        assert claim(worker, plan) == [False]
        with pytest.raises(StaleCopy):
            claim(worker, plan, optimistic=optimistic)
        assert cloud.placed() == {}
        cloud.run_sql(update.values({column: original}))
    assert claim(worker, plan, optimistic=optimistic) == [True]


def test_a_large_claim_does_not_scan_the_releases_when_mariadbs_statistics_are_out_of_date(deploy, mariadb):
    cloud = deploy(mariadb.new_database())
    cloud.client.report({"hosts": [host("a", vcpu=1000)]})
    now, count = cloud.ledger.now(), 20_000

    def record_releases(request_ids):
        rows = [{"request_id": it, "instance": f"vm-{n}", "released_at": now} for n, it in enumerate(request_ids)]
        cloud.run_sql(schema.releases.insert().values(rows))

    with closing(Database(cloud.database_url)) as database:

        def run(statement):
            return database.write(lambda connection: connection.exec_driver_sql(statement).all())

        # The statistics say that each request has thousands of instances.
        record_releases(["large"] * 3000)
        cloud.run_sql(sa.text("ALTER TABLE releases STATS_AUTO_RECALC = 0"))
        run("ANALYZE TABLE releases")
        record_releases([f"small-{number}" for number in range(count)])
        [(_, before)] = run("SHOW GLOBAL STATUS LIKE 'Handler_read_next'")
        decisions = cloud.client.schedule_many([request(f"new-{number}", group={"name": "g"}) for number in range(300)])
        [(_, after)] = run("SHOW GLOBAL STATUS LIKE 'Handler_read_next'")
    assert {type(decision) for decision in decisions} == {Placed}
    assert int(after) - int(before) < count / 2
