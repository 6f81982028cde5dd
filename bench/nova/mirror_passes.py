"""Compares the cost of an incremental `nova sync` pass with that of reading the whole cloud.

It needs Nova and Placement installed beside shardsched, as in tox's `nova` environment.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from bench.common.timing import describe_machine
from harness.servers import MariaDB, RabbitMQ
from stack.fleet import identical_hosts
from stack.mirrored import Mirrored, new_uuid
from stack.seeded import SeededFleet

SIZE = {"VCPU": 1, "MEMORY_MB": 512, "DISK_GB": 1}
CHANGES = 100


def timed(mirror, server):
    """Run a pass, and return its elapsed seconds, the sync's CPU seconds and the database server's CPU seconds."""

    def now():
        return time.perf_counter(), time.process_time(), sum(server.cpu_times()[:2])

    before = now()
    if dead := mirror.run_pass().dead_cells:
        raise SystemExit(f"the pass left out cells: {dead}")
    return [after - earlier for after, earlier in zip(now(), before, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(describe_machine())
    hosts, rng = identical_hosts(args.hosts), random.Random(0)
    running = [(instance.uuid, host.cell) for host in hosts for instance in host.instances]
    rng.shuffle(running)
    print(f"{args.hosts:,} hosts, {len(running):,} instances")
    with (
        tempfile.TemporaryDirectory() as folder,
        RabbitMQ() as rabbitmq,
        MariaDB() as mariadb,
        SeededFleet(folder, rabbitmq, mariadb) as fleet,
    ):
        fleet.seed(hosts)
        [server] = [child for child in psutil.Process().children(recursive=True) if child.name() == "mariadbd"]
        with Mirrored(fleet, Path(folder), mariadb.new_database()) as mirror:

            def heartbeats():
                for cell in ("cell1", "cell2"):
                    mirror.sql(cell, "UPDATE services SET last_seen_up = UTC_TIMESTAMP()")

            def boots():
                first, *others = ({new_uuid(): {host.name: SIZE}} for host in rng.sample(hosts, CHANGES))
                mirror.allocate(*first.popitem(), **{key: value for each in others for key, value in each.items()})

            def boots_and_deletions():
                boots()
                for _ in range(CHANGES):
                    mirror.delete(*running.pop())

            def takeover():
                mirror.sync.step_down()
                mirror.sync.close()
                mirror.sync = mirror.new_sync()

            print(f"{'Pass':32}{'clock s':>10}{'sync CPU s':>12}{'server CPU s':>14}")
            for name, change, rounds in (
                ("first, into an empty ledger", heartbeats, 1),
                ("idle, after heartbeats", heartbeats, args.rounds),
                (f"{CHANGES} boots", boots, args.rounds),
                (f"{CHANGES} boots, {CHANGES} deletions", boots_and_deletions, args.rounds),
                ("a standby's first: reads all", takeover, 1),
            ):
                figures = []
                for _ in range(rounds):
                    change()
                    figures.append(timed(mirror, server))
                clock, sync_cpu, server_cpu = map(statistics.median, zip(*figures, strict=True))
                print(f"{name:32}{clock:10.2f}{sync_cpu:12.3f}{server_cpu:14.2f}", flush=True)
            if faults := mirror.faults():
                raise SystemExit(f"the audit found faults: {faults[:3]}")


if __name__ == "__main__":
    main()
