"""Measures rates and latency on RabbitMQ and MariaDB, each against a no-op oslo.messaging call in the same round."""

import argparse
import statistics
import subprocess
import sys
import time
from collections import Counter

import numpy as np

from bench.common import timing
from bench.common.workload import fleet, new_request, populate, releasing, requests, require_placed
from shardsched.api.validation.requests import parse_request
from shardsched.conf.rules import resolve
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable


def measure_round(scheduler, baseline):
    def nothing(request):
        baseline.call({}, "nothing", request=request)

    def schedule(request):
        require_placed([scheduler.call({}, "schedule", request=request)])

    def schedule_many(some):
        require_placed(scheduler.call({}, "schedule_many", requests=some))

    def in_bulk(call, calls):
        return 1000 * timing.calls_per_second(call, calls, callers=2)

    figures = {"cpu": {}}
    for name, measure, call, arguments, placements in (
        ("noop_ms", timing.median_ms, nothing, requests(200), 200),
        ("one_ms", timing.median_ms, schedule, requests(200), 200),
        ("noop_rate", timing.calls_per_second, nothing, requests(1000), 1000),
        ("rate", timing.calls_per_second, schedule, requests(1000), 1000),
        ("bulk_rate", in_bulk, schedule_many, [requests(1000) for _ in range(8)], 8000),
        ("large_ms", timing.median_ms, schedule, [new_request(1000) for _ in range(3)], 3000),
    ):
        before = timing.cpu_seconds()
        figures[name] = measure(call, arguments)
        # The history is written after the reply. Its cost counts here, and must not overlap the next baseline.
        time.sleep(0.4)
        figures["cpu"][name] = Counter(
            {who: 1e6 * it / placements for who, it in (timing.cpu_seconds() - before).items()}
        )
    return figures


def engine_microseconds(cloud):
    """Time one decision with its alternates, under the default rules, on the fleet as the rounds left it."""
    hosts = HostTable()
    hosts.apply(cloud.ledger.shard_view("default").refresh())
    engine = Engine("default", hosts, Framework(resolve(cloud.loaded.settings.rules, "default", ()).rules, CONSTRAINTS))
    return 1000 * timing.median_ms(engine.decide, [parse_request(request) for request in requests(3000)])


def numpy_microseconds(size):
    """Time a lower bound for a decision: three comparisons, three normalized sums and an argmax."""
    free = np.random.default_rng(0).uniform(0, 100, (3, size))

    def decide(_):
        fits = (free[0] >= 2) & (free[1] >= 4) & (free[2] >= 1)
        scores = sum(column / (column * fits).max() for column in free)
        free[:, np.where(fits, scores, -1).argmax()] -= 1

    return 1000 * timing.median_ms(decide, range(3000))


def report(rounds, engine, numpy, megabytes):
    def row(work, unit, key, baseline, target, meets):
        ratios = [each[key] / each[baseline] for each in rounds]
        ratio = statistics.median(ratios)
        measured, base = (statistics.median(each[name] for each in rounds) for name in (key, baseline))
        print(
            f"{work:36} {measured:8.1f} {unit:3} no-op {base:6.1f}  {ratio:6.2f} x "
            f"({min(ratios):.2f} to {max(ratios):.2f})  target {target}: {'met' if meets(ratio) else 'MISSED'}"
        )

    row("schedule, 32 callers", "/s", "rate", "noop_rate", "at least 0.8", lambda ratio: ratio >= 0.8)
    row("schedule, one caller, median", "ms", "one_ms", "noop_ms", "at most 3.5", lambda ratio: ratio <= 3.5)
    row("schedule_many, placements", "/s", "bulk_rate", "noop_rate", "at least 12", lambda ratio: ratio >= 12)
    row("one request for 1,000 instances", "ms", "large_ms", "noop_ms", "at most 100", lambda ratio: ratio <= 100)
    print(f"{'one decision in the engine':36} {engine:8.1f} us  bare NumPy {numpy:.1f}, target at most 500")
    print(f"{'worker, peak resident memory':36} {megabytes:8.1f} MB  target under 200")
    programs = ["callers", *timing.PROGRAMS.values()]
    print(f"{'CPU, us a call or a placement':30}", *(f"{program:>9}" for program in programs))
    for name in rounds[0]["cpu"]:
        costs = (statistics.median(each["cpu"][name][program] for each in rounds) for program in programs)
        print(f"{name:30}", *(f"{cost:9,.0f}" for cost in costs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with timing.deployment() as cloud:
        url = cloud.transport_url
        _, worker, *_ = cloud.start_all(default=args.workers)
        existing = populate(cloud.client, list(fleet(args.hosts)))
        noop = [sys.executable, "-m", "bench.common.noop_server", url]
        with subprocess.Popen(noop, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server, releasing(url, existing):
            server.stdout.readline()
            clients = timing.bare_client(url), timing.bare_client(url, "noop", None)
            started = time.monotonic()
            _warm_up, *rounds = (measure_round(*clients) for _ in range(args.rounds + 1))
        print(f"{args.hosts:,} hosts, {args.workers} worker(s), {timing.describe_machine()}")
        print(f"Medians of {args.rounds} rounds, after one to warm up ({time.monotonic() - started:.0f} s in all)")
        report(rounds, engine_microseconds(cloud), numpy_microseconds(args.hosts), timing.peak_megabytes(worker))
        if findings := cloud.findings():
            sys.exit(f"the audit found {findings[0]}")


if __name__ == "__main__":
    main()
