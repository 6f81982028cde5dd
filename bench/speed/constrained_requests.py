"""Compares the bulk rate of requests with each constraint with that of plain requests, on RabbitMQ and MariaDB.

The existing instances belong to apps, and each constrained request belongs to a random one of them. Every batch
therefore depends on most of the fleet's instances. Meanwhile another shard places instances of the same apps, and
another process releases existing ones. Each round's instances are released before the next round.
"""

import argparse
import contextlib
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from bench.common import timing
from bench.common.workload import fleet, new_request, populate, releasing, require_placed
from harness.deployments import shard
from harness.pausable import routes

CALLS, TARGET = 2, 0.6
OTHER_HOSTS, OTHER_REQUESTS_PER_CALL, OTHER_PAUSE_SECONDS = 400, 5, 0.1

_rng = random.Random(0)


def of_app(app):
    return {"labels": {"app": f"app-{app}"}, "group": {"name": f"app-{app}"}}


KINDS = {
    "plain": lambda _app: {},
    "selectors": lambda app: {"host_selector": f"disk in (ssd,nvme),generation>{app % 3}"},
    "taints": lambda app: {"tolerations": [f"dedicated=team-{app % 10}"]},
    "spread": lambda app: {"group": of_app(app)["group"], "spread": [{"over": "rack", "max_skew": 1}]},
    "affinity": lambda app: {"affinity": [{"selector": f"app=app-{app}", "over": "rack"}]},
    "anti-affinity": lambda app: {"labels": of_app(app)["labels"], "anti_affinity": [{"selector": f"app=app-{app}"}]},
}


def hosts(count):
    for number, host in enumerate(fleet(count)):
        host["labels"] |= {"disk": ("hdd", "ssd", "nvme")[number % 3], "generation": str(number % 5)}
        yield host | ({"taints": [f"dedicated=team-{number // 8 % 10}:NoSchedule"]} if number % 8 == 0 else {})


def fill(client, instances, apps):
    """Place the apps' instances and return their names. Each app is spread over the racks, with one on a host."""
    names = []
    for app in range(apps):
        rules = KINDS["spread"](app) | KINDS["anti-affinity"](app)
        sent = new_request(instances // apps) | rules
        require_placed([client.call({}, "schedule", request=sent)])
        names += sent["instances"]
    return names


@contextlib.contextmanager
def other_shard_committing(client, apps):
    """Place instances of the apps in the shard `other` for as long as the block runs."""
    stopping, to_other = threading.Event(), {"flavor": {"name": "other"}}

    def place():
        while not stopping.wait(OTHER_PAUSE_SECONDS):
            some = [new_request() | of_app(_rng.randrange(apps)) | to_other for _ in range(OTHER_REQUESTS_PER_CALL)]
            require_placed(client.call({}, "schedule_many", requests=some))

    with ThreadPoolExecutor(1) as pool:
        placing = pool.submit(place)
        try:
            yield
        finally:
            stopping.set()
        placing.result()


def measure(client, kind, apps):
    """Return the placements per second, and the router's and worker's CPU time per placement."""
    calls = [[new_request() | KINDS[kind](_rng.randrange(apps)) for _ in range(1000)] for _ in range(CALLS)]
    before = timing.own_cpu_seconds()
    rate = timing.calls_per_second(
        lambda some: require_placed(client.call({}, "schedule_many", requests=some)), calls, 2
    )
    cpu = timing.own_cpu_seconds() - before
    client.call({}, "release", instances=[request["instances"][0] for some in calls for request in some])
    # This call makes the worker read the release before the next measurement begins.
    client.call({}, "explain", request=new_request())
    return 1000 * rate, 1000 * cpu / CALLS


def one_rule_ms(client, size):
    """Return the latency of a request whose affinity matches `size` instances."""
    label = {"probe": str(size)}
    require_placed([client.call({}, "schedule", request=new_request(size) | {"labels": label})])
    sent = [new_request() | {"affinity": [{"selector": label, "over": "rack"}]} for _ in range(30)]
    return timing.median_ms(lambda request: require_placed([client.call({}, "schedule", request=request)]), sent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=5_000)
    parser.add_argument("--instances", type=int, default=50_000)
    parser.add_argument("--apps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with timing.deployment(routes(other=None)) as cloud, contextlib.ExitStack() as background:
        cloud.start_all(default=1, other=1)
        listed = list(hosts(args.hosts + OTHER_HOSTS))
        existing = populate(cloud.client, listed)
        cloud.client.report({"aggregates": [shard("other", [host["name"] for host in listed[args.hosts :]])]})
        client, started = timing.bare_client(cloud.transport_url), time.monotonic()
        existing += fill(client, args.instances, args.apps)
        background.enter_context(releasing(cloud.transport_url, _rng.sample(existing, len(existing))))
        background.enter_context(other_shard_committing(client, args.apps))
        print(f"{args.hosts:,} hosts, {args.instances:,} instances in {args.apps:,} apps, {timing.describe_machine()}")
        print(f"Placing those took {time.monotonic() - started:.0f} s. Medians of {args.rounds} rounds:")
        _warm_up, *rounds = (
            {kind: measure(client, kind, args.apps) for kind in _rng.sample(list(KINDS), len(KINDS))}
            for _ in range(args.rounds + 1)
        )
        for kind in KINDS:
            rate, cpu = (statistics.median(each[kind][index] for each in rounds) for index in (0, 1))
            ratios = [each[kind][0] / each["plain"][0] for each in rounds]
            ratio = statistics.median(ratios)
            print(
                f"{kind:14} {rate:6,.0f} /s  {cpu:4.0f} us of CPU  {ratio:.2f} x ({min(ratios):.2f} to "
                f"{max(ratios):.2f})  target at least {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}"
            )
        plain = [new_request() for _ in range(30)]
        print(
            f"One plain request: {timing.median_ms(lambda it: client.call({}, 'schedule', request=it), plain):.1f} ms"
        )
        for size in (10, 1000, 5000):
            print(f"One with affinity to {size:,} instances: {one_rule_ms(client, size):.1f} ms", flush=True)
        background.close()
        if faults := [finding for finding in cloud.findings() if finding.level == "fault"]:
            sys.exit(f"the audit found {faults[0]}")


if __name__ == "__main__":
    main()
