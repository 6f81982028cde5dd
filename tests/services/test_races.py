"""Many callers and several worker processes, on each database, on a Galera cluster and over quorum queues."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployments import host, request, shard
from harness.servers.rabbitmq import vhost_of
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.cli.wiring import open_scheduler

CALLERS = 32
CONFIG = """
[router]
routes = any
[route:any]
shard = left, right
[shard:left]
ram_weight_multiplier = -1
cpu_weight_multiplier = -1
"""
QUORUM_QUEUES = """
[oslo_messaging_rabbit]
rabbit_quorum_queue = true
rabbit_transient_quorum_queue = true
rabbit_stream_fanout = true
rabbit_qos_prefetch_count = 1
amqp_durable_queues = true
"""


def race(cloud, requests):
    with ThreadPoolExecutor(CALLERS) as callers:
        return list(callers.map(cloud.client.schedule, requests))


def test_racing_workers_fill_a_fleet_exactly(deploy, database_url, transport_url):
    cloud = deploy(database_url, transport_url, CONFIG)
    cloud.start_all(routers=2, left=2, right=2)
    check_races(cloud)


@pytest.mark.timeout(400)
def test_workers_race_through_different_servers_of_a_galera_cluster(galera, deploy, transport_url):
    urls = galera.new_database()
    cloud = deploy(urls[0], transport_url, CONFIG)
    services = [(("worker", "--shard", name), url) for name in ("left", "right") for url in urls]
    services += [(("router",), url) for url in urls[1:]]
    for process in [cloud.start(*command, env={"OS_DATABASE__CONNECTION": url}) for command, url in services]:
        cloud.wait_for_log(process, "Serving the ")
    check_races(cloud)
    # Otherwise the servers never raced, and the test proves nothing.
    assert sum(galera.counts("wsrep_local_cert_failures") + galera.counts("wsrep_local_bf_aborts")) > 0


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_workers_race_over_quorum_queues(deploy, mariadb, rabbitmq, transport_url):
    cloud = deploy(mariadb.new_database(), transport_url, CONFIG + QUORUM_QUEUES)
    cloud.start_all(routers=2, left=2, right=2)
    cloud.client = cloud.enter_context(open_scheduler(cloud.loaded))
    check_races(cloud)
    kinds = rabbitmq.control("list_queues", "--vhost", vhost_of(transport_url), "type")
    assert set(kinds.split()) == {"quorum", "stream"}


def check_races(cloud):
    names = [f"h{number}" for number in range(20)]
    aggregates = [shard("left", names[:10]), shard("right", names[10:])]
    cloud.client.report({"hosts": [host(name, vcpu=16) for name in names], "aggregates": aggregates})
    shuffle = random.Random(1).shuffle

    # Each group asks for more than its rule allows, and the fleet has room for all that the rules do allow.
    groups = {
        "apart": ({"policy": "anti-affinity"}, 30, 20),
        "pairs": ({"policy": "anti-affinity", "max_per_host": 2}, 50, 40),
        "together": ({"policy": "affinity", "max_per_host": 6}, 12, 6),
    }
    grouped = [
        request(f"{name}-{number}", group={"name": name} | rule)
        for name, (rule, sent, _) in groups.items()
        for number in range(sent)
    ]
    shuffle(grouped)
    decisions = race(cloud, grouped)
    where = cloud.placed()
    on_hosts = {name: Counter(at for each, at in where.items() if each.startswith(name)) for name in groups}
    assert on_hosts["apart"] == dict.fromkeys(names, 1)
    assert on_hosts["pairs"] == dict.fromkeys(names, 2)
    assert list(on_hosts["together"].values()) == [6]

    # Then request twice the remaining capacity, sending every request twice at once.
    singles = [request(f"single-{number}") for number in range(2 * (20 * 16 - len(where)))]
    filling = [copy for single in singles for copy in (single, single)]
    decisions += race(cloud, filling)

    assert {type(decision) for decision in decisions} == {Placed, Refused}
    assert {decision.error for decision in decisions if isinstance(decision, Refused)} == {ErrorCode.NO_VALID_HOST}
    where = cloud.placed()
    assert Counter(where.values()) == dict.fromkeys(names, 16)
    for sent, decision in zip(grouped + filling, decisions, strict=True):
        answered = decision.placements[0].host if isinstance(decision, Placed) else None
        assert answered == where.get(sent["instances"][0])
    assert cloud.findings() == ()

    # The instances exactly fill the capacity, so any refusal would be wrong.
    cloud.client.release(list(where))
    exact = race(cloud, [request(f"a-{number}", f"b-{number}") for number in range(60)])
    exact += race(cloud, [request(f"c-{number}") for number in range(20 * 16 - 120)])
    assert [decision for decision in exact if not isinstance(decision, Placed)] == []
    assert Counter(cloud.placed().values()) == dict.fromkeys(names, 16)
