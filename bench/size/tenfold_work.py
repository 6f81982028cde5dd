"""Runs each feature at its usual size and at ten times that size, and prints the ratio of the two costs.

The router and the workers run in this process on SQLite, so the cost is this process's CPU time. The exit status is 1
if a ratio is over its limit.
"""

import argparse
import contextlib
import functools
import io
import json
import sys
import tempfile
import time
from pathlib import Path

from bench.common import timing
from harness.deployments import Deployment, host, request, shard
from harness.queues import PREEMPTING, lasting_queue, submit
from shardsched.api import Placed
from shardsched.cli.main import main as run_command

# The limit for a case whose work grows with its size. A quadratic cost would give 100.
LINEAR = 20
# The limit for a case that does the same work at both sizes, beside ten times as much unrelated state.
CONSTANT = 3

# No waiting request reserves capacity, so that the results do not depend on how long a case takes to prepare.
CONFIG = f"{PREEMPTING}[queue]\nreserve_after = 0\n"

CASES = {}


def case(name, size, limit=LINEAR, **options):
    """Register a function that prepares a deployment for a given size, and returns the work to be measured."""

    def register(prepare):
        CASES[name] = functools.partial(prepare, **options), size, limit
        return prepare

    return register


def add_hosts(cloud, count, vcpu=64):
    hosts = [host(f"h{n}", vcpu, 4096 * vcpu, labels={"rack": f"r{n // 20}"}) for n in range(count)]
    cloud.client.report({"hosts": hosts})


def place(cloud, requests):
    for start in range(0, len(requests), 1000):
        decisions = cloud.client.schedule_many(requests[start : start + 1000])
        if refusal := next((decision for decision in decisions if not isinstance(decision, Placed)), None):
            sys.exit(refusal.message)


def command(cloud, *arguments):
    """Run a command in this process, and return the rows that it prints."""
    output = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stdout(output):
        status = run_command(cloud.arguments(*map(str, arguments), "--format", "json"))
    if status:
        sys.exit(f"{arguments[0]} ended with the status {status}")
    output.seek(0)
    return [json.loads(line) for line in output]


def request_file(cloud, *requests):
    path = cloud.folder / "requests.jsonl"
    path.write_text("\n".join(map(json.dumps, requests)))
    return path


def names(count):
    return [f"vm-{number}" for number in range(count)]


def with_rule(field, selector, topology_key="host"):
    """Return the fields of an instance of app number N, which has a rule about its own app."""
    return lambda app: {
        "labels": {"app": f"a{app}", "env": "prod"},
        field: [{"selector": selector.format(app), "over": topology_key}],
    }


@case("hosts in a report", 2000)
def report(cloud, size):
    return lambda: add_hosts(cloud, size)


@case("instances in one request", 1000)
def large_request(cloud, size):
    add_hosts(cloud, 1000)
    return lambda: place(cloud, [request(*names(size))])


@case("requests with spread, rare label last", 200, fields=with_rule("spread", "env=prod,app=a{}", "rack"))
@case("requests with affinity, rare label last", 200, fields=with_rule("affinity", "env=prod,app=a{}", "rack"))
@case("requests with anti-affinity, rare label last", 200, fields=with_rule("anti_affinity", "env=prod,app=a{}"))
@case("requests with anti-affinity, rare label first", 200, fields=with_rule("anti_affinity", "app=a{},env=prod"))
@case("requests with a group each", 200, fields=lambda n: {"group": {"name": f"g{n}", "policy": "anti-affinity"}})
@case("requests with a host selector", 200, fields=lambda n: {"host_selector": f"rack!=r{n % 10}"})
@case("plain requests", 200, fields=lambda _: {})
def many_requests(cloud, size, fields):
    add_hosts(cloud, 200)
    return lambda: place(cloud, [request(f"vm-{number}", **fields(number)) for number in range(size)])


@case("50 anti-affine requests, beside N other apps", 500, CONSTANT)
def beside_other_apps(cloud, size):
    add_hosts(cloud, 200)
    fields = with_rule("anti_affinity", "env=prod,app=a{}", "rack")
    place(cloud, [request(f"vm-{number}", **fields(number)) for number in range(size)])
    return lambda: [place(cloud, [request(f"new-{number}", **fields(number))]) for number in range(50)]


@case("anti-affine requests in two shards", 200)
def in_two_shards(cloud, size):
    add_hosts(cloud, 200)
    cloud.client.report({"aggregates": [shard("other", [f"h{number}" for number in range(100)])]})
    fields = with_rule("anti_affinity", "env=prod,app=a{}", "rack")
    return lambda: place(cloud, [request(f"vm-{n}", host=f"h{n * 101 % 200}", **fields(n)) for n in range(size)])


@case("releases and clean-up, with a label each", 500)
def release(cloud, size):
    add_hosts(cloud, 200)
    place(cloud, [request(name, labels={"name": name}) for name in names(size)])
    return lambda: (cloud.client.release(names(size)), cloud.ledger.clean_up("default"))


@case("audit of instances with a spread", 500)
def audit(cloud, size):
    add_hosts(cloud, 200)
    fields = with_rule("spread", "env=prod,app=a{}", "rack")
    place(cloud, [request(f"vm-{number}", **fields(number // 5)) for number in range(size)])
    return cloud.findings


@case("capacity, by hosts", 500)
def capacity(cloud, size):
    add_hosts(cloud, size)
    return lambda: command(cloud, "capacity", request_file(cloud, request("vm")))


@case("plan, by instances in one request", 1000)
def plan_large_request(cloud, size):
    add_hosts(cloud, 10, vcpu=8)
    return lambda: command(cloud, "plan", request_file(cloud, request(*names(size))))


@case("plan, by requests", 200)
def plan_many_requests(cloud, size):
    add_hosts(cloud, 10, vcpu=8)
    return lambda: command(cloud, "plan", request_file(cloud, *map(request, names(size))))


@case("rebalance, by anti-affine instances", 300, hosts_each=16, fields=with_rule("anti_affinity", "app=a{}")(0))
@case("rebalance, by members of a group", 500, hosts_each=2, fields={"group": {"name": "g", "policy": "anti-affinity"}})
def rebalance(cloud, size, hosts_each, fields):
    add_hosts(cloud, size * hosts_each)
    place(cloud, [request(*names(size), **fields)])
    return lambda: command(cloud, "rebalance")


def fill_hosts(cloud, count, lowest_priority=0):
    """Add hosts of 8 VCPU, each full with four instances of three priorities."""
    add_hosts(cloud, count, vcpu=8)
    cloud.client.adopt(
        [request(f"vm-{n}", vcpu=2, host=f"h{n // 4}", priority=lowest_priority + n % 3) for n in range(4 * count)]
    )


@case("preemptors, on 2,000 hosts", 50, hosts=2000)
@case("100 preemptors, by hosts", 500, CONSTANT, preemptors=100)
@case("20 preemptors with rack affinity, by hosts", 200, preemptors=20, topology_key="rack")
def preemption(cloud, size, hosts=None, preemptors=None, topology_key=None):
    def preemptor(name):
        if topology_key is None:
            return request(name, vcpu=4, priority=9)
        group = {"name": name, "policy": "affinity", "over": topology_key}
        return request(f"{name}-a", f"{name}-b", vcpu=4, priority=9, group=group)

    def work():
        tickets = submit(cloud, *(preemptor(f"urgent-{number}") for number in range(preemptors or size)))
        if not all(ticket.victims for ticket in tickets):
            sys.exit("a preemptor found no victims")

    fill_hosts(cloud, hosts or size)
    return work


@case("20 preemptors one at a time, by hosts", 200, CONSTANT)
def lone_preemptors(cloud, size):
    def preempt(name):
        cloud.client.submit([request(name, vcpu=4, priority=9)])
        run_queue()
        if not cloud.ledger.queue.outcomes([name])[0].victims:
            sys.exit("a preemptor found no victims")

    fill_hosts(cloud, size)
    run_queue = cloud.enter_context(lasting_queue(cloud))
    preempt("first")  # The worker reads every instance of a lower priority for its first preemptor.
    return lambda: [preempt(f"urgent-{number}") for number in range(20)]


@case("20 releases, beside N labelled preemptors", 500, CONSTANT, has_own_label=True, priority=1)
@case("20 releases, beside N with a label each", 500, CONSTANT, has_own_label=True)
@case("20 releases, beside N waiting requests", 1000, CONSTANT)
def releases_beside_waiting(cloud, size, has_own_label=False, priority=0):
    def waiting(number):
        labels = {"name": f"n{number}"} if has_own_label else {}
        vcpu = 2 + number % 2
        return request(f"waiting-{number}", vcpu=vcpu, project=f"p{number % 5}", labels=labels, priority=priority)

    def work():
        for number in range(20):
            cloud.client.release([f"vm-{number}"])
            run_queue()
        if sum(not name.startswith("low-") for name in cloud.placed()) != 400:
            sys.exit("freed capacity was left unused")

    fill_hosts(cloud, 100, lowest_priority=priority)
    if priority:
        # Each host also has an instance of a lower priority, whose preemption would free nothing that is needed.
        cloud.client.adopt([request(f"low-{n}", host=f"h{n}", resources={"MEMORY_MB": 1}) for n in range(100)])
    cloud.client.submit(list(map(waiting, range(size))))
    run_queue = cloud.enter_context(lasting_queue(cloud))
    return work


def cost(prepare, size):
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(Path(folder), f"sqlite:///{folder}/ledger.db", config=CONFIG) as cloud,
    ):
        work = prepare(cloud, size)
        started = time.process_time()
        work()
        return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose name has one of these words")
    words = parser.parse_args().words or [""]
    print(f"CPU seconds, on {timing.describe_machine()}")
    print(f"{'CASE':48} {'SIZE':>6} {'USUAL':>7} {'TENFOLD':>8} {'RATIO':>6} {'LIMIT':>6}")
    status = 0
    for name, (prepare, size, limit) in CASES.items():
        if any(word in name for word in words):
            cost(prepare, size // 10)  # This run pays for the imports.
            usual, tenfold = cost(prepare, size), cost(prepare, 10 * size)
            verdict = "  MISSED" if (ratio := tenfold / usual) > limit else ""
            print(f"{name:48} {size:6,} {usual:7.2f} {tenfold:8.2f} {ratio:6.1f} {limit:6}{verdict}", flush=True)
            status |= bool(verdict)
    return status


if __name__ == "__main__":
    sys.exit(main())
