"""Indexes the queue entries that lack capacity, so that freed capacity wakes only as many entries as could fit."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from msgspec.structs import replace

from shardsched.model.decision import Refused
from shardsched.model.queue.proposals import RequeueOn, shapes_of
from shardsched.router.queue.entry import AttemptFailure, QueueEntry

_NUMBER = attrgetter("number")
_Amounts = Mapping[str, int]
# The resource class that the entries lacked. It is "" if they may lack any class, and None if they are waiting for any
# change that might let them preempt.
_LackingClass = str | None


class CapacityIndex:
    """Keeps identical entries in one list, oldest first.

    When capacity is freed, only the first entries of a list are woken (retried). So whenever the caller finds room for
    an entry, it must also wake the entries that `next_identical` returns.

    Entries that differ only in labels are also kept in one list, a "shared" list, if labels did not affect the refusal.
    If one of them is later refused for a reason that may depend on its labels, the others might still fit, so the
    caller must wake the entries that `with_other_labels` yields.
    """

    def __init__(self) -> None:
        self._lists: dict[str, dict[_LackingClass, dict[Hashable, list[QueueEntry]]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self._smallest_need: dict[tuple[str, _LackingClass], float] = {}
        self._positions: dict[QueueEntry, tuple[frozenset[str], _LackingClass, Hashable]] = {}
        # The entries of each shared list, grouped by `shapes` (an entry's requests as JSON, including their labels).
        self._shared: dict[Hashable, dict[Hashable, set[QueueEntry]]] = {}

    def shards(self) -> set[str]:
        return {shard for shard, by_lack in self._lists.items() if any(by_lack.values())}

    def includes(self, entry: QueueEntry) -> bool:
        return entry in self._positions

    def add(self, entry: QueueEntry, failure: AttemptFailure, *, waits_for_older_identical: bool) -> None:
        """Add an entry that was refused for lack of capacity.

        `waits_for_older_identical` is True if every older entry with identical requests must be placed before this one.
        """
        lack, amount = _unmet_need(entry, failure) if failure.requeue_on is RequeueOn.FREE_CAPACITY else (None, 0)
        key: Hashable = entry.shapes if waits_for_older_identical else entry.number
        if waits_for_older_identical and failure.applies_to_any_labels:
            key = entry.shared_list_key = shared_list_key(entry, failure)
            self._shared.setdefault(key, {}).setdefault(entry.shapes, set()).add(entry)
        self._positions[entry] = failure.shards, lack, key
        for shard in failure.shards:
            lists = self._lists[shard][lack]
            self._smallest_need[shard, lack] = min(amount, self._smallest_need[shard, lack]) if lists else amount
            bisect.insort(lists.setdefault(key, []), entry, key=_NUMBER)

    def discard(self, entry: QueueEntry) -> None:
        shards, lack, key = self._positions.pop(entry, ((), None, None))
        if by_shapes := self._shared.get(key):
            by_shapes[entry.shapes].remove(entry)
            if not by_shapes[entry.shapes]:
                del by_shapes[entry.shapes]
            if not by_shapes:
                del self._shared[key]
        for shard in shards:
            entries = self._lists[shard][lack][key]
            del entries[bisect.bisect_left(entries, entry.number, key=_NUMBER)]
            if not entries:
                del self._lists[shard][lack][key]

    def helped_by(self, freed: Mapping[str, Sequence[_Amounts]]) -> list[QueueEntry]:
        """Return the entries to retry. `freed` has, by shard, the free amounts of each node that released capacity."""
        helped: list[QueueEntry] = []
        for shard, by_lack in self._lists.items():
            free_amounts = freed.get(shard, ())
            most_free = largest_amounts(free_amounts)
            for lack, lists in by_lack.items():
                if lack is None or (free_amounts and most_free.get(lack, 0) >= self._smallest_need[shard, lack]):
                    for entries in lists.values():
                        if lack is None or might_fit(entries[0], most_free, 0):
                            helped += _entries_to_wake(entries, free_amounts)
        return helped

    def next_identical(self, entry: QueueEntry) -> list[QueueEntry]:
        """From each list of entries that are identical to `entry`, return the first two.

        Each entry that finds room wakes two more, so the number of woken entries can double in each round of retries.
        """
        keys = entry.shapes, entry.shared_list_key
        all_lists = (lists for by_lack in self._lists.values() for lists in by_lack.values())
        return [other for lists in all_lists for key in keys for other in lists.get(key, [])[:2]]

    def with_other_labels(self, entry: QueueEntry) -> Iterator[QueueEntry]:
        """From the shared list that `entry` was last in, yield the entries whose labels differ from its labels."""
        for shapes, entries in self._shared.get(entry.shared_list_key, {}).items():
            if shapes != entry.shapes:
                yield from entries


def shared_list_key(entry: QueueEntry, failure: AttemptFailure) -> Hashable:
    """Return a key that is equal for entries that differ only in their labels, and were refused by the same shards."""
    return shapes_of([replace(request, labels={}) for request in entry.waiter.requests]), failure.shards


def largest_amounts(free_amounts: Iterable[_Amounts]) -> dict[str, float]:
    most: dict[str, float] = {}
    for amounts in free_amounts:
        most |= {name: amount for name, amount in amounts.items() if amount > most.get(name, 0)}
    return most


def might_fit(entry: QueueEntry, free: Mapping[str, float], default_free: float) -> bool:
    """Return whether one instance of any of the entry's requests fits in `free`.

    If a resource class is missing from `free`, its free amount is `default_free`.
    """
    needs = (request.resources.items() for request in entry.waiter.requests)
    return any(all(amount <= max(0, free.get(name, default_free)) for name, amount in need) for need in needs)


def _entries_to_wake(entries: Sequence[QueueEntry], free_amounts: Sequence[_Amounts]) -> Sequence[QueueEntry]:
    """Return as many entries as could fit in `free_amounts`, plus one.

    A refusal of the extra entry shows that no capacity is left.
    """
    count = 1.0
    for request in entries[0].waiter.requests:
        need = [(name, amount) for name, amount in request.resources.items() if amount]
        for free in free_amounts:
            if count >= len(entries):
                return entries
            count += max(0, min((free.get(name, 0) // amount for name, amount in need), default=math.inf))
    return entries[: int(min(count, len(entries)))]


def _unmet_need(entry: QueueEntry, failure: AttemptFailure) -> tuple[str, int]:
    """Return the resource class whose shortage ruled out the last candidate hosts, and the amount needed.

    For a gang, or if the refusal names no such class, the class is "", which stands for every class.
    """
    request, *others = entry.waiter.requests
    # The funnel lists how many hosts were left after each filter. Its last step is the filter that left none.
    funnel = failure.decision.funnel if isinstance(failure.decision, Refused) else ()
    name = funnel[-1].step if funnel and not others else ""
    return (name, request.resources[name]) if name in request.resources else ("", 0)
