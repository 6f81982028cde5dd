"""Replay public traces from a bare oslo.messaging client, through a router and two shards of two workers, onto MariaDB.

Huawei's is from mdl1104/Dataset-for-topology-aware-VM-placement (CC0). Azure's is the VM table of the Azure Public
Dataset V1 (Cortez et al., SOSP 2017; CC BY 4.0), as processed in huaweicloud/trace_generation_rnn.
"""

import argparse
import csv
import heapq
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rig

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
# The trace does not say what a fault domain is, so it is taken as a wish to be apart.
HUAWEI_POLICIES = {"affinity": "affinity", "anti-affinity": "anti-affinity", "fault_domain": "soft-anti-affinity"}


class Replay:
    """The caller's own record, to hold against the ledger's."""

    def __init__(self, cloud):
        self.cloud, self.client = cloud, rig.bare_client(cloud.transport_url)
        self.where, self.outcomes, self.released, self.started = {}, Counter(), 0, time.monotonic()

    def load(self, sizes):
        hosts = [
            {"name": f"host-{number}", "resources": {"VCPU": vcpu, "MEMORY_MB": gigabytes * 1024}}
            for number, (vcpu, gigabytes) in enumerate(sizes)
        ]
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


def request(name, vcpu, gigabytes, **fields):
    return {
        "instances": [name],
        "resources": {"VCPU": vcpu, "MEMORY_MB": round(gigabytes * 1024)},
        "flavor": {"name": f"{'large' if vcpu >= 4 else 'small'}.{vcpu}"},
    } | fields


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def huawei(cloud, folder, cluster):
    replay = Replay(cloud)
    machines = read_csv(folder / "PM_res.csv")
    replay.load((int(row["CPU1"]) + int(row["CPU2"]), int(row["RAM1"]) + int(row["RAM2"])) for row in machines)
    requests = []
    for number, row in enumerate(read_csv(folder / f"VM_data_{cluster}.csv")):
        policy = HUAWEI_POLICIES.get(row["strategy"])
        group = {"name": f"{row['strategy']}-{row['group']}", "policy": policy} if policy else None
        requests.append(request(f"{cluster}-{number}", int(row["flavor_vcpus"]), int(row["flavor_ram"]), group=group))
    for first in range(0, len(requests), 200):
        replay.schedule(requests[first : first + 200])
    replay.finish(f"Huawei {cluster} on {len(machines):,} hosts")


def azure_arrivals(folder):
    """For each moment, its arrivals: a request, and when it ends, if it does. A lifetime is drawn from its bin."""

    def lines(name):
        return [line.split() for line in (folder / name).read_text().splitlines()]

    flavors = {letter: size.split(",") for size, letter in lines("flav_map.txt")}
    lifetimes = {}
    for seconds, duration_bin in lines("v1.interval_map.txt"):
        lifetimes.setdefault(duration_bin, []).append(int(seconds))
    dice = random.Random(0)
    for (moment, *letters), (_, *durations) in zip(lines("v1.dev.txt"), lines("v1.dev.c2100000.txt"), strict=True):
        arrivals, tenant = [], 0
        tokens = zip("".join(letters).split(","), "".join(durations).split(","), strict=True)
        for position, (letter, duration) in enumerate(tokens):
            if letter not in flavors:
                tenant += 1
                continue
            vcpu, gigabytes = flavors[letter]
            ends = int(moment) + dice.choice(lifetimes[duration[1:]]) if duration[0] == "U" else None
            arrivals.append(
                (request(f"az-{moment}-{position}", int(vcpu), float(gigabytes), project=f"t{tenant}"), ends)
            )
        yield int(moment), arrivals


def azure(cloud, folder, hosts):
    replay = Replay(cloud)
    replay.load([(48, 192)] * hosts)
    departures = []
    for moment, arrivals in azure_arrivals(folder):
        due = []
        while departures and departures[0][0] <= moment:
            due.append(heapq.heappop(departures)[1])
        replay.release(due)
        replay.schedule([arrival for arrival, _ in arrivals])
        for arrival, ends in arrivals:
            if ends is not None:
                heapq.heappush(departures, (ends, arrival["instances"][0]))
    replay.finish(f"Azure on {hosts:,} hosts")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--huawei", type=Path, metavar="FOLDER", help="holds PM_res.csv and VM_data_C*.csv")
    parser.add_argument("--azure", type=Path, metavar="FOLDER", help="holds v1.dev.txt and its companions")
    parser.add_argument("--azure-hosts", type=int, default=600, help="of 48 CPUs and 192 GB (default: 600)")
    args = parser.parse_args()
    if not (args.huawei or args.azure):
        parser.error("name the folder of at least one trace")
    with rig.deployment(CONFIG) as cloud:
        cloud.start_all(large=2, small=2)
        if args.huawei:
            huawei(cloud, args.huawei, "C1")
            huawei(cloud, args.huawei, "C2")
        if args.azure:
            azure(cloud, args.azure, args.azure_hosts)


if __name__ == "__main__":
    main()
