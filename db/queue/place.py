"""The transaction that claims what workers have proposed and ends the tickets, each waiter whole or not at all."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.affinity.host_label_cache import HostLabelCache
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims import commit, node_locks, provisional, quotas
from shardsched.db.feed import changelog
from shardsched.db.queue import nominations, notifications, tickets
from shardsched.db.queue.tickets import TicketRow
from shardsched.db.sql.dialects import read_clock
from shardsched.db.sql.pipeline import Pipeline
from shardsched.model.decision import Placed
from shardsched.model.fleet import Plan, ProvisionalToken
from shardsched.model.queue.proposals import Reservation
from shardsched.model.queue.tickets import Ticket, TicketStatus
from shardsched.model.quotas import Quotas


class ProposedPlacement(NamedTuple):
    """The shard and the plan of each of one waiter's tickets, by number, in the order in which they were decided."""

    plans: Mapping[int, tuple[str, Plan]]
    may_use: Collection[int] = ()

    @property
    def holders(self) -> list[ProvisionalToken]:
        """If there are any, its claims are provisional until `confirm`."""
        return [plan.holder for _, plan in self.plans.values() if plan.holder]


class PlacementResult(NamedTuple):
    """By each placing's index: the tickets that were placed, and those that had ended already. Any other lost a race.

    A provisional placing has no tickets yet. `logged` has each shard's entry in the log, if it only took room.
    """

    placed: dict[int, list[Ticket]]
    ended: set[int]
    logged: dict[str, int]


class PartialPlacement(Exception):
    """These placings got only some of their claims, or freed held room in vain, so the transaction must be undone."""

    def __init__(self, indexes: Collection[int]) -> None:
        self.indexes = indexes


@dataclass
class _Signer:
    """The tickets' rows are the fence, so no lease is checked."""

    shard: str
    quotas: Quotas
    deadline: float
    changed: set[int]

    def sign(self, _pipeline: Pipeline, changed: Iterable[int]) -> None:
        self.changed.update(changed)


def place(
    connection: sa.Connection,
    placings: Mapping[int, ProposedPlacement],
    limits: Quotas,
    deadline: float,
    atlas: HostLabelCache,
) -> PlacementResult:
    """Raises Torn or AlreadyAnswered. Past the deadline, workers' plugins take the plans for lost."""
    stubs = _lock(connection, placings.values())
    live = {index: placing for index, placing in placings.items() if placing.plans.keys() <= stubs.keys()}
    by_shard: dict[str, list[tuple[int, Plan]]] = {}
    for index, placing in live.items():
        for shard, plan in placing.plans.values():
            by_shard.setdefault(shard, []).append((index, plan))
    holds = nominations.read(connection, {n for placing in live.values() for n in (*placing.plans, *placing.may_use)})
    freeing = {index: _freed_by(placing, holds) for index, placing in live.items()} if holds else {}
    going = list({hold[:2]: hold for some in freeing.values() for hold in some}.values())
    freed: dict[str, set[int]] = {}
    if going or len(by_shard) > 1:
        # All at once and in the usual order, which one claim after another would not keep.
        plans = [plan for some in by_shard.values() for _, plan in some]
        groups.lock(connection, groups.keys_of(plan.request for plan in plans))
        quotas.lock(connection, limits, [plan.request for plan in plans])
        locked = node_locks.lock(connection, [*_nodes_of(plans), *(hold.node_id for hold in going)])
        freed = changelog.by_shard((each, locked[each].shard) for each in nominations.free(connection, going, locked))
    won: set[int] = set()
    lost: set[int] = set()
    changed = {shard: set(node_ids) for shard, node_ids in freed.items()}
    for shard, some in sorted(by_shard.items()):
        signer = _Signer(shard, limits, deadline, changed.setdefault(shard, set()))
        verdict = commit.commit(connection, [plan for _, plan in some], signer, MemberCache(atlas))
        for (index, _), accepted in zip(some, verdict.accepted, strict=True):
            (won if accepted else lost).add(index)
    if torn := {index for index in lost if index in won or freeing.get(index)}:
        raise PartialPlacement(torn)
    if (now := read_clock(connection)) >= deadline:
        raise PartialPlacement(placings)
    nominations.reprieve(connection, going)
    final = {index: live[index] for index in sorted(won) if not live[index].holders}
    placed: dict[int, list[Ticket]] = {index: [] for index in won} | _finish(
        connection, final, stubs, now, described=bool(going)
    )
    logged = changelog.announce(
        connection, changelog.EntryKind.USAGE, {shard: ids for shard, ids in changed.items() if ids}
    )
    return PlacementResult(
        placed, placings.keys() - live.keys(), {shard: logged[shard] for shard in logged.keys() - freed.keys()}
    )


def confirm(connection: sa.Connection, placings: Mapping[int, ProposedPlacement]) -> PlacementResult:
    """Make provisional placings final. Those that are not `placed` are left for the caller to drop."""
    stubs = _lock(connection, placings.values())
    live = {index: placing for index, placing in placings.items() if placing.plans.keys() <= stubs.keys()}
    confirmed = iter(provisional.confirm(connection, [holder for each in live.values() for holder in each.holders]))
    verdicts = {index: {next(confirmed) for _ in placing.holders} for index, placing in live.items()}
    if torn := [index for index, verdict in verdicts.items() if len(verdict) > 1]:
        raise PartialPlacement(torn)
    final = {index: live[index] for index, verdict in verdicts.items() if True in verdict}
    placed = _finish(connection, final, stubs, read_clock(connection), described=True)
    return PlacementResult(placed, placings.keys() - live.keys(), {})


def _lock(connection: sa.Connection, placings: Iterable[ProposedPlacement]) -> dict[int, TicketRow]:
    numbers = {number for placing in placings for number in (*placing.plans, *placing.may_use)}
    return {stub.number: stub for stub in tickets.lock(connection, numbers) if stub.status is TicketStatus.WAITING}


def _nodes_of(plans: Iterable[Plan]) -> set[int]:
    return {pick.node.id for plan in plans for pick in plan.picks}


def _freed_by(placing: ProposedPlacement, holds: Sequence[Reservation]) -> list[Reservation]:
    usable = [hold for hold in holds if hold.ticket in placing.plans or hold.ticket in placing.may_use]
    return nominations.giving_way(usable, placing.plans, _nodes_of(plan for _, plan in placing.plans.values()))


def _finish(
    connection: sa.Connection,
    placings: Mapping[int, ProposedPlacement],
    stubs: Mapping[int, TicketRow],
    now: float,
    *,
    described: bool,
) -> dict[int, list[Ticket]]:
    """`described` looks for their victims too."""
    ended = [
        stubs[number]._replace(
            status=TicketStatus.PLACED,
            finished_at=now,
            due_at=None,
            attempts=stubs[number].attempts + 1,
            decision=Placed(shard, plan.placements),
        )
        for placing in placings.values()
        for number, (shard, plan) in placing.plans.items()
    ]
    tickets.save(connection, ended)
    told = tickets.described(connection, ended) if described else [stub.ticket(now) for stub in ended]
    notifications.post(connection, told)
    each = iter(told)
    return {index: [next(each) for _ in placing.plans] for index, placing in placings.items()}
