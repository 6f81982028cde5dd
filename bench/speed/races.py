"""Measures how many claims lose a race while four workers and 32 callers fill one shard from 90% to full.

Another process releases instances meanwhile. The last requests are refused, unless they are small.
"""

import argparse
import random
import sys

from bench.common import timing
from bench.common.workload import fleet, populate, releasing, requests
from harness.monitoring import LISTEN, StatusClient
from shardsched.api import Failed

WORKERS, REQUESTS_PER_HOST = 4, 9
STACKING = "[filter_scheduler]\nram_weight_multiplier = -1\ncpu_weight_multiplier = -1\n"

_rng = random.Random(0)


def fill_to_nine_tenths(cloud):
    """Give each host four large instances, which together take 80 to 100% of what is free."""
    shard, large = cloud.ledger.shard_view("default").refresh(), []
    for node in shard.nodes:
        used, share = shard.usage[node.id].used, _rng.uniform(0.8, 1) / 4
        amounts = {name: int(share * (each.capacity - used.get(name, 0))) for name, each in node.resources.items()}
        resources = {name: amount for name, amount in amounts.items() if amount}
        names = [f"large-{node.host}-{number}" for number in range(4)]
        large.append({"instances": names, "resources": resources, "host": node.host})
    cloud.client.adopt(large)


def measure(hosts, workers, *, stacking):
    with timing.deployment(LISTEN + STACKING * stacking) as cloud:
        router, *_ = cloud.start_all(default=workers)
        existing = populate(cloud.client, list(fleet(hosts)))
        fill_to_nine_tenths(cloud)

        def schedule(sent):
            if isinstance(decision := cloud.client.schedule(sent), Failed):
                sys.exit(f"failed: {decision}")

        with releasing(cloud.transport_url, existing):
            rate = timing.calls_per_second(schedule, requests(REQUESTS_PER_HOST * hosts))
        scrape = StatusClient(cloud, router).scrape()
        if findings := cloud.findings():
            sys.exit(f"the audit found {findings[0]}")
    shares = sorted(round(sample.value) for sample in scrape.matching("attempts_total", result="placed"))
    lost, refused = scrape.total("lost_races_total"), REQUESTS_PER_HOST * hosts - sum(shares)
    print(
        f"{'stacking' if stacking else 'spreading':10} {lost:,.0f} of {lost + sum(shares):,.0f} claims lost: "
        f"{lost / (lost + sum(shares)):.2%}; {rate:.0f} /s; {refused:,} refused; placed by each worker: {shares}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=WORKERS)
    args = parser.parse_args()
    print(f"{args.hosts:,} hosts, {timing.describe_machine()}; the targets are 2% for spreading and 3% for stacking")
    for stacking in (False, True):
        measure(args.hosts, args.workers, stacking=stacking)


if __name__ == "__main__":
    main()
