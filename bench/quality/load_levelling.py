"""Replays a day of PlanetLab's CPU use, and compares load-aware placement and levelling with two baselines.

The data is CoMon's, as shipped in Cloudslab/cloudsim (Apache-2.0; Beloglazov and Buyya, CCPE 2012). FILE is a CSV file
with a heading, and a row for each VM: its name, and then its CPU use in percent every 300 s. The data has no hosts,
sizes or arrivals, so the sizes are drawn at random and the VMs arrive evenly over the first four hours. Host time is
counted after that. A migration takes effect at the next sample, and costs no CPU.

It reports every size of fleet on which allocation-only placement is over 90% CPU for 5 to 10% of host time.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import tempfile
from pathlib import Path

import numpy as np

from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.cli.parser.moves import APPLY_DEFAULTS, DEFAULT_COOL_DOWN
from shardsched.conf.loading import load
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.hosts.load import HostSample, InstanceSample
from shardsched.planning.rebalance.cool_down import CoolDown, PastMove
from shardsched.planning.rebalance.levelling import LevelOptions
from shardsched.planning.rebalance.mover import Mover
from shardsched.planning.rebalance.planner import RebalanceOptions, rebalance
from shardsched.planning.sandbox import Sandbox, snapshot_from

STEP_SECONDS, ARRIVAL_STEPS = 300, 48
HOST_CPUS, VM_CPUS, MB_PER_CPU = 16, (1, 2, 4), 1024
HOT = 0.9
MAX_MOVES_PER_PLAN = 20
# The fleet is sized so that allocation-only placement is hot for a share of host time in this range.
MIN_HOT_SHARE, MAX_HOT_SHARE = 0.05, 0.1
LOAD_AWARE = """
[filter_scheduler]
enabled_filters = ComputeFilter, LoadFilter
weight_classes = all_weighers, LoadWeigher
"""


class Day:
    def __init__(self, path, seed):
        rng = np.random.default_rng(seed)
        percent = rng.permutation(np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1:])
        self.seed, (self.vms, self.steps) = seed, percent.shape
        self.sizes = rng.choice(VM_CPUS, self.vms)
        self.cpus = percent / 100 * self.sizes[:, None]
        self.arrivals = np.arange(self.vms) * ARRIVAL_STEPS // self.vms

    def levels(self, step, host_of, hosts):
        """Return the fraction of each host's CPUs that its VMs want."""
        running = self.arrivals <= step
        return np.bincount(host_of[running], self.cpus[running, step], hosts) / HOST_CPUS

    def hot_share(self, levels_by_step):
        return float(np.mean(np.array(levels_by_step[ARRIVAL_STEPS:]) > HOT))


@contextlib.contextmanager
def open_cloud(hosts, config, seed):
    """Yield the product's router and workers, on a ledger whose clock the caller sets."""
    resources = {"VCPU": {"total": HOST_CPUS, "allocation_ratio": 16.0}, "MEMORY_MB": 16 * HOST_CPUS * MB_PER_CPU}
    inventory = parse_inventory({"hosts": [{"name": str(each), "resources": resources} for each in range(hosts)]})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench.conf").write_text(config)
        settings = load([f"{folder}/bench.conf"], [folder]).settings
        with snapshot_from(inventory) as snapshot, snapshot.sandbox(settings, seed) as cloud:
            yield cloud


def with_new_workers(cloud):
    """A worker reads new samples only once a second, and many steps of the replay pass in that time."""
    restarted = Sandbox(cloud.database, cloud.settings)
    restarted.new_name = cloud.new_name  # Two requests with one id would count as a repeat.
    return contextlib.closing(restarted)


def boot(cloud, day, vms, host_of):
    requests = []
    for vm in vms:
        resources = {"VCPU": int(day.sizes[vm]), "MEMORY_MB": int(day.sizes[vm]) * MB_PER_CPU}
        requests.append(parse_request({"id": f"boot-{vm}", "instances": [str(vm)], "resources": resources}))
    for vm, decision in zip(vms, cloud.schedule(requests), strict=True):
        if not hasattr(decision, "placements"):
            raise SystemExit(f"a VM was refused: {decision.message}")
        host_of[vm] = int(decision.placements[0].host)


@functools.cache
def allocation_only(day, hosts):
    """Return where the default filters and weighers put the VMs, and the share of host time that is then hot."""
    host_of = np.zeros(day.vms, int)
    with open_cloud(hosts, "", day.seed) as cloud:
        boot(cloud, day, range(day.vms), host_of)
    return host_of, day.hot_share([day.levels(step, host_of, hosts) for step in range(day.steps)])


def fleet_sizes(day):
    """Yield each number of hosts on which allocation-only placement is hot for a share of time in the range."""
    # The search starts at a mean use of 85%, and the hot share does not always fall when a host is added.
    for hosts in itertools.count(max(int(day.cpus.sum(axis=0).mean() / HOST_CPUS / 0.85), 1)):
        _, hot_share = allocation_only(day, hosts)
        if hot_share < MIN_HOT_SHARE / 2:
            return
        if MIN_HOT_SHARE <= hot_share <= MAX_HOT_SHARE:
            yield hosts


def usual_rule(day, hosts, first_hosts):
    """At each sample, move the smallest VMs off each hot host to the least loaded, until it is no longer hot."""
    host_of, seen, moves = first_hosts.copy(), [], 0
    for step in range(day.steps):
        levels = day.levels(step, host_of, hosts)
        seen.append(levels.copy())
        for source in np.flatnonzero(levels > HOT):
            for vm in sorted(np.flatnonzero((host_of == source) & (day.arrivals <= step)), key=day.sizes.item):
                destination, share = levels.argmin(), day.cpus[vm, step] / HOST_CPUS
                if levels[source] <= HOT:
                    break
                if levels[destination] + share <= HOT:
                    host_of[vm], moves = destination, moves + 1
                    levels[source] -= share
                    levels[destination] += share
    return day.hot_share(seen), moves


def report_load(cloud, day, step, host_of, hosts):
    instances = [{} for _ in range(hosts)]
    for vm in np.flatnonzero(day.arrivals <= step):
        instances[host_of[vm]][str(vm)] = InstanceSample(day.cpus.item(vm, step), day.sizes.item(vm) * MB_PER_CPU)
    samples = []
    for host, on_host in enumerate(instances):
        # A real host cannot report more busy CPUs than it has.
        cpus = min(sum(each.cpus for each in on_host.values()), HOST_CPUS)
        samples.append(HostSample(str(host), cpus, sum(each.memory_mb for each in on_host.values()), on_host))
    cloud.ledger.apply_inventory_report(Inventory(load=tuple(samples)), None, cloud.settings.router.load)


def load_aware(day, hosts, config):
    """Place with LoadFilter and LoadWeigher, and at each sample carry out the plan of `rebalance --level`."""
    host_of, seen, past = np.zeros(day.vms, int), [], []
    cool_down = CoolDown(DEFAULT_COOL_DOWN, APPLY_DEFAULTS["max_failures"])
    with open_cloud(hosts, LOAD_AWARE + config, day.seed) as cloud:
        for step in range(day.steps):
            if len(arriving := np.flatnonzero(day.arrivals == step)):
                with with_new_workers(cloud) as restarted:
                    boot(restarted, day, arriving, host_of)
            cloud.database.frozen_time += STEP_SECONDS
            seen.append(day.levels(step, host_of, hosts))
            report_load(cloud, day, step, host_of, hosts)
            past = [move._replace(age=move.age + STEP_SECONDS) for move in past]
            options = cool_down.restrict(RebalanceOptions(MAX_MOVES_PER_PLAN, level=LevelOptions()), past)
            # The cloud is itself a sandbox, so the planner's trial moves only need to be confirmed.
            with with_new_workers(cloud) as restarted:
                plan = rebalance(Mover(restarted), options, lambda _: None)
            for move in plan.moves:
                cloud.ledger.confirm_or_revert("confirm", cloud.new_name(), [move.instance])
                host_of[int(move.instance)] = int(move.destination)
                past.append(PastMove(move.instance, move.source, move.destination, age=0, has_failed=False))
    return day.hot_share(seen), len(past)


def compare(day, hosts, config):
    first_hosts, plain = allocation_only(day, hosts)
    usual, usual_moves = usual_rule(day, hosts, first_hosts)
    ours, moves = load_aware(day, hosts, config)
    print(f"Seed {day.seed}: {day.vms:,} VMs on {hosts} hosts, {day.sizes.sum() / hosts / HOST_CPUS:.1f} vCPUs a CPU")
    print(f"  allocations only  {plain:6.2%} of host time over {HOT:.0%}")
    print(f"  the usual rule    {usual:6.2%} {usual_moves:6,} migrations")
    print(f"  shardsched        {ours:6.2%} {moves:6,} migrations")
    for target, is_met in (
        ("a quarter of allocation-only's hot time", ours <= plain / 4),
        ("no more hot time than the usual rule", ours <= usual),
        ("a fifth of the usual rule's migrations", moves <= usual_moves / 5),
    ):
        print(f"  {target}: {'met' if is_met else 'MISSED'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws the VMs' sizes and order")
    parser.add_argument("--hosts", type=int, nargs="+", help="the sizes of fleet, instead of all those in the range")
    parser.add_argument("--config", default="", help="more lines of configuration for the load-aware run")
    args = parser.parse_args()
    gc.set_threshold(50_000)  # As the `shardsched` command does.
    for seed in args.seeds:
        day = Day(args.file, seed)
        if not (sizes := args.hosts or list(fleet_sizes(day))):
            raise SystemExit(f"with seed {seed}, no size of fleet is in the range; choose one with --hosts")
        print(f"Seed {seed}: fleets of {', '.join(map(str, sizes))} hosts", flush=True)
        for hosts in sizes:
            compare(day, hosts, args.config)


if __name__ == "__main__":
    main()
