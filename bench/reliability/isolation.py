"""Measures a healthy shard's 99th percentile latency beside a shard that is healthy, dead or hung, under equal load.

Both shards receive single requests at random times, whether or not earlier ones were answered, and latency is measured
from each request's scheduled time. The neighbour's callers run in a separate process. The conditions alternate, so that
drift in the machine affects all of them equally. The exit status is 1 if a ratio is above the target.
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import random
import signal
import statistics
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from bench.common import timing
from harness.pausable import PausableDeployment, flavor_request, fleet, routes
from shardsched.api import Client, Placed

TARGET = 1.5
BASELINE = "healthy"


@functools.cache
def client_of(url):
    logging.getLogger("oslo_messaging").setLevel(logging.ERROR)
    return Client(url)


def send_load(url, shard, rate, seconds, seed):
    """Send requests at the given rate, and return the outcome and latency of each."""
    client, rng = client_of(url), random.Random(seed)

    def ask(due):
        decision = client.schedule(flavor_request(shard, uuid.uuid4().hex))
        return "placed" if isinstance(decision, Placed) else str(decision.error), time.perf_counter() - due

    with ThreadPoolExecutor(1024) as callers:
        calls, started = [], time.perf_counter()
        for due in sorted(started + rng.uniform(0, seconds) for _ in range(round(rate * seconds))):
            time.sleep(max(0, due - time.perf_counter()))
            calls.append(callers.submit(ask, due))
    return [call.result() for call in calls]


@contextlib.contextmanager
def healthy(_deployment):
    yield "neighbour"


@contextlib.contextmanager
def dead(_deployment):
    yield "dead"


@contextlib.contextmanager
def frozen(deployment):
    [worker] = deployment.running("neighbour")
    worker.send_signal(signal.SIGSTOP)
    yield "neighbour"
    worker.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def stuck(deployment):
    answer, _ = deployment.block_request(flavor_request("neighbour", uuid.uuid4().hex))
    yield "neighbour"
    deployment.open_gates()
    answer.result()


CONDITIONS = {BASELINE: healthy, "dead": dead, "hung: frozen": frozen, "hung: in a plugin": stuck}


def measure(deployment, neighbours, options):
    times, outcomes = {name: [] for name in CONDITIONS}, {name: Counter() for name in CONDITIONS}
    names, url = list(CONDITIONS), deployment.transport_url
    for seed in range(options.rounds):
        for name in names[seed % len(names) :] + names[: seed % len(names)]:
            deployment.reset(measured=1, neighbour=1)
            with CONDITIONS[name](deployment) as shard:
                neighbour_results = neighbours.submit(
                    send_load, url, shard, options.neighbour_rate, options.seconds, -1 - seed
                )
                results = send_load(url, "measured", options.rate, options.seconds, seed)
            if (seen := {outcome for outcome, _ in results}) != {"placed"}:
                sys.exit(f"beside a shard that was {name}, the healthy one answered {sorted(seen)}")
            times[name] += [1000 * taken for _, taken in results]
            outcomes[name].update(outcome for outcome, _ in neighbour_results.result())
    return times, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=8, help="of each condition in each round")
    parser.add_argument("--rate", type=float, default=40, help="requests a second to the measured shard")
    parser.add_argument("--neighbour-rate", type=float, default=40)
    options = parser.parse_args()
    with (
        timing.deployment(routes(measured=None, neighbour=None, dead=None), kind=PausableDeployment) as deployment,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as neighbours,
    ):
        deployment.reset(measured=1, neighbour=1, dead=1)
        deployment.client.report(fleet("measured", "neighbour", "dead"))
        deployment.running("dead")[0].kill()
        warming = neighbours.submit(send_load, deployment.transport_url, "neighbour", options.neighbour_rate, 4, 0)
        send_load(deployment.transport_url, "measured", options.rate, 4, 0)
        warming.result()
        times, outcomes = measure(deployment, neighbours, options)

    p99 = {name: statistics.quantiles(taken, n=100, method="inclusive")[-1] for name, taken in times.items()}
    print(f"{timing.describe_machine()}; {len(times[BASELINE]):,} requests a condition")
    print(f"{'neighbour':18} {'median ms':>9} {'p99 ms':>8} {'ratio':>6}  {f'<= {TARGET}':6}  the neighbour's answers")
    for name, taken in times.items():
        ratio = p99[name] / p99[BASELINE]
        verdict = "" if name == BASELINE else "met" if ratio <= TARGET else "MISSED"
        figures = f"{statistics.median(taken):9.1f} {p99[name]:8.1f} {ratio:6.2f}"
        print(f"{name:18} {figures}  {verdict:6}  {dict(outcomes[name])}")
    return int(max(p99.values()) > TARGET * p99[BASELINE])


if __name__ == "__main__":
    sys.exit(main())
