"""Compares requests for nested and sharing providers, and refusals, with a plain boot and with nova-scheduler.

Every host has eight child providers, which are partly in use. It needs Nova and Placement installed beside
shardsched, as in tox's `nova` environment. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import psutil
import sqlalchemy
from nova import exception, objects

from bench.common import timing
from harness.servers import MariaDB, RabbitMQ
from stack.fleet import identical_hosts
from stack.provider_trees import ExtraProvider, add_providers
from stack.rpc import SchedulerClient, request_spec
from stack.schedulers import stock_scheduler
from stack.seeded import SeededFleet
from stack.shardsched_service import Shardsched

BANDWIDTH = "NET_BW_EGR_KILOBIT_PER_SEC"
CALLERS, LATENCY_SAMPLES, RATE_SAMPLES = 32, 15, 160
# Placement lists every permutation of like devices, which can take minutes and gigabytes.
STOCK_SECONDS, PLACEMENT_BYTES = 20, 4 * 2**30
MAX_MEGABYTES, MAX_START_SECONDS, MAX_IDLE_PERCENT = 500, 10, 5
# The sync skips a table after it has been idle for a minute, and scans every table twice a minute.
SETTLE_SECONDS, IDLE_SECONDS = 65, 60
REFUSAL, VGPU_REFUSAL, SHARED_DISK = "a refusal", "a refusal of vGPUs", "shared disk"
REFUSALS = (REFUSAL, VGPU_REFUSAL)
PLAIN_BOOT = "a plain boot"
PARTS = ("start", "idle", "requests")
# A pause of this length makes a request or a change arrive at an idle deployment.
QUIET_SECONDS, QUIET_SAMPLES = 2.5, 7


def gpus(count):
    groups = {f"resources{number}:PGPU": "1" for number in range(1, count + 1)}
    return lambda: request_spec(extra_specs=groups | {"group_policy": "isolate"})


def two_ports():
    wanted = {"resources": {BANDWIDTH: 1000}, "required_traits": {"CUSTOM_PHYSNET_1"}}
    return request_spec(
        requested_resources=[objects.RequestGroup(requester_id=str(uuid.uuid4()), **wanted) for _ in "ab"]
    )


WORKLOADS = {
    "a numbered group": lambda: request_spec(extra_specs={"resources1:VCPU": "2"}),
    "one vGPU": lambda: request_spec(extra_specs={"resources:VGPU": "1"}),
    "2 of 8 GPUs": gpus(2),
    "8 of 8 GPUs": gpus(8),
    "two ports with bandwidth": two_ports,
    REFUSAL: lambda: request_spec(ram=2**20),
    VGPU_REFUSAL: lambda: request_spec(extra_specs={"resources:VGPU": "17"}),
}


def providers_of(hosts):
    """Yield eight GPUs for most hosts, eight vGPU cards for a tenth, and eight network interfaces for another tenth."""
    kinds = {0: ({"VGPU": 16}, ()), 1: ({BANDWIDTH: 25_000_000}, ("CUSTOM_PHYSNET_1",))}
    rng = random.Random(0)
    for number, host in enumerate(hosts):
        resources, traits = kinds.get(number % 10, ({"PGPU": 1}, ()))
        for index in range(8):
            is_used = number % 10 < 5 and rng.random() < 0.5
            used = {name: rng.randint(1, total) for name, total in resources.items() if is_used}
            yield ExtraProvider(f"{host.name}_{index}", host.name, resources, traits, used=used)


def add_shared_disk(fleet, hosts):
    """Add a pool that every host uses. A plain boot could use it too, so this comes after the other workloads."""
    pool = ExtraProvider("pool", None, {"DISK_GB": 2 * 10**9}, ("MISC_SHARES_VIA_AGGREGATE",), ("storage",))
    add_providers(fleet, [pool, *(ExtraProvider(host.name, aggregates=("storage",)) for host in hosts)])


def seconds_for(client, name, spec):
    started = time.perf_counter()
    with contextlib.suppress(*[exception.NoValidHost] * (name in REFUSALS)):
        client.select(spec)
        if name in REFUSALS:
            sys.exit("the request that should be refused was placed")
    return time.perf_counter() - started


def release(fleet, specs):
    with fleet.connect("placement") as placement:
        consumers = ([spec.instance_uuid for spec in specs],)
        placement.exec_driver_sql("DELETE FROM allocations WHERE consumer_id IN %s", consumers)
        placement.exec_driver_sql("DELETE FROM consumers WHERE uuid IN %s", consumers)


def measure(fleet, client, name, make_spec):
    """Return the median latency with one caller in ms, and the rate with many."""
    specs = [make_spec() for _ in range(1 + LATENCY_SAMPLES + RATE_SAMPLES)]
    _warm_up, *latencies = (seconds_for(client, name, spec) for spec in specs[: 1 + LATENCY_SAMPLES])
    started = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(lambda spec: seconds_for(client, name, spec), specs[-RATE_SAMPLES:]))
    rate = RATE_SAMPLES / (time.perf_counter() - started)
    release(fleet, specs)
    # A refusal waits until the mirror has the release, so that this work does not overlap the next measurement.
    seconds_for(client, REFUSAL, WORKLOADS[REFUSAL]())
    return 1000 * statistics.median(latencies), rate


def measure_in_rounds(fleet, client, workloads, rounds):
    """Return each workload's median latency and rate. The workloads alternate, so that drift affects all alike."""
    results = [{name: measure(fleet, client, name, spec) for name, spec in workloads.items()} for _ in range(rounds)]
    figures = {name: zip(*(result[name] for result in results), strict=True) for name in workloads}
    return {name: tuple(map(statistics.median, columns)) for name, columns in figures.items()}


def stock_latency(fleet, client, name, make_spec):
    """Time one request. If it takes too long or Placement runs out of memory, restart Placement and return None."""
    master = psutil.Process(fleet.processes["placement"].pid)
    for process in (master, *master.children()):
        process.rlimit(psutil.RLIMIT_AS, (PLACEMENT_BYTES, PLACEMENT_BYTES))
    spec = make_spec()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(seconds_for, client, name, spec)
        try:
            return 1000 * answer.result(STOCK_SECONDS)
        except (TimeoutError, exception.NoValidHost, oslo_messaging.MessagingException):
            fleet.restart_placement()
            return None
        finally:
            answer.exception()
            release(fleet, [spec])


def megabytes(scheduler):
    children = psutil.Process(scheduler.pid).children()
    titled = ((" ".join(child.cmdline()), child.memory_info().rss / 2**20) for child in children)
    return {role: size for title, size in titled for role in ("sync", "worker") if role in title}


def idle_percent():
    """Return the share of one core that the database server uses while nothing changes."""
    time.sleep(SETTLE_SECONDS)
    [server] = (child for child in psutil.Process().children(recursive=True) if child.name() == "mariadbd")
    return server.cpu_percent(IDLE_SECONDS)


def seconds_until_changes_are_seen(fleet, scheduler, hosts):
    """Delete some allocations in Placement, one at a time, and return how long each took to reach the ledger."""
    rng, delays = random.Random(), []
    ledger = sqlalchemy.create_engine(scheduler.ledger_url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
    with ledger.connect() as connection:

        def usage_of(host):
            return connection.exec_driver_sql("SELECT `usage` FROM nodes WHERE host = %s", (host.name,)).scalar_one()

        for host in rng.sample([host for host in hosts if host.instances], QUIET_SAMPLES):
            # The random pause makes the changes fall at any point between two of the sync's passes.
            time.sleep(rng.uniform(0, QUIET_SECONDS))
            before, started = usage_of(host), time.perf_counter()
            fleet.placement.release(host.instances.pop().uuid)
            while usage_of(host) == before:
                time.sleep(0.02)
            delays.append(time.perf_counter() - started)
    return delays


def latencies_after_quiet(fleet, client):
    """Return the median latencies in ms of a plain boot and of a refusal, each sent after a pause."""
    boots, seconds = [request_spec() for _ in range(QUIET_SAMPLES)], {PLAIN_BOOT: [], REFUSAL: []}
    for boot in boots:
        for name, spec in ((REFUSAL, WORKLOADS[REFUSAL]()), (PLAIN_BOOT, boot)):
            time.sleep(QUIET_SECONDS)
            seconds[name].append(seconds_for(client, name, spec))
    release(fleet, boots)
    return [1000 * statistics.median(each) for each in seconds.values()]


def measure_stock(fleet, client, hosts, workloads):
    with stock_scheduler(fleet):
        client.announce(hosts)
        return {name: stock_latency(fleet, client, name, make_spec) for name, make_spec in workloads.items()}


def report(name, figure, most, unit):
    """Print a figure, and return its name in a list if it misses its target."""
    print(f"{name}: {figure:.1f}{unit}{'  MISSED' if figure > most else ''}", flush=True)
    return [name] * (figure > most)


def report_requests(count, ours, stock):
    """Print the table of latencies and rates, and return the names of the missed targets."""
    plain_ms, plain_rate = ours[PLAIN_BOOT]
    missed = []
    print(f"{'':26}{'ms':>8}{'x plain':>9}{'per s':>8}{'x plain':>9}{'stock ms':>12}")
    for name, (ms, rate) in ours.items():
        most = 3 if name in REFUSALS and count >= 10_000 else 2
        is_met = ms <= most * plain_ms and (name in REFUSALS or rate >= plain_rate / 2)
        missed += [] if is_met else [name]
        theirs = "" if name not in stock else f"{stock[name]:,.0f}" if stock[name] else "gave up"
        figures = f"{ms:8.0f}{ms / plain_ms:9.2f}{rate:8.1f}{rate / plain_rate:9.2f}{theirs:>12}"
        print(f"{name:26}{figures}{'' if is_met else '  MISSED'}", flush=True)
    return missed


def compare_requests(fleet, scheduler, hosts, args):
    """Measure the workloads on a running scheduler, which is stopped afterwards. Return the missed targets."""
    workloads = {PLAIN_BOOT: request_spec} | {name: WORKLOADS[name] for name in WORKLOADS if name in args.work}
    with SchedulerClient(fleet) as client:
        ours = measure_in_rounds(fleet, client, workloads, args.rounds)
        boot_ms, refusal_ms = latencies_after_quiet(fleet, client)
        memory = megabytes(scheduler)
        scheduler.stop()
        stock = {} if args.no_stock else measure_stock(fleet, client, hosts, workloads)
        if SHARED_DISK in args.work:
            on_pool = {SHARED_DISK: lambda: request_spec(disk=4000)}
            add_shared_disk(fleet, hosts)
            with scheduler:
                ours |= measure_in_rounds(fleet, client, on_pool, args.rounds)
            stock |= {} if args.no_stock else measure_stock(fleet, client, hosts, on_pool)
    missed = report_requests(len(hosts), ours, stock)
    print(f"after a pause: a plain boot {boot_ms:.0f} ms, a refusal {refusal_ms:.0f} ms ({refusal_ms / boot_ms:.2f} x)")
    for role, size in memory.items():
        missed += report(f"the {role}'s memory", size, MAX_MEGABYTES, " MB")
    return missed


def run(fleet, count, args):
    """Print the figures for one size of fleet, and return the names of the missed targets."""
    print(f"\n{count:,} hosts")
    hosts, missed = identical_hosts(count), []
    fleet.seed(hosts)
    missed += measure_mirror(fleet, hosts, args, "without child providers")
    add_providers(fleet, list(providers_of(hosts)))
    missed += measure_mirror(fleet, hosts, args, "with child providers")
    if "requests" in args.only:
        with Shardsched(fleet) as scheduler:
            missed += compare_requests(fleet, scheduler, hosts, args)
    return missed


def measure_mirror(fleet, hosts, args, kind):
    """Print the time to start on an empty mirror and the idle mirror's cost. Return the names of the missed targets."""
    missed = []
    if "start" in args.only:
        times = []
        for _ in range(args.rounds):
            scheduler = Shardsched(fleet)
            times.append(timing.seconds(Shardsched.start, scheduler))
            scheduler.stop()
        name = f"a start {kind}, the median of {min(times):.1f} to {max(times):.1f} s"
        missed += report(name, statistics.median(times), MAX_START_SECONDS, " s")
    if "idle" in args.only and len(hosts) >= 10_000:
        with Shardsched(fleet) as scheduler:
            missed += report(f"idle MariaDB {kind}", idle_percent(), MAX_IDLE_PERCENT, "% of a core")
            delays = seconds_until_changes_are_seen(fleet, scheduler, hosts)
            print(f"a change is seen after {statistics.mean(delays):.1f} s, and at most {max(delays):.1f} s")
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-stock", action="store_true", help="do not measure nova-scheduler")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="`idle` needs 10,000 hosts or more")
    names = [*WORKLOADS, SHARED_DISK]
    parser.add_argument("--work", nargs="+", choices=names, default=names, help="what to compare with a plain boot")
    args = parser.parse_args()
    print(f"{timing.describe_machine()}; latency with one caller, rate with {CALLERS}")
    with (
        tempfile.TemporaryDirectory() as folder,
        RabbitMQ(durable=True) as broker,
        MariaDB(durable=True) as database,
        SeededFleet(folder, broker, database) as fleet,
    ):
        missed = [name for count in args.hosts for name in run(fleet, count, args)]
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
