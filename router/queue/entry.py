"""A waiter in the runner's memory, and one attempt's way through its shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsched.db.queue.events import ClusterEvents
from shardsched.db.queue.tickets import TicketRow, waiter_of
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.queue.proposals import Proposal, RequeueOn, kind_of
from shardsched.model.request import Request
from shardsched.router.routing.routed_request import ShardOrder, combine_refusals


class Setback(NamedTuple):
    """How an attempt failed, and what the next one waits for in `shards`.

    `binds_kind` is as in an Offer. `reservable` are the shards in which holding room might help.
    One that `cost_nothing` took no worker's time.
    """

    decision: Refused | Failed
    lack: RequeueOn
    shards: frozenset[str] = frozenset()
    binds_kind: bool = False
    reservable: frozenset[str] = frozenset()
    cost_nothing: bool = False


class Trip:
    """Every shard of the itinerary is asked for free room before any is asked to make room, which is `forcing`."""

    def __init__(self, requests: Sequence[Request], itineraries: Sequence[ShardOrder]) -> None:
        self.requests = [each.apply_profile(request) for request, each in zip(requests, itineraries, strict=True)]
        self.itineraries = {request.id: each for request, each in zip(requests, itineraries, strict=True)}
        self.forcing = not any(each.shards[1:] for each in itineraries)
        self.is_screened = False
        self.losses = 0
        self._left = {name: each.shards for name, each in self.itineraries.items()}
        self._refusals: dict[str, Proposal] = {}

    @property
    def shards(self) -> set[str]:
        return {left[0] for left in self._left.values()}

    @property
    def later_shards(self) -> set[str]:
        return {shard for left in self._left.values() for shard in left[1:]}

    @property
    def has_begun(self) -> bool:
        return bool(self._refusals)

    def requests_in(self, shard: str) -> tuple[Request, ...]:
        return tuple(request for request in self.requests if self._left[request.id][0] == shard)

    def move_on(self, shard: str, offer: Proposal) -> bool:
        """Take a refusal, and say whether there is anywhere left to try."""
        self.note(shard, offer)
        if isinstance(offer.refusal, Failed) and offer.refusal.error is not ErrorCode.SHARD_UNAVAILABLE:
            return False
        movable = [request.id for request in self.requests_in(shard) if self._left[request.id][1:]]
        # If those that are stuck have nowhere else to go, the others may make way.
        if moving := [name for name in movable if name in offer.stuck] or movable:
            self._left |= {name: self._left[name][1:] for name in moving}
            return True
        if self.forcing or not any(each.could_preempt or each.could_reserve for each in self._refusals.values()):
            return False
        self.forcing, self._left = True, {name: each.shards for name, each in self.itineraries.items()}
        return True

    def note(self, shard: str, offer: Proposal) -> None:
        self._refusals[shard] = offer

    def setback(self) -> Setback:
        offers = self._refusals
        decision = combine_refusals([offer.refusal for offer in offers.values() if offer.refusal])
        unserved = all(each.refusal and each.refusal.error is ErrorCode.SHARD_UNAVAILABLE for each in offers.values())
        return Setback(
            decision,
            max(offer.lack for offer in offers.values()),
            frozenset(offers),
            all(offer.binds_kind for offer in offers.values()),
            frozenset(shard for shard, offer in offers.items() if offer.could_reserve),
            unserved,
        )


@dataclass(eq=False, slots=True)
class Standing:
    """Where an entry is in its wait. `setback` is None until its first attempt, and again once it is out of date."""

    setback: Setback | None = None
    failures: int = 0
    due: float = 0.0
    parked_at: float = 0.0
    berths: list[dict[int, "QueueEntry"]] = field(default_factory=list)
    missed: list[ClusterEvents] = field(default_factory=list)


class QueueEntry:
    """Times are the database's. `since` is when it began to wait for a turn at holding room."""

    def __init__(self, members: Sequence[TicketRow]) -> None:
        self.waiter = waiter_of(members)
        self.stubs = {stub.request.id: stub for stub in members}
        self.numbers = tuple(stub.number for stub in members)
        self.kind = kind_of(self.waiter.requests)
        self.arrived_at = max(stub.submitted_at for stub in members)
        self.since = max(stub.due_at or stub.submitted_at for stub in members)
        self.reason = members[0].decision
        self.standing = Standing()
        self.itineraries: Sequence[ShardOrder] | None = None
        self.trip: Trip | None = None
        self.may_reserve = False
        self.keeps_quota = False

    @property
    def number(self) -> int:
        return self.waiter.number

    @property
    def journey(self) -> Trip:
        """Of an entry that has been routed."""
        assert self.trip
        return self.trip
