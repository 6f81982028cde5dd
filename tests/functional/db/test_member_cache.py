"""A member cache that follows other processes' commits must equal one that reads everything again."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.deployments import host, hosts_of, request, shard
from harness.pausable import routes
from shardsched.api.validation.requests import parse_request
from shardsched.cli.wiring import build_database
from shardsched.db.affinity import changed_hosts, label_index, member_cache

HOSTS = [f"h{number}" for number in range(8)]
RULES = [
    {"labels": {"app": "web"}},
    {"labels": {"app": "db"}, "group": {"name": "db"}},
    {"group": {"name": "plain"}},
    {"group": {"name": "mixed"}},
    {"group": {"name": "mixed", "policy": "soft-anti-affinity"}},
    {},
]
PARSED = [parse_request(request("any", **rules)) for rules in RULES]
LABEL_SET_KEYS = {key for each in PARSED if (key := label_index.key_of(each))}
GROUP_KEYS = {key for each in PARSED if (key := each.group_key)}


@pytest.fixture
def cloud(deploy, database_url, monkeypatch):
    # Otherwise a cache this small would always read everything again.
    monkeypatch.setattr(member_cache, "_MEMBERS_PER_CHANGED_NODE", 0.01)
    cloud = deploy(database_url, config=routes(other=None))
    hosts = [host(name, vcpu=1000, labels={"rack": name}) for name in HOSTS]
    cloud.client.report({"hosts": hosts, "aggregates": [shard("other", HOSTS[4:])]})
    cloud.client.adopt([request("stays", host="h0", **RULES[0])])
    with closing(build_database(cloud.loaded.settings)) as cloud.database:
        yield cloud


def read(cloud, cache):
    def work(connection):
        label_sets = cache.read_label_sets(connection, LABEL_SET_KEYS)
        groups = cache.read_groups(connection, GROUP_KEYS)
        hosts = {
            name for by_host in (*label_sets.values(), *(it.by_host for it in groups.values())) for name in by_host
        }
        return label_sets, groups, {name: cache.host_cache.labels.labels(name) for name in hosts}

    return cloud.database.read(work)


def read_afresh(cloud):
    return read(cloud, member_cache.MemberCache(member_cache.HostLabelCache()))


def random_changes(client, seed, count):
    """Make `count` changes, and yield after each. A change that does not apply is refused, which does no harm."""
    rng = random.Random(seed)
    for _ in range(count):
        name, target = f"vm-{seed}-{rng.randrange(8)}", rng.choice(HOSTS)
        sent = request(name, id=f"r{rng.getrandbits(32)}", host=target, **rng.choice(RULES))
        place, adopt = (client.schedule, sent), (client.adopt, [sent])
        relabel = client.report, {"hosts": [host(target, vcpu=1000, labels={"rack": str(rng.random())})]}
        move = (lambda instance: client.move(instance, host=target)), name  # noqa: B023
        others = [(call, [name]) for call in (client.release, client.confirm, client.revert)]
        call, argument = rng.choice([place, adopt, move, *others] * 3 + [relabel])
        call(argument)
        yield


def test_the_cache_equals_a_fresh_read_after_every_change(cloud):
    every_time, now_and_then = cloud.ledger.member_cache(), cloud.ledger.member_cache()
    for step, _ in enumerate(random_changes(cloud.client, 0, 100)):
        expected = read_afresh(cloud)
        assert read(cloud, every_time) == expected
        assert step % 5 or read(cloud, now_and_then) == expected


def test_a_cache_that_was_read_during_commits_ends_up_right(cloud):
    cache, barrier = cloud.ledger.member_cache(), threading.Barrier(2)

    def change(changes):
        barrier.wait()
        list(changes)

    with ThreadPoolExecutor(2) as pool:
        for turn in range(4):
            writers = [pool.submit(change, random_changes(cloud.client, 2 * turn + side, 12)) for side in (0, 1)]
            while not all(writer.done() for writer in writers):
                read(cloud, cache)
            assert [writer.result() for writer in writers] == [None, None]
            assert read(cloud, cache) == read_afresh(cloud)


def test_a_commit_between_the_heads_and_the_recount_is_counted_once(cloud, monkeypatch):
    cache, read_changes = cloud.ledger.member_cache(), member_cache.changed_hosts.read
    read(cloud, cache)
    cloud.client.adopt([request("before", host="h5", **RULES[1])])
    late = [request(f"late-{name}", host=name, **RULES[1]) for name in ("h5", "h6")]

    def read_after_a_commit(*arguments):
        cloud.client.adopt(late)
        return read_changes(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(member_cache.changed_hosts, "read", read_after_a_commit)
        read(cloud, cache)
    label_sets, groups, _ = read(cloud, cache)
    assert label_sets[label_index.key_of(PARSED[1])] == groups[PARSED[1].group_key].by_host == {"h5": 2, "h6": 1}


def test_an_affinity_group_is_not_seen_split_when_its_move_is_confirmed_during_a_recount(cloud, monkeypatch):
    member = request("member", group={"name": "together", "policy": "affinity", "over": "rack"})
    key, cache, read_changes = parse_request(member).group_key, cloud.ledger.member_cache(), changed_hosts.read
    cloud.client.adopt([member | {"host": "h1"}])

    def read_group():
        return cloud.database.read(lambda connection: cache.read_groups(connection, {key}))[key].by_host

    def read_after_the_confirmation(*arguments):
        cloud.client.confirm(["member"])
        return read_changes(*arguments)

    assert read_group() == {"h1": 1}
    assert hosts_of(cloud.client.move("member", host="h2")) == ["h2"]
    monkeypatch.setattr(changed_hosts, "read", read_after_the_confirmation)
    assert read_group() == {"h2": 1}


def test_another_shards_commit_does_not_make_the_cache_read_everything(cloud, monkeypatch):
    cache = cloud.ledger.member_cache()
    read(cloud, cache)
    cloud.client.schedule(request("elsewhere", host="h7", **RULES[1]))
    expected = read_afresh(cloud)
    monkeypatch.delattr(member_cache, "_NODES_BY_LABEL_SET")
    monkeypatch.delattr(member_cache, "_NODES_BY_GROUP")
    assert read(cloud, cache) == expected
