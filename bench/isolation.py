"""A healthy shard's 99th percentile beside a neighbour that is healthy, dead or hung, under the same offered load.

Both shards are sent single requests at random moments, whether or not earlier ones were answered, and a request's
time runs from when it was due. The neighbour's callers have a process of their own. The conditions take turns, so
that drift in the machine falls on all alike. The exit status is 1 if a ratio is above the target.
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

import rig

from harness.stage import Stage, fleet, routes, to
from shardsched.api import Client, Placed

TARGET = 1.5
BASELINE = "healthy"


@functools.cache
def client_of(url):
    logging.getLogger("oslo_messaging").setLevel(logging.ERROR)
    return Client(url)


def offer(url, shard, rate, seconds, seed):
    """Each request's outcome and time."""
    client, dice = client_of(url), random.Random(seed)

    def ask(due):
        decision = client.schedule(to(shard, uuid.uuid4().hex))
        return "placed" if isinstance(decision, Placed) else str(decision.error), time.perf_counter() - due

    with ThreadPoolExecutor(1024) as callers:
        calls, started = [], time.perf_counter()
        for due in sorted(started + dice.uniform(0, seconds) for _ in range(round(rate * seconds))):
            time.sleep(max(0, due - time.perf_counter()))
            calls.append(callers.submit(ask, due))
    return [call.result() for call in calls]


@contextlib.contextmanager
def healthy(_stage):
    yield "neighbour"


@contextlib.contextmanager
def dead(_stage):
    yield "dead"


@contextlib.contextmanager
def frozen(stage):
    [worker] = stage.running("neighbour")
    worker.send_signal(signal.SIGSTOP)
    yield "neighbour"
    worker.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def stuck(stage):
    answer, _ = stage.hold(to("neighbour", uuid.uuid4().hex))
    yield "neighbour"
    stage.open_gates()
    answer.result()


CONDITIONS = {BASELINE: healthy, "dead": dead, "hung: frozen": frozen, "hung: in a plugin": stuck}


def measure(stage, neighbours, options):
    times, outcomes = {name: [] for name in CONDITIONS}, {name: Counter() for name in CONDITIONS}
    names, url = list(CONDITIONS), stage.transport_url
    for seed in range(options.rounds):
        for name in names[seed % len(names) :] + names[: seed % len(names)]:
            stage.reset(measured=1, neighbour=1)
            with CONDITIONS[name](stage) as shard:
                theirs = neighbours.submit(offer, url, shard, options.neighbour_rate, options.seconds, -1 - seed)
                ours = offer(url, "measured", options.rate, options.seconds, seed)
            if (seen := {outcome for outcome, _ in ours}) != {"placed"}:
                sys.exit(f"beside a shard that was {name}, the healthy one answered {sorted(seen)}")
            times[name] += [1000 * taken for _, taken in ours]
            outcomes[name].update(outcome for outcome, _ in theirs.result())
    return times, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=8, help="of each condition in each round")
    parser.add_argument("--rate", type=float, default=40, help="requests a second to the measured shard")
    parser.add_argument("--neighbour-rate", type=float, default=40)
    options = parser.parse_args()
    with (
        rig.deployment(routes(measured=None, neighbour=None, dead=None), kind=Stage) as stage,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as neighbours,
    ):
        stage.reset(measured=1, neighbour=1, dead=1)
        stage.client.report(fleet("measured", "neighbour", "dead"))
        stage.running("dead")[0].kill()
        warming = neighbours.submit(offer, stage.transport_url, "neighbour", options.neighbour_rate, 4, 0)
        offer(stage.transport_url, "measured", options.rate, 4, 0)
        warming.result()
        times, outcomes = measure(stage, neighbours, options)

    p99 = {name: statistics.quantiles(taken, n=100, method="inclusive")[-1] for name, taken in times.items()}
    print(f"{rig.describe_machine()}; {len(times[BASELINE]):,} requests a condition")
    print(f"{'neighbour':18} {'median ms':>9} {'p99 ms':>8} {'ratio':>6}  {f'<= {TARGET}':6}  the neighbour's answers")
    for name, taken in times.items():
        ratio = p99[name] / p99[BASELINE]
        verdict = "" if name == BASELINE else "met" if ratio <= TARGET else "MISSED"
        figures = f"{statistics.median(taken):9.1f} {p99[name]:8.1f} {ratio:6.2f}"
        print(f"{name:18} {figures}  {verdict:6}  {dict(outcomes[name])}")
    return int(max(p99.values()) > TARGET * p99[BASELINE])


if __name__ == "__main__":
    sys.exit(main())
