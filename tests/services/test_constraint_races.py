"""Workers of two shards race for racks that both shards have hosts in."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployments import host, request, shard, wait_until
from shardsched.api import Placed, Refused

CONFIG = "[router]\nroutes = any\n[route:any]\nshard = left, right\n"
RACKS = 4
ROUNDS = 6
CAT, DOG = {"pet": "cat"}, {"pet": "dog"}
# Each rule has the request's fields and the number of requests.
RULES = {
    "apart": ({"group": {"name": "apart", "policy": "anti-affinity", "over": "rack"}}, 6),
    "together": ({"group": {"name": "together", "policy": "affinity", "over": "rack"}}, 4),
    "even": ({"group": {"name": "even"}, "spread": [{"over": "rack"}]}, 8),
    "flock": ({"labels": {"bird": "y"}, "affinity": [{"selector": "bird", "over": "rack"}]}, 4),
    "loner": ({"labels": {"loner": "y"}, "anti_affinity": [{"selector": "loner=y"}], "host_selector": "rack=r0"}, 4),
    # Only one side states this rule, and both want one rack.
    "cat": ({"labels": CAT, "anti_affinity": [{"selector": DOG, "over": "rack"}], "host_selector": "rack=r1"}, 3),
    "dog": ({"labels": DOG, "host_selector": "rack=r1"}, 3),
}


def test_racing_workers_break_no_constraint(deploy, database_url, transport_url):
    cloud = deploy(database_url, transport_url, CONFIG)
    cloud.start_all(routers=1, left=2, right=1)
    check_races(cloud)


@pytest.mark.timeout(400)
def test_workers_on_different_galera_servers_break_no_constraint(galera, deploy, transport_url):
    urls = galera.new_database()
    cloud = deploy(urls[0], transport_url, CONFIG)
    commands = [("router",), ("worker", "--shard", "left"), ("worker", "--shard", "right")]
    for process in [
        cloud.start(*it, env={"OS_DATABASE__CONNECTION": urls[n % len(urls)]}) for n, it in enumerate(commands)
    ]:
        cloud.wait_for_log(process, "Serving the ")
    check_races(cloud)


def check_races(cloud):
    names = {side: [f"{side}-{rack}" for rack in range(RACKS)] for side in ("left", "right")}
    hosts = [host(name, vcpu=500, labels={"rack": f"r{name[-1]}"}) for some in names.values() for name in some]
    daemons = [{"name": "logs", "resources": {"VCPU": 1}}]
    aggregates = [shard(side, some) for side, some in names.items()]
    cloud.client.report({"hosts": hosts, "aggregates": aggregates, "daemon_sets": daemons})
    shuffle, sent = random.Random(1).shuffle, []
    for project in range(ROUNDS):
        # Rules apply only within a project, so a new project makes each round independent.
        for rules in (["apart"], ["together"], ["even"], ["flock"], ["loner"], ["cat", "dog"]):
            rivals = [
                request(f"{rule}/{project}/{number}", project=str(project), **RULES[rule][0])
                for rule in rules
                for number in range(RULES[rule][1])
            ]
            shuffle(rivals)
            sent += rivals
    with ThreadPoolExecutor(8) as callers:
        assert {type(decision) for decision in callers.map(cloud.client.schedule, sent)} == {Placed, Refused}

    where = cloud.placed()
    for project in range(ROUNDS):
        racks = {
            rule: Counter(at[-1] for name, at in where.items() if name.startswith(f"{rule}/{project}/"))
            for rule in RULES
        }
        assert list(racks["apart"].values()) == [1] * RACKS
        assert list(racks["even"].values()) == [2] * RACKS
        assert list(racks["together"].values()) == list(racks["flock"].values()) == [4]
        assert racks["loner"] == {"0": 2}
        assert sorted([racks["cat"].total(), racks["dog"].total()]) == [0, 3]
    wanted = {f"daemon:logs@{each['name']}": each["name"] for each in hosts}
    wait_until(lambda: wanted.items() <= cloud.placed().items(), "the daemons")
    assert cloud.findings() == ()
