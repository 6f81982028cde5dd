"""Workers that race for the same CPUs, pages and devices."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness.deployments import request
from harness.machines import cpus_in, numa_host, pool, pool_request
from shardsched.api import Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.conf.rules import resolve
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.db.claims.commit import FencingToken
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.plan import Plan

PARTS = {"huge_pages": [{"size_kb": 2048, "count": 8}], "devices": [{"model": "gpu", "count": 2}]}
HOSTS = [numa_host(name, each=[PARTS, PARTS], reserved_cpus=[0, 8]) for name in ("a", "b")]


def some_request(rng, name):
    if rng.random() < 0.2:
        return request(name, vcpu=rng.randint(1, 3))
    pools = [pool(rng.randint(1, 3), siblings=rng.choice([None, "required"]), burst=rng.choice([None, 4]))]
    pools += [pool(1, "side", "shared")] * rng.randrange(2)
    memory = rng.choice([None, {"policy": "bound", "huge_pages": {"size_kb": 2048}}])
    devices = [{"model": "gpu", "milli": rng.choice([400, 1000])}] * rng.randrange(2)
    return pool_request(name, *pools, memory_mb=10, memory=memory, devices=devices)


def check_nothing_is_given_twice(client):
    allocations = list(client.allocations())
    for name in ("a", "b"):
        here, sets = [each for each in allocations if each.host == name], client.cpusets(name)
        pinned = [cpu for each in here for cpu in cpus_in(each.cpusets.get("app", ""))]
        assert sorted([*pinned, *cpus_in(sets.shared), *cpus_in(sets.reserved)]) == list(range(16))
        guaranteed = sum("side" in each.cpusets if each.cpusets else each.resources["VCPU"] for each in here)
        assert guaranteed <= len(cpus_in(sets.shared))
        pages, milli = Counter(), Counter()
        for each in here:
            pages.update(each.huge_pages)
            milli.update({device.id: device.milli for device in each.devices})
        assert max(pages.values(), default=0) <= 8
        assert max(milli.values(), default=0) <= 1000
    return allocations


def test_the_commit_rejects_plans_made_on_stale_state(deploy, database_url):
    """Each plan is made on a view that is some claims old, so every run has the same races."""
    cloud, rng, accepted = deploy(database_url), random.Random(0), Counter()
    cloud.client.report({"hosts": HOSTS})
    ledger, rules = cloud.ledger, resolve(cloud.loaded.settings.rules, "default", ()).rules
    registration = ledger.workers.register("default", "racer")
    for turn in range(12):
        view, plans = ledger.shard_view("default"), []
        for racer in range(5):
            table = HostTable()
            table.apply(ledger.shard_view("default").refresh())
            plans.append(
                Engine("default", table, Framework(rules, CONSTRAINTS)).decide(
                    parse_request(some_request(rng, f"{turn}-{racer}"))
                )
            )
        view.refresh()
        if plans := [plan for plan in plans if isinstance(plan, Plan)]:
            token = FencingToken(registration, 0, ledger.now() + 60, view.head_of(registration.name))
            accepted.update(ledger.claim(plans, token).accepted)
        placed = check_nothing_is_given_twice(cloud.client)
        cloud.client.release([each.instance for each in placed if rng.random() < 0.3])
    assert min(accepted[True], accepted[False]) >= 5


def test_racing_workers_never_assign_a_cpu_page_or_device_twice(deploy, database_url):
    clouds = [deploy(database_url) for _ in range(3)]
    clouds[0].client.report({"hosts": HOSTS})

    def churn(number):
        rng, client, answers = random.Random(number), clouds[number].client, {}
        for step in range(25):
            decision = client.schedule(some_request(rng, name := f"{number}-{step}"))
            assert isinstance(decision, Placed | Refused), decision
            if isinstance(decision, Placed):
                answers[name] = decision.placements[0].cpusets
            if len(answers) > 3:
                client.release([gone := rng.choice(sorted(answers))])
                del answers[gone]
            assert clouds[number].findings() == ()
        return answers

    with ThreadPoolExecutor(len(clouds)) as threads:
        answered = {name: sets for some in threads.map(churn, range(len(clouds))) for name, sets in some.items()}
    assert {each.instance: each.cpusets for each in check_nothing_is_given_twice(clouds[0].client)} == answered
    assert answered
