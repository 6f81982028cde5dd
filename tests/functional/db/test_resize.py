"""Resizes, moves, reschedules and leases, through the client and on each database."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.deployments import host, hosts_of, request, shard, wait_until
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.cli.wiring import open_scheduler
from shardsched.db.nodes import node_locks
from shardsched.db.schema import claims

CONFIG = """
[router]
routes = ssd
[route:ssd]
flavor = ssd
shard = ssd
[quota:shop]
limits = VCPU:6
"""
FLEET = {"hosts": [host(name) for name in "abcs"], "aggregates": [shard("ssd", ["s"])]}
APART = {"group": {"name": "apart", "policy": "anti-affinity"}}
TOGETHER = {"group": {"name": "together", "policy": "affinity"}}


@pytest.fixture
def cloud(deploy, database_url):
    cloud = deploy(database_url, config=CONFIG)
    cloud.client.report(FLEET)
    return cloud


@pytest.fixture
def client(cloud):
    return cloud.client


@pytest.fixture
def concurrently(cloud):
    """Return a function that runs callables concurrently, on schedulers that share only the database."""
    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        clients = [stack.enter_context(open_scheduler(cloud.loaded)) for _ in range(4)]
        yield lambda *works: list(threads.map(lambda work, client: work(client), works, clients))


def used(cloud):
    return {row.name: row.used["VCPU"] for row in cloud.ledger.hosts().items if row.used["VCPU"]}


def states(cloud):
    return [(each.instance, each.host, each.state) for each in cloud.client.allocations()]


def expire_leases(cloud):
    cloud.run_sql(claims.update().where(claims.c.expires_at.is_not(None)).values(expires_at=1))


def test_a_resize_needs_capacity_only_for_the_difference(cloud, client):
    first = request("vm", vcpu=5, host="a", **APART)
    client.schedule_many([first, request("other", host="a")])
    assert hosts_of(client.resize("vm", {"VCPU": 7})) == hosts_of(client.resize("vm", {"VCPU": 7})) == ["a"]
    before = list(client.allocations())
    refusal = client.resize("vm", {"VCPU": 8, "MEMORY_MB": 10})
    assert (type(refusal), refusal.funnel[-1].step) == (Refused, "VCPU")
    assert (list(client.allocations()), used(cloud)) == (before, {"a": 8})
    assert hosts_of(client.schedule(first)) == ["a"]
    assert isinstance(client.schedule(request("late", host="a")), Refused)
    assert [account.operation for account in client.why("vm")] == ["schedule", "resize", "resize", "schedule"]


def test_an_instance_can_shrink_on_a_host_that_accepts_nothing_new(cloud, client):
    client.schedule(request("vm", vcpu=8, host="a"))
    client.report({"hosts": [host("a", vcpu=5, enabled=False)]})
    assert isinstance(client.resize("vm", {"VCPU": 4}), Placed)
    assert isinstance(client.resize("vm", {"VCPU": 5}), Refused)
    assert (used(cloud), cloud.findings()) == ({"a": 4}, ())


def test_a_move_claims_both_hosts_until_it_is_confirmed_or_reverted(cloud, client):
    client.adopt([request("vm", vcpu=2, host="a")])
    [there] = hosts_of(client.move("vm", resources={"VCPU": 3}))
    assert hosts_of(client.move("vm", resources={"VCPU": 3})) == [there]
    assert (used(cloud), states(cloud)) == ({"a": 2, there: 3}, [("vm", "a", "placed"), ("vm", there, "target")])
    for other in (client.move("vm", host="s"), client.resize("vm", {"VCPU": 1}), client.reschedule("vm")):
        assert other.error is ErrorCode.CONFLICT
    assert [hosts_of(each) for each in client.revert(["vm", "vm"]) + client.revert(["vm"])] == [["a"]] * 3
    assert "was reverted" in client.confirm(["vm"])[0].message
    assert used(cloud) == {"a": 2}
    client.move("vm", host="b", resources={"VCPU": 3})
    assert cloud.findings() == ()
    assert [hosts_of(each) for each in client.confirm(["vm"]) + client.confirm(["vm"])] == [["b"]] * 2
    assert "was confirmed" in client.revert(["vm"])[0].message
    assert (used(cloud), states(cloud), cloud.findings()) == ({"b": 3}, [("vm", "b", "placed")], ())


def test_a_move_on_the_same_host_claims_the_larger_amount_of_each_class(cloud, client):
    client.schedule(request("vm", resources={"VCPU": 5, "MEMORY_MB": 100}, host="a", **APART))
    assert hosts_of(client.move("vm", host="a", resources={"VCPU": 8, "MEMORY_MB": 50})) == ["a"]
    assert (next(client.hosts()).used, cloud.findings()) == ({"VCPU": 8, "MEMORY_MB": 100}, ())
    client.confirm(["vm"])
    assert (next(client.hosts()).used, next(client.hosts()).instances) == ({"VCPU": 8, "MEMORY_MB": 50}, 1)


def test_a_move_keeps_the_instances_rules_and_follows_its_route(cloud, client):
    client.report({"hosts": [host(name, traits=["CUSTOM_X"]) for name in "ac"]})
    client.schedule(request("vm", host="a", traits={"required": ["CUSTOM_X"]}))
    assert client.move("vm", host="b").funnel[-1].step == "traits"
    assert hosts_of(client.move("vm")) == ["c"]
    client.schedule(request("fast", vcpu=8, host="b"))
    assert hosts_of(client.move("fast", flavor={"name": "ssd"})) == ["s"]
    client.confirm(["fast"])
    assert hosts_of(client.schedule(request("next", vcpu=8))) == ["b"]
    # Its route leads elsewhere, but its own shard comes first.
    client.adopt([request("old", host="a", flavor={"name": "ssd"})])
    assert hosts_of(client.reschedule("old")) == ["c"]


def test_an_affinity_group_takes_no_member_while_it_moves(cloud, client):
    client.schedule(request("one", host="a", **TOGETHER))
    client.move("one", host="b")
    assert "the group is moving" in client.schedule(request("two", **TOGETHER)).message
    assert cloud.findings() == ()
    client.confirm(["one"])
    assert hosts_of(client.schedule(request("two", **TOGETHER))) == ["b"]
    assert client.move("one").funnel[-1].step == "group"


def test_a_reschedule_takes_the_alternates_and_never_goes_back(cloud, client):
    client.report({"hosts": [host("d")]})
    [first] = client.schedule(request("vm", vcpu=8)).placements
    [new] = set("abcd") - {first.host, *first.alternates}
    client.report({"hosts": [host(new, vcpu=64, memory=1 << 20)]})
    assert (
        hosts_of(client.reschedule("vm", id="1")) == hosts_of(client.reschedule("vm", id="1")) == [first.alternates[0]]
    )
    client.schedule(request("filler", host=first.alternates[1]))
    assert hosts_of(client.reschedule("vm")) == [new]
    assert isinstance(client.reschedule("vm"), Refused)
    assert used(cloud) == {new: 8, first.alternates[1]: 1}


def test_a_reschedule_keeps_the_requested_host_of_a_member_of_a_split_group(client):
    client.adopt([request("old-a", host="a", **TOGETHER), request("old-b", host="b", **TOGETHER)])
    assert hosts_of(client.schedule(request("vm", host="a", **TOGETHER))) == ["a"]
    assert isinstance(client.reschedule("vm"), Refused)


def test_a_late_duplicate_does_nothing(cloud, client):
    client.schedule(request("vm", host="a"))
    client.move("vm", host="b", id="move")
    client.confirm(["vm"], id="confirm")
    assert hosts_of(client.move("vm", host="b", id="move")) == ["b"]
    client.resize("vm", {"VCPU": 2}, id="resize")
    client.resize("vm", {"VCPU": 3})
    assert client.resize("vm", {"VCPU": 2}, id="resize").error is ErrorCode.CONFLICT
    client.move("vm", host="c")
    assert hosts_of(client.confirm(["vm"], id="confirm")[0]) == ["b"]
    assert client.move("vm", host="b", id="move").error is ErrorCode.CONFLICT
    assert used(cloud) == {"b": 3, "c": 3}
    client.release(["vm"])
    assert [each.error for each in client.revert(["vm"]) + client.confirm(["vm"])] == [ErrorCode.CONFLICT] * 2
    assert used(cloud) == {}


def test_a_quota_counts_a_changing_instance_once_at_its_larger_size(cloud, client):
    client.schedule(request("vm", vcpu=4, project="shop"))
    assert client.resize("vm", {"VCPU": 7}).error is ErrorCode.OVER_QUOTA
    assert isinstance(client.resize("vm", {"VCPU": 5}), Placed)
    assert client.move("vm", resources={"VCPU": 7}).error is ErrorCode.OVER_QUOTA
    for ending in (client.revert, client.confirm):
        assert isinstance(client.move("vm", resources={"VCPU": 6}), Placed)
        assert "holds 6 VCPU" in client.schedule(request("more", project="shop")).message
        assert cloud.findings() == ()
        ending(["vm"])
    assert "holds 6 VCPU" in client.schedule(request("more", project="shop")).message
    assert isinstance(client.move("vm"), Placed)


def test_a_lease_expires_unless_it_is_confirmed(cloud, client):
    client.schedule_many([request("kept", "lost", host="a", lease=600), request("plain", host="b")])
    assert [state for _, _, state in states(cloud)] == ["leased", "leased", "placed"]
    assert client.move("lost").error is ErrorCode.CONFLICT
    client.resize("lost", {"VCPU": 2})
    client.move("plain", host="c", lease=600)
    assert hosts_of(client.confirm(["kept"])[0]) == ["a"]
    assert cloud.ledger.expire(record_history=True) == 0
    expire_leases(cloud)
    assert ["has expired" in each.message for each in client.confirm(["lost", "plain"])] == [True, True]
    wait_until(lambda: "lapse" in [account.operation for account in client.why("lost")], "the lease to lapse")
    assert (used(cloud), cloud.placed()) == ({"a": 1, "b": 1}, {"kept": "a", "plain": "b"})


def test_concurrent_moves_respect_their_group(cloud, client, concurrently):
    client.schedule_many([request("x", host="a", **APART), request("y", host="b", **APART)])
    for _ in range(3):
        answers = concurrently(*(lambda rival, name=name: rival.move(name) for name in "xyxy"))
        assert sorted(type(each).__name__ for each in answers) == ["Placed", "Placed", "Refused", "Refused"]
        assert used(cloud) == {"a": 1, "b": 1, "c": 1}
        client.revert(["x", "y"])


def test_concurrent_duplicates_of_a_reschedule_move_the_instance_once(client, concurrently):
    [first] = client.schedule(request("vm")).placements
    answers = concurrently(*[lambda rival: rival.reschedule("vm", id="once")] * 4)
    assert [hosts_of(each) for each in answers] == [[first.alternates[0]]] * 4


def test_concurrent_changes_keep_every_guarantee(cloud, concurrently):
    def churn(seed):
        def work(client):
            rng = random.Random(seed)
            for _ in range(25):
                name, size = rng.choice("xyz"), {"VCPU": rng.randint(1, 4)}
                answer = rng.choice(
                    [
                        lambda name, size: client.schedule(request(name, project="shop", **APART)),
                        client.resize,
                        lambda name, size: client.move(name, resources=size),
                        lambda name, size: client.reschedule(name),
                        lambda name, size: client.confirm([name])[0],
                        lambda name, size: client.revert([name])[0],
                        lambda name, size: client.release([name]),
                    ]
                )(name, size)
                assert getattr(answer, "error", "conflict") in ("conflict", "no_valid_host", "over_quota"), answer
                assert cloud.findings() == ()

        return work

    concurrently(*map(churn, range(4)))


@pytest.mark.parametrize("change", ["move", "reschedule"])
def test_a_release_follows_an_instance_that_changes_while_it_waits(deploy, mariadb, monkeypatch, change):
    cloud = deploy(mariadb.new_database())
    cloud.client.report(FLEET)
    cloud.client.schedule(request("vm"))

    def overtaken(*arguments):
        monkeypatch.undo()
        assert isinstance(getattr(cloud.client, change)("vm"), Placed)
        return node_locks.lock(*arguments)

    monkeypatch.setattr(node_locks, "lock", overtaken)
    assert cloud.client.release(["vm"]).released == ("vm",)
    assert used(cloud) == {}


def test_the_audit_finds_a_destination_with_no_source(deploy):
    cloud = deploy(audited=False)
    cloud.client.report(FLEET)
    cloud.client.schedule(request("vm"))
    cloud.client.move("vm")
    cloud.run_sql(claims.update().where(claims.c.state == "target").values(note='{"began_at": 1}'))
    assert [(each.level, each.check) for each in cloud.findings()] == [("notice", "move")]
    cloud.run_sql(claims.delete().where(claims.c.state == "placed"))
    assert ("fault", "move") in [(each.level, each.check) for each in cloud.findings()]
