"""Measures how many claims lose a race while four workers and 32 callers fill one shard from 90% to full."""

import argparse
import sys

import timing

from harness.deployments import host, request
from harness.monitoring import LISTEN, StatusClient
from shardsched.api import Placed

WORKERS, HOST_VCPU = 4, 10
STACKING = "[filter_scheduler]\nram_weight_multiplier = -1\ncpu_weight_multiplier = -1\n"


def measure(hosts, *, stacking):
    with timing.deployment(LISTEN + STACKING * stacking) as cloud:
        names = [f"host-{number}" for number in range(hosts)]
        router, *_ = cloud.start_all(default=WORKERS)
        cloud.client.report({"hosts": [host(name, vcpu=HOST_VCPU) for name in names]})
        # Fill the shard as each policy would: stacking leaves a tenth of the hosts empty, and spreading a tenth of each
        # host.
        taken, vcpu = (names[hosts // HOST_VCPU :], HOST_VCPU) if stacking else (names, HOST_VCPU - 1)
        cloud.client.adopt([request(f"old-{name}", vcpu=vcpu, host=name) for name in taken])

        def schedule(sent):
            if not isinstance(decision := cloud.client.schedule(sent), Placed):
                sys.exit(f"not placed: {decision}")

        rate = timing.calls_per_second(
            schedule, [request(f"new-{n}") for n in range(HOST_VCPU * hosts - vcpu * len(taken))]
        )
        scrape = StatusClient(cloud, router).scrape()
        if findings := cloud.findings():
            sys.exit(f"the audit found {findings[0]}")
    shares = sorted(round(sample.value) for sample in scrape.matching("attempts_total", result="placed"))
    lost = scrape.total("lost_races_total")
    print(
        f"{'stacking' if stacking else 'spreading':10} {lost:,.0f} of {lost + sum(shares):,.0f} claims lost: "
        f"{lost / (lost + sum(shares)):.2%}; {rate:.0f} /s; placed by each worker: {shares}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    args = parser.parse_args()
    print(f"{args.hosts:,} hosts, {timing.describe_machine()}; the target for spreading is under 2%")
    for stacking in (False, True):
        measure(args.hosts, stacking=stacking)


if __name__ == "__main__":
    main()
