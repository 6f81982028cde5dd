"""Generates a small, nearly full fleet and a preemptor, and finds its sets of victims by trying every one.

Only the parser of requests is shared with the scheduler.
"""

import random
from collections import Counter
from itertools import chain, combinations, permutations
from types import SimpleNamespace

from harness.deployments import host, request
from harness.machines import numa_host, pool
from harness.reference_constraints import passes_affinity_and_spread, passes_labels
from shardsched.api.validation.requests import parse_request

VCPU, CPUS_PER_NUMA_NODE, PRIORITY, QUOTA = 4, 2, 5, 7
MEMORY_MB, MAX_INSTANCES = 4096, 3
LIMITED_PROJECT = "shop"
OVERS = ("host", "rack", "zone")


class Case:
    """`hosts`, `running` and `gang` are as a caller sends them. A running instance is known by its name."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._seed, self._has_numa = seed, rng.random() < 0.2
        self._project = LIMITED_PROJECT if rng.random() < 0.25 else "lab"
        self._groups = {
            name: {"name": name, "policy": name, "over": rng.choice(OVERS)} for name in ("affinity", "anti-affinity")
        }
        if self._groups["anti-affinity"]["over"] == "host":
            self._groups["anti-affinity"]["max_per_host"] = rng.choice([1, 2])
        self._budget = {"name": f"db-{seed}", "max_unavailable": rng.choice([0, 1, 1, 2])}
        self.hosts = [self._new_host(f"h{number}") for number in range(rng.randint(2, 4))]
        self.running = [each for listed in self.hosts for each in self._fill(listed["name"])]
        self._join_two_in_a_gang()
        self.gang = self._new_gang()
        self._nodes = {each["name"]: _node_of(each) for each in self.hosts}
        self._placed = {each["instances"][0]: parse_request(each, already_running=True) for each in self.running}
        self._requests = [parse_request(each) for each in self.gang]

    def units(self):
        """Return the sets of instances that have a lower priority and leave together."""
        by_gang = {}
        for name, placed in self._placed.items():
            by_gang.setdefault(placed.gang or name, set()).add(name)
        return [frozenset(names) for names in by_gang.values() if self.top_priority(names) < PRIORITY]

    def top_priority(self, victims):
        return max((self._placed[name].priority for name in victims), default=-1)

    def is_allowed(self, victims):
        is_whole_units = set(victims) == set(chain(*(unit for unit in self.units() if unit <= set(victims))))
        disrupted = Counter(self._placed[name].project for name in victims if self._placed[name].disruption_budget)
        return is_whole_units and max(disrupted.values(), default=0) <= self._budget["max_unavailable"]

    def best_victims(self):
        """Return an allowed set that would do, with the lowest top priority and then the fewest instances, or None."""
        units = self.units()
        sets = [frozenset(chain(*some)) for size in range(len(units) + 1) for some in combinations(units, size)]
        sets.sort(key=lambda victims: (self.top_priority(victims), len(victims)))
        return next((victims for victims in sets if self.fits_without(victims) and self.is_allowed(victims)), None)

    def fits_without(self, victims):
        staying = [placed for name, placed in self._placed.items() if name not in victims]
        wanted = sum(each.resources["VCPU"] * len(each.instances) for each in self._requests)
        charged = sum(placed.resources["VCPU"] for placed in staying if placed.project == LIMITED_PROJECT)
        if self._project == LIMITED_PROJECT and charged + wanted > QUOTA:
            return False
        free = Counter({(name, index): size for name in self._nodes for index, size in enumerate(self._bins())})
        for placed in staying:
            index = int(placed.cpu_pools[0].cpuset[0]) // CPUS_PER_NUMA_NODE if self._has_numa else 0
            free[placed.host, index] -= placed.resources["VCPU"]
        if free.total() < wanted:
            return False
        on_nodes = [(self._nodes[placed.host], placed) for placed in staying]
        orders = ([each for each in order for _ in each.instances] for order in permutations(self._requests))
        return any(self._can_place(order, on_nodes, free) for order in orders)

    def _bins(self):
        """Return the size of each part of a host that an instance must fit into."""
        return [CPUS_PER_NUMA_NODE] * 2 if self._has_numa else [VCPU]

    def _can_place(self, waiting, on_nodes, free):
        if not waiting:
            return True
        new, state = waiting[0], SimpleNamespace(nodes=list(self._nodes.values()), placed=on_nodes)
        for (name, index), amount in free.items():
            node, left = self._nodes[name], amount - new.resources["VCPU"]
            rules = (passes_labels, _passes_traits, _passes_host_totals, _passes_host_group, passes_affinity_and_spread)
            passes = left >= 0 and all(rule(state, node, new) for rule in rules)
            if passes and self._can_place(waiting[1:], [*on_nodes, (node, new)], {**free, (name, index): left}):
                return True
        return False

    def _new_host(self, name):
        rng = self._rng
        labels = {"rack": rng.choice("abc"), "zone": rng.choice("xy"), "disk": rng.choice(["ssd", "ssd", "hdd"])}
        fields = {"labels": labels, "taints": ["spare:NoSchedule"] * (rng.random() < 0.15)}
        fields["traits"] = ["CUSTOM_FAST"] * (rng.random() < 0.7)
        if self._has_numa:
            devices = [{"devices": [{"model": "a100", "id": f"gpu-{index}"}]} for index in range(2)]
            return numa_host(name, cores=CPUS_PER_NUMA_NODE, threads=1, each=devices, **fields)
        return host(name, VCPU, MEMORY_MB, **fields)

    def _fill(self, name):
        rng, first_cpu = self._rng, 0
        for index, size in enumerate(self._bins()):
            patterns = [[2], [2], [1, 1], [1]] if self._has_numa else [[4], [2, 2], [3, 1], [2, 1], [2, 1, 1], [1], []]
            cpu = first_cpu
            for vcpu in rng.choice(patterns):
                fields = {"host": name, "priority": rng.choice([0, 0, 0, 1, 2, 9]), **self._identity()}
                fields["project"] = rng.choice([self._project] * 3 + ["other"])
                fields |= {"disruption_budget": self._budget} if rng.random() < 0.3 else {}
                fields |= {"anti_affinity": [self._term()]} if rng.random() < 0.12 else {}
                if self._has_numa:
                    fields["cpu_pools"] = [pool(vcpu, cpuset=f"{cpu}-{cpu + vcpu - 1}")]
                    has_device = cpu == first_cpu and rng.random() < 0.6
                    fields["devices"] = [{"model": "a100", "ids": [f"gpu-{index}"]}] * has_device
                else:
                    fields["resources"] = {"VCPU": vcpu, "MEMORY_MB": vcpu * rng.choice([256, MEMORY_MB // VCPU])}
                yield request(f"{self._seed}-{name}-{cpu}", vcpu=vcpu, **fields)
                cpu += vcpu
            first_cpu += size

    def _join_two_in_a_gang(self):
        if len(self.running) > 1 and self._rng.random() < 0.3:
            for member in self._rng.sample(self.running, 2):
                member |= {"gang": {"name": f"old-{self._seed}", "size": 2}, "project": self._project}

    def _new_gang(self):
        rng = self._rng
        counts = rng.choice([[1], [1], [1], [2], [2], [3], [1, 1], [1, 2], [1, 1, 1]])
        gang = []
        for number, count in enumerate(counts):
            vcpu = rng.choice([1, 2] if self._has_numa else [1, 2, 2, 3, 4])
            fields = {"project": self._project, "priority": PRIORITY, **self._identity()}
            for chance, field, value in (
                (len(counts) > 1, "gang", {"name": f"new-{self._seed}", "size": len(counts)}),
                (self._has_numa, "cpu_pools", [pool(vcpu)]),
                (0.5 * self._has_numa, "devices", [{"model": "a100"}]),
                (0.3 * (not self._has_numa), "resources", {"VCPU": vcpu, "MEMORY_MB": rng.choice([1024, 3072])}),
                (0.2, "affinity", [self._term()]),
                (0.25, "anti_affinity", [self._term()]),
                (0.3, "spread", [self._spread(has_group="group" in fields)]),
                (0.1, "traits", {"required": ["CUSTOM_FAST"]}),
                (0.15, "host_selector", "disk=ssd"),
                (0.5, "tolerations", ["spare"]),
            ):
                fields |= {field: value} if rng.random() < chance else {}
            gang.append(request(*(f"{self._seed}-new-{number}-{n}" for n in range(count)), vcpu=vcpu, **fields))
        return gang

    def _identity(self):
        rng = self._rng
        labels = {"labels": {"app": rng.choice(["web", "db"])}} if rng.random() < 0.7 else {}
        return labels | ({"group": rng.choice(list(self._groups.values()))} if rng.random() < 0.3 else {})

    def _spread(self, has_group):
        rng = self._rng
        rule = {"over": rng.choice(OVERS)} if has_group and rng.random() < 0.5 else self._term()
        limits = {"max_skew": rng.choice([1, 1, 2]), "min_domains": rng.choice([1, 1, 3])}
        return rule | limits | {"honor_taints": rng.random() < 0.5}

    def _term(self):
        return {"selector": {"app": self._rng.choice(["web", "db"])}, "over": self._rng.choice(OVERS)}


def _node_of(listed):
    fields = {"enabled": True, "traits": set(listed["traits"]), "metadata": {}}
    return SimpleNamespace(host=listed["name"], labels=listed["labels"], taints=listed["taints"], **fields)


def _passes_traits(_, node, new):
    return set(new.traits.required) <= node.traits


def _passes_host_totals(state, node, new):
    """Check the number of instances, the memory and the two devices of the host."""
    together = [new, *(other for on, other in state.placed if on is node)]
    memory = sum(each.resources.get("MEMORY_MB", 0) for each in together)
    return len(together) <= MAX_INSTANCES and memory <= MEMORY_MB and sum(len(each.devices) for each in together) <= 2


def _passes_host_group(state, node, new):
    if not new.group or new.group.over != "host":
        return True
    hosts = [on.host for on, other in state.placed if (other.project, other.group) == (new.project, new.group)]
    if new.group.policy == "anti-affinity":
        return hosts.count(node.host) < new.group.max_per_host
    return node.host in hosts or not hosts
