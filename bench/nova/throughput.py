"""Compares nova-scheduler and shardsched on the same fleet, with Nova's own client and real claims in Placement.

The hosts differ in size and in use, the requests have 36 flavors, and another process releases instances meanwhile.
It needs Nova and Placement installed beside shardsched, as in tox's `nova` environment.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bench.common import timing
from bench.common.workload import random_flavor
from bench.nova.workload import differing_hosts, releasing
from harness.servers import MariaDB, RabbitMQ
from stack.rpc import SchedulerClient, request_spec
from stack.schedulers import stock_scheduler
from stack.seeded import SeededFleet
from stack.shardsched_service import Shardsched

# For each number of hosts, the target ratios to nova-scheduler in request rate and in median latency.
TARGETS = {1000: (42, 15), 10_000: (135, 50)}
PROCESSES = 2
# These numbers keep each scheduler busy. With more callers, nova-scheduler's calls time out at 10,000 hosts.
STOCK_CALLERS, OUR_CALLERS = 4, 64
MIN_LATENCY_SAMPLES, MAX_LATENCY_SAMPLES = 5, 200
PROGRAMS = {"gunicorn": "Placement", "nova-scheduler": "nova-scheduler", ": nova sync": "sync"} | timing.PROGRAMS


class Figures(NamedTuple):
    median_ms: float
    per_second: float
    requests: int
    cpu_ms: dict


def new_spec():
    name, vcpus, ram, disk = random_flavor()
    return request_spec(flavor=name, vcpus=vcpus, ram=ram, disk=disk)


class Caller:
    def __init__(self, client):
        self._client = client
        self.allocated = {}

    def boot(self, spec=None):
        """Schedule one server and return the call's duration in seconds. A refusal ends the benchmark."""
        spec = spec or new_spec()
        started = time.perf_counter()
        [[chosen, *_]] = self._client.select(spec)
        took = time.perf_counter() - started
        self.allocated[spec.instance_uuid] = chosen.compute_node_uuid
        return took


def median_ms(caller, seconds):
    until, timings = time.monotonic() + seconds, []
    while len(timings) < MIN_LATENCY_SAMPLES or (time.monotonic() < until and len(timings) < MAX_LATENCY_SAMPLES):
        timings.append(caller.boot())
    return 1000 * statistics.median(timings)


def per_second(caller, callers, seconds, specs):
    """Return the total request rate.

    Callers stop after `seconds` or at the last spec, and each is timed to its last reply.
    """
    turns, started = itertools.count(), time.monotonic()

    def keep_booting(_):
        answered = 0
        while time.monotonic() < started + seconds and (turn := next(turns)) < len(specs):
            caller.boot(specs[turn])
            answered += 1
        return answered / (time.monotonic() - started)

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(keep_booting, range(callers)))


def verify_and_release(fleet, allocated):
    """Check that Placement has each allocation on the host that was returned, then delete them all for the next run."""
    held = (
        "SELECT DISTINCT consumer_id, p.uuid FROM allocations JOIN resource_providers p ON p.id = resource_provider_id"
    )
    with fleet.connect("placement") as placement:
        claims = placement.exec_driver_sql(f"{held} WHERE consumer_id IN %s", (list(allocated),)).all()
        if sorted(map(tuple, claims)) != sorted(allocated.items()):
            sys.exit("Placement's allocations are not the answers that were given")
        placement.exec_driver_sql("DELETE FROM allocations WHERE consumer_id IN %s", (list(allocated),))
        placement.exec_driver_sql("DELETE FROM consumers WHERE uuid IN %s", (list(allocated),))


def measure(fleet, caller, hosts, callers, seconds, programs=PROGRAMS):
    # Each process's first request fills its caches.
    with ThreadPoolExecutor(PROCESSES) as pool:
        list(pool.map(lambda _: caller.boot(), range(PROCESSES)))
    latency = median_ms(caller, seconds / 2)
    # The fleet has room for ten more instances a host, so nothing is refused.
    specs = [new_spec() for _ in range(min(60 * callers, 10 * len(hosts)))]
    earlier, spent = len(caller.allocated), timing.cpu_seconds(programs)
    rate = per_second(caller, callers, seconds, specs)
    spent = timing.cpu_seconds(programs) - spent
    cpu_ms = {name: 1000 * seconds / (len(caller.allocated) - earlier) for name, seconds in spent.items()}
    verify_and_release(fleet, caller.allocated)
    return Figures(latency, rate, len(caller.allocated), cpu_ms)


def compare(fleet, count, seconds, rounds):
    """Yield nova-scheduler's and shardsched's figures for each round. Only one of the two runs at a time."""
    hosts = differing_hosts(count)
    with SchedulerClient(fleet) as client:
        for _ in range(rounds):
            # Seeding restores the released instances, so that both schedulers start from the same fleet.
            fleet.seed(hosts)
            with releasing(fleet, hosts), stock_scheduler(fleet, workers=PROCESSES):
                # Computes send these lists too. Without them, nova-scheduler would query each host's instances for
                # every request.
                client.announce(hosts)
                stock = measure(fleet, Caller(client), hosts, STOCK_CALLERS, seconds)
            fleet.seed(hosts)
            with releasing(fleet, hosts), Shardsched(fleet):
                yield stock, measure(fleet, Caller(client), hosts, OUR_CALLERS, seconds)


def report(count, rounds):
    print(f"\n{f'{count:,} hosts':<20}{'stock':>10}{'shardsched':>12}")
    rows = (
        ("requests a second", "per_second", [ours.per_second / stock.per_second for stock, ours in rounds]),
        ("median latency, ms", "median_ms", [stock.median_ms / ours.median_ms for stock, ours in rounds]),
    )
    for (name, field, ratios), target in zip(rows, TARGETS.get(count, (None, None)), strict=True):
        theirs, own = (statistics.median(getattr(each, field) for each in side) for side in zip(*rounds, strict=True))
        verdict = f"target {target}: {'met' if statistics.median(ratios) >= target else 'MISSED'}" if target else ""
        print(f"{name:<20}{theirs:>10.2f}{own:>12.2f}  {timing.format_ratios(ratios)}  {verdict}")
    report_cpu(("stock", "shardsched"), rounds)


def report_cpu(names, rounds):
    for name, side in zip(names, zip(*rounds, strict=True), strict=True):
        spent = sum((Counter(each.cpu_ms) for each in side), Counter())
        shares = ", ".join(f"{program} {ms / len(side):.1f}" for program, ms in spent.most_common())
        verified = sum(each.requests for each in side)
        print(f"{name}: {verified:,} claims verified; CPU ms a request under load: {shares}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--hosts", type=int, nargs="+", default=list(TARGETS), help="fleet sizes (default: %(default)s)"
    )
    parser.add_argument("--seconds", type=float, default=15, help="of load on each scheduler (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{timing.describe_machine()}, load {os.getloadavg()[0]:.1f}")
    print(f"{PROCESSES} processes each of nova-scheduler and Placement; one router and one worker of shardsched")
    print(f"Latency with one caller; rate with {STOCK_CALLERS} callers for stock and {OUR_CALLERS} for shardsched")
    with (
        tempfile.TemporaryDirectory() as folder,
        RabbitMQ(durable=True) as broker,
        MariaDB(durable=True) as database,
        SeededFleet(folder, broker, database, placement_workers=PROCESSES) as fleet,
    ):
        for count in args.hosts:
            report(count, list(compare(fleet, count, args.seconds, args.rounds)))


if __name__ == "__main__":
    main()
