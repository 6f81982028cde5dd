"""Replays public traces from a plain oslo.messaging client, on a router, two shards of two workers, and MariaDB.

Huawei's trace is from mdl1104/Dataset-for-topology-aware-VM-placement (CC0). Azure's is the VM table of the Azure
Public Dataset V1 (Cortez et al., SOSP 2017; CC BY 4.0), as processed in huaweicloud/trace_generation_rnn.
"""

import argparse
import heapq
import itertools
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from bench.common import timing
from shardsched.cli.files.traces import read_trace

CONFIG = """
[router]
routes = large, small
[route:large]
flavor = large.*
shard = large
fallback = small
[route:small]
shard = small
[shard:large]
ram_weight_multiplier = -1
cpu_weight_multiplier = -1
"""
CALLERS = 4


class Replay:
    """Sends a trace's calls and records the replies, to compare them with the ledger at the end."""

    def __init__(self, cloud):
        self.cloud, self.client = cloud, timing.bare_client(cloud.transport_url)
        self.where, self.outcomes, self.released, self.started = {}, Counter(), 0, time.monotonic()

    def load(self, hosts):
        hosts = list(hosts)
        aggregates = [
            {"name": shard, "hosts": [host["name"] for host in hosts[first::2]], "metadata": {"shard": shard}}
            for first, shard in enumerate(("large", "small"))
        ]
        self.client.call({}, "report", inventory={"hosts": hosts, "aggregates": aggregates})

    def schedule(self, requests):
        calls = [requests[first::CALLERS] for first in range(CALLERS)]
        with ThreadPoolExecutor(CALLERS) as pool:
            answers = list(pool.map(lambda some: self.client.call({}, "schedule_many", requests=some), calls))
        for decision in (decision for answer in answers for decision in answer):
            if decision["status"] == "error":
                sys.exit(f"failed: {decision}")
            cause = f"by {decision['funnel'][-1]['step']}" if "funnel" in decision else f"in {decision['shard']}"
            self.outcomes[f"{decision['status']} {cause}"] += 1
            self.where |= {each["instance"]: each["host"] for each in decision.get("placements", ())}

    def release(self, instances):
        if placed := [instance for instance in instances if self.where.pop(instance, None)]:
            self.released += len(self.client.call({}, "release", instances=placed)["released"])

    def finish(self, name):
        elapsed, total = time.monotonic() - self.started, self.outcomes.total()
        print(f"{name}: {total:,} requests and {self.released:,} releases in {elapsed:.0f} s")
        print("  " + "; ".join(f"{count:,} {outcome}" for outcome, count in sorted(self.outcomes.items())))
        agrees, findings = self.where == self.cloud.placed(), self.cloud.findings()
        print(f"  {len(self.where):,} instances remain; the ledger agrees: {agrees}; audit findings: {len(findings)}")
        if findings or not agrees:
            sys.exit(1)
        self.release(list(self.where))
        self.client.call({}, "remove", hosts=[host.name for host in self.cloud.client.hosts()])


def as_json(arrivals):
    return [msgspec.to_builtins(arrival.request) for arrival in arrivals]


def huawei(cloud, folder, cluster):
    file, replay = read_trace(str(folder / f"VM_data_{cluster}.csv")), Replay(cloud)
    hosts = msgspec.to_builtins(file.read_hosts().hosts)
    replay.load(hosts)
    requests = as_json(file.trace.arrivals)
    for first in range(0, len(requests), 200):
        replay.schedule(requests[first : first + 200])
    replay.finish(f"Huawei {cluster}, pinned, on {len(hosts):,} hosts")


def azure(cloud, folder, hosts):
    trace, replay = read_trace(str(folder / "v1.dev.txt")).trace, Replay(cloud)
    replay.load([{"name": f"host-{n}", "resources": {"VCPU": 48, "MEMORY_MB": 192 * 1024}} for n in range(hosts)])
    departures = []
    for moment, together in itertools.groupby(trace.arrivals, lambda arrival: arrival.at):
        due, arrivals = [], list(together)
        while departures and departures[0][0] <= moment:
            due.append(heapq.heappop(departures)[1])
        replay.release(due)
        replay.schedule(as_json(arrivals))
        for arrival in arrivals:
            if arrival.duration is not None:
                heapq.heappush(departures, (moment + arrival.duration, arrival.request.instances[0]))
    replay.finish(f"Azure on {hosts:,} hosts")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--huawei", type=Path, metavar="FOLDER", help="holds PM_res.csv and VM_data_C*.csv")
    parser.add_argument("--azure", type=Path, metavar="FOLDER", help="holds v1.dev.txt and its companions")
    parser.add_argument("--azure-hosts", type=int, default=600, help="of 48 CPUs and 192 GB (default: 600)")
    args = parser.parse_args()
    if not (args.huawei or args.azure):
        parser.error("name the folder of at least one trace")
    with timing.deployment(CONFIG) as cloud:
        cloud.start_all(large=2, small=2)
        if args.huawei:
            huawei(cloud, args.huawei, "C1")
            huawei(cloud, args.huawei, "C2")
        if args.azure:
            azure(cloud, args.azure, args.azure_hosts)


if __name__ == "__main__":
    main()
