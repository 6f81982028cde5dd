"""Scheduling as callers see it: route each request, and see it through to a decision."""

import contextlib
import logging
import time
from collections.abc import Sequence

from shardsched.conf.settings import RouterSettings
from shardsched.db.ledger import Ledger
from shardsched.model.batching import leading_batch
from shardsched.model.decision import Decision, Explanation, Failed, InProgress, Placed, ShardTrial
from shardsched.model.errors import ErrorCode, SchedulerError
from shardsched.model.history import Account, ids_of
from shardsched.model.quotas import binding, over_quota
from shardsched.model.request import Request
from shardsched.router.dispatch.dispatcher import MOST_FLIGHTS, Dispatcher
from shardsched.router.dispatch.pacing import Pacer
from shardsched.router.dispatch.worker_client import WorkerClient
from shardsched.router.history import HistoryRecorder
from shardsched.router.routing.ordering import RoutedRequest, travel
from shardsched.router.routing.routes import Routing, ShardOrder
from shardsched.router.status.metrics import RouterMetrics
from shardsched.router.tracked_request import TrackedRequest

LOG = logging.getLogger(__name__)


class Router:
    """It keeps nothing between calls that another router would need."""

    def __init__(
        self, settings: RouterSettings, ledger: Ledger, workers: WorkerClient, most_flights: int = MOST_FLIGHTS
    ) -> None:
        self.settings = settings
        self._ledger, self._pacer = ledger, Pacer()
        self.routing = Routing(settings.routes, ledger)
        self.dispatcher = Dispatcher(settings, workers, ledger, most_flights)
        self.metrics = RouterMetrics(self.dispatcher.loads)
        self.recorder = HistoryRecorder(
            ledger.history, lambda: self.settings.history_size, self.metrics.history_dropped.inc
        )

    def reconfigure(self, settings: RouterSettings) -> None:
        """Calls in hand keep the itineraries and deadlines that they have."""
        self.routing, self.settings = Routing(settings.routes, self._ledger), settings
        self.dispatcher.reconfigure(settings)

    def cancel(self, calls: Sequence[str]) -> None:
        """Make sure that these copies of calls, wherever they are stuck, have no later effect."""
        self._ledger.cancel(calls)
        self.dispatcher.reread()

    def schedule(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        call: str | None = None,
        *,
        resent: bool = False,
    ) -> list[Decision]:
        """`deadline` is on the monotonic clock, by default `[router] timeout` from now. `call` is for `cancel`.

        A flood is turned away without a look at the ledger, but not a `resent` call, whose first copy may be placed.
        """
        started = time.monotonic()
        trips, itineraries = self.decide(requests, deadline or started + self.settings.timeout, call, resent=resent)
        self.account(trips, itineraries, time.monotonic() - started)
        return [trip.decision for trip in trips if trip.decision]

    def errand(self, stand_in: Request) -> TrackedRequest:
        return TrackedRequest(self, stand_in)

    def decide(
        self, requests: Sequence[Request], deadline: float, call: str | None = None, *, resent: bool = False
    ) -> tuple[list[RoutedRequest], list[ShardOrder | Failed]]:
        itineraries = [
            _not_alone(request) or each
            for request, each in zip(requests, self.routing.itineraries(requests), strict=True)
        ]
        trips = [
            RoutedRequest(request, (), itinerary)
            if isinstance(itinerary, Failed)
            else RoutedRequest(itinerary.applied_to(request), itinerary.shards)
            for request, itinerary in zip(requests, itineraries, strict=True)
        ]
        self._mark_short_of_quota(trips)
        left_at = time.monotonic()
        travel(trips, self.dispatcher.submit, deadline, call)
        if trips and all(trip.undecided for trip in trips):
            self._pacer.wait_for_turn(left_at, deadline)
        self._settle([trip for trip in trips if trip.undecided or (resent and isinstance(trip.decision, Failed))])
        return trips, itineraries

    def account(self, trips: Sequence[RoutedRequest], itineraries: Sequence[object], seconds: float) -> None:
        self.metrics.answered(trips, seconds)
        self.recorder.record(trips, itineraries, seconds)

    def why(self, name: str) -> list[Account]:
        with contextlib.suppress(SchedulerError):
            self.recorder.flush()
        return self._ledger.why(name)

    def explain(self, request: Request) -> Explanation | Failed:
        deadline = time.monotonic() + self.settings.timeout
        [itinerary] = self.routing.itineraries([request])
        if isinstance(itinerary, Failed):
            return itinerary
        heard: list[ShardTrial] = []
        unheard: list[Failed] = []
        for shard in itinerary.shards:
            trial = self.dispatcher.explain(shard, itinerary.applied_to(request), deadline)
            if isinstance(trial, ShardTrial):
                heard.append(trial)
                if trial.fits:
                    break
            elif trial.error is ErrorCode.SHARD_UNAVAILABLE:
                unheard.append(trial)
            else:
                return trial
        if not heard:
            return unheard[0]
        main = heard[-1] if heard[-1].fits else heard[0]
        others = [trial for trial in heard if trial is not main]
        others += [ShardTrial(failure.shard or "", False, failure.message) for failure in unheard]
        others.sort(key=lambda trial: itinerary.shards.index(trial.shard))
        main = self._within_quota(request, main)
        message = main.message + self._earlier_answer(request)
        verdict = main.shard, main.fits, message, main.funnel, main.best, main.tied
        return Explanation(itinerary.route, itinerary.reason, itinerary.shards, *verdict, tuple(others), main.profile)

    def close(self) -> None:
        self.dispatcher.close()
        self.recorder.close()

    def _mark_short_of_quota(self, trips: Sequence[RoutedRequest]) -> None:
        if trips[1:] and (limits := binding(self.settings.quotas, (trip.request for trip in trips))):
            budget = self._ledger.budget(limits)
            for project in limits:
                own = [trip for trip in trips if trip.request.project == project]
                if budget.objection(trip.request for trip in own):
                    for trip in own:
                        trip.short_of_quota = True

    def _within_quota(self, request: Request, trial: ShardTrial) -> ShardTrial:
        if not (objection := self._ledger.budget(binding(self.settings.quotas, [request])).objection([request])):
            return trial
        refusal = over_quota(trial.shard, trial.funnel[0].left if trial.funnel else 0, objection)
        return ShardTrial(trial.shard, False, refusal.message, refusal.funnel, profile=trial.profile)

    def _earlier_answer(self, request: Request) -> str:
        [earlier] = self._ledger.find_previous_results([request])
        if isinstance(earlier, Placed):
            return f". But it is already placed, so scheduling it would answer {earlier.placements[0].host} again"
        if isinstance(earlier, InProgress):
            return ". But room is already held for it, so scheduling it would wait for that outcome"
        return f". But scheduling it would be a conflict: {earlier.message}" if earlier else ""

    def _settle(self, trips: list[RoutedRequest]) -> None:
        """A request that no worker answered may be placed all the same, by an earlier copy or just before a crash."""
        while trips:
            count = leading_batch(trip.request for trip in trips)
            batch, trips = trips[:count], trips[count:]
            try:
                answers = self._ledger.find_previous_results([trip.request for trip in batch])
            except SchedulerError as error:
                LOG.warning("Cannot look up requests %s: %s", ids_of(trip.request for trip in batch + trips), error)
                # Any other error would tell the caller that nothing is claimed.
                for trip in batch + trips:
                    if getattr(trip.decision, "error", None) in (ErrorCode.SHARD_UNAVAILABLE, ErrorCode.OVERLOADED):
                        trip.decision = Failed(error.code, f"{error}; repeat the request to learn its fate")
                return
            for trip, earlier in zip(batch, answers, strict=True):
                if isinstance(earlier, InProgress) and isinstance(failure := trip.decision, Failed):
                    # As above, but the cause is kept.
                    code = failure.error if failure.error is ErrorCode.DEADLINE_EXCEEDED else earlier.error
                    trip.decision = Failed(code, f"{failure.message}; {earlier.message}", failure.shard)
                else:
                    trip.decision = earlier or trip.decision


def _not_alone(request: Request) -> Failed | None:
    """A member that is placed may be resized or moved, but none may be placed without the others."""
    if request.gang is None or request.change:
        return None
    return Failed(ErrorCode.INVALID_REQUEST, "gang: a gang's members wait for each other, so use `submit`")
