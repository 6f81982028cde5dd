"""Who waits for what. An entry is awake, away on a flight, or parked, and one that is parked costs nothing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from shardsched.conf.settings import QueueSettings
from shardsched.db.queue.events import ClusterEvents, QueueUpdate
from shardsched.db.queue.tickets import by_gang
from shardsched.model.decision import Refused
from shardsched.model.queue.proposals import RequeueOn, Reservation
from shardsched.model.queue.tickets import TicketStatus
from shardsched.router.queue.entry import QueueEntry, Setback

# However many kinds of request keep being woken in vain, workers are asked about no more than this many a second.
_RETRIES_PER_SECOND = 50
# In case something changed that the ledger does not show.
_LONGEST_PARKED_SECONDS = 300


class SchedulingQueue:
    """Times are the database's."""

    def __init__(self, settings: QueueSettings) -> None:
        self.settings = settings
        self.awake: dict[int, QueueEntry] = {}
        self.away: dict[int, QueueEntry] = {}
        self.holds: dict[int, list[Reservation]] = {}
        self._by_ticket: dict[int, QueueEntry] = {}
        self._parked: dict[int, QueueEntry] = {}
        self._by_lack: dict[RequeueOn, dict[int, QueueEntry]] = {RequeueOn.QUOTA: {}, RequeueOn.CHANGE: {}}
        # By shard and by the class that each was short of, with the least that any of them wants of it.
        self._short: dict[str, dict[str, dict[int, QueueEntry]]] = defaultdict(lambda: defaultdict(dict))
        self._least: dict[tuple[str, str], float] = {}
        self._paced_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._by_ticket)

    def entry_of(self, ticket: int) -> QueueEntry | None:
        return self._by_ticket.get(ticket)

    def holds_of(self, entry: QueueEntry) -> list[Reservation]:
        return [hold for number in entry.numbers for hold in self.holds.get(number, ())] if self.holds else []

    def preemptors(self) -> set[QueueEntry]:
        holders = (self._by_ticket.get(number) for number, holds in self.holds.items() if holds[0].preempts)
        return {entry for entry in holders if entry}

    def short_of_room(self) -> set[str]:
        """The shards whose openings matter."""
        parked = {shard for shard, by_class in self._short.items() if any(by_class.values())}
        itineraries = {each for entry in self._travelling() for each in entry.journey.itineraries.values()}
        return parked.union(*(itinerary.shards for itinerary in itineraries))

    def is_at_leisure(self, now: float) -> bool:
        """Whether retries are within their pace, so that one may come before its backoff has ended."""
        return self._paced_until < now + 1

    def learn(self, news: QueueUpdate) -> None:
        stale = self._by_ticket if news.is_whole else [stub.number for stub in news.stubs]
        for entry in {self._by_ticket[number] for number in stale if number in self._by_ticket}:
            self.remove(entry)
        for members in by_gang(stub for stub in news.stubs if stub.status is TicketStatus.WAITING):
            entry = QueueEntry(members)
            self.awake[entry.number] = entry
            self._by_ticket.update(dict.fromkeys(entry.numbers, entry))
        self.learn_holds(news.holds, news.now)
        self._stir(news.stirring)

    def short_of_quota(self) -> Iterable[QueueEntry]:
        return self._by_lack[RequeueOn.QUOTA].values()

    def remove(self, entry: QueueEntry) -> None:
        self._unpark(entry)
        self._free_quota(entry)
        for table in (self.awake, self.away):
            if table.get(entry.number) is entry:
                del table[entry.number]
        for number in entry.numbers:
            if self._by_ticket.get(number) is entry:
                del self._by_ticket[number]

    def depart(self, entries: Iterable[QueueEntry]) -> None:
        for entry in entries:
            self.away[entry.number] = self.awake.pop(entry.number)

    def come_back(self, entry: QueueEntry) -> bool:
        """False if it was withdrawn meanwhile."""
        if self.away.get(entry.number) is not entry:
            return False
        self.awake[entry.number] = self.away.pop(entry.number)
        entry.standing.due = 0.0
        return True

    def park(self, refused: Mapping[QueueEntry, Setback], now: float) -> None:
        """They must have come back. Others of their kinds that are awake would fare no better, and go with them."""
        by_kind: dict[object, tuple[QueueEntry, Setback, list[ClusterEvents]]] = {}
        for entry, setback in refused.items():
            missed = entry.standing.missed
            shares = setback.binds_kind and not entry.may_reserve and not self.holds_of(entry)
            like = by_kind.get(entry.kind) if shares else None
            self._set_back(entry, setback, now, missed, like[0].standing.due if like else None)
            if shares:
                by_kind.setdefault(entry.kind, (entry, setback, missed))
        for entry in [each for each in self.awake.values() if each.kind in by_kind] if by_kind else ():
            first, setback, missed = by_kind[entry.kind]
            if entry.reason and entry not in refused and not entry.may_reserve and not self.holds_of(entry):
                self._set_back(entry, setback, now, missed, first.standing.due)

    def park_hopeless(
        self, shard: str, most_free: Mapping[str, float], missed: Sequence[ClusterEvents], now: float
    ) -> None:
        """Those that were woken for room which others have since taken."""
        if not most_free or any(shard in each.openings for each in missed):
            return
        for entry in list(self.awake.values()):
            setback = entry.standing.setback
            is_short = setback and setback.lack is RequeueOn.ROOM and setback.shards == {shard}
            if setback and is_short and not entry.may_reserve and not _might_fit(entry, most_free, math.inf):
                entry.trip = None
                self._shelve(entry, setback, now)

    def wake_all(self, shards: Set[str] | None) -> None:
        """The settings have changed, or else these shards have new workers."""
        self._paced_until = 0.0
        for entry in set(self._by_ticket.values()):
            setback = entry.standing.setback
            if shards is None or (setback and not shards.isdisjoint(setback.shards)):
                entry.itineraries, entry.standing.due = None, 0.0
                self._wake(entry, afresh=True)

    def review(self, now: float) -> bool:
        """Wake those that have been parked too long, and give each shard's longest waiter leave to hold room."""
        for entry in [
            each for each in self._parked.values() if each.standing.parked_at < now - _LONGEST_PARKED_SECONDS
        ]:
            self._wake(entry, afresh=True)
        if not (after := self.settings.reserve_after):
            return False
        taken = {hold.shard for holds in self.holds.values() for hold in holds if not hold.preempts}
        starving = []
        for entry in (*self._parked.values(), *self.awake.values(), *self.away.values()):
            if (setback := entry.standing.setback) and entry.may_reserve:
                taken |= setback.reservable
            elif setback and setback.reservable and entry.since <= now - after and entry.number not in self.away:
                starving.append((entry.since, entry.number, entry, setback.reservable))
        promoted = False
        for _, _, entry, shards in sorted(starving):
            holds = self.holds_of(entry)
            # A holder is asked again too, in case other hosts are now nearer to having room.
            if not any(hold.preempts for hold in holds) if holds else taken.isdisjoint(shards):
                taken |= shards
                entry.may_reserve, entry.standing.due, promoted = True, 0.0, True
                self._wake(entry)
        return promoted

    def learn_holds(self, holds: Sequence[Reservation], now: float) -> None:
        before, self.holds = self.holds, {}
        for hold in holds:
            self.holds.setdefault(hold.ticket, []).append(hold)
        for number in before.keys() - self.holds.keys():
            if entry := self._by_ticket.get(number):
                # One whose room was taken by a higher priority keeps its turn.
                entry.since = now if before[number][0].expires_at <= now else entry.arrived_at
                entry.standing.due = 0.0
                self._wake(entry, afresh=True)

    def _travelling(self) -> list[QueueEntry]:
        """Those that are being refused on what may be out of date by the time that they are parked."""
        begun = (entry for entry in self.awake.values() if entry.trip and entry.trip.has_begun)
        return [*(entry for entry in self.away.values() if entry.trip), *begun]

    def _at_home(self) -> list[QueueEntry]:
        return [*self._parked.values(), *self.awake.values()]

    def _stir(self, stirring: ClusterEvents) -> None:
        if not stirring.any_change:
            return
        for entry in self._travelling():
            entry.standing.missed.append(stirring)
        woken = [
            *self._by_lack[RequeueOn.CHANGE].values(),
            *(self._by_lack[RequeueOn.QUOTA].values() if stirring.openings else ()),
        ]
        for shard, openings in stirring.openings.items():
            most = _most(openings)
            for name, entries in self._short[shard].items() if openings else ():
                if most.get(name, 0) >= self._least[shard, name]:
                    woken += [entry for entry in entries.values() if _might_fit(entry, most, 0)]
        for entry in [each for each in self._at_home() if _is_renewed(each, stirring)] if stirring.renewed else ():
            self._wake(entry, afresh=True)
        for entry in woken:
            self._wake(entry)

    def _set_back(
        self, entry: QueueEntry, setback: Setback, now: float, missed: Sequence[ClusterEvents], due: float | None
    ) -> None:
        standing, settings, holds = entry.standing, self.settings, self.holds_of(entry)
        standing.failures += 1
        if setback.lack is not RequeueOn.QUOTA:
            self._free_quota(entry)
        if due is None:
            doublings = 0 if holds else min(standing.failures - 1, 32)
            due = now + min(
                settings.initial_backoff * 2**doublings, max(settings.max_backoff, settings.initial_backoff)
            )
            if standing.failures > 1 and not (setback.cost_nothing or holds):
                self._paced_until = max(self._paced_until, now) + 1 / _RETRIES_PER_SECOND
                due = max(due, self._paced_until) if standing.failures > 2 else due
        if any(hold.preempts for hold in holds) and setback.lack is not RequeueOn.TIME:
            setback, due = setback._replace(lack=RequeueOn.ROOM), now
        if entry.may_reserve:
            entry.may_reserve, entry.since = False, now
        standing.due, standing.missed, entry.trip = due, [], None
        self._shelve(entry, setback, now)
        for stirring in missed:
            if _is_renewed(entry, stirring):
                self._wake(entry, afresh=True)
            elif _is_helped(entry, setback, stirring):
                self._wake(entry)

    def _shelve(self, entry: QueueEntry, setback: Setback, now: float) -> None:
        standing = entry.standing
        standing.setback, standing.parked_at = setback, now
        if setback.lack is RequeueOn.TIME:
            return
        del self.awake[entry.number]
        standing.berths = [self._parked]
        if setback.lack is RequeueOn.ROOM:
            name, amount = _scarcest(entry, setback)
            for shard in setback.shards:
                berth = self._short[shard][name]
                self._least[shard, name] = min(amount, self._least[shard, name]) if berth else amount
                standing.berths.append(berth)
        elif setback.lack is not RequeueOn.FACTS:
            standing.berths.append(self._by_lack[setback.lack])
        for berth in standing.berths:
            berth[entry.number] = entry

    def _free_quota(self, entry: QueueEntry) -> None:
        if entry.keeps_quota:
            entry.keeps_quota = False
            for other in list(self.short_of_quota()):
                self._wake(other)

    def _wake(self, entry: QueueEntry, *, afresh: bool = False) -> None:
        if afresh:
            entry.standing.setback = None
        if self._unpark(entry):
            self.awake[entry.number] = entry

    def _unpark(self, entry: QueueEntry) -> bool:
        berths, entry.standing.berths = entry.standing.berths, []
        for berth in berths:
            del berth[entry.number]
        return bool(berths)


def _is_renewed(entry: QueueEntry, stirring: ClusterEvents) -> bool:
    """A named host may appear in any shard."""
    setback = entry.standing.setback
    if not (setback and stirring.renewed):
        return False
    return not stirring.renewed.isdisjoint(setback.shards) or any(each.host for each in entry.waiter.requests)


def _is_helped(entry: QueueEntry, setback: Setback, stirring: ClusterEvents) -> bool:
    if setback.lack is RequeueOn.ROOM:
        return any(_might_fit(entry, _most(stirring.openings.get(shard, ())), 0) for shard in setback.shards)
    return setback.lack is RequeueOn.CHANGE or (setback.lack is RequeueOn.QUOTA and bool(stirring.openings))


def _scarcest(entry: QueueEntry, setback: Setback) -> tuple[str, int]:
    """The class that left no host, and how much of it an instance wants. Room for any member may help a gang."""
    request, *others = entry.waiter.requests
    funnel = setback.decision.funnel if isinstance(setback.decision, Refused) else ()
    name = funnel[-1].step if funnel and not others else ""
    return (name, request.resources[name]) if name in request.resources else ("", 0)


def _most(openings: Iterable[Mapping[str, int]]) -> dict[str, float]:
    most: dict[str, float] = {}
    for opening in openings:
        most |= {name: amount for name, amount in opening.items() if amount > most.get(name, 0)}
    return most


def _might_fit(entry: QueueEntry, free: Mapping[str, float], unlisted: float) -> bool:
    return any(
        all(amount <= max(0, free.get(name, unlisted)) for name, amount in request.resources.items())
        for request in entry.waiter.requests
    )
