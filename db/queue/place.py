"""Claims the placements that workers propose for tickets (queued requests). A gang is placed whole or not at all."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.affinity.member_cache import HostLabelCache, MemberCache
from shardsched.db.claims import commit, provisional, quotas
from shardsched.db.nodes import changelog, node_locks
from shardsched.db.nodes.changelog import EntryKind
from shardsched.db.queue import nominations, notifications, tickets
from shardsched.db.queue.tickets import TicketRow
from shardsched.db.sql.dialects import read_clock
from shardsched.db.sql.pipeline import Pipeline
from shardsched.model.decision import Placed
from shardsched.model.hosts.plan import Plan, ProvisionalToken
from shardsched.model.queue.proposals import NominatedCapacity
from shardsched.model.queue.tickets import Ticket, TicketStatus
from shardsched.model.quotas import Quotas


class ProposedPlacement(NamedTuple):
    """The shard and plan for each ticket of one queued request or gang, by ticket number, in decision order."""

    plans: Mapping[int, tuple[str, Plan]]
    usable_nominations: Collection[int] = ()  # The tickets whose reserved capacity this placement may take.

    @property
    def provisional_tokens(self) -> list[ProvisionalToken]:
        """The tokens of the claims that wait for plugins. A placement with such claims is not final until `confirm`."""
        return [plan.provisional_token for _, plan in self.plans.values() if plan.provisional_token]


# Placements by an index that the caller chooses.
Placements = Mapping[int, ProposedPlacement]


class PlacementResult(NamedTuple):
    """The outcomes by placement index. A placement that lost a race is in neither `placed` nor `no_longer_waiting`."""

    # The tickets of each claimed placement. The list is empty while the placement is provisional.
    placed: dict[int, list[Ticket]]
    # The placements with a ticket that was no longer waiting.
    no_longer_waiting: set[int]
    # By shard, the number of the changelog entry that this transaction wrote, so that the queue does not wake up for
    # its own change. An entry that freed capacity is left out, because it must wake the queue.
    own_log_entries: dict[str, int]


class PartialPlacement(Exception):
    """Rolls back the transaction, so that the caller can retry it without the placements in `indexes`.

    It is raised if only part of a placement was claimed, if a placement's claim failed after reserved capacity had been
    released for it, or if the deadline has passed.
    """

    def __init__(self, indexes: Collection[int]) -> None:
        self.indexes = indexes


@dataclass
class _QueueCommitter:
    """Commits claims for the queue. It needs no fencing token, as the locks on the tickets prevent a second commit."""

    shard: str
    quotas: Quotas
    deadline: float
    changed: set[int]

    def finish(self, _pipeline: Pipeline, changed: Iterable[int]) -> None:
        self.changed.update(changed)


def place(
    connection: sa.Connection, placements: Placements, limits: Quotas, deadline: float, host_labels: HostLabelCache
) -> PlacementResult:
    """Claim the placements. Raises PartialPlacement or AlreadyAnswered.

    Nothing is claimed after `deadline`, because a worker may then treat an unclaimed plan as failed and run its
    plugins' `unreserve`.
    """
    rows, waiting = _lock(connection, placements)
    by_shard: dict[str, list[tuple[int, Plan]]] = {}
    for index, placement in waiting.items():
        for shard, plan in placement.plans.values():
            by_shard.setdefault(shard, []).append((index, plan))
    nominated = nominations.read(connection, _ticket_numbers(waiting.values()))
    # A nomination is capacity that is reserved for a ticket. A placement displaces (ends) the nominations of its
    # tickets. It also displaces all of its `usable_nominations` if any of them is on a node that the placement uses.
    displaced_by_index = {index: _displaced_by(each, nominated) for index, each in waiting.items() if nominated}
    displaced = list({(old.ticket, old.node_id): old for old in chain(*displaced_by_index.values())}.values())
    freed: dict[str, set[int]] = {}
    if displaced or len(by_shard) > 1:
        # Lock all shards' groups, quotas and nodes now, as the separate commits below would lock them out of order.
        plans = [plan for items in by_shard.values() for _, plan in items]
        groups.lock(connection, groups.keys_of(plan.request for plan in plans))
        quotas.lock_and_read(connection, limits, [plan.request for plan in plans])
        locked = node_locks.lock(connection, [*_nodes_of(plans), *(capacity.node_id for capacity in displaced)])
        freed_node_ids = nominations.release_locked(connection, displaced, locked)
        freed = changelog.by_shard((node_id, locked[node_id].shard) for node_id in freed_node_ids)
    won: set[int] = set()
    lost: set[int] = set()
    changed = {shard: set(node_ids) for shard, node_ids in freed.items()}
    for shard, items in sorted(by_shard.items()):
        committer = _QueueCommitter(shard, limits, deadline, changed.setdefault(shard, set()))
        result = commit.commit(connection, [plan for _, plan in items], committer, MemberCache(host_labels))
        for (index, _), accepted in zip(items, result.accepted, strict=True):
            (won if accepted else lost).add(index)
    if partly_claimed := {index for index in lost if index in won or displaced_by_index.get(index)}:
        raise PartialPlacement(partly_claimed)
    if (now := read_clock(connection)) >= deadline:
        raise PartialPlacement(placements)
    nominations.withdraw_victims(connection, displaced)
    final = {index: waiting[index] for index in sorted(won) if not waiting[index].provisional_tokens}
    placed: dict[int, list[Ticket]] = {index: [] for index in won}
    placed |= _finish(connection, final, rows, now, with_victims=bool(displaced))
    seqs = changelog.log_changes(connection, EntryKind.USAGE, {shard: ids for shard, ids in changed.items() if ids})
    own_log_entries = {shard: seq for shard, seq in seqs.items() if shard not in freed}
    return PlacementResult(placed, placements.keys() - waiting.keys(), own_log_entries)


def confirm(connection: sa.Connection, placements: Placements) -> PlacementResult:
    """Make provisional placements final. The caller must drop the claims of placements that are not `placed`."""
    rows, waiting = _lock(connection, placements)
    tokens = [token for placement in waiting.values() for token in placement.provisional_tokens]
    confirmed = iter(provisional.confirm(connection, tokens))
    results = {index: {next(confirmed) for _ in placement.provisional_tokens} for index, placement in waiting.items()}
    if partly_claimed := [index for index, result in results.items() if len(result) > 1]:
        raise PartialPlacement(partly_claimed)
    final = {index: waiting[index] for index, result in results.items() if True in result}
    placed = _finish(connection, final, rows, read_clock(connection), with_victims=True)
    return PlacementResult(placed, placements.keys() - waiting.keys(), {})


def _lock(connection: sa.Connection, placements: Placements) -> tuple[dict[int, TicketRow], Placements]:
    """Lock the tickets. Return the waiting tickets, and the placements that have only waiting tickets."""
    locked = tickets.lock(connection, _ticket_numbers(placements.values()))
    rows = {row.number: row for row in locked if row.status is TicketStatus.WAITING}
    return rows, {index: placement for index, placement in placements.items() if placement.plans.keys() <= rows.keys()}


def _ticket_numbers(placements: Iterable[ProposedPlacement]) -> set[int]:
    return {number for placement in placements for number in (*placement.plans, *placement.usable_nominations)}


def _nodes_of(plans: Iterable[Plan]) -> set[int]:
    return {selection.node.id for plan in plans for selection in plan.selections}


def _displaced_by(placement: ProposedPlacement, nominated: Sequence[NominatedCapacity]) -> list[NominatedCapacity]:
    numbers = _ticket_numbers([placement])
    usable = [capacity for capacity in nominated if capacity.ticket in numbers]
    return nominations.displaced_by(usable, placement.plans, _nodes_of(plan for _, plan in placement.plans.values()))


def _finish(
    connection: sa.Connection, placements: Placements, rows: Mapping[int, TicketRow], now: float, *, with_victims: bool
) -> dict[int, list[Ticket]]:
    """Mark the tickets as placed and post notifications. With `with_victims`, each ticket lists its victims."""
    ended = [
        rows[number]._replace(
            status=TicketStatus.PLACED,
            finished_at=now,
            due_at=None,
            attempts=rows[number].attempts + 1,
            decision=Placed(shard, plan.placements),
        )
        for placement in placements.values()
        for number, (shard, plan) in placement.plans.items()
    ]
    tickets.save(connection, ended)
    finished = tickets.to_tickets(connection, ended) if with_victims else [row.to_ticket(now) for row in ended]
    notifications.post(connection, finished)
    ticket_iterator = iter(finished)
    return {index: [next(ticket_iterator) for _ in placement.plans] for index, placement in placements.items()}
