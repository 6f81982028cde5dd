"""Compares a plain boot with and without BlazarFilter, with Nova's own client and real claims in Placement.

It needs Nova, Placement and blazar-nova installed beside shardsched, as in tox's `nova` environment.
"""

import argparse
import os
import statistics
import sys
import tempfile

from out_of_tree import BLAZAR, python_on_loopback

from bench.common import timing
from bench.nova import throughput
from bench.nova.workload import differing_hosts
from harness.servers import MariaDB, RabbitMQ
from stack.fleet import Aggregate, uuid_of
from stack.rpc import SchedulerClient
from stack.seeded import SeededFleet
from stack.shardsched_service import Shardsched

MAX_LATENCY_RATIO = 1.5
DEFAULT_FILTERS = (
    "ComputeFilter, ComputeCapabilitiesFilter, ImagePropertiesFilter, ServerGroupAntiAffinityFilter, "
    "ServerGroupAffinityFilter"
)
PROGRAMS = {"runner/main.py": "classes"} | throughput.PROGRAMS


def compare(fleet, count, reserved, seconds, rounds):
    """Yield the figures without and with BlazarFilter for each round."""
    hosts = differing_hosts(count)
    # Blazar's free pool has the largest empty hosts. They score best, so the filter must reject them for every boot.
    by_size = sorted(hosts, key=lambda host: -host.resources["MEMORY_MB"]["total"])
    free_pool = [host.name for host in by_size if not host.instances][:reserved]
    fleet.seed(hosts, [Aggregate("freepool", free_pool)])
    print(f"\n{count:,} hosts, of which {len(free_pool):,} empty ones are in Blazar's free pool")
    with_blazar = {
        "out_of_tree": {"python": python_on_loopback(sys.executable, fleet.folder)},
        "filter_scheduler": {"available_filters": BLAZAR, "enabled_filters": f"{DEFAULT_FILTERS}, BlazarFilter"},
    }
    with SchedulerClient(fleet) as client:

        def measure(settings, forbidden=()):
            with Shardsched(fleet, settings=settings):
                caller = throughput.Caller(client)
                figures = throughput.measure(fleet, caller, hosts, throughput.OUR_CALLERS, seconds, PROGRAMS)
            if not set(map(uuid_of, forbidden)).isdisjoint(caller.allocated.values()):
                sys.exit("A server was placed in Blazar's free pool")
            return figures

        for _ in range(rounds):
            yield measure({}), measure(with_blazar, free_pool)


def report(rounds):
    print(f"{'':<20}{'without':>10}{'with':>10}")
    for name, field in (("median latency, ms", "median_ms"), ("requests a second", "per_second")):
        plain, filtered = ([getattr(each, field) for each in side] for side in zip(*rounds, strict=True))
        ratios = [after / before for before, after in zip(plain, filtered, strict=True)]
        line = f"{name:<20}{statistics.median(plain):>10.2f}{statistics.median(filtered):>10.2f}"
        is_met = statistics.median(ratios) <= MAX_LATENCY_RATIO
        verdict = f"target {MAX_LATENCY_RATIO}: {'met' if is_met else 'MISSED'}" if field == "median_ms" else ""
        print(f"{line}  {timing.format_ratios(ratios)}  {verdict}")
    throughput.report_cpu(("without", "with"), rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument(
        "--reserved", type=int, nargs="+", default=[0, 500], help="sizes of Blazar's free pool (default: %(default)s)"
    )
    parser.add_argument("--seconds", type=float, default=15, help="of load on each side (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{timing.describe_machine()}, load {os.getloadavg()[0]:.1f}")
    print(f"Latency with one caller; rate with {throughput.OUR_CALLERS} callers")
    with (
        tempfile.TemporaryDirectory() as folder,
        RabbitMQ(durable=True) as broker,
        MariaDB(durable=True) as database,
        SeededFleet(folder, broker, database, placement_workers=throughput.PROCESSES) as fleet,
    ):
        for reserved in args.reserved:
            report(list(compare(fleet, args.hosts, reserved, args.seconds, args.rounds)))


if __name__ == "__main__":
    main()
