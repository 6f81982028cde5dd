"""The fleet of the throughput benchmarks as Nova's hosts, and the releases that go on beside a measurement.

As a program, this deletes the allocations of the instances on its standard input from Placement, at a steady rate.
"""

import random
import sys

from bench.common import workload
from stack.clients import Placement
from stack.fleet import CELLS, Host, Instance, uuid_of


def differing_hosts(count):
    """Return hosts that differ in size and in use, and alternate between the cells."""
    hosts = []
    for number, host in enumerate(workload.fleet(count)):
        existing = workload.existing_on(host, workload.MAX_EXISTING_PER_HOST)
        instances = [Instance(uuid_of(name), existing["resources"]) for name in existing["instances"]]
        hosts.append(Host(host["name"], CELLS[number % len(CELLS)], resources=host["resources"], instances=instances))
    return hosts


def releasing(fleet, hosts):
    """Return a context in which another process releases the hosts' instances, one in each call."""
    uuids = [instance.uuid for host in hosts for instance in host.instances]
    random.Random(0).shuffle(uuids)
    return workload.releasing(fleet.placement.url, uuids, program=__name__)


if __name__ == "__main__":
    workload.call_steadily(Placement(sys.argv[1]).release, sys.stdin.read().split())
