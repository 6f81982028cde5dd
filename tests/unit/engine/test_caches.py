"""An engine's cached masks and best hosts give the same plans as a full scan, while a large fleet fills up."""

import random

import pytest

from shardsched.api import Request, Resource
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage, ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.plugins import Rules

NODES = 200


def make_table(rng, memory_sizes):
    sizes = [(rng.choice((4, 8)), rng.randrange(16, 16 + memory_sizes)) for _ in range(NODES)]
    nodes = [
        Node(number, f"h{number}", {"VCPU": Resource(vcpu), "MEMORY_MB": Resource(memory)})
        for number, (vcpu, memory) in enumerate(sizes)
    ]
    hosts = HostTable()
    hosts.apply(ShardDelta(tuple(nodes), {node.id: NodeUsage() for node in nodes}))
    return hosts


@pytest.mark.parametrize("multiplier", [1.0, -1.0], ids=["spreading", "stacking"])
@pytest.mark.parametrize("memory_sizes", [1, 30, 10_000], ids=["many ties", "some ties", "few ties"])
def test_a_long_lived_engine_plans_as_a_new_one_does(multiplier, memory_sizes):
    options = {"ram_weight_multiplier": multiplier, "cpu_weight_multiplier": multiplier}
    framework = Framework(
        Rules(filters=(), weighers=("RAMWeigher", "CPUWeigher"), options=options, random_seed=1), CONSTRAINTS
    )
    rng = random.Random(0)
    hosts, plans, refusals = make_table(rng, memory_sizes), [], 0
    engine = Engine("s", hosts, framework)
    for number in range(700):
        if plans and rng.random() < 0.02:
            engine.withdraw(plans.pop(rng.randrange(len(plans))))
        request = Request((f"vm-{number}",), {"VCPU": rng.choice((1, 2, 4)), "MEMORY_MB": rng.choice((1, 6))})
        # The comparison runs on a copy, because withdrawing a plan would clear the caches under test.
        copy = HostTable()
        usage = {node.id: hosts.usage(row) for row, node in enumerate(hosts.nodes)}
        is_compared = number % 5 == 0
        if is_compared:
            copied = {node_id: NodeUsage(dict(each.used), each.instances) for node_id, each in usage.items()}
            copy.apply(ShardDelta(tuple(hosts.nodes), copied))
        outcome = engine.decide(request)
        if is_compared:
            assert outcome == Engine("s", copy, framework).decide(request)
        if isinstance(outcome, Plan):
            plans.append(outcome)
        else:
            refusals += 1
    assert refusals > 0
    assert not any(hosts.usage(row).used_in_overfull_classes(node.resources) for row, node in enumerate(hosts.nodes))
