"""Places and releases 200 instances a second, each with a label of its own, and shows that nothing grows for ever.

It runs a router and a worker on RabbitMQ and MariaDB. The worker cleans up every 20 s, so a table should never hold
much more than the rows of 20 s. The exit status is 1 if the peaks of the last third exceed those of the middle third.
"""

import argparse
import contextlib
import sys
import time

import psutil
import sqlalchemy as sa

from bench.common import timing
from bench.size.tenfold_work import add_hosts, place
from harness.deployments import request
from shardsched.cli.wiring import build_database
from shardsched.db import schema

RATE, CALLS_PER_SECOND = 200, 4
TABLES = (schema.kinds, schema.kind_tags, schema.scopes)
COLUMNS = (*(table.name for table in TABLES), "router MB", "worker MB")
ALLOWED_GROWTH = 1.3
MIN_SECONDS = 75


def labelled(name):
    """Return a request that uses every kind of row and cache: a label set, a term, a group and a quota."""
    rules = {"anti_affinity": [{"selector": f"env=prod,name={name}", "over": "rack"}], "group": {"name": name}}
    return request(name, project="shop", labels={"env": "prod", "name": name}, **rules)


def sample(database, processes):
    counts = (sa.select(sa.func.count()).select_from(table) for table in TABLES)
    rows = database.read(lambda connection: [connection.scalar(query) for query in counts])
    return [*rows, *(psutil.Process(process.pid).memory_info().rss // 2**20 for process in processes)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=150)
    if (seconds := parser.parse_args().seconds) < MIN_SECONDS:
        parser.error(f"--seconds must be at least {MIN_SECONDS}, so that each third of the run has a clean-up")
    with (
        timing.deployment("[quota:shop]\nlimits = VCPU:100000\n") as cloud,
        contextlib.closing(build_database(cloud.loaded.settings)) as database,
    ):
        processes = cloud.start_all(default=1)
        add_hosts(cloud, 200)
        started, samples, previous = time.monotonic(), [], []
        for call in range(seconds * CALLS_PER_SECOND):
            time.sleep(max(0, started + call / CALLS_PER_SECOND - time.monotonic()))
            names = [f"vm-{call}-{number}" for number in range(RATE // CALLS_PER_SECOND)]
            place(cloud, list(map(labelled, names)))
            if previous:
                cloud.client.release(previous)
            previous = names
            if call % CALLS_PER_SECOND == 0:
                samples.append(sample(database, processes))
        rate = seconds * RATE / (time.monotonic() - started)
    print(f"{seconds * RATE:,} instances at {rate:.0f} a second, {timing.describe_machine()}. Peaks in each third:")
    thirds = [samples[part * seconds // 3 : (part + 1) * seconds // 3] for part in range(3)]
    peaks = zip(*(map(max, zip(*third, strict=True)) for third in thirds), strict=True)
    status = 0
    for name, (first, middle, last) in zip(COLUMNS, peaks, strict=True):
        verdict = "bounded" if last <= ALLOWED_GROWTH * middle else "GROWING"
        print(f"{name:10} {first:8,} {middle:8,} {last:8,}  {verdict}")
        status |= verdict != "bounded"
    return status


if __name__ == "__main__":
    sys.exit(main())
