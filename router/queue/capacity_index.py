"""Indexes the queue entries that lack capacity, so that a release wakes only as many of them as it could place."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter

from shardsched.model.decision import Refused
from shardsched.model.queue.proposals import RequeueOn
from shardsched.router.queue.entry import AttemptFailure, QueueEntry

_NUMBER = attrgetter("number")
_Amounts = Mapping[str, int]
# The resource class that the entries lacked. It is "" for any class, and None if any change may let them preempt.
_Lack = str | None


class CapacityIndex:
    """Keeps identical entries in one list, oldest first. Only the front of a list is woken.

    The rest of a list stays unschedulable, so the caller must wake `next_like` when it has found room for an entry.
    """

    def __init__(self) -> None:
        self._lists: dict[str, dict[_Lack, dict[Hashable, list[QueueEntry]]]] = defaultdict(lambda: defaultdict(dict))
        self._smallest_need: dict[tuple[str, _Lack], float] = {}
        self._positions: dict[QueueEntry, tuple[frozenset[str], _Lack, Hashable]] = {}

    def shards(self) -> set[str]:
        return {shard for shard, by_lack in self._lists.items() if any(by_lack.values())}

    def includes(self, entry: QueueEntry) -> bool:
        return entry in self._positions

    def add(self, entry: QueueEntry, failure: AttemptFailure, *, follows_identical: bool) -> None:
        """With `follows_identical`, the entry cannot be placed before an older entry with identical requests."""
        lack, amount = _scarcest(entry, failure) if failure.requeue_on is RequeueOn.FREE_CAPACITY else (None, 0)
        key = entry.shapes if follows_identical else entry.number
        self._positions[entry] = failure.shards, lack, key
        for shard in failure.shards:
            lists = self._lists[shard][lack]
            self._smallest_need[shard, lack] = min(amount, self._smallest_need[shard, lack]) if lists else amount
            bisect.insort(lists.setdefault(key, []), entry, key=_NUMBER)

    def discard(self, entry: QueueEntry) -> None:
        shards, lack, key = self._positions.pop(entry, ((), None, None))
        for shard in shards:
            entries = self._lists[shard][lack][key]
            del entries[bisect.bisect_left(entries, entry.number, key=_NUMBER)]
            if not entries:
                del self._lists[shard][lack][key]

    def helped_by(self, freed: Mapping[str, Sequence[_Amounts]]) -> list[QueueEntry]:
        """Return the entries to retry after a change. `freed` has the free amounts of the nodes with a release."""
        helped: list[QueueEntry] = []
        for shard, by_lack in self._lists.items():
            free_amounts = freed.get(shard, ())
            most_free = largest_amounts(free_amounts)
            for lack, lists in by_lack.items():
                if lack is None or (free_amounts and most_free.get(lack, 0) >= self._smallest_need[shard, lack]):
                    for entries in lists.values():
                        if lack is None or might_fit(entries[0], most_free, 0):
                            helped += _front_of(entries, free_amounts)
        return helped

    def next_like(self, entry: QueueEntry) -> list[QueueEntry]:
        """Return the next identical entries. There are two, so that a long list is placed in few attempts."""
        all_lists = (lists for by_lack in self._lists.values() for lists in by_lack.values())
        return [other for lists in all_lists for other in lists.get(entry.shapes, [])[:2]]


def largest_amounts(free_amounts: Iterable[_Amounts]) -> dict[str, float]:
    most: dict[str, float] = {}
    for amounts in free_amounts:
        most |= {name: amount for name, amount in amounts.items() if amount > most.get(name, 0)}
    return most


def might_fit(entry: QueueEntry, free: Mapping[str, float], default_free: float) -> bool:
    needs = (request.resources.items() for request in entry.waiter.requests)
    return any(all(amount <= max(0, free.get(name, default_free)) for name, amount in need) for need in needs)


def _front_of(entries: Sequence[QueueEntry], free_amounts: Sequence[_Amounts]) -> Sequence[QueueEntry]:
    """Return as many entries as the amounts could hold, and one more, whose refusal shows that no capacity is left."""
    count = 1.0
    for request in entries[0].waiter.requests:
        need = [(name, amount) for name, amount in request.resources.items() if amount]
        for free in free_amounts:
            if count >= len(entries):
                return entries
            count += max(0, min((free.get(name, 0) // amount for name, amount in need), default=math.inf))
    return entries[: int(min(count, len(entries)))]


def _scarcest(entry: QueueEntry, failure: AttemptFailure) -> tuple[str, int]:
    """Return the resource class that every host lacked, and the amount needed. A gang gets "", for any class."""
    request, *others = entry.waiter.requests
    funnel = failure.decision.funnel if isinstance(failure.decision, Refused) else ()
    name = funnel[-1].step if funnel and not others else ""
    return (name, request.resources[name]) if name in request.resources else ("", 0)
