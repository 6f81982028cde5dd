"""Compares this checkout's rates with an earlier commit's, on two deployments that are measured in alternating rounds.

Each has one router and one worker on the same RabbitMQ and MariaDB. The exit status is 1 if a ratio is below 0.9.
"""

import argparse
import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.common import timing
from bench.common.workload import new_request, require_placed
from bench.speed.constrained_requests import KINDS, fill, hosts
from compatibility.installations import CHECKOUT, Installation, create_environment, pip_install
from harness.deployments import wait_until
from harness.servers import MariaDB, RabbitMQ

MIN_RATIO = 0.9
APPS, INSTANCES = 100, 20_000


def install(commit, folder):
    """Install the commit in a new environment, and return its interpreter."""
    source, site = folder / "source", folder / "site"
    source.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=source, input=archive, check=True)
    pip_install(source, site)
    return create_environment(folder / "environment", site)


def deploy(stack, python, broker, database, fleet):
    """Start a router and a worker with the interpreter's shardsched, load the fleet, and return a client."""
    folder, url = Path(stack.enter_context(tempfile.TemporaryDirectory())), broker.new_vhost()
    (folder / "shardsched.conf").write_text(
        f"[DEFAULT]\ntransport_url = {url}\n[database]\nconnection = {database.new_database()}\n"
        "[oslo_messaging_notifications]\ndriver = noop\n"
    )
    options = ["--config-file", folder / "shardsched.conf"]
    installation = stack.enter_context(Installation(python, folder))
    assert installation.run(*options, "db", "sync").status == 0
    for command in (["router"], ["worker", "--shard", "default"]):
        log = folder / f"{command[0]}.log"
        stack.enter_context(installation.service(*options, *command, log=log))
        wait_until(lambda log=log: "Serving the " in log.read_text(), command[0])
    client = timing.bare_client(url)
    client.call({}, "report", inventory={"hosts": fleet})
    fill(client, INSTANCES, APPS)
    return client


def single_calls(callers):
    def run(client, requests):
        timing.calls_per_second(lambda it: require_placed([client.call({}, "schedule", request=it)]), requests, callers)

    return run


def in_bulk(client, requests):
    calls = [requests[first : first + 1000] for first in range(0, len(requests), 1000)]
    timing.calls_per_second(lambda some: require_placed(client.call({}, "schedule_many", requests=some)), calls, 2)


def through_the_queue(client, requests):
    ids = [ticket["id"] for ticket in client.call({}, "submit", requests=requests)]
    wait_until(lambda: client.call({}, "outcome", ids=ids[-1:])[0]["status"] == "placed", "the queue")


# Each workload has a function that sends the requests, their kind, their number and the instances in each.
WORKLOADS = {
    "schedule, one caller": (single_calls(1), "plain", 150, 1),
    "schedule, 32 callers": (single_calls(32), "plain", 500, 1),
    "schedule_many": (in_bulk, "plain", 4000, 1),
    "1,000 instances a request": (single_calls(1), "plain", 3, 1000),
    "submit, until placed": (through_the_queue, "plain", 1000, 1),
    **{f"schedule_many, {kind}": (in_bulk, kind, 2000, 1) for kind in KINDS if kind != "plain"},
}


def measure(client, send, requests):
    """Return the requests placed per second, and release them."""
    seconds = timing.seconds(lambda _: send(client, requests), None)
    client.call({}, "release", instances=[name for request in requests for name in request["instances"]])
    # The history and the release are processed after the reply, and must not overlap the next measurement.
    client.call({}, "explain", request=new_request())
    time.sleep(0.3)
    return len(requests) / seconds


def compare(clients, workload, rounds):
    """Yield the old and the new rate of each round. Both get the same requests, and the order alternates."""
    send, kind, count, instances = workload
    rng = random.Random(0)
    for number in range(rounds):
        requests = [new_request(instances) | KINDS[kind](rng.randrange(APPS)) for _ in range(count)]
        rates = {client: measure(client, send, requests) for client in clients[:: (-1) ** number]}
        yield [rates[client] for client in clients]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=WORKLOADS, action="append", metavar="WORKLOAD")
    args = parser.parse_args()
    print(f"{args.hosts:,} hosts, {INSTANCES:,} instances, {timing.describe_machine()}; {args.rounds} rounds")
    medians = []
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(kind(durable=True)) for kind in (RabbitMQ, MariaDB)]
        old_python = install(args.commit, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        fleet = list(hosts(args.hosts))
        clients = [deploy(stack, python, *servers, fleet) for python in (old_python, sys.executable)]
        for name in args.only or WORKLOADS:
            _warm_up, *rounds = compare(clients, WORKLOADS[name], args.rounds + 1)
            ratios = [new / old for old, new in rounds]
            medians.append(statistics.median(ratios))
            old, new = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:30} {old:8,.1f} /s then, {new:8,.1f} /s now  {timing.format_ratios(ratios)}", flush=True)
    return int(min(medians) < MIN_RATIO)


if __name__ == "__main__":
    sys.exit(main())
