"""Tests the commit of plans that were made on state which has since changed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from harness.deployments import host, hosts_of, request, shard
from harness.stale_worker import StaleWorker
from shardsched.api import ErrorCode, Failed
from shardsched.api.validation.inventory import parse_inventory
from shardsched.db import schema
from shardsched.db.claims import insert
from shardsched.db.claims.commit import StaleFencingToken
from shardsched.db.claims.insert import AlreadyAnswered
from shardsched.db.ledger import Ledger
from shardsched.db.nodes import node_locks
from shardsched.db.sql.database import Database


@pytest.fixture
def cloud(deploy, database_url):
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host("a", vcpu=4), host("b", vcpu=4)]})
    return cloud


def test_a_claim_is_checked_against_current_usage_and_one_failure_does_not_undo_the_others(cloud):
    worker = StaleWorker(cloud)
    cloud.client.schedule(request("rival", vcpu=3, host="a"))
    both, fits, too_late = request("i", "j", vcpu=2), request("k"), request("l")
    accepted = worker.claim(worker.plan(both, "b", "a"), worker.plan(fits, "a"), worker.plan(too_late, "a"))
    assert accepted == [False, True, False]
    assert cloud.placed() == {"rival": "a", "k": "a"}


@pytest.mark.parametrize(
    "change",
    [
        lambda client: client.report({"hosts": [host("a", vcpu=4, enabled=False)]}),
        lambda client: client.report({"hosts": [host("a", vcpu=4, traits=["NEW"])]}),
        lambda client: client.report({"aggregates": [shard("other", "a")]}),
        lambda client: client.report({"aggregates": [{"name": "t", "hosts": ["a"], "metadata": {"k": "v"}}]}),
        lambda client: client.remove(["a"]),
    ],
    ids=["disabled", "traits", "shard", "metadata", "removed"],
)
def test_a_claim_loses_if_its_host_has_changed(cloud, change):
    worker = StaleWorker(cloud)
    change(cloud.client)
    assert worker.claim(worker.plan(request("i"), "a"), worker.plan(request("j"), "b")) == [False, True]


def test_a_claim_rechecks_groups_and_the_cap_on_instances(cloud):
    worker = StaleWorker(cloud)
    apart, together = {"name": "x", "policy": "anti-affinity"}, {"name": "y", "policy": "affinity"}
    cloud.client.schedule_many([request("p", host="a", group=apart), request("q", host="a", group=together)])
    assert worker.claim(
        worker.plan(request("i", group=apart), "a"),
        worker.plan(request("j", group=together), "b"),
        worker.plan(request("k", group=apart | {"policy": "soft-affinity"}), "a"),
        worker.plan(request("l"), "a", limit=2),
        worker.plan(request("m", group=apart, project="another"), "a"),
    ) == [False, False, False, False, True]


def test_nothing_is_claimed_after_the_deadline_or_after_fencing(cloud):
    worker = StaleWorker(cloud)
    with pytest.raises(StaleFencingToken):
        worker.claim(worker.plan(request("i"), "a"), seconds=-0.01)
    cloud.ledger.workers.fence(cloud.ledger.workers.live_worker(worker.registration))
    with pytest.raises(StaleFencingToken):
        worker.claim(worker.plan(request("i"), "a"))
    assert cloud.placed() == {}


def test_an_instance_is_never_claimed_twice_or_restored_by_a_late_duplicate(cloud):
    worker, sent = StaleWorker(cloud), request("i", id="r", exclude=["b"])
    cloud.client.schedule(sent)
    with pytest.raises(AlreadyAnswered):
        worker.claim(worker.plan(sent, "b"))
    cloud.client.release(["i"])
    with pytest.raises(AlreadyAnswered):
        worker.claim(worker.plan(sent, "b"))
    assert cloud.placed() == {}


def is_conflict(decision):
    return isinstance(decision, Failed) and decision.error is ErrorCode.CONFLICT


def test_repeats_get_the_same_hosts_and_conflicts_and_late_duplicates_are_refused(cloud):
    client, sent = cloud.client, request("i", "j", vcpu=4, id="first")
    placed = client.schedule(sent)
    assert client.schedule(sent) == client.schedule(sent | {"id": "second"}) == placed
    assert hosts_of(client.schedule(sent | {"instances": ["j", "i"]})) == hosts_of(placed)[::-1]
    assert is_conflict(client.schedule(sent | {"resources": {"VCPU": 1}}))
    assert is_conflict(client.schedule(request("i", "new", vcpu=4)))

    refused = request("k", vcpu=4, id="third")
    assert client.schedule(refused).error is ErrorCode.NO_VALID_HOST
    assert client.release(["i", "never-heard-of"]).unknown == ("never-heard-of",)
    assert is_conflict(client.schedule(sent | {"id": "fourth"}))
    assert hosts_of(client.schedule(refused)) == hosts_of(placed)[:1]

    client.release(["j", "k"])
    assert "late copy" in client.schedule(sent).message
    assert hosts_of(client.schedule(sent | {"id": "fifth"}))


def test_a_request_id_is_free_again_after_ten_minutes(cloud):
    sent = request("i", id="r")
    cloud.client.schedule(sent)
    cloud.client.release(["i"])
    aged = schema.releases.update().values(released_at=schema.releases.c.released_at - insert.LATE_COPY_SECONDS)
    database = Database(cloud.database_url)
    cloud.callback(database.close)
    cloud.run_sql(aged)
    assert hosts_of(cloud.client.schedule(sent))
    cloud.client.release(["i"])
    assert is_conflict(cloud.client.schedule(sent))
    cloud.run_sql(aged)
    cloud.ledger.clean_up("default")
    assert database.read(lambda connection: connection.execute(sa.select(schema.releases)).all()) == []


def test_a_repeat_in_a_batch_does_not_use_the_capacity_of_later_requests(cloud):
    first = request("i", vcpu=2, host="a")
    cloud.client.schedule(first)
    decisions = cloud.client.schedule_many([first, request("j", vcpu=2, host="a"), first, request("j")])
    assert [hosts_of(decision) for decision in decisions[:3]] == [["a"]] * 3
    assert is_conflict(decisions[3])


def test_a_group_keeps_one_policy_while_it_has_members(cloud):
    cloud.client.schedule(request("i", group={"name": "g", "policy": "anti-affinity"}))
    other = request("j", group={"name": "g", "policy": "affinity"})
    assert "has members under anti-affinity" in cloud.client.schedule(other).message
    cloud.client.release(["i"])
    assert hosts_of(cloud.client.schedule(other))


def test_the_largest_request_is_placed_repeated_and_released(cloud):
    cloud.client.report({"hosts": [host(f"h{number}", vcpu=40) for number in range(300)]})
    sent = request(*(f"i{number}" for number in range(10_000)))
    placed = cloud.client.schedule(sent)
    assert len(hosts_of(placed)) == 10_000
    assert cloud.client.schedule(sent) == placed
    assert len(cloud.client.release(sent["instances"]).released) == 10_000


@pytest.mark.parametrize("server", ["mariadb", "postgresql"])
def test_a_frozen_report_loses_its_locks_and_is_repeated_when_it_resumes(deploy, request, server):
    cloud = deploy(request.getfixturevalue(server).new_database())
    cloud.client.report({"hosts": [host("a")]})
    locked, thawed = threading.Event(), threading.Event()
    database = Database(cloud.database_url)
    cloud.callback(database.close)

    def freeze_before_commit(_connection):
        locked.set()
        thawed.wait()

    with ThreadPoolExecutor() as pool:
        ledger = Ledger(database.checked_by(freeze_before_commit))
        report = pool.submit(
            ledger.apply_inventory_report, parse_inventory({"hosts": [host("a", labels={"rack": "r1"})]})
        )
        try:
            assert locked.wait(60)
            assert hosts_of(cloud.client.schedule({"instances": ["vm"], "resources": {"VCPU": 1}})) == ["a"]
            assert cloud.client.release(["vm"]).released == ("vm",)
        finally:
            thawed.set()
    assert report.result().changed == 1
    assert [row.labels for row in cloud.client.hosts()] == [{"rack": "r1"}]


@pytest.mark.parametrize("server", ["mariadb", "postgresql"])
def test_a_frozen_transaction_loses_its_locks_and_blocks_no_other_host(deploy, request, server):
    cloud = deploy(request.getfixturevalue(server).new_database())
    cloud.client.report({"hosts": [host("a"), host("b")]})
    node_id, locked, thawed = StaleWorker(cloud).nodes["a"].id, threading.Event(), threading.Event()
    database = Database(cloud.database_url)
    cloud.callback(database.close)

    def freeze(connection):
        node_locks.lock(connection, [node_id])
        locked.set()
        thawed.wait()

    frozen = threading.Thread(target=database.write, args=(freeze,))
    frozen.start()
    try:
        locked.wait()
        for name in "ba":
            assert hosts_of(cloud.client.schedule({"instances": [name], "resources": {"VCPU": 1}, "host": name}))
    finally:
        thawed.set()
        frozen.join()
