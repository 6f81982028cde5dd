"""Compares the engine with the reference implementation, on generated fleets, requests and host changes."""

import dataclasses
import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from harness import reference_constraints
from harness.reference import FILTERS, WEIGHERS, Reference
from harness.reference_constraints import ALLOCATION_WEIGHERS, OPTIONS
from shardsched.api import Affinity, Flavor, Group, Preference, Refused, Request, Resource, Spread, Traits
from shardsched.constraints.base import ProposedClaim
from shardsched.constraints.hosts.host_selector import HostSelector
from shardsched.constraints.hosts.taints import Taints
from shardsched.constraints.instances.domain_rules import DomainAffinity, DomainAntiAffinity
from shardsched.constraints.instances.spread import TopologySpread
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage, PlacedInstance, ShardDelta
from shardsched.model.hosts.plan import Plan, Selection
from shardsched.model.plugins import Rules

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


SEED_WITH_AN_ALTERNATE_ON_THE_CHOSEN_HOST = 5488


def rarely(rng, choices, usual=None, chance=0.15):
    return rng.choice(choices) if rng.random() < chance else usual


def make_node(rng, node_id):
    def resource(totals):
        return Resource(
            total=rng.choice(totals),
            reserved=rarely(rng, [1, 2], 0),
            allocation_ratio=rarely(rng, [0.5, 1.5, 4.0], 1.0, 0.4),
            min_unit=rarely(rng, [2], 1, 0.05),
            max_unit=rarely(rng, [2, 64], None, 0.1),
            step_size=rarely(rng, [2], 1, 0.05),
        )

    resources = {"VCPU": resource([4, 8, 16]), "MEMORY_MB": resource([8, 16, 32])}
    resources |= {name: resource([2, 10]) for name in ("DISK_GB", "VGPU") if rng.random() < 0.6}
    metadata = {key: frozenset(rng.choices(choices, k=2)) for key, choices in METADATA.items() if rng.random() < 0.3}
    traits = frozenset(trait for trait in "XY" if rng.random() < 0.5)
    # Every fourth node shares its host with the one before it.
    host = f"h{node_id - (node_id % 4 == 0)}"
    return Node(node_id, host, resources, enabled=rng.random() < 0.9, traits=traits, metadata=metadata)


def make_request(rng, number):
    resources = {"VCPU": rng.choice([1, 2, 4]), "MEMORY_MB": rng.choice([0, 2, 4])}
    return Request(
        instances=tuple(f"i{number}-{each}" for each in range(rng.choice([1, 1, 2, 3]))),
        resources=resources | rarely(rng, [{"DISK_GB": 2}, {"VGPU": 1}], {}, 0.3),
        flavor=Flavor(rng.choice([None, "small", "large"]), rarely(rng, SPECS, {})),
        project=rng.choice(["a", "b"]),
        zone=rarely(rng, ["az1", "az2", "nowhere"]),
        traits=rarely(rng, [Traits(("X",)), Traits((), ("Y",)), Traits(("X",), ("Y",))], Traits()),
        host=rarely(rng, ["h1", "h2"], None, 0.05),
        exclude=rarely(rng, [("h1",), ("h2", "h3")], ()),
        group=rarely(rng, GROUPS, None, 0.6),
    )


def make_rules(rng):
    options = {option: rng.choice([-1.0, 0.0, 1.0, 2.5]) for option, _, _ in WEIGHERS.values()}
    return Rules(
        filters=tuple(name for name in FILTERS if rng.random() < 0.4),
        weighers=tuple(name for name in WEIGHERS if rng.random() < (0.2 if name in ALLOCATION_WEIGHERS else 0.8)),
        options=options | OPTIONS | {"max_instances_per_host": rng.choice([2, 4])},
        random_seed=1,
    )


class Scenario:
    def __init__(self, rng):
        self.rng, self.ids, self.plans, self.seen = rng, itertools.count(1), [], Counter()
        self.reference = Reference([], make_rules(rng))
        self.hosts = HostTable()
        self.engine = Engine("s", self.hosts, Framework(self.reference.rules, CONSTRAINTS))
        self.put([self.make_node(next(self.ids)) for _ in range(rng.randrange(7))])

    def make_node(self, node_id):
        return make_node(self.rng, node_id)

    def make_request(self, number):
        return make_request(self.rng, number)

    def is_searched_in_full(self, request):
        return True

    def put(self, nodes):
        usage = {node.id: NodeUsage() for node in nodes}
        for on, request in self.reference.placed:
            if on.id in usage:
                usage[on.id].add(request.resources)
        self.reference.nodes = [node for node in self.reference.nodes if node.id not in usage] + nodes
        renewed = {node.id: node for node in nodes}
        self.reference.placed = [(renewed.get(on.id, on), request) for on, request in self.reference.placed]
        self.hosts.apply(ShardDelta(tuple(nodes), usage))

    def change_fleet(self):
        nodes, rng = self.reference.nodes, self.rng
        empty = [node for node in nodes if not self.reference.instances(node)]
        if empty and rng.random() < 0.3:
            nodes.remove(gone := rng.choice(empty))
            self.hosts.apply(ShardDelta(removed=(gone.id,)))
        else:
            self.put([self.make_node(rng.choice(nodes).id if nodes and rng.random() < 0.5 else next(self.ids))])

    def withdraw(self):
        plan = self.plans.pop(self.rng.randrange(len(self.plans)))
        self.engine.withdraw(plan)
        self.reference.placed = [each for each in self.reference.placed if each[1] is not plan.request]

    def decide(self, request):
        reference = self.reference
        possible = reference.can_place(request, len(request.instances))
        trial = self.engine.explain(request)
        outcome = self.engine.decide(request)
        assert trial.fits == (not isinstance(outcome, Refused))
        assert trial.fits == possible or (possible and not self.is_searched_in_full(request))
        if not trial.fits:
            counts = [step.left for step in outcome.funnel]
            assert counts == sorted(set(counts), reverse=True)
            assert (counts[0], counts[-1]) == (len(reference.nodes), 0)
            self.seen[outcome.funnel[-1].step] += 1
            return
        together = (request.group and request.group.policy == "affinity") or request.affinity
        assert trial.best[0].host == outcome.selections[0].node.host
        for position, pick in enumerate(outcome.selections):
            scores = reference.scores(request)
            assert pick.node.id in scores
            # With affinity, the first of several instances goes to a host that can take all of them.
            if position or len(outcome.selections) == 1 or not together:
                assert scores[pick.node.id] == pytest.approx(max(scores.values()))
                if not position:
                    assert trial.best[0].score == pytest.approx(max(scores.values()))
                    assert trial.funnel[-1].left == len(scores)
            reference.add(pick.node, request)
        # Another node of a chosen host can be an alternate, unless the request has a group.
        taken = {pick.node.id for pick in outcome.selections}
        if request.group:
            taken_hosts = {pick.node.host for pick in outcome.selections}
            taken = {node.id for node in reference.nodes if node.host in taken_hosts}
        others = [score for node_id, score in scores.items() if node_id not in taken]
        alternates = [scores[node.id] for node in outcome.selections[-1].alternates]
        assert alternates == pytest.approx(sorted(others, reverse=True)[:2])
        self.plans.append(outcome)
        self.seen["placed"] += 1

    def run(self):
        for number in range(25):
            roll = self.rng.random()
            if roll < 0.15:
                self.change_fleet()
            elif roll < 0.25 and self.plans:
                self.withdraw()
            elif roll < 0.4 and self.plans:
                self.decide(replace(self.plans[-1].request, instances=(f"again-{number}",)))
            else:
                self.decide(self.make_request(number))


def test_the_engine_decides_as_the_reference_does():
    seen = Counter()

    for seed in (*range(299), SEED_WITH_AN_ALTERNATE_ON_THE_CHOSEN_HOST):
        scenario = Scenario(random.Random(seed))
        scenario.run()
        seen.update(scenario.seen)
    assert seen["placed"] > 1000
    steps = {"shard", "host", "enabled", "exclude", "zone", "traits", "group", "VCPU", "VGPU", "overfull", *FILTERS}
    assert steps <= set(seen)


@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_cached_scores_equal_those_of_a_new_engine(rng):
    hosts, plans = HostTable(), []
    rules = make_rules(rng)
    rules = dataclasses.replace(
        rules, weighers=tuple(name for name in rules.weighers if name not in ALLOCATION_WEIGHERS)
    )
    nodes = [make_node(rng, node_id) for node_id in range(1, 60)]
    hosts.apply(ShardDelta(tuple(nodes), {node.id: NodeUsage() for node in nodes}))
    engine, shapes = (
        Engine("s", hosts, Framework(rules, CONSTRAINTS)),
        [replace(make_request(rng, 0), group=None) for _ in range(3)],
    )
    for number in range(60):
        if plans and rng.random() < 0.2:
            engine.withdraw(plans.pop(rng.randrange(len(plans))))
        if rng.random() < 0.1:
            hosts.nominate(rng.choice(nodes), {"VCPU": 1})
        if rng.random() < 0.1:
            hosts.adjust_usage(rng.choice(nodes).id, {"MEMORY_MB": 2}, None, 1)
        request = replace(rng.choice(shapes), instances=(f"i{number}",))
        assert engine.explain(request) == Engine("s", hosts, Framework(rules, CONSTRAINTS)).explain(request)
        if isinstance(outcome := engine.decide(request), Plan):
            plans.append(outcome)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_a_long_run_with_tied_hosts_matches_a_new_engine_for_each_decision(rng):
    weighers = ("RAMWeigher", "CPUWeigher", "NumInstancesWeigher")
    rules = dataclasses.replace(make_rules(rng), filters=(), weighers=weighers)
    sizes = [{"VCPU": Resource(cpus), "MEMORY_MB": Resource(16, allocation_ratio=1.5)} for cpus in (8, 8, 12)]
    nodes = [Node(row, f"h{row}", rng.choice(sizes), traits=frozenset(rng.choice("XY"))) for row in range(24)]
    hosts, plans = HostTable(), []
    hosts.apply(ShardDelta(tuple(nodes), {node.id: NodeUsage() for node in nodes}))
    engine = Engine("s", hosts, Framework(rules, CONSTRAINTS))
    engine.records_scores = True
    for number in range(90):
        while plans and rng.random() < 0.25:
            engine.withdraw(plans.pop(rng.randrange(len(plans))))
        request = Request(
            instances=tuple(f"i{number}-{each}" for each in range(rarely(rng, [3], 1))),
            resources={"VCPU": rng.choice([1, 3]), "MEMORY_MB": rng.choice([0, 2, 7])},
            traits=rarely(rng, [Traits(("X",))], Traits()),
            exclude=tuple(node.host for node in rng.sample(nodes, rarely(rng, [1, 20], 0, 0.4))),
        )
        copied, used = HostTable(), enumerate(map(hosts.usage, range(len(nodes))))
        copied.apply(ShardDelta(tuple(nodes), {row: replace(it, used=it.used.copy()) for row, it in used}))
        new = Engine("s", copied, Framework(rules, CONSTRAINTS))
        new.records_scores = True
        outcome = engine.decide(request)
        assert outcome == new.decide(request)
        if isinstance(outcome, Plan):
            plans.append(outcome)


@pytest.mark.parametrize("multiplier", [1.0, -1.0], ids=["spreading", "stacking"])
def test_a_fleet_with_more_hosts_than_are_cached_is_ranked_as_by_a_new_engine(multiplier):
    rng, hosts, plans = random.Random(0), HostTable(), []
    options = dict.fromkeys(("ram_weight_multiplier", "cpu_weight_multiplier"), multiplier)
    rules = Rules(filters=(), weighers=("RAMWeigher", "CPUWeigher"), options=options, random_seed=1)
    # The first two hosts set the weighers' ranges, and are so poor in the other resource that they are seldom chosen.
    sizes = [(60, 12), (4, 900), *((rng.randrange(20, 40), rng.randrange(300, 600)) for _ in range(400))]
    nodes = [
        Node(number, f"h{number}", {"VCPU": Resource(vcpu), "MEMORY_MB": Resource(memory)})
        for number, (vcpu, memory) in enumerate(sizes)
    ]
    hosts.apply(ShardDelta(tuple(nodes), {node.id: NodeUsage() for node in nodes}))
    framework = Framework(rules, CONSTRAINTS)
    engine, most_hosts = Engine("s", hosts, framework), tuple(node.host for node in nodes[2:390])
    for number in range(400):
        if plans and rng.random() < 0.1:
            engine.withdraw(plans.pop(rng.randrange(len(plans))))
        resources = {"VCPU": rng.choice((1, 4)), "MEMORY_MB": 12}
        request = Request((f"i{number}",), resources, exclude=most_hosts if number % 20 == 19 else ())
        assert engine.explain(request) == Engine("s", hosts, framework).explain(request)
        plans.append(engine.decide(request))
    assert all(isinstance(plan, Plan) for plan in plans)


HOST_SELECTORS = ["ssd", "!ssd", "rack in (r0,r1)", "rack notin (r2),ssd=1", "ssd>1", "ssd<2", "row!=a", {"row": "a"}]
SELECTORS = ["app=web", {"app": "db"}, "app in (web,db),tier!=2", "tier", "tier>1"]
TAINTS = ["ml=a:NoSchedule", "ml=b:NoExecute", "old:PreferNoSchedule", "slow=1:PreferNoSchedule"]
TOLERATIONS = ["ml", "ml=a", "ml:NoExecute", "*", "*:NoSchedule", "old", "slow=2"]
DOMAIN_GROUPS = [
    Group("free"),
    Group("racked", "affinity", over="rack"),
    Group("racked in pairs", "affinity", 2, "rack"),
    Group("unracked", "anti-affinity", over="rack"),
    Group("near", "soft-affinity", over="rack"),
    Group("far", "soft-anti-affinity", over="rack"),
    Group("together", "affinity"),
]


class ConstrainedScenario(Scenario):
    def make_node(self, node_id):
        rng, rack = self.rng, self.rng.randrange(3)
        labels = rarely(rng, [{}], {"rack": f"r{rack}", "row": "aab"[rack]}) | rarely(
            rng, [{"ssd": "1"}, {"ssd": "2"}, {"ssd": "yes"}], {}, 0.6
        )
        resources = {"VCPU": Resource(rng.choice([4, 8, 16])), "MEMORY_MB": Resource(rng.choice([8, 32]))}
        taints = tuple(taint for taint in TAINTS if rng.random() < 0.15)
        facts = {"enabled": rng.random() < 0.9, "traits": frozenset(rarely(rng, ["X"], "", 0.7)), "taints": taints}
        return Node(node_id, f"h{node_id}", resources, labels=labels, **facts)

    def make_request(self, number):
        rng = self.rng

        def some(make, chance):
            return tuple(make() for _ in range(2) if rng.random() < chance)

        def topology_key():
            return rng.choice(["host", "rack", "rack", "row"])

        def affinity():
            return Affinity(rng.choice(SELECTORS), topology_key(), rarely(rng, [1, 50], None, 0.4))

        def spread():
            selector = rng.choice(SELECTORS) if group is None or rng.random() < 0.3 else None
            soft, honor_taints = rng.random() < 0.3, rng.random() < 0.4
            return Spread(topology_key(), rng.choice([1, 1, 2]), soft, selector, rarely(rng, [3], 1), honor_taints)

        group = rarely(rng, DOMAIN_GROUPS, None, 0.4)
        return Request(
            instances=tuple(f"i{number}-{each}" for each in range(rng.choice([1, 1, 2, 3]))),
            resources={"VCPU": rng.choice([1, 2]), "MEMORY_MB": rng.choice([0, 2])},
            project=rarely(rng, ["b"], "a"),
            traits=rarely(rng, [Traits(("X",))], Traits()),
            exclude=rarely(rng, [("h1",)], ()),
            group=group,
            labels=rarely(rng, [{"app": "web"}, {"app": "db"}], {}, 0.8) | rarely(rng, [{"tier": "2"}], {}, 0.3),
            host_selector=rarely(rng, [*HOST_SELECTORS, ("ssd=1", "rack=r2")], None, 0.2),
            host_preferences=some(lambda: Preference(rng.choice(HOST_SELECTORS), rng.choice([1, 30])), 0.1),
            tolerations=some(lambda: rng.choice(TOLERATIONS), 0.4),
            affinity=some(affinity, 0.12),
            anti_affinity=some(affinity, 0.12),
            spread=some(spread, 0.15),
        )

    def is_searched_in_full(self, request):
        """Return whether the engine tries every assignment.

        With a hard spread and another hard rule, an early choice can leave no host.
        """
        hard = [rule for rule in request.spread if not rule.soft]
        hard += [rule for rule in (*request.affinity, *request.anti_affinity) if not rule.weight]
        count = len(hard) + bool(request.group and request.group.policy in ("affinity", "anti-affinity"))
        return len(request.instances) == 1 or count < 2 or all(rule.soft for rule in request.spread)

    def decide(self, request):
        self.check_recheck(replace(request, instances=request.instances[:1]))
        super().decide(request)

    def check_recheck(self, request):
        """Check that the commit's test of a node agrees with the reference on every node, not only the best."""
        reference, hosts = self.reference, self.hosts
        plan = CONSTRAINTS.add_to_plan(hosts, Plan(request, ()))
        # The reference functions below cover labels and domains, and not capacity or a group's limits on one host.
        kinds = (HostSelector, Taints, DomainAffinity, DomainAntiAffinity, TopologySpread)
        checked = [each for each in CONSTRAINTS.checked_at_commit(request) if isinstance(each, kinds)]
        group, counts = hosts.group(request), hosts.domains.topology_counts
        for node in reference.nodes:
            expected = reference_constraints.passes_labels(
                reference, node, request
            ) and reference_constraints.passes_affinity_and_spread(reference, node, request)
            claim = ProposedClaim(request, plan, Selection(node, 1), True, node.resources, NodeUsage(), group, counts)
            assert all(constraint.allows(claim) for constraint in checked) == expected

    def check_audit(self):
        placed_instances = [
            PlacedInstance(
                name,
                plan.request,
                pick.node.id,
                pick.node.host,
                "s",
                is_node_unchanged=self.hosts.nodes[self.hosts.row_of(pick.node)] is pick.node,
            )
            for plan in self.plans
            for name, pick in zip(plan.request.instances, plan.selections, strict=True)
        ]
        found = CONSTRAINTS.violations(placed_instances, {"s": self.hosts.nodes})
        self.seen.update(f"violation of {violation.rule}" for violation in found)
        assert not [violation for violation in found if violation.is_scheduler_fault and violation.rule != "group"]
        on_wrong_host = {violation.instance for violation in found if violation.rule in ("host_selector", "taints")}
        nodes = {node.id: node for node in self.hosts.nodes}
        assert on_wrong_host == {
            it.instance
            for it in placed_instances
            if not reference_constraints.passes_labels(None, nodes[it.node_id], it.request)
        }


def test_the_engine_the_claim_and_the_audit_judge_constraints_as_the_reference_does():
    seen = Counter()

    @settings(max_examples=150)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        scenario = ConstrainedScenario(rng)
        scenario.run()
        scenario.check_audit()
        seen.update(scenario.seen)

    check()
    assert seen["placed"] > 700
    rules = {"host_selector", "taints", "group", "affinity", "anti_affinity", "spread"}
    assert {*rules, "others' anti_affinity", *(f"violation of {rule}" for rule in rules)} <= set(seen)
