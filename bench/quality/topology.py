"""Measures the engine's cost for CPU pools and devices, and how tightly it packs devices.

Alibaba's trace is from hkust-adsl/kubernetes-scheduler-simulator (Weng et al., USENIX ATC 2023).
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import msgspec
import numpy as np

from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.cli.files.traces import read_trace
from shardsched.conf.plugin_catalog import catalog, resolve_weighers
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine import Weigher
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage, ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.plugins import Rules

OPTIONS = {name: option.default for name, option in catalog().options.items()}
DEMAND_OVER_CAPACITY = 1.3
ROUNDS = 5


def table_of(hosts):
    listed, interned = parse_inventory({"hosts": hosts}).hosts, {}
    # The ledger also gives a worker one shared object for all equal topologies.
    nodes = tuple(
        Node(number, host.name, host.resources, topology=interned.setdefault(host.topology, host.topology))
        for number, host in enumerate(listed)
    )
    table = HostTable()
    table.apply(ShardDelta(nodes, {node.id: NodeUsage() for node in nodes}))
    return table


def named(shape, name):
    return msgspec.structs.replace(shape, instances=(str(name),))


def two_node_hosts(count, *, with_topology):
    """Return hosts that have two NUMA nodes of 16 cores, with two threads per core."""
    numa = [{"cores": [[c, c + 32] for c in range(node * 16, node * 16 + 16)], "memory_mb": 131072} for node in (0, 1)]
    layout = {"numa": numa, "reserved_cpus": [0, 32]} if with_topology else {}
    return [{"name": f"h{n}", "resources": {"VCPU": 64, "MEMORY_MB": 262144}} | layout for n in range(count)]


def shapes(sizes, *, pinned):
    """Yield requests with CPU pools for an application and its sidecar, or with the same plain resources."""
    for cpus, gigabytes in sizes:
        pools = [
            {"name": "app", "type": "exclusive", "cpus": cpus, "siblings": "required"},
            {"name": "metrics", "type": "shared", "cpus": 1, "burst": 2},
        ]
        fields = {"cpu_pools": pools, "memory": {"policy": "bound"}} if pinned else {}
        yield parse_request(
            {"instances": ["x"], "resources": {"VCPU": cpus + 1, "MEMORY_MB": gigabytes * 1024}} | fields
        )


class Churn:
    """A shard with a constant number of instances, in which a random instance is released for each new one."""

    def __init__(self, hosts, sizes, per_host, *, pinned):
        self.table, self.rng = table_of(two_node_hosts(hosts, with_topology=pinned)), random.Random(0)
        self.engine = Engine(
            "bench", self.table, Framework(Rules((), resolve_weighers(["all_weighers"]), OPTIONS), CONSTRAINTS)
        )
        self.shapes, self.plans = list(shapes(sizes, pinned=pinned)), []
        for _ in range(hosts * per_host):
            self.decide()

    def decide(self):
        plan = self.engine.decide(self.rng.choice(self.shapes))
        assert isinstance(plan, Plan), plan
        self.plans.append(plan)

    def microseconds(self, decisions):
        """Return the CPU microseconds per decision, including the host table's update for the matching release."""
        started = time.process_time()
        for _ in range(decisions):
            self.decide()
            at = self.rng.randrange(len(self.plans))
            self.plans[-1], self.plans[at] = self.plans[at], self.plans[-1]
            self.engine.withdraw(self.plans.pop())
        return (time.process_time() - started) / decisions * 1e6


def decisions(hosts, count):
    cases = {
        "one size": [(4, 16)],
        "ten sizes": [(cpus, cpus * ratio) for cpus in (2, 4, 6, 8, 12) for ratio in (2, 4)],
    }
    for name, sizes in cases.items():
        shards = [Churn(hosts, sizes, 4, pinned=pinned) for pinned in (False, True)]
        rounds = [[shard.microseconds(count) for shard in shards] for _ in range(ROUNDS)]
        plain, pinned = map(statistics.median, zip(*rounds, strict=True))
        ratios = [second / first for first, second in rounds]
        print(
            f"{hosts:,} hosts, {name}: plain {plain:.0f} us, pinned {pinned:.0f} us, "
            f"{statistics.median(ratios):.1f} times (rounds: {min(ratios):.1f} to {max(ratios):.1f})"
        )


class BestFit(Weigher):
    """The paper's baseline, which prefers the least remaining CPU and GPU, each as a share of the largest node's."""

    def weigh(self, hosts, request):
        def gpu_free(node, usage):
            return 1000 * node.topology.numa[0].devices[0].count - sum(milli for _, milli in usage.numa.devices)

        return -(hosts.free("CPU_MILLI") / 128_000 + hosts.by_state(BestFit, gpu_free) / 8000)


def gpu_milli(pod):
    return sum(wanted.count * wanted.milli for wanted in pod.devices)


def allocated(hosts, pods, policy, seed):
    """Return the percentage of GPUs allocated once the pods and random copies have requested 130% of them."""
    rng, capacity = random.Random(seed), sum(host["numa"][0]["devices"][0].get("count", 1) for host in hosts) * 1000
    arrivals = rng.sample(pods, len(pods))
    demand = sum(map(gpu_milli, arrivals))
    while demand + gpu_milli(copy := rng.choice(pods)) <= DEMAND_OVER_CAPACITY * capacity:
        arrivals.append(copy)
        demand += gpu_milli(copy)
    rules = Rules(
        (), ("FragmentationWeigher",) * (policy == "fragmentation"), OPTIONS, max_alternates=0, random_seed=seed
    )
    engine = Engine("bench", table_of(hosts), Framework(rules, CONSTRAINTS))
    if policy == "best fit":
        engine.framework.weighers.append(BestFit(rules))
    placed = (pod for number, pod in enumerate(arrivals) if isinstance(engine.decide(named(pod, number)), Plan))
    return 100 * sum(map(gpu_milli, placed)) / capacity


def alibaba(folder, seeds, policies):
    file = read_trace(str(folder))
    hosts, pods = msgspec.to_builtins(file.read_hosts().hosts), [arrival.request for arrival in file.trace.arrivals]
    for policy in policies:
        started = time.process_time()
        shares = [allocated(hosts, pods, policy, seed) for seed in range(seeds)]
        print(
            f"{policy}: {np.mean(shares):.2f}% of the GPUs allocated ({min(shares):.2f} to {max(shares):.2f} "
            f"over {seeds} seeds; {(time.process_time() - started) / seeds:.0f} s of CPU each)",
            flush=True,
        )


def main():
    policies = ["random", "best fit", "fragmentation"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    alibaba_help = "the trace's folder, or one of its pod lists: fill its GPUs, instead of timing decisions"
    parser.add_argument("--alibaba", type=Path, metavar="PATH", help=alibaba_help)
    parser.add_argument("--seeds", type=int, default=10, help="default: 10")
    parser.add_argument("--policy", choices=policies, action="append", help="default: each")
    parser.add_argument("--hosts", type=int, default=10_000, help="default: 10000")
    parser.add_argument("--decisions", type=int, default=2000, help="in each round (default: 2000)")
    args = parser.parse_args()
    if args.alibaba:
        alibaba(args.alibaba, args.seeds, args.policy or policies)
    else:
        decisions(args.hosts, args.decisions)


if __name__ == "__main__":
    main()
