"""The leader router's in-memory state of one queued request or gang, and of the current attempt to place it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.db.queue.events import ClusterEvents
from shardsched.db.queue.tickets import TicketRow, waiter_of
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.queue.proposals import Proposal, RequeueOn, shapes_of
from shardsched.model.quotas import QuotaShortfall
from shardsched.model.requests.request import Request
from shardsched.router.routing.routed_request import RoutedRequest, ShardOrder, allows_fallback, combine_refusals


class AttemptFailure(NamedTuple):
    """Why an attempt failed. The next attempt waits for a `requeue_on` event in one of the `shards`."""

    decision: Refused | Failed
    requeue_on: RequeueOn
    shards: frozenset[str] = frozenset()
    applies_to_identical_requests: bool = False  # True if entries with identical requests would fail too.
    could_nominate_in: frozenset[str] = frozenset()  # The shards in which setting capacity aside might help.
    used_no_worker: bool = False  # True if the attempt took no worker's time.
    could_preempt: bool = False  # True if preemption might help in at least one of the `shards`.
    applies_to_any_labels: bool = False  # True if entries that differ only in their labels would fail too.


class AttemptProgress:
    """One attempt's progress through its requests' shards, with the same fallback rules as `schedule`.

    If a request has several shards, the first pass asks each of them only for free capacity. A second pass, with
    `may_make_room`, may then preempt instances or nominate capacity (set it aside). If no request has a second shard,
    `may_make_room` is true from the start.
    """

    def __init__(self, requests: Sequence[Request], orders: Sequence[ShardOrder]) -> None:
        self.routed = list(map(RoutedRequest.start, requests, orders))
        self.may_make_room = not any(order.shards[1:] for order in orders)
        # True once a preliminary check, which claims nothing, has found that the requests might get hosts.
        self.passed_fit_check = False
        self.lost_races = 0
        self.refusal_may_depend_on_labels = False
        self.quota_shortfall: QuotaShortfall | None = None  # The quota that preemption would have to free.
        self._refusals: dict[str, Proposal] = {}

    @property
    def shards(self) -> set[str]:
        return {routed.shards[0] for routed in self.routed}

    @property
    def later_shards(self) -> set[str]:
        return {shard for routed in self.routed for shard in routed.shards[1:]}

    @property
    def has_started(self) -> bool:
        return bool(self._refusals)

    def requests_in(self, shard: str) -> tuple[Request, ...]:
        return tuple(routed.request for routed in self.routed if routed.shards[0] == shard)

    def fall_back(self, shard: str, proposal: Proposal) -> bool:
        """Record a refusal, and return whether there is anything left to try."""
        self.record_refusal(shard, proposal)
        if (refusal := proposal.refusal) and refusal.error is ErrorCode.OVER_QUOTA:
            # Unlike `schedule`, the queue tries the next shard, because preemption there may free enough quota.
            refusal = replace(refusal, error=ErrorCode.NO_VALID_HOST)
        if not refusal or not allows_fallback(refusal):
            return False
        candidates = [routed for routed in self.routed if routed.shards[0] == shard and routed.can_fall_back(refusal)]
        # The requests that found no host move on to their next shard. If none of them can, the gang's other requests
        # move on instead, which may leave enough room in this shard.
        if chosen := [routed for routed in candidates if routed.request.id in proposal.unplaced_ids] or candidates:
            for routed in chosen:
                routed.fall_back()
            return True
        if self.may_make_room or not any(each.could_preempt or each.could_nominate for each in self._refusals.values()):
            return False
        self.may_make_room = True
        for routed in self.routed:
            routed.shards = routed.shard_order.shards
        return True

    def record_refusal(self, shard: str, proposal: Proposal) -> None:
        self._refusals[shard] = proposal
        self.refusal_may_depend_on_labels |= proposal.may_depend_on_labels

    def to_failure(self) -> AttemptFailure:
        proposals = self._refusals
        # Keep one refusal per message, because several shards may report the same exceeded quota.
        refusals = list({each.refusal.message: each.refusal for each in proposals.values() if each.refusal}.values())
        return AttemptFailure(
            combine_refusals(refusals),
            max(proposal.requeue_on for proposal in proposals.values()),
            frozenset(proposals),
            all(proposal.applies_to_identical_requests for proposal in proposals.values()),
            frozenset(shard for shard, proposal in proposals.items() if proposal.could_nominate),
            all(refusal.error is ErrorCode.SHARD_UNAVAILABLE for refusal in refusals),
            any(proposal.could_preempt for proposal in proposals.values()),
            all(proposal.applies_to_any_labels for proposal in proposals.values()),
        )


@dataclass(eq=False, slots=True)
class BackoffState:
    """An entry's last failure, and what it waits for before its next attempt."""

    failure: AttemptFailure | None = None  # None before the first attempt, and once the failure is out of date.
    failure_count: int = 0
    retry_at: float = 0.0
    unschedulable_since: float = 0.0
    # If the entry is over quota and none of its shards can preempt, this lists those shards. Otherwise it is empty.
    shards_without_preemption: frozenset[str] = frozenset()
    # The queue keeps several indexes of unschedulable entries. These are the indexes that now contain this entry.
    indexes: list[dict[int, "QueueEntry"]] = field(default_factory=list)
    missed_events: list[ClusterEvents] = field(default_factory=list)  # The events during the current attempt.


class QueueEntry:
    """One request or gang in the queue. Times are on the database's clock."""

    def __init__(self, members: Sequence[TicketRow]) -> None:
        self.waiter = waiter_of(members)
        self.number = self.waiter.number
        self.rows = {row.request.id: row for row in members}
        self.ticket_numbers = tuple(row.number for row in members)
        self.shapes = shapes_of(self.waiter.requests)
        # In `CapacityIndex`, entries that differ only in their labels can share a list. This is the key of the last
        # shared list that this entry was in.
        self.shared_list_key: Hashable | None = None
        self.arrived_at = max(row.submitted_at for row in members)
        # The entry's wait is measured from this time. After a long wait, capacity may be nominated (set aside) for it.
        self.waiting_since = max(row.due_at or row.submitted_at for row in members)
        self.last_decision = members[0].decision
        self.backoff = BackoffState()
        self.shard_orders: Sequence[ShardOrder] | None = None
        self.progress: AttemptProgress | None = None
        self.may_nominate = self.has_quota_reserved = False
        self.asked_shards: set[str] = set()  # Kept so that each shard counts the entry only once in its statistics.
        self.was_tried_before = members[0].attempts > 0

    @property
    def current_attempt(self) -> AttemptProgress:
        """The current attempt of an entry that has been routed."""
        assert self.progress
        return self.progress
