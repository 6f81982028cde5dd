"""Running the queue: look at the ledger, start flights, and take in what they bring back."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.ledger import Ledger
from shardsched.db.queue.history import entries_of
from shardsched.model.decision import Failed
from shardsched.model.errors import SchedulerError
from shardsched.model.inventory import DEFAULT_SHARD
from shardsched.model.queue.proposals import RequeueOn
from shardsched.model.quotas import QuotaUsage, binding, over_quota
from shardsched.router.queue.attempt import Attempt, AttemptResult, Leave
from shardsched.router.queue.batching import Manifest, board, quota_keepers
from shardsched.router.queue.entry import QueueEntry, Setback, Trip
from shardsched.router.queue.ordering import Ordering
from shardsched.router.queue.proposal_client import ProposalClient
from shardsched.router.queue.scheduling_queue import SchedulingQueue
from shardsched.router.router import Router
from shardsched.router.routing.routed_request import ShardOrder

LOG = logging.getLogger(__name__)

# A shard that has kept a flight for this long holds up nothing but its own entries.
_PATIENCE_SECONDS = 1.0
_REVIEW_SECONDS = 1.0

# Room that is held for a long waiter yields to higher priorities, until it has waited this many times `reserve_after`.
_YIELDS_TIMES_AS_LONG = 10
_PROMOTIONS_PER_COMMAND = 8
_REFUSED_AT_ONCE = 1000


class Runner:
    """All that it keeps is read from the ledger, so it can be dropped at any moment. One thread drives it."""

    def __init__(self, router: Router, ledger: Ledger, rules: RuleSettings) -> None:
        self.placed = 0
        self._router, self._ledger, self._rules, self._settings = router, ledger, rules, router.settings
        self._backlog, self._watch = SchedulingQueue(router.settings.queue), ledger.queue.watch()
        self._ordering = self._new_ordering()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._busy: dict[str, tuple[Manifest, float]] = {}
        self._flights = 0
        self._clock_offset = self._reviewed_at = 0.0
        self._roster: set[tuple[str, str]] = set()
        self._is_hurried = self._has_changed = False

    def poke(self) -> None:
        """End the present `step`'s wait. Any thread may call it."""
        self._events.put(lambda: None)

    def step(self, seconds: float) -> None:
        """Do what is due, and wait up to that long for something to happen."""
        self._look()
        if self._backlog:
            self._follow_changes()
            if self._now() > self._reviewed_at + _REVIEW_SECONDS:
                self._reviewed_at = self._now()
                self._backlog.review(self._now())
            self._dispatch()
        self._await_events(seconds)

    def run_out(self) -> None:
        """Try everything, ignoring backoff, until nothing more fits."""
        self._is_hurried, promotions = True, 0
        self._look()
        while True:
            self._dispatch()
            if self._flights:
                self._await_events(None)
            elif self._has_changed:
                self._has_changed = False
                self._look()
            elif (promotions := promotions + 1) > _PROMOTIONS_PER_COMMAND or not self._backlog.review(self._now()):
                return

    def finish(self, seconds: float) -> None:
        """Let the flights land."""
        give_up_at = time.monotonic() + seconds
        while self._flights and (left := give_up_at - time.monotonic()) > 0:
            self._await_events(left)

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _new_ordering(self) -> Ordering:
        rules = resolve(self._rules, DEFAULT_SHARD, ()).rules
        return Ordering(self._settings.queue.order, rules, self._ledger.queue.project_use)

    def _look(self) -> None:
        news = self._watch.look(self._backlog.short_of_room)
        self._clock_offset = news.now - time.monotonic()
        self._backlog.learn(news)

    def _follow_changes(self) -> None:
        """A reload or a new worker may help any request."""
        settings, roster = self._router.settings, self._router.dispatcher.registry.worker_keys()
        if settings != self._settings:
            self._settings, self._backlog.settings = settings, settings.queue
            self._ordering = self._new_ordering()
            self._backlog.wake_all(None)
        elif newcomers := roster - self._roster:
            self._backlog.wake_all({shard for shard, _ in newcomers})
        self._roster = roster

    def _await_events(self, seconds: float | None) -> None:
        try:
            event = self._events.get(timeout=seconds)
            while True:
                event()
                event = self._events.get_nowait()
        except queue.Empty:
            return

    def _dispatch(self) -> None:
        backlog, now = self._backlog, self._now()
        entries = self._ready(now)
        if all(entry.trip and entry.trip.shards <= self._busy.keys() for entry in entries):
            return
        unrouted = self._route(entries)
        ordered = self._ordering.arrange([entry for entry in entries if entry not in unrouted])
        while ordered and not self._is_due(ordered[-1], now):
            ordered.pop()
        away = [entry for manifest in {each for each, _ in self._busy.values()} for entry in manifest.entries]
        requests = (each for entry in (*away, *ordered) for each in entry.waiter.requests)
        budget = self._ledger.budget(binding(self._settings.quotas, requests))
        slow = (
            () if self._is_hurried else {s for s, (_, since) in self._busy.items() if since < now - _PATIENCE_SECONDS}
        )
        manifests, objections = board(
            ordered, away, self._busy, slow, budget, backlog.preemptors(), self._yielding(budget, now)
        )
        refused = unrouted | {entry: _over_quota(entry, objection) for entry, objection in objections.items()}
        for start in range(0, len(refused), _REFUSED_AT_ONCE):
            some = dict(list(refused.items())[start : start + _REFUSED_AT_ONCE])
            self._start(Manifest(frozenset(), list(some)), some, now)
        for manifest in manifests:
            self._start(manifest, {}, now)
        for entry in entries:
            if entry.number in backlog.awake and not self._is_due(entry, now):
                entry.trip = None

    def _yielding(self, budget: QuotaUsage, now: float) -> Callable[[QueueEntry], QueueEntry | None]:
        after = self._settings.queue.reserve_after
        waiting = (*self._backlog.short_of_quota(), *self._backlog.awake.values())
        keepers = quota_keepers(waiting, budget, now - after) if after and budget.limits else {}

        def yields_to(entry: QueueEntry) -> QueueEntry | None:
            keeper = keepers.get(entry.waiter.project)
            if keeper is None or self._may_overtake(entry, keeper, now):
                return None
            return keeper if budget.shares_a_limit(entry.waiter.requests, keeper.waiter.requests) else None

        return yields_to

    def _may_overtake(self, entry: QueueEntry, holder: QueueEntry, now: float) -> bool:
        is_young = now < holder.arrived_at + _YIELDS_TIMES_AS_LONG * self._settings.queue.reserve_after
        return is_young and holder.waiter.priority < entry.waiter.priority

    def _is_due(self, entry: QueueEntry, now: float) -> bool:
        if not self._is_hurried:
            return entry.standing.due <= now
        return not entry.standing.due or not _waits_for_time(entry)

    def _ready(self, now: float) -> list[QueueEntry]:
        """Those that are due, and those that only their backoff would let a later one overtake."""
        awake = self._backlog.awake.values()
        due = [entry for entry in awake if (entry.standing.due <= now or self._is_hurried) and self._is_due(entry, now)]
        if not due or self._is_hurried or not self._backlog.is_at_leisure(now):
            return due
        return due + [entry for entry in awake if entry.standing.due > now and not _waits_for_time(entry)]

    def _route(self, entries: Sequence[QueueEntry]) -> dict[QueueEntry, Setback]:
        """Give each a trip, or else say why it has none. Where a host or a group is may have changed."""
        starting = [entry for entry in entries if entry.trip is None]
        unknown = [e for e in starting if e.itineraries is None or any(r.host or r.group for r in e.waiter.requests)]
        found = iter(self._router.routes.choose_shards([each for entry in unknown for each in entry.waiter.requests]))
        failed: dict[QueueEntry, Setback] = {}
        for entry in unknown:
            own = [next(found) for _ in entry.numbers]
            entry.itineraries = [each for each in own if isinstance(each, ShardOrder)]
            if failure := next((each for each in own if isinstance(each, Failed)), None):
                entry.itineraries, failed[entry] = None, Setback(failure, RequeueOn.TIME, cost_nothing=True)
        for entry in starting:
            if entry.itineraries:
                entry.trip = Trip(entry.waiter.requests, entry.itineraries)
        return failed

    def _start(self, manifest: Manifest, refused: Mapping[QueueEntry, Setback], now: float) -> None:
        # A turn that goes to a request which cannot fit would count against its project, so those are found first.
        unscreened = [entry for entry in manifest.entries if not refused and not entry.journey.is_screened]
        apart = (
            self._ordering.takes_turns and bool(unscreened) and len({e.waiter.project for e in manifest.entries}) > 1
        )
        if apart:
            manifest.entries = unscreened
        dispatcher = self._router.dispatcher
        liaison = ProposalClient(dispatcher.workers, dispatcher.registry, self._settings.timeout)
        leaves = {entry: self._leave(entry, now) for entry in manifest.entries}
        flight = Attempt(leaves, self._ledger, liaison, self._settings, now)

        aloft = set(manifest.entries)

        def land(landing: AttemptResult, *, is_last: bool = False) -> None:
            aloft.difference_update(landing.entries)
            self._events.put(functools.partial(self._land, manifest, landing, is_last=is_last))

        def run() -> None:
            try:
                landing = flight.refuse(refused) if refused else flight.fly(list(manifest.shards), land, apart=apart)
            except Exception as error:
                (LOG.warning if isinstance(error, SchedulerError) else LOG.exception)("The queue is held up: %s", error)
                failure = Failed.of(error if isinstance(error, SchedulerError) else SchedulerError(str(error)))
                setbacks = dict.fromkeys(aloft, Setback(failure, RequeueOn.TIME, cost_nothing=True))
                landing = AttemptResult(list(aloft), refused=setbacks, failed=True)
            land(landing, is_last=True)

        self._backlog.depart(manifest.entries)
        self._busy |= dict.fromkeys(manifest.shards, (manifest, now))
        self._flights += 1
        # A worker that never answers must not keep the process from ending.
        threading.Thread(target=run, name="queue", daemon=True).start()

    def _leave(self, entry: QueueEntry, now: float) -> Leave:
        backlog, settings = self._backlog, self._settings.queue
        if not backlog.holds and not entry.may_reserve:
            return Leave()
        own, usable = backlog.holds_of(entry), set[int]()
        for number, (hold, *_) in backlog.holds.items():
            holder = None if hold.preempts else backlog.entry_of(number)
            if holder and self._may_overtake(entry, holder, now):
                usable.update(holder.numbers)
        # If the hosts have changed, what it holds may be the wrong room.
        is_outdated = bool(own) and not own[0].preempts and entry.standing.setback is None
        # As long again as it has waited, so that it outlasts any tenant in the end.
        seconds = max(now - entry.arrived_at, settings.preemption_hold) if entry.may_reserve or is_outdated else 0.0
        return Leave(tuple(sorted(usable | {hold.ticket for hold in own})), own, seconds)

    def _land(self, manifest: Manifest, landing: AttemptResult, *, is_last: bool) -> None:
        backlog, now = self._backlog, self._now()
        self._flights -= is_last
        self._busy = {shard: use for shard, use in self._busy.items() if use[0] is not manifest}
        self._watch.pass_over(landing.logged)
        self._has_changed |= bool(landing.placed or landing.ended) or landing.changed_holds
        if landing.changed_holds or landing.failed:
            self._reread_holds(now)
        missed = list(landing.entries[0].standing.missed) if landing.entries else []
        for entry in (*landing.placed, *landing.ended):
            backlog.remove(entry)
        back = [entry for entry in landing.entries if backlog.come_back(entry)]
        backlog.park({entry: landing.refused[entry] for entry in back if entry in landing.refused}, now)
        for shard, most_free in landing.most_free.items():
            backlog.park_hopeless(shard, most_free, missed, now)
        for entry, (placing, tickets) in landing.placed.items():
            self.placed += len(tickets)
            self._ordering.placed(entry.waiter)
            routes = {name: each[:3] for name, each in entry.journey.itineraries.items()}
            self._router.recorder.add(entries_of(placing, tickets, routes, landing.workers))
        self._router.metrics.queue.attempted(len(landing.placed), len(landing.refused))

    def _reread_holds(self, now: float) -> None:
        try:
            self._backlog.learn_holds(self._ledger.queue.holds(), now)
        except SchedulerError as error:
            LOG.debug("The held room is read again with the next look: %s", error)


def _waits_for_time(entry: QueueEntry) -> bool:
    return entry.standing.setback is not None and entry.standing.setback.lack is RequeueOn.TIME


def _over_quota(entry: QueueEntry, objection: str) -> Setback:
    refusal = over_quota(min(entry.journey.shards), 0, objection)
    return Setback(replace(refusal, funnel=()), RequeueOn.QUOTA, cost_nothing=True)
