"""On small random hosts, the engine places an instance exactly when some choice of CPUs and devices is valid."""

import random
from collections import Counter
from itertools import chain, count, product

import msgspec
import pytest

from harness import brute_force
from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.conf.plugin_catalog import catalog
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.numa.host_state import selection_fits
from shardsched.engine.numa.partitions import splits
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage, ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.numa.shared_cpus import can_supply
from shardsched.model.plugins import Rules


def some_host(rng):
    numbers, numa = count(), []
    nodes = rng.choice([1, 2, 2, 2, 3])
    for at in range(nodes):
        widths = rng.choice([[1], [2], [2], [1, 2]])
        cores = [[next(numbers) for _ in range(rng.choice(widths))] for _ in range(rng.randint(1, 5 - nodes))]
        cut = rng.randrange(len(cores))
        kinds = [("performance", 3000), ("performance", 2000), ("efficiency", 2500)][: rng.choice([1, 3])]
        numa.append(
            {
                "cores": cores,
                "memory_mb": 32,
                "huge_pages": rng.choice([[], [{"size_kb": 2048, "count": rng.randint(2, 8)}]]),
                "cache_clusters": [list(chain(*cores[:cut])), list(chain(*cores[cut:]))] if cut else [],
                "cpu_kinds": [dict(zip(("cpus", "type", "mhz"), (c, *rng.choice(kinds)), strict=True)) for c in cores],
                "devices": [
                    {"model": rng.choice(["gpu-a", "gpu-b"]), "id": f"{at}.{n}"} for n in range(rng.randrange(3))
                ],
            }
        )
    # The totals are ample, so that only the topology decides.
    resources = {"VCPU": {"total": 1000, "allocation_ratio": rng.choice([1.0, 2.0])}, "MEMORY_MB": 100_000}
    return {"name": "h", "resources": resources, "numa": numa, "reserved_cpus": rng.choice([[], [], [0]])}


def some_pool(rng, name, has_devices):
    kind = rng.choice(["exclusive"] * 6 + ["shared"] * 3 + ["system"])
    pool = {
        "name": name,
        "type": kind,
        "cpus": rng.choice([1, 1, 1, 2, 2, 3, 4] if kind == "exclusive" else [1, 1, 2]),
    }
    strength = rng.choice(["required", "required", "preferred"])
    attributes = {
        "same_cache": strength,
        "core_type": {strength: rng.choice(["performance", "efficiency"])},
        "min_mhz": {strength: rng.choice([2500, 3000])},
    }
    if kind == "exclusive":
        attributes |= {"spread": min(2, pool["cpus"]), "burst": pool["cpus"] + 1}
        pool |= {"siblings": strength} if rng.random() < 0.4 else {}
    if kind != "system":
        pool |= {field: value for field, value in attributes.items() if rng.random() < 0.17}
        pool |= {"near_devices": strength} if has_devices and rng.random() < 0.5 else {}
    return pool


def some_request(rng, name):
    devices = [
        {"model": rng.choice(["gpu-a", "gpu-*"]), "count": rng.choice([1, 1, 2]), "milli": rng.choice([400, 1000])}
        for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 2]))
    ]
    pools = [some_pool(rng, f"pool-{index}", bool(devices)) for index in range(rng.choice([0, 1, 1, 1, 2, 2]))]
    plain = rng.choice([0, 0, 0, 1] if pools else [1, 2])
    resources = {"VCPU": plain + sum(pool["cpus"] for pool in pools), "MEMORY_MB": rng.choice([2, 6, 14, 24])}
    request = {"instances": [name], "resources": resources, "cpu_pools": pools, "devices": devices}
    if any(pool["type"] != "system" for pool in pools) and rng.random() < 0.5:
        pages = {"huge_pages": {"size_kb": 2048}} if rng.random() < 0.3 else {}
        request["memory"] = {"policy": rng.choice(["bound", "preferred", "interleaved"])} | pages
    return request


@pytest.mark.parametrize("seed", range(2))
def test_the_fit_agrees_with_brute_force(seed):
    rng, outcomes = random.Random(seed), Counter()
    options = {name: option.default for name, option in catalog().options.items()}
    for _ in range(120):
        listed = some_host(rng)
        (host,), reference = parse_inventory({"hosts": [listed]}).hosts, brute_force.Host(listed)
        table, usage, plans = HostTable(), NodeUsage(), {}
        table.apply(ShardDelta((Node(1, "h", host.resources, topology=host.topology),), {1: usage}))
        engine = Engine("default", table, Framework(Rules((), (), options), CONSTRAINTS))
        for name in map(str, range(12)):
            if plans and rng.random() < 0.4:
                engine.withdraw(plans.pop(gone := rng.choice(sorted(plans))))
                del reference.held[gone]
            sent = some_request(rng, name)
            before = msgspec.structs.replace(usage, used=dict(usage.used))
            outcome = engine.decide(parse_request(sent))
            case = listed, reference.held, sent, outcome
            assert isinstance(outcome, Plan) == reference.fits(sent), case
            outcomes[type(outcome).__name__] += 1
            if isinstance(outcome, Plan):
                (pick,) = outcome.selections
                assert pick.assignment is None or reference.accepts(sent, pick.assignment), case
                assert selection_fits(pick, before, outcome.request.resources), case
                plans[name], reference.held[name] = outcome, (sent, pick.assignment)
        for plan in plans.values():
            engine.withdraw(plan)
        assert usage == NodeUsage()
    assert min(outcomes["Plan"], outcomes["Refused"]) > 300


def test_overlapping_shared_cpu_guarantees_agree_with_halls_condition():
    rng = random.Random(0)
    for _ in range(2000):
        cpus, owed = rng.getrandbits(9), [(rng.getrandbits(9), rng.randint(0, 2)) for _ in range(rng.randint(1, 4))]
        promises = [(brute_force.members(mask), amount) for mask, amount in owed]
        assert can_supply(cpus, owed) == brute_force.can_serve(brute_force.members(cpus), promises)


def test_splits_are_complete_and_fill_the_first_parts_first():
    for most, least, total in product(product(range(4), repeat=3), (0, 1), range(10)):
        every = [parts for parts in product(*(range(least, bound + 1) for bound in most)) if sum(parts) == total]
        assert list(splits(total, most, least)) == sorted(every, reverse=True)
