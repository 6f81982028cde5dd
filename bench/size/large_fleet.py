"""Compares the bulk rate of a fleet as one shard, as ten shards, and at ten times the size with 10 instances per host.

The three deployments share one broker and one database server, and are measured in turn. Each shard has one worker.
Other processes release instances from all three meanwhile.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy as sa

from bench.common import timing
from bench.common.workload import MAX_EXISTING_PER_HOST, adopt_existing, fleet, new_request, releasing, require_placed
from harness.deployments import Deployment, shard
from harness.pausable import routes
from harness.servers import MariaDB, RabbitMQ
from shardsched.api.validation.inventory import parse_inventory

CALLS, SIZE, IDLE_SECONDS = 10, 1000, 10
# This gives the large fleet a little more than 10 instances for each host.
MAX_EXISTING_IN_LARGE_FLEET = 21


class ShardedFleet:
    def __init__(self, stack, broker, database, hosts, shards, most_per_host=MAX_EXISTING_PER_HOST):
        self.names, self.title = [f"s{number}" for number in range(shards)], f"{hosts:,} hosts in {shards}"
        folder, config = Path(stack.enter_context(tempfile.TemporaryDirectory())), routes(**dict.fromkeys(self.names))
        self.deployment = stack.enter_context(Deployment(folder, database.new_database(), broker.new_vhost(), config))
        self.deployment.forks = False
        listed = list(fleet(hosts))
        for index, name in enumerate(self.names):
            own = listed[index::shards]
            inventory = {"hosts": own, "aggregates": [shard(name, [each["name"] for each in own])]}
            self.deployment.ledger.apply_inventory_report(parse_inventory(inventory))
        self.processes = self.deployment.start_all()
        # With two callers, the router works while the database writes.
        with ThreadPoolExecutor(2) as pool:
            halves = listed[: hosts // 2], listed[hosts // 2 :]
            first, second = pool.map(lambda half: adopt_existing(self.deployment.client, half, most_per_host), halves)
        self.existing = first + second
        self.processes += self.deployment.start_all(routers=0, **dict.fromkeys(self.names, 1))
        self._client = timing.bare_client(self.deployment.transport_url)

    def calls(self, count):
        names = (self.names[number % len(self.names)] for number in range(count))
        return [[new_request() | {"flavor": {"name": name}} for _ in range(SIZE)] for name in names]

    def place(self, calls):
        """Send the calls, and return the calls per second."""
        return timing.calls_per_second(
            lambda it: require_placed(self._client.call({}, "schedule_many", requests=it)), calls, 2
        )

    def measure(self):
        calls, before = self.calls(CALLS), timing.cpu_seconds()
        rate = SIZE * self.place(calls)
        time.sleep(0.4)
        return rate, {who: 1e6 * spent / CALLS / SIZE for who, spent in (timing.cpu_seconds() - before).items()}


def idle():
    before = timing.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    spent = timing.cpu_seconds() - before
    shares = ", ".join(f"{who} {spent[who] / IDLE_SECONDS:.1%}" for who in ("router", "worker"))
    print(f"Idle, of a core: {shares}; target under 2%", flush=True)


def report(clouds, count):
    _warm_up, *rounds = ([cloud.measure() for cloud in clouds] for _ in range(count + 1))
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
    parser.add_argument("--buffer-pool-mb", type=int, default=2048, help="MariaDB's own default is 128")
    args = parser.parse_args()
    print(f"A buffer pool of {args.buffer_pool_mb:,} MB, {timing.describe_machine()}")
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(kind(durable=True)) for kind in (RabbitMQ, MariaDB)]
        whole = ShardedFleet(stack, *servers, args.hosts, 1)
        whole.deployment.run_sql(sa.text(f"SET GLOBAL innodb_buffer_pool_size = {args.buffer_pool_mb * 2**20}"))
        whole.place(whole.calls(1))
        time.sleep(1)
        idle()
        started = time.monotonic()
        large = ShardedFleet(stack, *servers, 10 * args.hosts, 10, MAX_EXISTING_IN_LARGE_FLEET)
        print(f"Loading {len(large.existing):,} instances took {time.monotonic() - started:.0f} s", flush=True)
        clouds = [whole, ShardedFleet(stack, *servers, args.hosts, 10), large]
        for cloud in clouds:
            stack.enter_context(releasing(cloud.deployment.transport_url, cloud.existing))
        report(clouds, args.rounds)


if __name__ == "__main__":
    main()
