"""The fleet and the requests of the throughput benchmarks. Hosts differ in size and in use, so few of them tie.

As a program, this releases the instances that are named on its standard input, at a steady rate.
"""

import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time

from bench.common import timing

# There are 36 flavors, as VCPU, MEMORY_MB and DISK_GB. Small ones are the most common, as in public traces.
FLAVORS = [
    (vcpu, vcpu * megabytes, disk)
    for vcpu in (1, 2, 4, 8)
    for megabytes in (1024, 2048, 4096)
    for disk in (20, 40, 100)
]
_FLAVOR_WEIGHTS = [1 / vcpu for vcpu, _, _ in FLAVORS]
MAX_EXISTING_PER_HOST = 8
RELEASES_PER_CALL, RELEASE_CALLS_PER_SECOND = 5, 10

_numbers = itertools.count()
_rng = random.Random(0)


def fleet(size):
    for number in range(size):
        vcpu = _rng.choice((48, 64, 96, 128))
        resources = {
            "VCPU": {"total": vcpu, "reserved": _rng.choice((0, 2, 4)), "allocation_ratio": 4.0},
            "MEMORY_MB": {"total": vcpu * _rng.choice((4096, 6144, 8192)), "reserved": _rng.randrange(4096, 16384)},
            "DISK_GB": _rng.choice((3840, 7680)) - _rng.randrange(400),
        }
        yield {"name": f"host-{number:06}", "resources": resources, "labels": {"rack": f"r{number // 40}"}}


def random_flavor():
    """Return a flavor's name, VCPU, MEMORY_MB and DISK_GB."""
    [(vcpu, memory, disk)] = _rng.choices(FLAVORS, _FLAVOR_WEIGHTS)
    return f"m{vcpu}.{memory}.{disk}", vcpu, memory, disk


def new_request(instances=1):
    name, vcpu, memory, disk = random_flavor()
    return {
        "instances": [f"vm-{_rng.getrandbits(64):016x}-{next(_numbers)}" for _ in range(instances)],
        "resources": {"VCPU": vcpu, "MEMORY_MB": memory, "DISK_GB": disk},
        "flavor": {"name": name},
    }


def requests(count):
    return [new_request() for _ in range(count)]


def require_placed(decisions):
    for decision in decisions:
        if decision["status"] != "placed":
            sys.exit(f"not placed: {decision}")


def populate(client, hosts):
    """Report the hosts and give each a random number of instances. Return the instances' names in random order."""
    client.report({"hosts": hosts})
    return adopt_existing(client, hosts, MAX_EXISTING_PER_HOST)


def existing_on(host, most):
    """Return a request for a random number of instances on this host. The number may be 0."""
    request = new_request(_rng.randint(0, most))
    # Adoption checks no capacity, and eight of the largest instances would overfill the smallest hosts.
    memory = host["resources"]["MEMORY_MB"]
    count = (memory["total"] - memory["reserved"]) // request["resources"]["MEMORY_MB"]
    return request | {"instances": request["instances"][:count], "host": host["name"]}


def adopt_existing(client, hosts, most_per_host):
    existing = [request for host in hosts if (request := existing_on(host, most_per_host))["instances"]]
    for first in range(0, len(existing), 1000):
        client.adopt(existing[first : first + 1000])
    names = [name for request in existing for name in request["instances"]]
    return _rng.sample(names, len(names))


@contextlib.contextmanager
def releasing(url, instances, program=__name__):
    """Release the instances from another process, which runs the module `program`, for as long as the block runs."""
    with tempfile.TemporaryFile("w+") as names:
        names.write("\n".join(instances))
        names.seek(0)
        with subprocess.Popen([sys.executable, "-m", program, url], stdin=names) as process:
            try:
                yield
                if process.poll() is not None:
                    sys.exit("the releases ended before the measurement did")
            finally:
                process.terminate()


def call_steadily(release, arguments):
    for argument in arguments:
        time.sleep(max(0, 1 / RELEASE_CALLS_PER_SECOND - timing.seconds(release, argument)))


def _release_steadily(transport_url):
    client, names = timing.bare_client(transport_url), sys.stdin.read().split()
    calls = (names[first : first + RELEASES_PER_CALL] for first in range(0, len(names), RELEASES_PER_CALL))
    call_steadily(lambda some: client.call({}, "release", instances=some), calls)


if __name__ == "__main__":
    _release_steadily(sys.argv[1])
