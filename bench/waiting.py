"""The rate of placeable requests while unplaceable ones wait in the queue, beside their rate with the queue empty.

What a call places is released before the next, so that the queue keeps being told of free room.
"""

import argparse
import random
import statistics
import sys
import time

import rig
from throughput import fleet, new_request, requests

from harness.deployments import wait_until
from shardsched.api import Placed

CALLS, SIZE = 4, 1000
_dice = random.Random(0)


def unplaceable():
    """Of many sizes, and for four reasons."""
    asked = new_request() | {"priority": _dice.randrange(3), "project": f"p{_dice.randrange(20)}"}
    return _dice.choice(
        [
            asked | {"resources": {"VCPU": _dice.randrange(200, 400)}},
            asked | {"resources": asked["resources"] | {"VGPU": 1}},
            asked | {"traits": {"required": [f"CUSTOM_{_dice.randrange(50)}"]}},
            asked | {"host_selector": f"rack=nowhere-{_dice.randrange(50)}"},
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
        seconds += rig.seconds(lambda some: place(client, some), some)
        client.release([asked["instances"][0] for asked in some])
    return CALLS * SIZE / seconds


def rates(client, waiting):
    ids = [ticket.id for ticket in client.submit([unplaceable() for _ in range(waiting)])]
    while any(not ticket.attempts for ticket in client.pending()):
        time.sleep(1)
    found = rate(client, scheduled), rate(client, submitted)
    if any(ticket.status != "cancelled" for ticket in client.cancel(ids)):
        sys.exit("an unplaceable request did not wait")
    # The cancellations are announced afterwards, which must not run into the next measurement.
    time.sleep(waiting / 1000)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with rig.deployment("[oslo_messaging_notifications]\ndriver = noop\n") as cloud:
        cloud.start_all(default=1)
        cloud.client.report({"hosts": list(fleet(args.hosts))})
        scheduled(cloud.client, requests(SIZE))
        rounds = [(rates(cloud.client, 0), rates(cloud.client, args.waiting)) for _ in range(args.rounds)]
    print(f"{args.hosts:,} hosts, {rig.describe_machine()}; medians of {args.rounds} rounds")
    for index, way in enumerate(("schedule_many", "submit, until placed")):
        usual, beside = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        ratios = [full[index] / empty[index] for empty, full in rounds]
        print(f"{way:22} {usual:6,.0f} /s, and {beside:6,.0f} /s with {args.waiting:,} waiting: {rig.spread(ratios)}")


if __name__ == "__main__":
    main()
