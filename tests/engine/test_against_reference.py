"""Generated fleets and requests, with hosts changing in between, decided by the engine and by the reference."""

import itertools
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.reference import FILTERS, WEIGHERS, Reference
from shardsched.api import Flavor, Group, Refused, Request, Resource, Traits
from shardsched.api.fleet import Delta, Node, Usage
from shardsched.api.plugins import Rules
from shardsched.engine.cycle import Engine
from shardsched.engine.table import HostTable

METADATA = {
    "availability_zone": ["az1", "az2"],
    "filter_tenant_id": ["a", "b, c"],
    "filter_tenant_id_2": ["b"],
    "instance_type": ["small", "large, small"],
    "ssd": ["true", "false, 4", "8"],
    "max_instances_per_host": ["1", "3", "many"],
    "ram_weight_multiplier": ["-2", "0.5", "heavy"],
}
SPECS = [{"ssd": "true"}, {"aggregate_instance_extra_specs:ssd": ">= 5"}, {"ssd": "<or> 4 <or> 8"}, {"hw:x": "y"}]
GROUPS = [
    Group("together", "affinity"),
    Group("capped", "affinity", 3),
    Group("apart", "anti-affinity"),
    Group("pairs", "anti-affinity", 2),
    Group("near", "soft-affinity"),
    Group("far", "soft-anti-affinity"),
]


def seldom(dice, choices, usual=None, chance=0.15):
    return dice.choice(choices) if dice.random() < chance else usual


def make_node(dice, node_id):
    def resource(totals):
        return Resource(
            total=dice.choice(totals),
            reserved=seldom(dice, [1, 2], 0),
            allocation_ratio=seldom(dice, [0.5, 1.5, 4.0], 1.0, 0.4),
            min_unit=seldom(dice, [2], 1, 0.05),
            max_unit=seldom(dice, [2, 64], None, 0.1),
            step_size=seldom(dice, [2], 1, 0.05),
        )

    resources = {"VCPU": resource([4, 8, 16]), "MEMORY_MB": resource([8, 16, 32])}
    resources |= {name: resource([2, 10]) for name in ("DISK_GB", "VGPU") if dice.random() < 0.6}
    metadata = {key: frozenset(dice.choices(choices, k=2)) for key, choices in METADATA.items() if dice.random() < 0.3}
    traits = frozenset(trait for trait in "XY" if dice.random() < 0.5)
    # Every fourth node shares its host with the one before it.
    host = f"h{node_id - (node_id % 4 == 0)}"
    return Node(node_id, host, resources, enabled=dice.random() < 0.9, traits=traits, metadata=metadata)


def make_request(dice, number):
    resources = {"VCPU": dice.choice([1, 2, 4]), "MEMORY_MB": dice.choice([0, 2, 4])}
    return Request(
        instances=tuple(f"i{number}-{each}" for each in range(dice.choice([1, 1, 2, 3]))),
        resources=resources | seldom(dice, [{"DISK_GB": 2}, {"VGPU": 1}], {}, 0.3),
        flavor=Flavor(dice.choice([None, "small", "large"]), seldom(dice, SPECS, {})),
        project=dice.choice(["a", "b"]),
        zone=seldom(dice, ["az1", "az2", "nowhere"]),
        traits=seldom(dice, [Traits(("X",)), Traits((), ("Y",)), Traits(("X",), ("Y",))], Traits()),
        host=seldom(dice, ["h1", "h2"], None, 0.05),
        exclude=seldom(dice, [("h1",), ("h2", "h3")], ()),
        group=seldom(dice, GROUPS, None, 0.6),
    )


def make_rules(dice):
    options = {option: dice.choice([-1.0, 0.0, 1.0, 2.5]) for option, _, _ in WEIGHERS.values()}
    return Rules(
        filters=tuple(name for name in FILTERS if dice.random() < 0.4),
        weighers=tuple(name for name in WEIGHERS if dice.random() < 0.8),
        options=options | {"max_instances_per_host": dice.choice([2, 4])},
        random_seed=1,
    )


class Story:
    def __init__(self, dice):
        self.dice, self.ids, self.plans, self.seen = dice, itertools.count(1), [], Counter()
        self.reference = Reference([], make_rules(dice))
        self.hosts = HostTable()
        self.engine = Engine("s", self.hosts, self.reference.rules)
        self.put([make_node(dice, next(self.ids)) for _ in range(dice.randrange(7))])

    def put(self, nodes):
        usage = {node.id: Usage() for node in nodes}
        for on, request in self.reference.placed:
            if on.id in usage:
                usage[on.id].add(request.resources)
        self.reference.nodes = [node for node in self.reference.nodes if node.id not in usage] + nodes
        self.hosts.apply(Delta(tuple(nodes), usage))

    def change_fleet(self):
        nodes, dice = self.reference.nodes, self.dice
        empty = [node for node in nodes if not self.reference.instances(node)]
        if empty and dice.random() < 0.3:
            nodes.remove(gone := dice.choice(empty))
            self.hosts.apply(Delta(removed=(gone.id,)))
        else:
            self.put([make_node(dice, dice.choice(nodes).id if nodes and dice.random() < 0.5 else next(self.ids))])

    def withdraw(self):
        plan = self.plans.pop(self.dice.randrange(len(self.plans)))
        self.engine.withdraw(plan)
        self.reference.placed = [each for each in self.reference.placed if each[1] is not plan.request]

    def decide(self, request):
        reference = self.reference
        possible = reference.can_place(request, len(request.instances))
        trial = self.engine.explain(request)
        outcome = self.engine.decide(request)
        assert trial.fits == possible == (not isinstance(outcome, Refused))
        if not possible:
            counts = [step.left for step in outcome.funnel]
            assert counts == sorted(set(counts), reverse=True)
            assert (counts[0], counts[-1]) == (len(reference.nodes), 0)
            self.seen[outcome.funnel[-1].step] += 1
            return
        assert trial.best[0].host == outcome.picks[0].node.host
        for position, pick in enumerate(outcome.picks):
            scores = reference.scores(request)
            assert pick.node.id in scores
            # The first pick of several under affinity is made among the hosts that can take them all.
            if position or len(outcome.picks) == 1 or request.group is None or request.group.policy != "affinity":
                assert scores[pick.node.id] == pytest.approx(max(scores.values()))
                if not position:
                    assert trial.best[0].score == pytest.approx(max(scores.values()))
                    assert trial.funnel[-1].left == len(scores)
            reference.add(pick.node, request)
        taken = {pick.node.host for pick in outcome.picks}
        others = [scores[node.id] for node in reference.nodes if node.id in scores and node.host not in taken]
        alternates = [scores[node.id] for node in outcome.picks[-1].alternates]
        assert alternates == pytest.approx(sorted(others, reverse=True)[:2])
        self.plans.append(outcome)
        self.seen["placed"] += 1

    def run(self):
        for number in range(25):
            roll = self.dice.random()
            if roll < 0.15:
                self.change_fleet()
            elif roll < 0.25 and self.plans:
                self.withdraw()
            elif roll < 0.4 and self.plans:
                self.decide(msgspec.structs.replace(self.plans[-1].request, instances=(f"again-{number}",)))
            else:
                self.decide(make_request(self.dice, number))


def test_the_engine_decides_as_the_reference_does():
    seen = Counter()

    @settings(max_examples=300)
    @given(st.randoms(use_true_random=True))
    def check(dice):
        story = Story(dice)
        story.run()
        seen.update(story.seen)

    check()
    assert seen["placed"] > 1000
    steps = {"shard", "host", "enabled", "exclude", "zone", "traits", "group", "VCPU", "VGPU", "overfull", *FILTERS}
    assert steps <= set(seen)
