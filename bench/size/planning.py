"""Times `failover`, `capacity`, `drain` and `rebalance --level` on a large fleet, against listing every allocation.

The fleet has three zones, racks of 40 hosts, 20 flavors and 300 projects. Each host has ten instances. Half of them
name their zone, and a tenth are in anti-affinity groups. With --nova, the fleet is in Nova's databases and a sync is
running, which needs tox's `nova` environment. One host in a hundred is drained, and the level may plan as many moves as
that drain. The exit status is 1 if a command takes over 1 GB or its time limit, or if a plan has no moves.

With --constraints, a further two fifths of the instances are in apps of ten, with anti-affinity or a spread over racks.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

if "--nova" in sys.argv:
    import stack  # noqa: F401

from msgspec.structs import replace

from bench.common import timing
from harness.deployments import COMMAND, Deployment
from harness.servers import MariaDB, RabbitMQ
from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.model.requests.request import Flavor, Group, Request

MAX_SECONDS, MAX_PLAN_SECONDS, MAX_MEGABYTES = 60, 30, 1024
INSTANCES_PER_HOST, HOSTS_PER_RACK, PROJECTS, GROUP_SIZE = 10, 40, 300, 3
APP_SIZE = 10
HOST_SIZE = {"VCPU": 160, "MEMORY_MB": 655_360, "DISK_GB": 4000}
FLAVORS = {
    f"c{vcpu}.r{ratio}": {"VCPU": vcpu, "MEMORY_MB": 1024 * vcpu * ratio, "DISK_GB": 20 * vcpu}
    for vcpu in (1, 2, 4, 8, 16)
    for ratio in (1, 2, 3, 4)
}
COMMANDS = ("allocations", "failover", "capacity --by zone")
DOMAIN_COMMANDS = ("failover --over rack", "failover --over zone")


class Server(NamedTuple):
    name: str
    host: str
    flavor: str
    project: str
    zone: str | None
    group: str | None
    app_rules: dict


def app_rules(slot, app):
    """Return the fields of a request that relate an instance in this slot of a host to the rest of its app."""
    name = f"a{slot}-{app}"
    if slot in (1, 2):
        return {"labels": {"app": name, "env": "prod"}, "anti_affinity": [{"selector": f"env=prod,app={name}"}]}
    return {"group": {"name": name}, "spread": [{"over": "rack"}]} if slot in (3, 4) else {}


def make_fleet(count, has_apps):
    """Return each host's zone and rack, and the servers."""
    rng, servers = random.Random(0), []
    hosts = {f"h{n:05}": (f"az{n // HOSTS_PER_RACK % 3}", f"r{n // HOSTS_PER_RACK}") for n in range(count)}
    for number, (host, (zone, _)) in enumerate(hosts.items()):
        for slot in range(INSTANCES_PER_HOST):
            # Each host's first server shares a group with those of its neighbours.
            project = number // GROUP_SIZE % PROJECTS if slot == 0 else rng.randrange(PROJECTS)
            group = f"g{number // GROUP_SIZE}" if slot == 0 else None
            flavor, named_zone = rng.choice([*FLAVORS]), rng.choice([zone, None])
            # An app's instances are far apart, so that they start in different racks.
            app = number % max(count // APP_SIZE, 1)
            if rules := app_rules(slot, app) if has_apps else {}:
                project, named_zone = app % PROJECTS, None
            servers.append(Server(f"vm-{number}-{slot}", host, flavor, f"{project:032x}", named_zone, group, rules))
    return hosts, servers


def members(hosts, position):
    """Return the hosts of each zone (position 0) or rack (position 1)."""
    by_domain = {}
    for host, domains in hosts.items():
        by_domain.setdefault(domains[position], []).append(host)
    return by_domain.items()


def in_ledger(resources, folder, hosts, servers):
    cloud = resources.enter_context(Deployment(folder, resources.enter_context(MariaDB()).new_database()))
    listed = [{"name": name, "resources": HOST_SIZE, "labels": {"rack": rack}} for name, (_, rack) in hosts.items()]
    zones = [{"name": it, "hosts": names, "metadata": {"availability_zone": it}} for it, names in members(hosts, 0)]
    cloud.ledger.apply_inventory_report(parse_inventory({"hosts": listed, "aggregates": zones}))
    for start in range(0, len(servers), 1000):
        cloud.ledger.adopt([as_request(server) for server in servers[start : start + 1000]])
    return [*COMMAND, "--config-file", str(cloud.config_file)]


def as_request(server):
    name, host, flavor, project, zone, group, rules = server
    if rules:
        request = parse_request(
            {"id": name, "instances": [name], "resources": FLAVORS[flavor], "project": project} | rules
        )
        return replace(request, host=host, flavor=Flavor(flavor))
    fields = {"project": project, "zone": zone, "host": host, "group": group and Group(group, "anti-affinity")}
    return Request((name,), FLAVORS[flavor], name, Flavor(flavor), **fields)


def in_nova(resources, folder, hosts, servers):
    from stack.fleet import Aggregate, Host, Instance, uuid_of
    from stack.seeded import SeededFleet
    from stack.shardsched_service import Shardsched
    from stack.stored_servers import store_flavors, store_specs

    fleet = resources.enter_context(
        SeededFleet(folder, resources.enter_context(RabbitMQ()), resources.enter_context(MariaDB()))
    )
    seeded = {name: Host(name, resources=HOST_SIZE) for name in hosts}
    for server in servers:
        seeded[server.host].instances.append(Instance(uuid_of(server.name), FLAVORS[server.flavor], server.project))
    aggregates = [Aggregate(zone, names, {"availability_zone": zone}) for zone, names in members(hosts, 0)]
    aggregates += [Aggregate(rack, names, {"shardsched:label:rack": rack}) for rack, names in members(hosts, 1)]
    fleet.seed(list(seeded.values()), aggregates)
    store_flavors(fleet, {name: (size, {}) for name, size in FLAVORS.items()})
    store_specs(fleet, spec_primitives(servers))
    resources.enter_context(ours := Shardsched(fleet))
    return [*COMMAND, "--config-file", str(fleet.nova_conf), "--config-file", str(ours.conf)]


def spec_primitives(servers):
    """Yield each server's RequestSpec. Nova's objects are slow to build, so only one is built for each flavor."""
    from stack.fleet import uuid_of
    from stack.rpc import primitive_of, request_spec, server_group

    def with_fields(primitive, **fields):
        return primitive | {"nova_object.data": primitive["nova_object.data"] | fields}

    by_flavor = {
        name: primitive_of(request_spec(vcpus=it["VCPU"], ram=it["MEMORY_MB"], disk=it["DISK_GB"], flavor=name))
        for name, it in FLAVORS.items()
    }
    apart = server_group("anti-affinity").obj_to_primitive()
    for name, _, flavor, project, zone, group, _ in servers:
        fields = {"instance_uuid": uuid_of(name), "project_id": project, "availability_zone": zone}
        fields["scheduler_hints"] = {"group": [uuid_of(group)]} if group else {}
        yield with_fields(by_flavor[flavor], **fields, instance_group=group and with_fields(apart, uuid=uuid_of(group)))


def measure(command):
    """Run a command, and return its seconds, its CPU seconds, its peak megabytes and its rows."""
    # A child's peak memory starts at its parent's size, so a small process starts the command.
    program = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    program += "print(list(resource.getrusage(resource.RUSAGE_CHILDREN))[:3])"
    started = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", program, *command, "--format", "json"])
    seconds = time.monotonic() - started
    *rows, (user, system, kilobytes) = map(json.loads, output.splitlines())
    if not rows:
        sys.exit(f"{command} printed nothing")
    return seconds, user + system, kilobytes / 1024, rows


def describe(name, rows):
    if name.startswith("failover"):
        return f"{len(rows):,} rows, {sum(row['stranded'] for row in rows):,} stranded"
    if sources := [row["from"] for row in rows if "from" in row]:
        return f"{len(sources):,} moves off {len(set(sources)):,} hosts, {len(rows) - len(sources):,} stuck"
    return f"{len(rows):,} rows"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    fleet = parser.add_mutually_exclusive_group()
    fleet.add_argument("--nova", action="store_true")
    fleet.add_argument("--constraints", action="store_true")
    parser.add_argument("--domains", action="store_true", help="also time --over rack and --over zone")
    args = parser.parse_args()
    print(timing.describe_machine())
    hosts, servers = make_fleet(args.hosts, args.constraints)
    drained = list(hosts)[::100]
    questions = {name: name.split() for name in (*COMMANDS, *(DOMAIN_COMMANDS if args.domains else ()))}
    plans = {
        "drain": ["drain", *drained],
        "rebalance --level": ["rebalance", "--level", "--limit", str(len(drained) * INSTANCES_PER_HOST)],
    }
    is_missed, baseline = False, None
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as resources:
        program = (in_nova if args.nova else in_ledger)(resources, Path(folder), hosts, servers)
        print(f"{len(hosts):,} hosts, {len(servers):,} instances", flush=True)
        for name, arguments in (questions | plans).items():
            seconds, cpu, megabytes, rows = measure([*program, *arguments])
            baseline = baseline or seconds
            times = f"{seconds:5.1f} s ({seconds / baseline:4.1f} x), {cpu:5.1f} s of CPU"
            print(f"{name:22} {times}, {megabytes:4.0f} MB; {describe(name, rows)}", flush=True)
            is_missed |= seconds > (MAX_PLAN_SECONDS if name in plans else MAX_SECONDS) or megabytes > MAX_MEGABYTES
            is_missed |= name in plans and not any("from" in row for row in rows)
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
