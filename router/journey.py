"""One call's requests on their way through their shards.

They get the answers that they would get if asked one by one, in order. So a request waits for an earlier one that
may yet come to its shard, or that shares an instance, an affinity group or the last of a quota with it. All others
travel at once.
"""

import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from shardsched.api.batching import leading_batch
from shardsched.api.decision import Decision, Failed, Refused
from shardsched.api.errors import ErrorCode
from shardsched.api.request import Request
from shardsched.db.history import Stop
from shardsched.router.parcel import Parcel

# The queues answer for every parcel by its deadline, unless the broker or the database has them hanging.
_OVERRUN_SECONDS = 4.0


@dataclass(eq=False, slots=True)
class Trip:
    """`shards` are those still to try, and `setbacks` what the earlier ones said.

    `undecided` marks a decision that is the router's own failure, reached without a worker's look at the ledger.
    `short_of_quota` marks a request whose project's quota will not cover all that the call asks for.
    """

    request: Request
    shards: tuple[str, ...]
    decision: Decision | None = None
    setbacks: list[Refused | Failed] = field(default_factory=list)
    undecided: bool = False
    stops: list[Stop] = field(default_factory=list)
    short_of_quota: bool = False


def travel(trips: Sequence[Trip], submit: Callable[[Parcel], None], deadline: float, call: str | None) -> None:
    """Give every trip its decision."""
    arrivals: queue.SimpleQueue[Parcel] = queue.SimpleQueue()
    away: dict[str, list[Trip]] = {}
    while unfinished := [trip for trip in trips if trip.decision is None]:
        for shard, ready in _ready(unfinished, away).items():
            away[shard] = ready[: leading_batch(trip.request for trip in ready)]
            submit(Parcel(shard, [trip.request for trip in away[shard]], deadline, arrivals.put, call))
        try:
            parcel = arrivals.get(timeout=max(0, deadline + _OVERRUN_SECONDS - time.monotonic()))
        except queue.Empty:
            for trip in unfinished:
                message = "no answer came in time from the broker or the database; repeat the request to learn its fate"
                trip.decision = Failed(ErrorCode.DEADLINE_EXCEEDED, message, trip.shards[0])
            return
        for index, trip in enumerate(away.pop(parcel.shard)):
            _arrive(trip, parcel, index)


def _ready(unfinished: Sequence[Trip], away: dict[str, list[Trip]]) -> dict[str, list[Trip]]:
    ready: dict[str, list[Trip]] = {}
    closed = set(away)
    instances: set[str] = set()
    # For each affinity group and each quota, where its earlier requests may yet go.
    group_shards: dict[str | None, set[str]] = {}
    quota_shards: dict[str | None, set[str]] = {}
    for trip in unfinished:
        request, shard = trip.request, trip.shards[0]
        is_clear = shard not in closed and instances.isdisjoint(request.instances)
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
        closed.update(trip.shards[1:] if is_clear else trip.shards)
        instances.update(request.instances)
    return ready


def _arrive(trip: Trip, parcel: Parcel, index: int) -> None:
    answer = parcel.answers.get(index)
    setback = answer if isinstance(answer, Refused) else parcel.failure if answer is None else None
    trip.stops.append(Stop(parcel.shard, *parcel.story(index), answer if isinstance(answer, Failed) else setback))
    if setback is None:
        trip.decision = answer
        return
    trip.setbacks.append(setback)
    has_no_worker = setback.error is ErrorCode.SHARD_UNAVAILABLE and not parcel.timed_out
    if setback.error is ErrorCode.OVER_QUOTA:
        trip.decision = setback
    elif trip.shards[1:] and (answer or has_no_worker):
        trip.shards = trip.shards[1:]
    else:
        trip.decision = summed_up(trip.setbacks)
        trip.undecided = answer is None and setback.error is not ErrorCode.OVERLOADED


def summed_up(setbacks: Sequence[Refused | Failed]) -> Refused | Failed:
    """The first shard's refusal, but a failure if any shard was not heard, since it might have had room."""
    failures = [setback for setback in setbacks if isinstance(setback, Failed)]
    main = failures[-1] if failures else setbacks[0]
    others = [setback.message for setback in setbacks if setback is not main]
    return msgspec.structs.replace(main, message=". Also, ".join([main.message, *others])) if others else main
