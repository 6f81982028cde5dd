"""Which entries go to which shards now, so that none overtakes an earlier one and no shard waits for a slow one."""

import copy
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from shardsched.api import limits
from shardsched.api.quotas import Budget
from shardsched.router.queue.entry import Entry

_ENTRIES_PER_FLIGHT = 500
_BYTES_PER_FLIGHT = 4 * 2**20


@dataclass(eq=False)
class Manifest:
    """Many entries for one shard, or one gang for several."""

    shards: frozenset[str]
    entries: list[Entry] = field(default_factory=list)
    instances: int = 0
    size: int = 0

    def admit(self, entry: Entry) -> bool:
        instances = self.instances + sum(count for _, count in entry.kind)
        size = self.size + sum(len(shape) for shape, _ in entry.kind)
        is_full = len(self.entries) == _ENTRIES_PER_FLIGHT or size > _BYTES_PER_FLIGHT
        if self.entries and (is_full or instances > limits.INSTANCES_PER_REQUEST):
            return False
        self.entries.append(entry)
        self.instances, self.size = instances, size
        return True


def board(
    ordered: Sequence[Entry],
    away: Iterable[Entry],
    busy: Collection[str],
    slow: Collection[str],
    budget: Budget,
    preemptors: Collection[Entry],
) -> tuple[list[Manifest], dict[Entry, str]]:
    """The flights to start, and why each entry that is over its quota is.

    `slow` are those of the `busy` shards that nobody should wait for any longer. `preemptors` have had victims
    announced, so the quota that they will need is kept from the rest of the queue.
    """
    manifests: dict[frozenset[str], Manifest] = {}
    over_quota: dict[Entry, str] = {}
    closed, used = set(busy), set[str]()
    unpledged = Budget(budget.limits, copy.deepcopy(budget.used))
    unpledged.spend([each for entry in preemptors for each in entry.waiter.requests])
    promised = Budget(budget.limits, copy.deepcopy(unpledged.used))
    # For each shard, the highest priority that may yet come to it.
    awaited: dict[str, int] = {}

    def expect(entry: Entry, shards: Iterable[str]) -> None:
        for shard in shards:
            awaited[shard] = max(entry.waiter.priority, awaited.get(shard, entry.waiter.priority))

    for entry in away:
        if entry.journey.shards.isdisjoint(slow):
            expect(entry, entry.journey.later_shards)
            promised.spend(() if entry in preemptors else entry.waiter.requests)
    for entry in ordered:
        trip, requests = entry.journey, () if entry in preemptors else entry.waiter.requests
        shards = frozenset(trip.shards)
        if objection := budget.objection(entry.waiter.requests):
            over_quota[entry] = objection
            continue
        if objection := unpledged.objection(requests):
            over_quota[entry] = f"{objection}, counting the room that is held for its preemptors"
            continue
        if not shards.isdisjoint(slow):
            continue
        expect(entry, trip.later_shards - shards)
        if promised.objection(requests):
            # Whether it is over its quota depends on what becomes of those before it.
            expect(entry, shards)
            continue
        promised.spend(requests)
        is_clear = closed.isdisjoint(shards) and all(awaited.get(s, -math.inf) <= entry.waiter.priority for s in shards)
        is_clear = is_clear and (shards in manifests or used.isdisjoint(shards))
        if is_clear and manifests.setdefault(shards, Manifest(shards)).admit(entry):
            used |= shards
        else:
            is_clear = False
        if not is_clear or len(shards) > 1:
            closed |= shards
    return list(manifests.values()), over_quota
