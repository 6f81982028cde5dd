"""Holding room for tickets, and freeing it."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.claims import node_locks, quotas, records
from shardsched.db.claims.node_locks import LockedNode
from shardsched.db.documents import decode_amounts, encode
from shardsched.db.queue import disruptions, notifications, preemptible, tickets
from shardsched.db.schema import evictions, nodes, reservations
from shardsched.db.sql.database import chunks, rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.fleet import PlacedInstance, Plan
from shardsched.model.numa.host_state import admits
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed
from shardsched.model.queue.proposals import Reservation
from shardsched.model.queue.tickets import Victim
from shardsched.model.quotas import Quotas

_HOLDS = sa.select(reservations, nodes.c.shard).outerjoin_from(
    reservations, nodes, reservations.c.node_id == nodes.c.id
)


class Nomination(NamedTuple):
    """Where each ticket of one waiter will go, by its number, once `victims` have gone or enough has drained.

    `may_use` are the tickets whose held room it counted on. All of each `closed` node is held.
    The `draining` nodes need have no room yet, even without the victims.
    """

    plans: Mapping[int, Plan]
    victims: Sequence[PlacedInstance]
    closed: Collection[int]
    draining: Collection[int]
    may_use: Collection[int]
    seconds: float


class StaleNomination(Exception):
    """The ledger is no longer as the worker saw it, so the transaction must be undone."""


def read(connection: sa.Connection, numbers: Collection[int] | None = None) -> list[Reservation]:
    rows = rows_among(connection, _HOLDS, reservations.c.ticket, None if numbers is None else list(numbers))
    return [
        Reservation(row.ticket, row.node_id, row.shard, decode_amounts(row.amounts), row.preempts, row.expires_at)
        for row in rows
    ]


def giving_way(holds: Sequence[Reservation], own: Collection[int], wanted: Collection[int]) -> list[Reservation]:
    """A waiter's own holds, and all of the others' if it wants any node that they hold."""
    in_the_way = any(hold.node_id in wanted for hold in holds if hold.ticket not in own)
    return [hold for hold in holds if in_the_way or hold.ticket in own]


def free(connection: sa.Connection, holds: Sequence[Reservation], locked: Mapping[int, LockedNode]) -> set[int]:
    """End the holds, whose tickets and nodes are locked, and say which nodes changed."""
    changed = {hold.node_id for hold in holds if hold.node_id in locked}
    for hold in holds:
        if hold.node_id in locked:
            locked[hold.node_id].usage.hold(hold.amounts, -1)
    node_locks.save_usage(connection, {node_id: locked[node_id].usage for node_id in changed})
    for numbers in chunks(sorted({hold.ticket for hold in holds})):
        connection.execute(reservations.delete().where(reservations.c.ticket.in_(numbers)))
    return changed


def release(connection: sa.Connection, numbers: Collection[int]) -> None:
    """End whatever these locked tickets hold, for good. Do it last, as it announces."""
    if holds := read(connection, numbers):
        locked = node_locks.lock(connection, (hold.node_id for hold in holds))
        changed = free(connection, holds, locked)
        reprieve(connection, holds)
        records.announce(connection, locked, changed)


def reprieve(connection: sa.Connection, ended: Sequence[Reservation]) -> None:
    """Tell the victims of holds that ended early that they may stay, unless that would leave part of a gang."""
    if not (numbers := list({hold.ticket for hold in ended if hold.preempts})):
        return
    running = sa.select(evictions.c.ticket, evictions.c.instance, evictions.c.gang_key, disruptions.IS_STILL_PLACED)
    rows = rows_among(connection, running.where(evictions.c.expires_at > Now()), evictions.c.ticket, numbers)
    broken = {gang for _, _, gang, is_placed in rows if gang and not is_placed}
    staying = {(number, instance) for number, instance, gang, is_placed in rows if is_placed and gang not in broken}
    if not staying:
        return
    stubs = tickets.numbered(connection, {number for number, _ in staying})
    told = tickets.described(connection, stubs)
    chosen = (evictions.c.ticket == sa.bindparam("of_ticket")) & (evictions.c.instance == sa.bindparam("of_instance"))
    keys = [{"of_ticket": number, "of_instance": instance} for number, instance in sorted(staying)]
    connection.execute(evictions.delete().where(chosen), keys)
    # Another preemptor may be waiting for the same victim.
    spared = {instance for _, instance in staying} - disruptions.notified(connection).leaving
    told = [tickets.with_victims(ticket, spared) for ticket in told]
    notifications.post(connection, [ticket for ticket in told if ticket.victims], "preemption.withdrawn")


def nominate(connection: sa.Connection, nomination: Nomination, limits: Quotas) -> None:
    """Hold the room in place of what the waiter held, and announce its victims. Raises Overtaken."""
    plans, victims = nomination.plans, nomination.victims
    if not tickets.lock_waiting(connection, {*plans, *nomination.may_use}) >= plans.keys():
        raise StaleNomination
    budgets = {key for victim in victims if (key := victim.request.budget_key)}
    groups.lock(connection, budgets)
    if quotas.objection(connection, limits, [plan.request for plan in plans.values()]):
        raise StaleNomination
    wanted = {pick.node.id for plan in plans.values() for pick in plan.picks}
    holds = read(connection, {*plans, *nomination.may_use})
    going = giving_way(holds, plans, wanted)
    locked = node_locks.lock(
        connection, [*wanted, *(hold.node_id for hold in going), *(each.node_id for each in victims)]
    )
    changed = free(connection, going, locked)
    room = {number: _room_of(plan, locked) for number, plan in plans.items()}
    _require_enough(room, locked, victims, set(nomination.draining) if victims else wanted)
    if victims:
        _require_parts(plans.values(), locked, victims, nomination.draining)
    kept_until = [hold.expires_at for hold in holds if hold.ticket in plans and not (victims or hold.preempts)]
    expires_at = min(kept_until, default=read_clock(connection) + nomination.seconds)
    for node_id in nomination.closed:
        first = next(amounts for by_node in room.values() if (amounts := by_node.get(node_id)) is not None)
        first |= {name: resource.capacity for name, resource in locked[node_id].resources.items()}
    rows = []
    for number, by_node in room.items():
        for node_id, amounts in by_node.items():
            locked[node_id].usage.hold(amounts)
            rows.append({"ticket": number, "node_id": node_id, "amounts": encode(dict(amounts))})
    node_locks.save_usage(connection, {node_id: locked[node_id].usage for node_id in wanted})
    connection.execute(
        reservations.insert(), [row | {"preempts": bool(victims), "expires_at": expires_at} for row in rows]
    )
    if victims:
        _announce_victims(connection, min(plans), victims, budgets, expires_at)
    records.announce(connection, locked, changed | wanted)


def _room_of(plan: Plan, locked: Mapping[int, LockedNode]) -> dict[int, Counter[str]]:
    room: dict[int, Counter[str]] = {}
    for pick in plan.picks:
        if (node := locked.get(pick.node.id)) is None or node.version != pick.node.version:
            raise StaleNomination
        room.setdefault(pick.node.id, Counter()).update(plan.request.resources)
    return room


def _require_enough(
    room: Mapping[int, Mapping[int, Counter[str]]],
    locked: Mapping[int, LockedNode],
    victims: Sequence[PlacedInstance],
    draining: Collection[int],
) -> None:
    needed: dict[int, Counter[str]] = {}
    for by_node in room.values():
        for node_id, amounts in by_node.items():
            needed.setdefault(node_id, Counter()).update(amounts)
    for victim in victims:
        needed.get(victim.node_id, Counter()).subtract(victim.request.resources)
    for node_id, amounts in needed.items():
        usage, stock = locked[node_id].usage, locked[node_id].resources
        for name, amount in amounts.items():
            taken = usage.held.get(name, 0) if node_id in draining else usage.unavailable(name)
            is_wanted = any(by_node[node_id][name] for by_node in room.values() if node_id in by_node)
            if is_wanted and taken + amount > stock[name].capacity:
                raise StaleNomination


def _require_parts(
    plans: Iterable[Plan],
    locked: Mapping[int, LockedNode],
    victims: Sequence[PlacedInstance],
    draining: Collection[int],
) -> None:
    """A CPU or a device that was free when the victims were chosen may have been claimed since."""
    picks = [(plan.request, pick) for plan in plans for pick in plan.picks if pick.node.topology]
    after = {pick.node.id: copy.deepcopy(locked[pick.node.id].usage) for _, pick in picks}
    for victim in victims:
        if usage := after.get(victim.node_id):
            usage.add(victim.request.resources, -1)
            usage.assign(victim.assignment, -1)
    for request, pick in picks:
        usage = after[pick.node.id]
        if pick.node.id not in draining and (usage.held or not admits(pick, usage, request.resources)):
            raise StaleNomination
        usage.add(request.resources)
        usage.assign(pick.assignment)


def _announce_victims(
    connection: sa.Connection,
    number: int,
    victims: Sequence[PlacedInstance],
    budgets: Collection[str],
    expires_at: float,
) -> None:
    names = [victim.instance for victim in victims]
    present = preemptible.add_gang_members(connection, preemptible.find_by_name(connection, names))
    notified, standings = disruptions.notified(connection), disruptions.standings(connection, budgets)
    disrupted = [victim.request for victim in victims if victim.instance not in notified.leaving]
    if {_identity(each) for each in present} != {_identity(each) for each in victims}:
        raise StaleNomination
    if not notified.spared.isdisjoint(names) or DisruptionsAllowed(standings).broken_by(disrupted):
        raise StaleNomination
    for some in chunks(names):
        connection.execute(evictions.delete().where(evictions.c.ticket == number, evictions.c.instance.in_(some)))
    rows = [
        {
            "ticket": number,
            "instance": victim.instance,
            "request_id": victim.request_id,
            "victim": encode(Victim(victim.instance, victim.host, victim.request.project, victim.request.priority)),
            "gang_key": victim.request.gang_key,
            "budget_key": (key := victim.request.budget_key),
            "members": standings[key].members if key in standings else 0,
            "expires_at": expires_at,
        }
        for victim in victims
    ]
    connection.execute(evictions.insert(), rows)
    [ticket] = tickets.described(connection, tickets.numbered(connection, [number]))
    notifications.post(connection, [tickets.with_victims(ticket, names)], "preemption.announced")


def _identity(tenant: PlacedInstance) -> tuple[str, str, int, bytes]:
    return tenant.instance, tenant.request_id, tenant.node_id, tenant.request.shape
