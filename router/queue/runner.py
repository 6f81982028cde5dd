"""The queue's main loop: poll the ledger (the database), start attempts to place entries, and apply their results.

An entry is one queued request, or a gang of requests that are placed together. A nomination is capacity that is set
aside for an entry that does not fit yet.
"""

import functools
import logging
import math
import queue
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from shardsched.concurrency.threads import start_daemon_thread
from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.ledger import Ledger
from shardsched.db.queue.history import entries_of
from shardsched.model.decision import Failed
from shardsched.model.errors import SchedulerError
from shardsched.model.hosts.inventory import DEFAULT_SHARD
from shardsched.model.queue.proposals import RequeueOn
from shardsched.model.quotas import QuotaUsage, applicable_quotas, quota_refusal
from shardsched.router.queue.attempt import Attempt, AttemptResult, NominationRights
from shardsched.router.queue.batching import AttemptBatch, build_batches, find_quota_starved
from shardsched.router.queue.entry import AttemptFailure, AttemptProgress, QueueEntry
from shardsched.router.queue.proposal_client import ProposalClient
from shardsched.router.queue.scheduling_queue import SchedulingQueue
from shardsched.router.queue.sorting import QueueSorter
from shardsched.router.router import Router
from shardsched.router.routing.routed_request import ShardOrder

LOG = logging.getLogger(__name__)

# An entry may wait for another entry's attempt if the two compete for quota or for a fallback shard. It stops waiting
# once that attempt has taken this long.
_SLOW_SHARD_SECONDS = 1.0
_OVERDUE_CHECK_SECONDS = 1.0

# An entry that has waited for `reserve_after` is starving, and may nominate capacity (have it set aside). Entries of a
# higher priority may still take that capacity, until the wait reaches this multiple of `reserve_after`.
_OVERTAKE_LIMIT_FACTOR = 10
_MAX_IDLE_CHECKS = 8  # How many times `run_until_idle` looks for starving entries once nothing else is left to try.
_REFUSALS_PER_ATTEMPT = 1000


class QueueRunner:
    """Runs the queue on one thread. All state comes from the ledger, so a runner can be discarded at any time."""

    def __init__(self, router: Router, ledger: Ledger, rules: RuleSettings) -> None:
        self.placed_count = 0
        self._router, self._ledger, self._rules, self._settings = router, ledger, rules, router.settings
        self._queue, self._watcher = SchedulingQueue(router.settings.queue), ledger.queue.watch()
        self._sorter = self._new_sorter()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._busy: dict[str, tuple[AttemptBatch, float]] = {}  # By shard, the running batch and when it started.
        self._running_attempts = 0
        self._clock_offset = self._overdue_checked_at = 0.0
        self._known_workers: set[tuple[str, str]] = set()
        self._ignores_backoff = self._needs_poll = False

    def wake(self) -> None:
        """End the wait in `step`. Any thread may call this."""
        self._events.put(lambda: None)

    def step(self, seconds: float) -> None:
        """Start the attempts that are due, and wait up to `seconds` for an event."""
        self._poll()
        if self._queue:
            self._retry_after_reload_or_new_worker()
            if self._now() > self._overdue_checked_at + _OVERDUE_CHECK_SECONDS:
                self._overdue_checked_at = self._now()
                self._queue.wake_overdue(self._now())
            self._dispatch()
        self._await_events(seconds)

    def run_until_idle(self) -> None:
        """Try every entry, ignoring backoff, until nothing more fits."""
        self._ignores_backoff, checks = True, 0
        self._poll()
        while True:
            self._dispatch()
            if self._running_attempts:
                self._await_events(None)
            elif self._needs_poll:
                self._needs_poll = False
                self._poll()
            elif (checks := checks + 1) > _MAX_IDLE_CHECKS or not self._queue.wake_overdue(self._now()):
                return

    def finish(self, seconds: float) -> None:
        """Wait for the attempts in progress."""
        give_up_at = time.monotonic() + seconds
        while self._running_attempts and (seconds_left := give_up_at - time.monotonic()) > 0:
            self._await_events(seconds_left)

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _new_sorter(self) -> QueueSorter:
        rules = resolve(self._rules, DEFAULT_SHARD, ()).rules
        return QueueSorter(self._settings.queue.order, rules, self._ledger.queue.project_use)

    def _poll(self) -> None:
        update = self._watcher.poll(self._queue.shards_short_of_capacity)
        self._clock_offset = update.now - time.monotonic()
        self._queue.apply_update(update)

    def _retry_after_reload_or_new_worker(self) -> None:
        """Retry waiting entries if the settings have changed or a shard has a new worker, because either may help."""
        settings, workers = self._router.settings, self._router.dispatcher.registry.worker_keys()
        if settings != self._settings:
            self._settings, self._queue.settings = settings, settings.queue
            self._sorter = self._new_sorter()
            self._queue.wake_all(None)
        elif newcomers := workers - self._known_workers:
            self._queue.wake_all({shard for shard, _ in newcomers})
        self._known_workers = workers

    def _await_events(self, seconds: float | None) -> None:
        try:
            event = self._events.get(timeout=seconds)
            while True:
                event()
                event = self._events.get_nowait()
        except queue.Empty:
            return

    def _dispatch(self) -> None:
        scheduling_queue, now = self._queue, self._now()
        entries = self._entries_to_try(now)
        if all(entry.progress and entry.progress.shards <= self._busy.keys() for entry in entries):
            return
        unroutable = self._route(entries)
        ordered = self._sorter.sort([entry for entry in entries if entry not in unroutable])
        # Drop the entries at the end that are still in backoff. Those before a due entry stay and are tried early, so
        # that the due entry does not overtake them.
        while ordered and not self._is_due(ordered[-1], now):
            ordered.pop()
        in_flight = [entry for batch in {each for each, _ in self._busy.values()} for entry in batch.entries]
        requests = (request for entry in (*in_flight, *ordered) for request in entry.waiter.requests)
        quota_usage = self._ledger.quota_usage(applicable_quotas(self._settings.quotas, requests))
        slow_before = -math.inf if self._ignores_backoff else now - _SLOW_SHARD_SECONDS
        slow_shards = {shard for shard, (_, since) in self._busy.items() if since < slow_before}
        preemptors = scheduling_queue.preemptors()
        yields_to = self._starved_entry_finder(quota_usage, now)
        lowest_priority = functools.cache(self._ledger.queue.lowest_priority)
        batches, excesses = build_batches(
            ordered, in_flight, self._busy, slow_shards, quota_usage, preemptors, yields_to, lowest_priority
        )
        refused = unroutable | {entry: _over_quota(entry, excess) for entry, excess in excesses.items()}
        for start in range(0, len(refused), _REFUSALS_PER_ATTEMPT):
            chunk = dict(list(refused.items())[start : start + _REFUSALS_PER_ATTEMPT])
            self._start(AttemptBatch(frozenset(), list(chunk)), chunk, now)
        for batch in batches:
            self._start(batch, {}, now)
        for entry in entries:
            if entry.number in scheduling_queue.active and not self._is_due(entry, now):
                entry.progress = None

    def _starved_entry_finder(self, quota_usage: QuotaUsage, now: float) -> Callable[[QueueEntry], QueueEntry | None]:
        """Return a function that finds the starving entry, if any, which must get quota before a given entry."""
        max_wait = self._settings.queue.reserve_after
        waiting = (*self._queue.entries_over_quota(), *self._queue.active.values())
        starved = find_quota_starved(waiting, quota_usage, now - max_wait) if max_wait and quota_usage.limits else {}

        def yields_to(entry: QueueEntry) -> QueueEntry | None:
            starved_entry = starved.get(entry.waiter.project)
            if starved_entry is None or self._may_overtake(entry, starved_entry, now):
                return None
            competes = quota_usage.would_take_quota_from(entry.waiter.requests, starved_entry.waiter.requests)
            return starved_entry if competes else None

        return yields_to

    def _may_overtake(self, entry: QueueEntry, starving: QueueEntry, now: float) -> bool:
        overtake_until = starving.arrived_at + _OVERTAKE_LIMIT_FACTOR * self._settings.queue.reserve_after
        return now < overtake_until and starving.waiter.priority < entry.waiter.priority

    def _is_due(self, entry: QueueEntry, now: float) -> bool:
        if not self._ignores_backoff:
            return entry.backoff.retry_at <= now
        return not entry.backoff.retry_at or not _waits_only_for_backoff(entry)

    def _entries_to_try(self, now: float) -> list[QueueEntry]:
        """Return the entries that are due, and the entries in backoff that `_dispatch` may try early."""
        active = self._queue.active.values()
        if self._ignores_backoff:
            return [entry for entry in active if self._is_due(entry, now)]
        due = [entry for entry in active if entry.backoff.retry_at <= now]
        if not due or not self._queue.is_below_retry_rate(now):
            return due
        return due + [entry for entry in active if entry.backoff.retry_at > now and not _waits_only_for_backoff(entry)]

    def _route(self, entries: Sequence[QueueEntry]) -> dict[QueueEntry, AttemptFailure]:
        """Choose the shards of the entries that start a new attempt. Return the entries that cannot be routed."""
        starting = [entry for entry in entries if entry.progress is None]
        # Reuse an entry's route unless a request names a host or group, because hosts and groups may change shards.
        to_route = [e for e in starting if e.shard_orders is None or any(r.host or r.group for r in e.waiter.requests)]
        requests = [request for entry in to_route for request in entry.waiter.requests]
        all_orders = iter(self._router.routes.choose_shards(requests))
        failed: dict[QueueEntry, AttemptFailure] = {}
        for entry in to_route:
            orders = [next(all_orders) for _ in entry.ticket_numbers]
            entry.shard_orders = [order for order in orders if isinstance(order, ShardOrder)]
            if failure := next((order for order in orders if isinstance(order, Failed)), None):
                entry.shard_orders = None
                failed[entry] = AttemptFailure(failure, RequeueOn.BACKOFF, used_no_worker=True)
        for entry in starting:
            if entry.shard_orders:
                entry.progress = AttemptProgress(entry.waiter.requests, entry.shard_orders)
        return failed

    def _start(self, batch: AttemptBatch, refused: Mapping[QueueEntry, AttemptFailure], now: float) -> None:
        # A queue order such as FairShare lets projects take turns. An entry that cannot fit would waste its project's
        # turn, so a `check_only` attempt first finds those entries, and claims nothing.
        unchecked = [entry for entry in batch.entries if not refused and not entry.current_attempt.passed_fit_check]
        check_only = self._sorter.takes_turns and bool(unchecked) and len({e.waiter.project for e in batch.entries}) > 1
        if check_only:
            batch.entries = unchecked
        client = ProposalClient(self._router.dispatcher, self._settings.timeout)
        rights = {entry: self._nomination_rights(entry, now) for entry in batch.entries}
        # Each of these entries is tried on behalf of other entries, which differ from it only in their labels.
        representatives = {entry for entry in batch.entries if self._queue.represents_others(entry)}
        attempt = Attempt(rights, representatives, self._ledger, client, self._settings, now)
        unfinished = set(batch.entries)

        def report(result: AttemptResult, *, is_last_result: bool = False) -> None:
            unfinished.difference_update(result.entries)
            self._events.put(functools.partial(self._apply_result, batch, result, is_last_result=is_last_result))

        def run() -> None:
            try:
                result = attempt.refuse(refused) if refused else attempt.run(batch.shards, report, check_only)
            except Exception as error:
                log = LOG.warning if isinstance(error, SchedulerError) else LOG.exception
                log("A queue attempt failed: %s", error)
                failure = Failed.of(error if isinstance(error, SchedulerError) else SchedulerError(str(error)))
                failures = dict.fromkeys(unfinished, AttemptFailure(failure, RequeueOn.BACKOFF, used_no_worker=True))
                result = AttemptResult(list(unfinished), refused=failures, has_crashed=True)
            report(result, is_last_result=True)

        self._queue.start_attempt(batch.entries)
        self._busy |= dict.fromkeys(batch.shards, (batch, now))
        self._running_attempts += 1
        # Use a daemon thread, so that a worker that never answers cannot keep the process alive.
        start_daemon_thread(run)

    def _nomination_rights(self, entry: QueueEntry, now: float) -> NominationRights:
        scheduling_queue, settings = self._queue, self._settings.queue
        if not scheduling_queue.nominations and not entry.may_nominate:
            return NominationRights()
        nominations = scheduling_queue.nominations_of(entry)
        usable_nominations = {capacity.ticket for capacity in nominations}
        for number, (capacity, *_) in scheduling_queue.nominations.items():
            owner = None if capacity.preempts else scheduling_queue.entry_of(number)
            if owner and self._may_overtake(entry, owner, now):
                usable_nominations.update(owner.ticket_numbers)
        # Let the entry nominate again if the hosts have changed, because its nomination may be on the wrong nodes.
        # A change to the hosts clears `backoff.failure`.
        is_outdated = bool(nominations) and not nominations[0].preempts and entry.backoff.failure is None
        # An entry can starve even after its victims have left: a gang may still wait for capacity in another shard.
        victims_have_left = entry in scheduling_queue.preemptors_without_victims
        is_starving = victims_have_left and 0 < settings.reserve_after <= now - entry.arrived_at
        may_nominate = entry.may_nominate or is_outdated or is_starving
        # A nomination lasts at least as long as the entry has already waited. Each new nomination is therefore longer,
        # until one lasts long enough for the instances that occupy the capacity to end.
        seconds = max(now - entry.arrived_at, settings.preemption_hold) if may_nominate else 0.0
        return NominationRights(tuple(sorted(usable_nominations)), nominations, seconds, victims_have_left)

    def _apply_result(self, batch: AttemptBatch, result: AttemptResult, *, is_last_result: bool) -> None:
        scheduling_queue, now = self._queue, self._now()
        if is_last_result:
            self._running_attempts -= 1
        self._busy = {shard: running for shard, running in self._busy.items() if running[0] is not batch}
        self._watcher.skip_log_entries(result.own_log_entries)
        self._needs_poll |= bool(result.placed or result.no_longer_waiting) or result.changed_nominations
        if result.changed_nominations or result.has_crashed:
            try:
                scheduling_queue.set_nominations(self._ledger.queue.read_nominations(), now)
            except SchedulerError as error:
                LOG.debug("Cannot read the nominations until the next poll: %s", error)
        missed_events = list(result.entries[0].backoff.missed_events) if result.entries else []
        for entry in (*result.placed, *result.no_longer_waiting):
            scheduling_queue.remove(entry)
        still_queued = [entry for entry in result.entries if scheduling_queue.end_attempt(entry)]
        refused = {entry: result.refused[entry] for entry in still_queued if entry in result.refused}
        for entry in still_queued:
            if entry.progress and entry.progress.refusal_may_depend_on_labels:
                scheduling_queue.wake_represented_entries(entry)
        scheduling_queue.mark_unschedulable(refused, now)
        for shard, most_free in result.most_free.items():
            scheduling_queue.mark_still_unschedulable(shard, most_free, missed_events, now)
        for entry, (placement, tickets) in result.placed.items():
            self.placed_count += len(tickets)
            self._sorter.record_placed(entry.waiter)
            # The history stores the first three fields of a `ShardOrder`: the route, the reason and the shards.
            routes = {routed.request.id: routed.shard_order[:3] for routed in entry.current_attempt.routed}
            self._router.recorder.add(entries_of(placement, tickets, routes, result.workers))
        self._router.metrics.queue.record_attempts(len(result.placed), len(result.refused))


def _waits_only_for_backoff(entry: QueueEntry) -> bool:
    """Return whether the entry's last failure is retried after a delay, rather than after an event in the fleet."""
    return entry.backoff.failure is not None and entry.backoff.failure.requeue_on is RequeueOn.BACKOFF


def _over_quota(entry: QueueEntry, excess: str) -> AttemptFailure:
    refusal = quota_refusal(min(entry.current_attempt.shards), 0, excess)
    # The entry is retried when any instance is released. It is also retried if the settings change in a shard that
    # could not preempt for it, because the change may turn preemption on.
    shards = entry.backoff.shards_without_preemption
    return AttemptFailure(replace(refusal, funnel=()), RequeueOn.RELEASE, shards, used_no_worker=True)
