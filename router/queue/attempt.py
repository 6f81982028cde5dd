"""One round for some entries: ask their shards, then claim, hold room, or write down why not."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.conf.settings import RouterSettings
from shardsched.db.claims.insert import AlreadyAnswered
from shardsched.db.ledger import Ledger
from shardsched.db.queue.nominations import Nomination
from shardsched.db.queue.place import PlacementResult, ProposedPlacement
from shardsched.model.decision import Failed, InProgress, Placed, Refused
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.fleet import Plan, ProvisionalToken
from shardsched.model.queue.proposals import Proposal, ProposeRequest, RequeueOn, Reservation, SchedulingUnit
from shardsched.model.queue.tickets import Ticket
from shardsched.model.quotas import binding
from shardsched.router.queue.entry import QueueEntry, Setback
from shardsched.router.queue.proposal_client import ProposalClient

_MOST_LOSSES = 20
_REPEATS_RECORDED = 100


class Leave(NamedTuple):
    """What one entry may do. `holds` are its own, and `reserve_seconds` is 0 unless it may hold room to drain."""

    may_use: tuple[int, ...] = ()
    holds: Sequence[Reservation] = ()
    reserve_seconds: float = 0.0


@dataclass
class AttemptResult:
    """What became of `entries`. One that is neither placed, ended nor refused goes on with its trip."""

    entries: list[QueueEntry]
    placed: dict[QueueEntry, tuple[ProposedPlacement, list[Ticket]]] = field(default_factory=dict)
    ended: set[QueueEntry] = field(default_factory=set)
    refused: dict[QueueEntry, Setback] = field(default_factory=dict)
    logged: dict[str, int] = field(default_factory=dict)
    most_free: dict[str, dict[str, float]] = field(default_factory=dict)
    workers: dict[str, str] = field(default_factory=dict)
    changed_holds: bool = False
    failed: bool = False


class Attempt:
    """It runs on a thread of its own, and has its entries' trips to itself. `now` is the database's time."""

    def __init__(
        self,
        leaves: Mapping[QueueEntry, Leave],
        ledger: Ledger,
        liaison: ProposalClient,
        settings: RouterSettings,
        now: float,
    ) -> None:
        self._leaves, self._ledger, self._liaison, self._settings = leaves, ledger, liaison, settings
        self._queue, self._deadline = ledger.queue, now + settings.timeout
        self._limits = binding(settings.quotas, (each for entry in leaves for each in entry.waiter.requests))
        self._landing = AttemptResult(list(leaves))
        self._offers: dict[QueueEntry, dict[str, Proposal | None]] = {}

    def refuse(self, setbacks: Mapping[QueueEntry, Setback]) -> AttemptResult:
        """For entries that no shard need be asked about."""
        self._landing.refused |= {entry: setbacks[entry] for entry in self._unanswered()}
        self._record(self._landing)
        return self._landing

    def fly(self, shards: Sequence[str], land_early: Callable[[AttemptResult], None], *, apart: bool) -> AttemptResult:
        """`land_early` is given the others while some wait for permits and binds. `apart` only weeds out."""
        landing = self._landing
        try:
            self._ask(self._unanswered(), shards, apart=apart)
            held = self._weed() if apart else self._act()
            self._record(landing)
            if held:
                landing.entries = [entry for entry in landing.entries if entry not in held]
                land_early(landing)
                landing = self._bind(held)
            return landing
        finally:
            self._conclude({**self._landing.placed, **landing.placed})

    def _unanswered(self) -> list[QueueEntry]:
        """The others have instances that were placed some other way, and their tickets end here."""
        entries, landing = list(self._leaves), self._landing
        earlier = iter(
            self._ledger.find_previous_results([each for entry in entries for each in entry.waiter.requests])
        )
        answers: dict[int, Placed | Failed] = {}
        for entry in entries:
            for stub in entry.stubs.values():
                if isinstance(answer := next(earlier), InProgress):
                    landing.refused[entry] = Setback(Failed(answer.error, answer.message), RequeueOn.TIME)
                elif answer:
                    alone = Failed(ErrorCode.CONFLICT, f"{quoted(stub.request.id)} was adopted apart from its gang")
                    answers[stub.number] = alone if stub.request.gang and isinstance(answer, Placed) else answer
                    landing.ended.add(entry)
        self._queue.settle(answers, self._settings.queue.gang_timeout)
        return [entry for entry in entries if entry not in landing.ended and entry not in landing.refused]

    def _ask(self, entries: Sequence[QueueEntry], shards: Sequence[str], *, apart: bool) -> None:
        self._offers = {entry: {} for entry in entries}
        for shard in sorted(shards):
            # A gang that one shard cannot take need not trouble the next.
            if asked := [
                entry for entry in entries if all(each and each.plans for each in self._offers[entry].values())
            ]:
                bids = tuple(self._bid(entry, shard, apart=apart) for entry in asked)
                offers = self._liaison.propose(
                    shard, ProposeRequest(bids, self._settings.timeout, self._settings.history_size > 0, apart)
                )
                for entry, offer in zip(asked, offers.offers, strict=True):
                    self._offers[entry][shard] = offer
                if len(shards) == 1 and not apart:
                    self._landing.most_free[shard] = offers.most_free
        self._landing.workers = self._liaison.names()

    def _bid(self, entry: QueueEntry, shard: str, *, apart: bool) -> SchedulingUnit:
        trip, leave = entry.journey, self._leaves[entry]
        forces = trip.forcing and not apart and not any(hold.preempts for hold in leave.holds)
        elsewhere = tuple(plan for offer in self._offers[entry].values() if offer for plan in offer.plans)
        asked = trip.requests_in(shard), entry.numbers, entry.waiter.priority, elsewhere, leave.may_use
        return SchedulingUnit(*asked, may_preempt=forces, may_reserve=forces and leave.reserve_seconds > 0)

    def _weed(self) -> dict[QueueEntry, ProposedPlacement]:
        for entry, offers in self._offers.items():
            refusals = [each for each in offers.values() if each and each.refusal]
            may_reserve = self._leaves[entry].reserve_seconds > 0
            if refusals and not any(each.could_preempt or (each.could_reserve and may_reserve) for each in refusals):
                self._take_refusal(entry)
            else:
                entry.journey.is_screened = True
        return {}

    def _act(self) -> dict[QueueEntry, ProposedPlacement]:
        """Gives those whose claims are provisional."""
        answered = {
            entry: present
            for entry, offers in self._offers.items()
            if len(present := {shard: offer for shard, offer in offers.items() if offer}) == len(offers)
        }
        planned = {entry: offers for entry, offers in answered.items() if all(each.plans for each in offers.values())}
        fitting = [entry for entry, offers in planned.items() if not any(each.refusal for each in offers.values())]
        placings = {entry: self._placing(entry, planned[entry]) for entry in fitting}
        held, is_sound = self._claim(placings)
        for entry in [each for each in planned if each not in placings] if is_sound else ():
            is_sound = is_sound and self._nominate(entry, planned[entry])
        if not is_sound:
            # A refusal that counted on a plan which then lost may not be true.
            self._landing.most_free.clear()
        for entry in [each for each in answered if each not in planned] if is_sound else ():
            self._take_refusal(entry)
        return held

    def _placing(self, entry: QueueEntry, offers: Mapping[str, Proposal]) -> ProposedPlacement:
        def claimed(plan: Plan) -> Plan:
            if not any(offer.must_bind for offer in offers.values()):
                return plan
            return replace(plan, holder=ProvisionalToken(secrets.token_hex(16), plan.request.instances, self._deadline))

        plans = {
            entry.stubs[plan.request.id].number: (shard, claimed(plan))
            for shard, offer in offers.items()
            for plan in offer.plans
        }
        return ProposedPlacement(plans, self._leaves[entry].may_use)

    def _claim(
        self, placings: Mapping[QueueEntry, ProposedPlacement]
    ) -> tuple[dict[QueueEntry, ProposedPlacement], bool]:
        try:
            outcome = self._queue.place({e.number: each for e, each in placings.items()}, self._limits, self._deadline)
        except AlreadyAnswered:
            outcome = PlacementResult({}, set(), {})
        self._landing.logged = outcome.logged
        self._landing.changed_holds |= any(each.may_use for each in placings.values())
        held = {entry: each for entry, each in placings.items() if each.holders and entry.number in outcome.placed}
        self._take(outcome, {entry: each for entry, each in placings.items() if entry not in held}, self._landing)
        return held, len(outcome.placed) == len(placings)

    def _take(
        self, outcome: PlacementResult, placings: Mapping[QueueEntry, ProposedPlacement], landing: AttemptResult
    ) -> None:
        for entry, placing in placings.items():
            if entry.number in outcome.placed:
                landing.placed[entry] = placing, outcome.placed[entry.number]
            elif entry.number in outcome.ended:
                landing.ended.add(entry)
            else:
                self._lose(entry, landing)

    def _lose(self, entry: QueueEntry, landing: AttemptResult) -> None:
        entry.journey.losses += 1
        if entry.journey.losses >= _MOST_LOSSES:
            message = f"the ledger turned down {_MOST_LOSSES} plans in a row, as others took the room first"
            landing.refused[entry] = Setback(Failed(ErrorCode.CONFLICT, message), RequeueOn.TIME)

    def _nominate(self, entry: QueueEntry, offers: Mapping[str, Proposal]) -> bool:
        leave, victims = self._leaves[entry], {v.instance: v for offer in offers.values() for v in offer.victims}
        nomination = Nomination(
            {entry.stubs[plan.request.id].number: plan for offer in offers.values() for plan in offer.plans},
            list(victims.values()),
            [node_id for offer in offers.values() for node_id in offer.closed],
            [node_id for offer in offers.values() if offer.refusal and not offer.victims for node_id in _nodes(offer)],
            leave.may_use,
            self._settings.queue.preemption_hold if victims else leave.reserve_seconds,
        )
        if not self._queue.nominate(nomination, self._limits):
            self._lose(entry, self._landing)
            return False
        for shard, offer in offers.items():
            if offer.refusal:
                entry.journey.note(shard, offer)
        self._landing.refused[entry] = entry.journey.setback()._replace(binds_kind=False)
        self._landing.changed_holds = True
        return True

    def _take_refusal(self, entry: QueueEntry) -> None:
        shard, offer = next((s, each) for s, each in self._offers[entry].items() if each and not each.plans)
        if offer.holds_in_vain:
            self._give_up_room(entry)
        if not entry.journey.move_on(shard, offer):
            self._landing.refused[entry] = setback = entry.journey.setback()
            leave = self._leaves[entry]
            if leave.holds and leave.reserve_seconds and setback.lack is not RequeueOn.TIME:
                self._give_up_room(entry)

    def _give_up_room(self, entry: QueueEntry) -> None:
        self._queue.give_up_room(entry.numbers)
        self._landing.changed_holds = True

    def _record(self, landing: AttemptResult) -> None:
        news: dict[QueueEntry, Refused | Failed] = {}
        for entry, setback in landing.refused.items():
            if setback.lack is RequeueOn.QUOTA and self._leaves[entry].holds:
                self._give_up_room(entry)
            # Thousands may be refused again and again for one cause that no worker was asked about.
            is_old = setback.cost_nothing and getattr(entry.reason, "error", None) == setback.decision.error
            if not is_old or len(news) < _REPEATS_RECORDED:
                news[entry] = setback.decision
        gone = self._queue.record_refusals({number: why for entry, why in news.items() for number in entry.numbers})
        for entry, decision in news.items():
            entry.reason = decision
            if not gone.isdisjoint(entry.numbers):
                landing.ended.add(entry)

    def _bind(self, held: Mapping[QueueEntry, ProposedPlacement]) -> AttemptResult:
        landing = AttemptResult(list(held), workers=self._landing.workers)
        holders = [holder for placing in held.values() for holder in placing.holders]
        pledges = {entry: self._pledges(entry) for entry in held}
        try:
            everyone = {token: shard for each in pledges.values() for token, shard in each.items()}
            endings = self._liaison.bind(everyone, lambda: self._ledger.provisional.renew(holders))
            for entry, tokens in pledges.items():
                ending = next((endings[token] for token in tokens if token in endings), None)
                if ending and not entry.journey.move_on(ending.shard or "", Proposal(refusal=ending)):
                    landing.refused[entry] = entry.journey.setback()
            bound = {entry: each for entry, each in held.items() if endings.keys().isdisjoint(pledges[entry])}
            self._take(self._queue.confirm({entry.number: each for entry, each in bound.items()}), bound, landing)
        finally:
            # Plugins first, so that none hears of the next try before it has heard the end of this one.
            self._conclude({**self._landing.placed, **landing.placed})
            if dropped := [each for entry in held.keys() - landing.placed.keys() for each in held[entry].holders]:
                self._ledger.provisional.drop(dropped)
        self._record(landing)
        return landing

    def _pledges(self, entry: QueueEntry) -> dict[str, str]:
        """Each with its shard."""
        return {token: shard for shard, offer in self._offers[entry].items() if offer for token in offer.pledges}

    def _conclude(self, placed: Mapping[QueueEntry, object]) -> None:
        verdicts: dict[str, dict[str, bool]] = {}
        for entry in self._offers:
            for token, shard in self._pledges(entry).items():
                verdicts.setdefault(shard, {})[token] = entry in placed
        self._offers = {}
        self._liaison.conclude(verdicts)


def _nodes(offer: Proposal) -> list[int]:
    return [pick.node.id for plan in offer.plans for pick in plan.picks]
