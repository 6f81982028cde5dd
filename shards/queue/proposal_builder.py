"""A worker's answer to one ask from the queue. It claims nothing, and leaves the table as it found it."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from shardsched.db.queue.nominations import giving_way
from shardsched.db.queue.store import QueueStore
from shardsched.engine.framework.advisors import AdviceNeeded, AdviceRequest, AdvisorResults
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.queue.gang_planner import GangPlanner, Stuck
from shardsched.engine.queue.preemption_dry_run import drained
from shardsched.engine.queue.victims import Occupancy, evict
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import Conflict, InvalidInput, PluginFailed
from shardsched.model.fleet import Plan
from shardsched.model.queue.proposals import (
    Proposal,
    ProposeRequest,
    ProposeResponse,
    RequeueOn,
    Reservation,
    SchedulingUnit,
    kind_of,
)
from shardsched.model.request import Request
from shardsched.shards.queue.pending_bindings import PendingBindings
from shardsched.shards.state import ShardState

LOG = logging.getLogger(__name__)

# Searches for victims are slow, and other callers wait for the worker meanwhile.
_SEARCHES_PER_ASK = 16


class ProposalBuilder:
    """Use it on a fresh table, in the worker's turn. If it leaves `questions`, ask them and begin again."""

    def __init__(
        self,
        shard: str,
        state: ShardState,
        queue: QueueStore,
        pledges: PendingBindings,
        ask: ProposeRequest,
        counsel: Mapping[str, AdvisorResults],
    ) -> None:
        self.questions: list[AdviceRequest] = []
        self._shard, self._state, self._queue, self._pledges, self._ask = shard, state, queue, pledges, ask
        self._bidder = GangPlanner(state.hosts, self._engine, counsel)
        usable = {number for bid in ask.bids for number in bid.may_use}
        self._holds = queue.holds(usable) if usable else []
        self._refused: dict[object, tuple[SchedulingUnit, Proposal]] = {}
        self._searches = 0
        self._undo = ExitStack()

    def offers(self) -> ProposeResponse:
        offers: list[Proposal | None] = []
        with self._undo:
            for bid in self._ask.bids:
                # Once one is put off, so are the rest, or they might take its room.
                offers.append(self._offer(bid) if self._searches < _SEARCHES_PER_ASK else None)
                if self._ask.apart:
                    self._undo.close()
            return ProposeResponse(offers, self._most_free())

    def _engine(self, profile: str | None) -> Engine:
        engine = self._state.engine(profile)
        engine.notes_grounds = self._ask.noted
        return engine

    def _offer(self, bid: SchedulingUnit) -> Proposal | None:
        key = kind_of(bid.requests), bid.may_use, bid.may_preempt, bid.may_reserve
        if like := self._refused.get(key):
            return _readdressed(*like, bid)
        usable = [hold for hold in self._holds if hold.ticket in bid.may_use]
        self._count_holds(usable, -1)
        self._count_elsewhere(bid.elsewhere)
        try:
            offer = self._decide(bid)
        except AdviceNeeded as unasked:
            self.questions.append(unasked.question)
            return None
        except (Conflict, InvalidInput, PluginFailed) as error:
            if isinstance(error, PluginFailed):
                LOG.exception("Request %r: %s", bid.requests[0].id, error)
            lack = RequeueOn.CHANGE if isinstance(error, Conflict) else RequeueOn.TIME
            return Proposal(refusal=Failed.of(error, self._shard), lack=lack)
        finally:
            self._count_holds(usable, 1)
        if not offer.plans:
            if offer.binds_kind:
                self._refused[key] = bid, offer
        elif usable and not self._ask.apart:
            self._give_way(
                giving_way(usable, bid.tickets, {pick.node.id for each in offer.plans for pick in each.picks})
            )
        return offer

    def _decide(self, bid: SchedulingUnit) -> Proposal:
        outcome = self._bidder.place(bid.requests)
        if isinstance(outcome, Stuck):
            return self._make_room(bid, outcome)
        with ExitStack() as unless_pledged:
            unless_pledged.callback(self._bidder.withdraw, outcome)
            offer = Proposal(tuple(outcome))
            if not self._ask.apart:
                offer = self._pledges.make(
                    offer, [self._bidder.engine(plan.request).lineup for plan in outcome], self._ask
                )
            if offer.plans:
                self._undo.push(unless_pledged.pop_all())
            return offer

    def _make_room(self, bid: SchedulingUnit, stuck: Stuck) -> Proposal:
        could_preempt = stuck.lack > RequeueOn.FACTS and bool(self._bidder.preemptors)
        ids = [request.id for request in stuck.requests]
        offer = Proposal(
            refusal=stuck.refusal,
            # Any change may leave fewer victims to find, or a budget with more to allow.
            lack=max(stuck.lack, RequeueOn.CHANGE) if could_preempt else stuck.lack,
            stuck=tuple(ids),
            binds_kind=stuck.lack <= RequeueOn.ROOM,
            could_preempt=could_preempt,
            could_reserve=stuck.could_reserve,
            holds_in_vain=self._holds_in_vain(bid),
        )
        if could_preempt and bid.may_preempt and self._occupancy.by_node:
            self._searches += 1
            if eviction := evict(self._bidder, bid.requests, bid.priority, self._occupancy):
                return self._holding(replace(offer, victims=tuple(eviction.victims)), eviction.plans, eviction.closed)
            remark = "No instances of a lower priority that may be preempted would make room"
            offer = replace(offer, refusal=replace(stuck.refusal, message=f"{stuck.refusal.message}. {remark}"))
        may_drain = stuck.could_reserve and bid.may_reserve
        if may_drain and (plans := drained(self._bidder, bid.requests, functools.cache(self._queue.tenants_on))):
            return self._holding(offer, plans, ())
        return offer

    def _holds_in_vain(self, bid: SchedulingUnit) -> bool:
        hosts = self._state.hosts
        own = (hold for hold in self._holds if hold.preempts and hold.ticket in bid.tickets)
        rows = [hosts.row_of(node) for hold in own if (node := hosts.node_with(hold.node_id))]
        return any(not any(self._bidder.eligible(each)[row] for each in bid.requests) for row in rows)

    @functools.cached_property
    def _occupancy(self) -> Occupancy:
        tenancy = self._queue.tenancy(self._shard, max(bid.priority for bid in self._ask.bids if bid.may_preempt))
        return Occupancy(tenancy.tenants, *tenancy.notified, tenancy.standings)

    def _holding(self, offer: Proposal, plans: Sequence[Plan], closed: Iterable[int]) -> Proposal:
        """Offer to hold the room, and keep it from the later bids, as the ledger soon will."""
        hosts = self._state.hosts
        # No amount would keep the right CPUs, pages and devices free.
        closed = sorted({*closed, *(pick.node.id for plan in plans for pick in plan.picks if pick.node.topology)})
        room = [(pick.node, plan.request.resources) for plan in plans for pick in plan.picks]
        whole = filter(None, map(hosts.node_with, closed))
        room += [(node, {name: resource.capacity for name, resource in node.resources.items()}) for node in whole]
        for node, amounts in room:
            hosts.hold(node, amounts)
            self._undo.callback(hosts.hold, node, amounts, -1)
        return replace(offer, plans=tuple(plans), closed=tuple(closed))

    def _give_way(self, going: Sequence[Reservation]) -> None:
        self._holds = [hold for hold in self._holds if hold not in going]
        self._refused.clear()
        self._count_holds(going, -1)
        self._undo.callback(self._count_holds, going, 1)

    def _count_holds(self, holds: Iterable[Reservation], times: int) -> None:
        hosts = self._state.hosts
        for hold in holds:
            if node := hosts.node_with(hold.node_id):
                hosts.hold(node, hold.amounts, times)

    def _count_elsewhere(self, plans: Iterable[Plan]) -> None:
        """Groups and selectors span shards. What is known of them is read anew for the next ask."""
        hosts = self._state.hosts
        for plan in plans:
            for pick in plan.picks:
                if plan.request.group:
                    hosts.group(plan.request).add(plan.request.group, pick.node.host)
                    hosts.group(plan.request).shard_of.setdefault(pick.node.host, "another")
                hosts.domains.census.add(plan.request, pick.node.host, pick.node.labels)

    def _most_free(self) -> dict[str, float]:
        hosts = self._state.hosts
        names = {name for bid, _ in self._refused.values() for each in bid.requests for name in each.resources}
        # A request of a higher priority may be able to use held room.
        if not len(hosts) or hosts.holding.any():
            return {}
        return {name: float(hosts.free(name).max()) for name in names}


def _readdressed(like: SchedulingUnit, offer: Proposal, bid: SchedulingUnit) -> Proposal:
    """The refusal of one bid, as that of another of its kind."""
    pairs: dict[str, tuple[Request, Request]] = {a.id: (a, b) for a, b in zip(like.requests, bid.requests, strict=True)}
    refusal, (theirs, ours) = offer.refusal, pairs[offer.stuck[0]]
    assert isinstance(refusal, Refused)
    head, tail = refusal.message.split(" for ", 1)
    names = zip(theirs.instances, ours.instances, strict=True)
    tail = next((new + tail[len(old) :] for old, new in names if tail.startswith((f"{old}:", f"{old} ("))), tail)
    stuck = tuple(pairs[each][1].id for each in offer.stuck)
    return replace(offer, refusal=replace(refusal, message=f"{head} for {tail}"), stuck=stuck)
