"""Compares the rate of placeable requests with an empty queue and with many unplaceable requests waiting.

Each call's instances are released before the next call, and another process releases instances all the time, so that
the queue keeps being notified of free capacity.
"""

import argparse
import random
import statistics
import sys
import time

from bench.common import timing
from bench.common.workload import fleet, new_request, populate, releasing, requests
from harness.deployments import wait_until
from shardsched.api import Placed

CALLS, SIZE = 3, 1000
_rng = random.Random(0)


def unplaceable():
    """Return a request that cannot be placed. These have many sizes and four different causes."""
    sent = new_request() | {"priority": _rng.randrange(3), "project": f"p{_rng.randrange(20)}"}
    return _rng.choice(
        [
            sent | {"resources": {"VCPU": _rng.randrange(600, 800)}},
            sent | {"resources": sent["resources"] | {"VGPU": 1}},
            sent | {"traits": {"required": [f"CUSTOM_{_rng.randrange(50)}"]}},
            sent | {"host_selector": f"rack=nowhere-{_rng.randrange(50)}"},
        ]
    )


def scheduled(client, some):
    if not all(isinstance(decision, Placed) for decision in client.schedule_many(some)):
        sys.exit("a placeable request was refused")


def submitted(client, some):
    ids = [ticket.id for ticket in client.submit(some)]
    wait_until(lambda: client.outcome(ids[-1:])[0].status == "placed", "the queue")
    if {ticket.status for ticket in client.outcome(ids)} != {"placed"}:
        sys.exit("a placeable request was left waiting")


def rate(client, place):
    seconds = 0
    for some in [requests(SIZE) for _ in range(CALLS)]:
        seconds += timing.seconds(lambda some: place(client, some), some)
        client.release([sent["instances"][0] for sent in some])
    return CALLS * SIZE / seconds


def rates(client, waiting):
    ids = [ticket.id for ticket in client.submit([unplaceable() for _ in range(waiting)])]
    while any(not ticket.attempts for ticket in client.pending()):
        time.sleep(1)
    found = rate(client, scheduled), rate(client, submitted)
    if any(ticket.status != "cancelled" for ticket in client.cancel(ids)):
        sys.exit("an unplaceable request did not wait")
    # The notifications of the cancellations are sent afterwards, and must not overlap the next measurement.
    time.sleep(waiting / 1000)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with timing.deployment("[oslo_messaging_notifications]\ndriver = noop\n") as cloud:
        cloud.start_all(default=1)
        with releasing(cloud.transport_url, populate(cloud.client, list(fleet(args.hosts)))):
            scheduled(cloud.client, requests(SIZE))
            rounds = [(rates(cloud.client, 0), rates(cloud.client, args.waiting)) for _ in range(args.rounds)]
    print(f"{args.hosts:,} hosts, {timing.describe_machine()}; medians of {args.rounds} rounds")
    for index, way in enumerate(("schedule_many", "submit, until placed")):
        usual, beside = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        ratios = [full[index] / empty[index] for empty, full in rounds]
        figures = f"{usual:6,.0f} /s, and {beside:6,.0f} /s with {args.waiting:,} waiting"
        print(f"{way:22} {figures}: {timing.format_ratios(ratios)}")
    ratios = [by_queue / direct for (direct, by_queue), _ in rounds]
    print(f"submit against schedule_many: {timing.format_ratios(ratios)}; target at least 0.6")


if __name__ == "__main__":
    main()
