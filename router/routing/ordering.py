"""One call's requests on their way through their shards.

They get the answers that they would get if asked one by one, in order. So a request waits for an earlier one that
may yet come to its shard, or that shares an instance, an affinity group or the last of a quota with it. All others
travel at once. Only a request that a worker keeps, to wait for a plugin, is overtaken in its own shard.
"""

import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from shardsched.db.reporting.history import StoredVisit
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.batching import leading_batch
from shardsched.model.decision import Decision, Failed, Refused
from shardsched.model.errors import ErrorCode, in_one_message
from shardsched.model.request import Request
from shardsched.router.dispatch.shard_batch import ShardBatch

# The queues answer for every parcel by its deadline, unless the broker or the database has them hanging.
_OVERRUN_SECONDS = 4.0


@dataclass(eq=False, slots=True)
class RoutedRequest:
    """`shards` are those still to try, and `setbacks` what the earlier ones said.

    `undecided` marks a decision that is the router's own failure, reached without a worker's look at the ledger.
    `short_of_quota` marks a request whose project's quota will not cover all that the call asks for.
    `kept` is set while a worker has it waiting. `resends` and `timed_out` are what befell it in its present shard,
    before the parcel that it is now in.
    """

    request: Request
    shards: tuple[str, ...]
    decision: Decision | None = None
    setbacks: list[Refused | Failed] = field(default_factory=list)
    undecided: bool = False
    stops: list[StoredVisit] = field(default_factory=list)
    short_of_quota: bool = False
    kept: bool = False
    resends: int = 0
    timed_out: bool = False


def travel(
    trips: Sequence[RoutedRequest], submit: Callable[[ShardBatch], None], deadline: float, call: str | None
) -> None:
    """Give every trip its decision."""
    arrivals: queue.SimpleQueue[ShardBatch] = queue.SimpleQueue()
    away: dict[ShardBatch, list[RoutedRequest]] = {}

    def send(some: list[RoutedRequest], receipts: Sequence[tuple[LiveWorker, str]] = ()) -> None:
        parcel = ShardBatch(some[0].shards[0], [trip.request for trip in some], deadline, arrivals.put, call)
        if receipts:
            parcel.later, parcel.worker, parcel.flights = dict(enumerate(receipts)), receipts[0][0].name, 1
        away[parcel] = some
        submit(parcel)

    while unfinished := [trip for trip in trips if trip.decision is None]:
        busy = {parcel.shard for parcel, some in away.items() if not some[0].kept}
        for ready in _ready(unfinished, busy).values():
            send(ready[: leading_batch(trip.request for trip in ready)])
        try:
            parcel = arrivals.get(timeout=max(0, deadline + _OVERRUN_SECONDS - time.monotonic()))
        except queue.Empty:
            for trip in unfinished:
                message = "no answer came in time from the broker or the database; repeat the request to learn its fate"
                trip.decision = Failed(ErrorCode.DEADLINE_EXCEEDED, message, trip.shards[0])
            return
        arrived = away.pop(parcel)
        for index, trip in enumerate(arrived):
            _arrive(trip, parcel, index)
        for worker in {worker for worker, _ in parcel.later.values()}:
            indexes = [index for index, (keeper, _) in parcel.later.items() if keeper == worker]
            send([arrived[index] for index in indexes], [parcel.later[index] for index in indexes])


def _ready(unfinished: Sequence[RoutedRequest], closed: set[str]) -> dict[str, list[RoutedRequest]]:
    ready: dict[str, list[RoutedRequest]] = {}
    instances: set[str] = set()
    # For each affinity group and each quota, where its earlier requests may yet go.
    group_shards: dict[str | None, set[str]] = {}
    quota_shards: dict[str | None, set[str]] = {}
    for trip in unfinished:
        request, shard = trip.request, trip.shards[0]
        is_clear = not trip.kept and shard not in closed and instances.isdisjoint(request.instances)
        if request.group and request.group.policy == "affinity":
            earlier = group_shards.setdefault(request.group_key, set())
            is_clear = is_clear and earlier <= {shard}
            earlier.update(trip.shards)
        if trip.short_of_quota:
            earlier = quota_shards.setdefault(request.project, set())
            is_clear = is_clear and earlier <= {shard}
            earlier.update(trip.shards)
        if is_clear:
            ready.setdefault(shard, []).append(trip)
        if not trip.kept:
            closed.update(trip.shards[1:] if is_clear else trip.shards)
        instances.update(request.instances)
    return ready


def _arrive(trip: RoutedRequest, parcel: ShardBatch, index: int) -> None:
    answer = parcel.answers.get(index)
    worker, resends, note = parcel.story(index)
    trip.kept = index in parcel.later
    trip.resends, trip.timed_out = trip.resends + resends, trip.timed_out or parcel.timed_out
    if trip.kept or (answer is None and parcel.failure is None):
        return
    setback = answer if isinstance(answer, Refused) else parcel.failure if answer is None else None
    trip.stops.append(
        StoredVisit(parcel.shard, worker, trip.resends, note, answer if isinstance(answer, Failed) else setback)
    )
    if setback is None:
        trip.decision = answer
        return
    trip.setbacks.append(setback)
    has_no_worker = setback.error is ErrorCode.SHARD_UNAVAILABLE and not trip.timed_out
    if setback.error is ErrorCode.OVER_QUOTA:
        trip.decision = setback
    elif trip.shards[1:] and (answer or has_no_worker):
        trip.shards, trip.resends, trip.timed_out = trip.shards[1:], 0, False
    else:
        trip.decision = summed_up(trip.setbacks)
        trip.undecided = answer is None and setback.error is not ErrorCode.OVERLOADED


def summed_up(setbacks: Sequence[Refused | Failed]) -> Refused | Failed:
    """The first shard's refusal, but a failure if any shard was not heard, since it might have had room."""
    failures = [setback for setback in setbacks if isinstance(setback, Failed)]
    main = failures[-1] if failures else setbacks[0]
    others = [setback.message for setback in setbacks if setback is not main]
    return msgspec.structs.replace(main, message=in_one_message([main.message, *others])) if others else main
