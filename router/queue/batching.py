"""Chooses the queue entries to send to each shard, in queue order. No shard has to wait for a slow shard."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from shardsched.model import limits
from shardsched.model.quotas import QuotaUsage
from shardsched.router.queue.entry import QueueEntry

_MAX_ENTRIES = 500
_MAX_BYTES = 4 * 2**20
_YieldsTo = Callable[[QueueEntry], QueueEntry | None]
_LowestPriority = Callable[[str | None], float]


@dataclass(eq=False)
class AttemptBatch:
    """The entries of one attempt: many entries for one shard, or one gang for several shards."""

    shards: frozenset[str]
    entries: list[QueueEntry] = field(default_factory=list)
    instances: int = 0
    size: int = 0  # The bytes of the entries' shapes (their requests as JSON, without ids or instance names).

    def try_add(self, entry: QueueEntry) -> bool:
        instances = self.instances + sum(count for _, count in entry.shapes)
        size = self.size + sum(len(shape) for shape, _ in entry.shapes)
        is_full = len(self.entries) == _MAX_ENTRIES or size > _MAX_BYTES
        if self.entries and (is_full or instances > limits.INSTANCES_PER_REQUEST):
            return False
        self.entries.append(entry)
        self.instances, self.size = instances, size
        return True


def find_quota_starved(entries: Iterable[QueueEntry], usage: QuotaUsage, cutoff: float) -> dict[str | None, QueueEntry]:
    """Return each project's oldest starved entry.

    An entry is starved if it is over quota and arrived before `cutoff`. An entry that is larger than the whole quota is
    ignored, because it can never be placed.
    """
    starved: dict[str | None, QueueEntry] = {}
    for entry in sorted((each for each in entries if each.arrived_at < cutoff), key=lambda each: each.number):
        requests = entry.waiter.requests
        is_first = entry.waiter.project not in starved
        if is_first and usage.find_excess(requests) and not usage.exceeds_limit_alone(requests):
            starved[entry.waiter.project] = entry
    return starved


def build_batches(
    ordered: Sequence[QueueEntry],
    in_flight: Iterable[QueueEntry],
    busy_shards: Collection[str],  # These shards have an attempt in progress.
    slow_shards: Collection[str],  # These shards are slow to answer, so their entries do not hold up other entries.
    usage: QuotaUsage,
    preemptors: Collection[QueueEntry],  # These entries have preempted victims, so quota is reserved for them.
    yields_to: _YieldsTo,  # Given an entry, returns the starved entry, if any, that must get the quota first.
    lowest_priority: _LowestPriority,  # Returns the lowest priority among a project's instances.
) -> tuple[list[AttemptBatch], dict[QueueEntry, str]]:
    """Return the batches to start, and a message for each entry that is over its quota."""
    batches: dict[frozenset[str], AttemptBatch] = {}
    over_quota: dict[QueueEntry, str] = {}
    blocked_shards, used_shards = set(busy_shards), set[str]()
    # Make two copies of the quota usage. Both count the preemptors, and the second also counts the entries seen so far.
    with_preemptors = usage.copy()
    with_preemptors.reserve([request for entry in preemptors for request in entry.waiter.requests])
    with_earlier_entries = with_preemptors.copy()
    # For each shard, the highest priority of an entry that may still fall back to that shard.
    top_priority: dict[str, int] = {}

    def record_priority(entry: QueueEntry, shards: Iterable[str]) -> None:
        for shard in shards:
            top_priority[shard] = max(entry.waiter.priority, top_priority.get(shard, entry.waiter.priority))

    for entry in in_flight:
        if entry.current_attempt.shards.isdisjoint(slow_shards):
            record_priority(entry, entry.current_attempt.later_shards)
            with_earlier_entries.spend(() if entry in preemptors else entry.waiter.requests)
    for entry in ordered:
        attempt = entry.current_attempt
        requests = () if entry in preemptors else entry.waiter.requests  # A preemptor's quota is already counted.
        shards = frozenset(attempt.shards)
        # A preemptor is checked against the plain usage, because `with_preemptors` already includes its requests.
        shortfall = (with_preemptors if requests else usage).find_shortfall(entry.waiter.requests)
        attempt.quota_shortfall = shortfall
        if refusal := _find_quota_refusal(entry, usage, entry in preemptors, yields_to, lowest_priority):
            over_quota[entry] = refusal
            continue
        if not shards.isdisjoint(slow_shards):
            continue
        record_priority(entry, attempt.later_shards - shards)
        if not shortfall and with_earlier_entries.find_excess(requests):
            # Postpone this entry, because whether it is over quota depends on the outcome of the earlier entries.
            record_priority(entry, shards)
            continue
        # If an entry is over quota and has failed before, do not count it. Otherwise each of its retries would
        # postpone the project's later entries.
        with_earlier_entries.spend(() if shortfall and entry.backoff.failure else requests)
        is_outranked = any(top_priority.get(shard, -math.inf) > entry.waiter.priority for shard in shards)
        shards_are_free = blocked_shards.isdisjoint(shards) and (shards in batches or used_shards.isdisjoint(shards))
        may_send = shards_are_free and not is_outranked
        is_added = may_send and batches.setdefault(shards, AttemptBatch(shards)).try_add(entry)
        if is_added:
            used_shards |= shards
        if not is_added or len(shards) > 1:
            # Later entries must neither overtake an unsent entry nor join the batch of a gang that spans shards.
            blocked_shards |= shards
    return list(batches.values()), over_quota


def _find_quota_refusal(
    entry: QueueEntry, usage: QuotaUsage, is_preemptor: bool, yields_to: _YieldsTo, lowest_priority: _LowestPriority
) -> str | None:
    """Return why quota keeps the entry from being sent, or None. An entry over quota is sent if it may preempt."""
    waiter = entry.waiter
    if shortfall := entry.current_attempt.quota_shortfall:
        no_shard_can_preempt = bool(entry.backoff.shards_without_preemption)
        is_hopeless = no_shard_can_preempt or usage.exceeds_limit_alone(waiter.requests)
        may_preempt = not is_hopeless and (is_preemptor or lowest_priority(waiter.project) < waiter.priority)
        return None if may_preempt else shortfall.message
    if not is_preemptor and (starved_entry := yields_to(entry)):
        starved_entry.has_quota_reserved = True
        return f"its project's freed quota is reserved for {starved_entry.waiter.requests[0].id!r}"
    return None
