"""Tracks whether each queue entry is active (waiting for an attempt), in flight (being attempted) or unschedulable.

An entry is one request or one gang. Each of its requests has a ticket, which is the request's row in the database.
An unschedulable entry waits for a cluster event that could help it. The event wakes the entry, which makes it active.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set

from shardsched.conf.settings import QueueSettings
from shardsched.db.queue.events import ClusterEvents, QueueUpdate
from shardsched.db.queue.tickets import by_gang
from shardsched.model.queue.proposals import NominatedCapacity, RequeueOn
from shardsched.model.queue.tickets import TicketStatus
from shardsched.router.queue.capacity_index import CapacityIndex, largest_amounts, might_fit, shared_list_key
from shardsched.router.queue.entry import AttemptFailure, QueueEntry

# The rate limit for retries of entries that keep failing. Entries with identical requests count as one.
_RETRIES_PER_SECOND = 50
# An unschedulable entry is retried after this long, in case something changed that the ledger does not show.
_MAX_UNSCHEDULABLE_SECONDS = 300
# These QueueOrder plugins always try entries with identical requests oldest first. Another plugin might not.
_OLDEST_FIRST_PLUGINS = ("Priority", "FairShare")
_MissedEvents = Sequence[ClusterEvents]  # The events that happened while an entry was being attempted.


class SchedulingQueue:
    """The waiting entries, indexed by the event that each needs. Times are on the database's clock."""

    def __init__(self, settings: QueueSettings) -> None:
        self.settings = settings
        self.active: dict[int, QueueEntry] = {}
        self.in_flight: dict[int, QueueEntry] = {}
        self.nominations: dict[int, list[NominatedCapacity]] = {}  # The capacity that is set aside, by ticket number.
        # The preemptors that had no victim left to wait for at the last poll. `set_nominations` empties the set.
        self.preemptors_without_victims: set[QueueEntry] = set()
        self._by_ticket: dict[int, QueueEntry] = {}
        self._unschedulable: dict[int, QueueEntry] = {}
        # An entry that is over quota waits for RELEASE, which is the release of any instance in any shard.
        self._by_event: dict[RequeueOn, dict[int, QueueEntry]] = {RequeueOn.RELEASE: {}, RequeueOn.ANY_CHANGE: {}}
        self._short_of_capacity = CapacityIndex()
        # Each rate-limited retry moves this time forward by 1 / _RETRIES_PER_SECOND seconds.
        self._rate_limited_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._by_ticket)

    def entry_of(self, ticket: int) -> QueueEntry | None:
        return self._by_ticket.get(ticket)

    def nominations_of(self, entry: QueueEntry) -> list[NominatedCapacity]:
        if not self.nominations:
            return []
        return [capacity for number in entry.ticket_numbers for capacity in self.nominations.get(number, ())]

    def preemptors(self) -> set[QueueEntry]:
        owners = (self._by_ticket.get(number) for number, owned in self.nominations.items() if owned[0].preempts)
        return {entry for entry in owners if entry}

    def shards_short_of_capacity(self) -> set[str]:
        """Return the shards in which freed capacity could help an entry."""
        in_attempts = (routed for entry in self._entries_being_attempted() for routed in entry.current_attempt.routed)
        return self._short_of_capacity.shards().union(*(routed.shard_order.shards for routed in in_attempts))

    def is_below_retry_rate(self, now: float) -> bool:
        """Return whether retries are below their rate limit, so that an entry may be tried before its backoff ends."""
        return self._rate_limited_until < now + 1

    def apply_update(self, update: QueueUpdate) -> None:
        stale = self._by_ticket if update.has_all_rows else [row.number for row in update.rows]
        for entry in {self._by_ticket[number] for number in stale if number in self._by_ticket}:
            self.remove(entry)
        for members in by_gang(row for row in update.rows if row.status is TicketStatus.WAITING):
            entry = QueueEntry(members)
            self.active[entry.number] = entry
            self._by_ticket.update(dict.fromkeys(entry.ticket_numbers, entry))
        self.set_nominations(update.nominations, update.now)
        self._apply_events(update.events)
        self._wake_preemptors(update)

    def entries_over_quota(self) -> Iterable[QueueEntry]:
        return self._by_event[RequeueOn.RELEASE].values()

    def represents_others(self, entry: QueueEntry) -> bool:
        """Return whether this entry is retried on behalf of other entries, which differ from it only in labels."""
        return any(self._short_of_capacity.with_other_labels(entry))

    def wake_represented_entries(self, entry: QueueEntry) -> None:
        """Wake the entries that differ from `entry` only in labels. The refusal of `entry` may not apply to them."""
        for other in list(self._short_of_capacity.with_other_labels(entry)):
            self._wake(other)

    def remove(self, entry: QueueEntry) -> None:
        if not self._short_of_capacity.includes(entry):
            self._wake_next_identical(entry)
        self._remove_from_indexes(entry)
        self._release_reserved_quota(entry)
        for table in (self.active, self.in_flight):
            if table.get(entry.number) is entry:
                del table[entry.number]
        for number in entry.ticket_numbers:
            if self._by_ticket.get(number) is entry:
                del self._by_ticket[number]

    def start_attempt(self, entries: Iterable[QueueEntry]) -> None:
        for entry in entries:
            self.in_flight[entry.number] = self.active.pop(entry.number)

    def end_attempt(self, entry: QueueEntry) -> bool:
        """Make an entry active again after an attempt. Return False if it was cancelled meanwhile."""
        if self.in_flight.get(entry.number) is not entry:
            return False
        self.active[entry.number] = self.in_flight.pop(entry.number)
        entry.backoff.retry_at = 0.0
        return True

    def mark_unschedulable(self, refused: Mapping[QueueEntry, AttemptFailure], now: float) -> None:
        """Mark refused entries as unschedulable, along with the active entries that have identical requests."""
        # A shape is a request without its id and instance names, so entries with equal `shapes` are identical.
        by_shape: dict[object, tuple[QueueEntry, AttemptFailure, list[ClusterEvents]]] = {}
        for entry, failure in refused.items():
            missed_events = entry.backoff.missed_events
            applies_to_identical = failure.applies_to_identical_requests and not self._uses_nominations(entry)
            earlier_identical = by_shape.get(entry.shapes) if applies_to_identical else None
            retry_at = earlier_identical[0].backoff.retry_at if earlier_identical else None
            self._record_failure(entry, failure, now, missed_events, retry_at)
            if applies_to_identical:
                by_shape.setdefault(entry.shapes, (entry, failure, missed_events))
        if not by_shape:
            return
        for entry in [entry for entry in self.active.values() if entry.shapes in by_shape]:
            first, failure, missed_events = by_shape[entry.shapes]
            if entry.last_decision and entry not in refused and not self._uses_nominations(entry):
                self._record_failure(entry, failure, now, missed_events, first.backoff.retry_at)

    def mark_still_unschedulable(
        self, shard: str, most_free: Mapping[str, float], missed: _MissedEvents, now: float
    ) -> None:
        """Mark an entry as unschedulable again if it was woken for capacity that other requests have since taken."""
        if not most_free or any(shard in events.freed for events in missed):
            return
        for entry in list(self.active.values()):
            failure = entry.backoff.failure
            lacks_capacity = failure and failure.requeue_on is RequeueOn.FREE_CAPACITY and failure.shards == {shard}
            if failure and lacks_capacity and not entry.may_nominate and not might_fit(entry, most_free, math.inf):
                entry.progress = None
                self._add_to_indexes(entry, failure, now)

    def wake_all(self, shards: Set[str] | None) -> None:
        """Wake the entries that failed in `shards`, or wake every entry if `shards` is None."""
        self._rate_limited_until = 0.0
        for entry in set(self._by_ticket.values()):
            failure = entry.backoff.failure
            if shards is None or (failure and not shards.isdisjoint(failure.shards)):
                entry.shard_orders, entry.backoff.retry_at = None, 0.0
                self._wake(entry, forget_failure=True)

    def wake_overdue(self, now: float) -> bool:
        """Wake the entries that have been unschedulable too long, and let starving entries nominate capacity.

        An entry is starving once it has waited for `reserve_after` seconds. In each shard, the longest-waiting entry
        nominates first. Return whether any entry was newly allowed to nominate.
        """
        cutoff = now - _MAX_UNSCHEDULABLE_SECONDS
        for entry in [each for each in self._unschedulable.values() if each.backoff.unschedulable_since < cutoff]:
            self._wake(entry, forget_failure=True)
        if not (reserve_after := self.settings.reserve_after):
            return False
        nominated_shards = {each.shard for owned in self.nominations.values() for each in owned if not each.preempts}
        starving = []
        for entry in (*self._unschedulable.values(), *self.active.values(), *self.in_flight.values()):
            if (failure := entry.backoff.failure) and entry.may_nominate:
                nominated_shards |= failure.could_nominate_in
            elif (
                failure
                and failure.could_nominate_in
                and entry.waiting_since <= now - reserve_after
                and entry.number not in self.in_flight
            ):
                starving.append((entry.waiting_since, entry.number, entry, failure.could_nominate_in))
        any_newly_allowed = False
        for _, _, entry, shards in sorted(starving):
            nominated = self.nominations_of(entry)
            # An entry that has a nomination is retried too, because other hosts may now be closer to fitting it.
            is_preempting = any(each.preempts for each in nominated)
            if not is_preempting and (nominated or nominated_shards.isdisjoint(shards)):
                nominated_shards |= shards
                entry.may_nominate, entry.backoff.retry_at = True, 0.0
                any_newly_allowed = True
                self._wake(entry)
        return any_newly_allowed

    def set_nominations(self, nominated: Sequence[NominatedCapacity], now: float) -> None:
        before, self.nominations, self.preemptors_without_victims = self.nominations, {}, set()
        for capacity in nominated:
            self.nominations.setdefault(capacity.ticket, []).append(capacity)
        for number in before.keys() - self.nominations.keys():
            if entry := self._by_ticket.get(number):
                # Restart the entry's wait if its nomination expired. If another entry displaced the nomination, the
                # wait still counts from the entry's arrival.
                entry.waiting_since = now if before[number][0].expires_at <= now else entry.arrived_at
                entry.backoff.retry_at = 0.0
                self._wake(entry, forget_failure=True)

    def _wake_preemptors(self, update: QueueUpdate) -> None:
        """Wake the preemptors whose victims have left.

        A free-capacity event might never wake them, because a victim may have freed only quota or a topology domain.
        """
        tickets, node_ids = update.leaving_victims  # The preemptors and the nodes that still have a victim.

        def is_waiting(capacity: NominatedCapacity) -> bool:
            return capacity.ticket in tickets or capacity.node_id in node_ids or capacity.expires_at <= update.now

        for entry in self.preemptors():
            if not any(map(is_waiting, self.nominations_of(entry))):
                self.preemptors_without_victims.add(entry)
                self._wake(entry)

    def _entries_being_attempted(self) -> list[QueueEntry]:
        """Return the entries in the middle of an attempt, whose refusals may be stale when the attempt ends."""
        started = (entry for entry in self.active.values() if entry.progress and entry.progress.has_started)
        return [*(entry for entry in self.in_flight.values() if entry.progress), *started]

    def _uses_nominations(self, entry: QueueEntry) -> bool:
        return entry.may_nominate or bool(self.nominations_of(entry))

    def _apply_events(self, events: ClusterEvents) -> None:
        if not events.has_any_change:
            return
        for entry in self._entries_being_attempted():
            entry.backoff.missed_events.append(events)
        woken = [*self._by_event[RequeueOn.ANY_CHANGE].values(), *(self.entries_over_quota() if events.freed else ())]
        woken += self._short_of_capacity.helped_by(events.freed)
        if events.changed_shards:
            for entry in [*self._unschedulable.values(), *self.active.values()]:
                if _shards_changed(entry, events):
                    self._wake(entry, forget_failure=True)
        for entry in woken:
            self._wake(entry)

    def _record_failure(
        self, entry: QueueEntry, failure: AttemptFailure, now: float, missed: _MissedEvents, retry_at: float | None
    ) -> None:
        """Make the entry wait for the event that it needs. If `retry_at` is None, calculate when the backoff ends."""
        backoff, settings, nominated = entry.backoff, self.settings, self.nominations_of(entry)
        backoff.failure_count += 1
        if failure.requeue_on is not RequeueOn.RELEASE:  # The entry is not over quota.
            self._release_reserved_quota(entry)
        elif not failure.could_preempt:
            backoff.shards_without_preemption = failure.shards
        if retry_at is None:
            doublings = 0 if nominated else min(backoff.failure_count - 1, 32)
            longest = max(settings.max_backoff, settings.initial_backoff)
            retry_at = now + min(settings.initial_backoff * 2**doublings, longest)
            if backoff.failure_count > 1 and not (failure.used_no_worker or nominated):
                self._rate_limited_until = max(self._rate_limited_until, now) + 1 / _RETRIES_PER_SECOND
                retry_at = max(retry_at, self._rate_limited_until) if backoff.failure_count > 2 else retry_at
        if any(capacity.preempts for capacity in nominated) and failure.requeue_on is not RequeueOn.BACKOFF:
            failure, retry_at = failure._replace(requeue_on=RequeueOn.FREE_CAPACITY), now
            self._wake_next_identical(entry)
        if entry.may_nominate:
            entry.may_nominate, entry.waiting_since = False, now
        backoff.retry_at, backoff.missed_events, entry.progress = retry_at, [], None
        # Entries that differ only in their labels share one list in `CapacityIndex`, and one is retried on behalf of
        # the others. If `entry` now failed in different shards than the others did, its refusal does not apply to them.
        if failure.applies_to_any_labels and entry.shared_list_key != shared_list_key(entry, failure):
            self.wake_represented_entries(entry)
        self._add_to_indexes(entry, failure, now)
        for events in missed:
            if _shards_changed(entry, events):
                self._wake(entry, forget_failure=True)
            elif _could_events_help(entry, failure, events):
                self._wake(entry)

    def _add_to_indexes(self, entry: QueueEntry, failure: AttemptFailure, now: float) -> None:
        backoff = entry.backoff
        backoff.failure, backoff.unschedulable_since = failure, now
        if failure.requeue_on is RequeueOn.BACKOFF:
            return
        del self.active[entry.number]
        backoff.indexes = [self._unschedulable]
        # Test whether the entry lacks capacity. If so, it waits for FREE_CAPACITY, or for ANY_CHANGE if it could
        # preempt. ANY_CHANGE has other causes too, but only a lack of capacity sets `applies_to_identical_requests`.
        if failure.requeue_on is RequeueOn.FREE_CAPACITY or (
            failure.requeue_on is RequeueOn.ANY_CHANGE and failure.applies_to_identical_requests
        ):
            waits_for_older_identical = self.settings.order in _OLDEST_FIRST_PLUGINS and not self._uses_nominations(
                entry
            )
            self._short_of_capacity.add(entry, failure, waits_for_older_identical=waits_for_older_identical)
        elif failure.requeue_on is not RequeueOn.HOST_CHANGE:
            backoff.indexes.append(self._by_event[failure.requeue_on])
        for index in backoff.indexes:
            index[entry.number] = entry

    def _release_reserved_quota(self, entry: QueueEntry) -> None:
        if entry.has_quota_reserved:
            entry.has_quota_reserved = False
            for other in list(self.entries_over_quota()):
                self._wake(other)

    def _wake(self, entry: QueueEntry, *, forget_failure: bool = False) -> None:
        if forget_failure:
            entry.backoff.failure, entry.backoff.shards_without_preemption = None, frozenset()
        if self._remove_from_indexes(entry):
            self.active[entry.number] = entry

    def _wake_next_identical(self, entry: QueueEntry) -> None:
        for other in self._short_of_capacity.next_identical(entry):
            self._wake(other)

    def _remove_from_indexes(self, entry: QueueEntry) -> bool:
        self._short_of_capacity.discard(entry)
        indexes, entry.backoff.indexes = entry.backoff.indexes, []
        for index in indexes:
            del index[entry.number]
        return bool(indexes)


def _shards_changed(entry: QueueEntry, events: ClusterEvents) -> bool:
    """Return whether the hosts or rules of the entry's shards changed. If the entry names a host, any shard counts."""
    failure = entry.backoff.failure
    if not (failure and events.changed_shards):
        return False
    return not events.changed_shards.isdisjoint(failure.shards) or any(each.host for each in entry.waiter.requests)


def _could_events_help(entry: QueueEntry, failure: AttemptFailure, events: ClusterEvents) -> bool:
    if failure.requeue_on is RequeueOn.FREE_CAPACITY:
        return any(might_fit(entry, largest_amounts(events.freed.get(shard, ())), 0) for shard in failure.shards)
    return bool(events.freed) if failure.requeue_on is RequeueOn.RELEASE else failure.requeue_on is RequeueOn.ANY_CHANGE
