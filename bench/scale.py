"""Compares the bulk rate of a fleet as one shard, as ten shards, and at ten times the size with 10 instances per host.

The three deployments share one broker and one database server, and are measured in turn. Each shard has one worker.
Everything is measured twice: with MariaDB's default buffer pool, and with one that holds the largest ledger.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa
import timing
from workload import fleet, new_request, require_placed

from harness.deployments import Deployment, shard
from harness.pausable import routes
from harness.servers import MariaDB, RabbitMQ
from shardsched.api.validation.requests import parse_inventory

CALLS, SIZE, IDLE_SECONDS = 10, 1000, 20
LARGE_POOL_BYTES = 2 * 2**30


class ShardedFleet:
    def __init__(self, stack, broker, database, hosts, shards):
        self.names, self.title = [f"s{number}" for number in range(shards)], f"{hosts:,} hosts in {shards}"
        folder, config = Path(stack.enter_context(tempfile.TemporaryDirectory())), routes(**dict.fromkeys(self.names))
        self.deployment = stack.enter_context(Deployment(folder, database.new_database(), broker.new_vhost(), config))
        self.deployment.forks = False
        listed = list(fleet(hosts))
        for index, name in enumerate(self.names):
            own = listed[index::shards]
            inventory = {"hosts": own, "aggregates": [shard(name, [each["name"] for each in own])]}
            self.deployment.ledger.report(parse_inventory(inventory))
        self.processes = self.deployment.start_all(**dict.fromkeys(self.names, 1))
        self._client = timing.bare_client(self.deployment.transport_url)

    def calls(self, count, requests, instances=1):
        names = (self.names[number % len(self.names)] for number in range(count))
        return [[new_request(instances) | {"flavor": {"name": name}} for _ in range(requests)] for name in names]

    def place(self, calls):
        """Send the calls, and return the calls per second."""
        return timing.calls_per_second(
            lambda it: require_placed(self._client.call({}, "schedule_many", requests=it)), calls, 2
        )

    def measure(self):
        calls, before = self.calls(CALLS, SIZE), timing.cpu_seconds()
        rate = SIZE * self.place(calls)
        time.sleep(0.4)
        return rate, {who: 1e6 * spent / CALLS / SIZE for who, spent in (timing.cpu_seconds() - before).items()}


def idle():
    before = timing.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    spent = timing.cpu_seconds() - before
    shares = ", ".join(f"{who} {spent[who] / IDLE_SECONDS:.1%}" for who in ("router", "worker"))
    print(f"Idle, of a core: {shares}; target under 2%", flush=True)


def report(clouds, count, title):
    print(title)
    rounds = [[cloud.measure() for cloud in clouds] for _ in range(count)]
    for index, cloud in enumerate(clouds):
        rate = statistics.median(each[index][0] for each in rounds)
        cpu = {who: round(statistics.median(it[index][1][who] for it in rounds)) for who in ("worker", "MariaDB")}
        router, *workers = map(timing.peak_megabytes, cloud.processes)
        print(
            f"{cloud.title:22} {rate:6,.0f} /s  {timing.format_ratios([it[index][0] / it[0][0] for it in rounds])}  "
            f"router {router:.0f} MB, worker {max(workers):.0f} MB; us of CPU a placement, idlers included: {cpu}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(timing.describe_machine())
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(kind(durable=True)) for kind in (RabbitMQ, MariaDB)]
        whole = ShardedFleet(stack, *servers, args.hosts, 1)
        whole.place(whole.calls(1, SIZE))
        time.sleep(1)
        idle()
        large, started = ShardedFleet(stack, *servers, 10 * args.hosts, 10), time.monotonic()
        for tenth in range(1, 11):
            large.place(large.calls(10 * args.hosts // SIZE, 1, SIZE))
            print(f"{tenth * 10 * args.hosts:,} instances after {time.monotonic() - started:.0f} s", file=sys.stderr)
        clouds = [whole, ShardedFleet(stack, *servers, args.hosts, 10), large]
        report(clouds, args.rounds, "MariaDB's default buffer pool")
        large.deployment.run_sql(sa.text(f"SET GLOBAL innodb_buffer_pool_size = {LARGE_POOL_BYTES}"))
        large.place(large.calls(3 * CALLS, SIZE))
        report(clouds, args.rounds, f"A buffer pool of {LARGE_POOL_BYTES // 2**30} GB")


if __name__ == "__main__":
    main()
