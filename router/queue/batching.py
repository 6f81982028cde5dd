"""Which entries go to which shards now, so that none overtakes an earlier one and no shard waits for a slow one."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from shardsched.model import limits
from shardsched.model.quotas import QuotaUsage
from shardsched.router.queue.entry import QueueEntry

_ENTRIES_PER_FLIGHT = 500
_BYTES_PER_FLIGHT = 4 * 2**20


@dataclass(eq=False)
class Manifest:
    """Many entries for one shard, or one gang for several."""

    shards: frozenset[str]
    entries: list[QueueEntry] = field(default_factory=list)
    instances: int = 0
    size: int = 0

    def admit(self, entry: QueueEntry) -> bool:
        instances = self.instances + sum(count for _, count in entry.kind)
        size = self.size + sum(len(shape) for shape, _ in entry.kind)
        is_full = len(self.entries) == _ENTRIES_PER_FLIGHT or size > _BYTES_PER_FLIGHT
        if self.entries and (is_full or instances > limits.INSTANCES_PER_REQUEST):
            return False
        self.entries.append(entry)
        self.instances, self.size = instances, size
        return True


def quota_keepers(entries: Iterable[QueueEntry], budget: QuotaUsage, since: float) -> dict[str | None, QueueEntry]:
    """For each project, the oldest that arrived before `since` and lacks only quota that could yet come free."""
    keepers: dict[str | None, QueueEntry] = {}
    unused = QuotaUsage(budget.limits, defaultdict(Counter))
    for entry in sorted((each for each in entries if each.arrived_at < since), key=lambda each: each.number):
        requests = entry.waiter.requests
        if entry.waiter.project not in keepers and budget.objection(requests) and not unused.objection(requests):
            keepers[entry.waiter.project] = entry
    return keepers


def board(
    ordered: Sequence[QueueEntry],
    away: Iterable[QueueEntry],
    busy: Collection[str],
    slow: Collection[str],
    budget: QuotaUsage,
    preemptors: Collection[QueueEntry],
    yields_to: Callable[[QueueEntry], QueueEntry | None],
) -> tuple[list[Manifest], dict[QueueEntry, str]]:
    """The flights to start, and why each entry that is over its quota is.

    `slow` are those of the `busy` shards that nobody should wait for any longer. `preemptors` have had victims
    announced, so the quota that they will need is kept from the rest of the queue. `yields_to` gives the long waiter,
    if any, for which an entry must leave its project's quota.
    """
    manifests: dict[frozenset[str], Manifest] = {}
    over_quota: dict[QueueEntry, str] = {}
    closed, used = set(busy), set[str]()
    unpledged = QuotaUsage(budget.limits, copy.deepcopy(budget.used))
    unpledged.spend([each for entry in preemptors for each in entry.waiter.requests])
    promised = QuotaUsage(budget.limits, copy.deepcopy(unpledged.used))
    # For each shard, the highest priority that may yet come to it.
    awaited: dict[str, int] = {}

    def expect(entry: QueueEntry, shards: Iterable[str]) -> None:
        for shard in shards:
            awaited[shard] = max(entry.waiter.priority, awaited.get(shard, entry.waiter.priority))

    for entry in away:
        if entry.journey.shards.isdisjoint(slow):
            expect(entry, entry.journey.later_shards)
            promised.spend(() if entry in preemptors else entry.waiter.requests)
    for entry in ordered:
        trip, requests = entry.journey, () if entry in preemptors else entry.waiter.requests
        shards = frozenset(trip.shards)
        if objection := budget.objection(entry.waiter.requests) or (requests and _kept(entry, unpledged, yields_to)):
            over_quota[entry] = objection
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


def _kept(entry: QueueEntry, unpledged: QuotaUsage, yields_to: Callable[[QueueEntry], QueueEntry | None]) -> str | None:
    """Why the entry may not have quota that is free."""
    if objection := unpledged.objection(entry.waiter.requests):
        return f"{objection}, counting the room that is held for its preemptors"
    if keeper := yields_to(entry):
        keeper.keeps_quota = True
        return f"what comes free of its project's quota is kept for {keeper.waiter.requests[0].id!r}"
    return None
