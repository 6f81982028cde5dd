"""Times the planning of a drain and of a level of 100 hosts, among 10,000 hosts with 100,000 instances, on MariaDB.

The instances come in apps of ten. Half of the apps have a group, anti-affinity or a spread. The hosts to be drained or
levelled are twice as full as the others. Each time covers the whole command, and `audit` is the baseline.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing
from scaling import add_hosts, place

from harness.deployments import Deployment
from harness.servers import MariaDB

TARGET_SECONDS = 30
APP_SIZE = 10


def app(number):
    vcpu, labels = (1, 2, 2, 4, 4)[number % 5], {"app": f"a{number}", "env": "prod"}
    rules = {
        0: {"group": {"name": f"g{number}", "policy": "anti-affinity"}},
        1: {"labels": labels, "anti_affinity": [{"selector": f"env=prod,app=a{number}"}]},
        2: {"group": {"name": f"g{number}"}, "spread": [{"over": "rack"}]},
    }.get(number % 6, {})
    instances = [f"vm-{number}-{each}" for each in range(APP_SIZE)]
    resources = {"VCPU": vcpu, "MEMORY_MB": 4096 * vcpu}
    return {"instances": instances, "resources": resources, "project": f"p{number % 49}"} | rules


def fill(cloud, host_count, full_hosts):
    add_hosts(cloud, host_count)
    place(cloud, [app(number) for number in range(host_count - len(full_hosts))])
    resources = {"VCPU": 3, "MEMORY_MB": 8192}
    extra = [{"instances": [f"{host}-{n}" for n in range(APP_SIZE)], "host": host} for host in full_hosts]
    cloud.client.adopt([each | {"resources": resources} for each in extra])


def run(cloud, *arguments):
    """Return the seconds that a command takes, and its rows."""
    started = time.perf_counter()
    result = subprocess.run(cloud.command(*arguments, "--format", "json"), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{arguments[0]} ended with the status {result.returncode}: {result.stderr}{result.stdout[-2000:]}")
    return time.perf_counter() - started, [json.loads(line) for line in result.stdout.splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    host_count = parser.parse_args().hosts
    full_hosts = [f"h{number}" for number in range(0, host_count, 100)]
    with (
        tempfile.TemporaryDirectory() as folder,
        MariaDB() as server,
        Deployment(Path(folder), server.new_database()) as cloud,
    ):
        fill(cloud, host_count, full_hosts)
        print(f"{host_count:,} hosts, {host_count * APP_SIZE:,} instances, {timing.describe_machine()}")
        baseline, _ = run(cloud, "audit")
        print(f"audit  {baseline:5.1f} s", flush=True)
        commands = {"drain": ["drain", *full_hosts], "level": ["rebalance", "--level", "--limit", "10000"]}
        for name, arguments in commands.items():
            seconds, moves = run(cloud, *arguments)
            sources = len({move["from"] for move in moves})
            verdict = "met" if seconds < TARGET_SECONDS else "MISSED"
            print(
                f"{name}  {seconds:5.1f} s, {seconds / baseline:.1f} x audit, for {len(moves):,} moves off {sources:,} "
                f"hosts; target under {TARGET_SECONDS} s: {verdict}",
                flush=True,
            )


if __name__ == "__main__":
    main()
