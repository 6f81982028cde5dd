"""Stores and deletes nominations, which set capacity aside for a ticket (a queued request).

Nominations are stored in the table `reservations`.
"""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.affinity.member_cache import HostLabelCache
from shardsched.db.claims import quotas, records
from shardsched.db.documents import decode_amounts, encode
from shardsched.db.nodes import node_locks
from shardsched.db.nodes.node_locks import LockedNodes
from shardsched.db.queue import disruptions, notifications, preemptible, tickets
from shardsched.db.schema import evictions, nodes, reservations
from shardsched.db.sql.database import chunks, delete_among, rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.engine.numa.host_state import selection_fits
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.hosts.plan import Plan
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed
from shardsched.model.queue.nominees import Nominee
from shardsched.model.queue.proposals import NominatedCapacity
from shardsched.model.queue.tickets import Victim
from shardsched.model.quotas import Quotas

_NOMINATIONS = sa.select(reservations, nodes.c.shard).outerjoin(nodes, reservations.c.node_id == nodes.c.id)
_PREEMPTORS_NODES = sa.select(reservations.c.ticket, reservations.c.node_id).where(reservations.c.preempts)


class Nomination(NamedTuple):
    """The plans for one queued request or gang, by ticket number. The plans will fit once capacity is freed."""

    plans: Mapping[int, Plan]
    victims: Sequence[PlacedInstance]
    # The nodes whose entire capacity is nominated.
    whole_nodes: Collection[int]
    # The nodes on which the plans wait for instances to end on their own. These nodes may still lack free capacity.
    draining_nodes: Collection[int]
    # The other tickets whose nominated capacity the plans may take.
    usable_nominations: Collection[int]
    ttl_seconds: float


class StaleNomination(Exception):
    """Raised to roll back a nomination when the database has changed since the worker made the plans."""


def read(connection: sa.Connection, numbers: Collection[int] | None = None) -> list[NominatedCapacity]:
    rows = rows_among(connection, _NOMINATIONS, reservations.c.ticket, numbers)
    return [
        NominatedCapacity(row.ticket, row.node_id, row.shard, decode_amounts(row.amounts), row.preempts, row.expires_at)
        for row in rows
    ]


def read_nominees(connection: sa.Connection, hosts: HostLabelCache) -> list[Nominee]:
    """Return each preemptor's request once for each node on which it has a nomination."""
    if not (nominated := connection.execute(_PREEMPTORS_NODES).all()):
        return []
    requests = {row.number: row.request for row in tickets.by_numbers(connection, {number for number, _ in nominated})}
    hosts.load(connection, [node_id for _, node_id in nominated])
    return [
        Nominee(requests[number], host, hosts.labels.labels(host))
        for number, node_id in nominated
        if number in requests and (host := hosts.host_of.get(node_id))
    ]


def displaced_by(
    existing: Sequence[NominatedCapacity], takers: Collection[int], node_ids: Collection[int]
) -> list[NominatedCapacity]:
    """Return the nominations in `existing` that must end when the tickets in `takers` take capacity on `node_ids`.

    The takers' earlier nominations always end. The rest of `existing` are other tickets' nominations, whose capacity
    the takers are allowed to use. If at least one of the rest is on a node in `node_ids`, all of the rest end too.
    """
    has_conflict = any(capacity.node_id in node_ids for capacity in existing if capacity.ticket not in takers)
    return [capacity for capacity in existing if has_conflict or capacity.ticket in takers]


def release_locked(connection: sa.Connection, existing: Sequence[NominatedCapacity], locked: LockedNodes) -> set[int]:
    """Delete these nominations, and return the nodes that changed. The caller must lock their tickets and nodes."""
    changed = {capacity.node_id for capacity in existing if capacity.node_id in locked}
    for capacity in existing:
        if capacity.node_id in locked:
            locked[capacity.node_id].usage.nominate(capacity.amounts, -1)
    node_locks.write_usage(connection, {node_id: locked[node_id].usage for node_id in changed})
    delete_among(connection, reservations.c.ticket, sorted({capacity.ticket for capacity in existing}))
    return changed


def release(connection: sa.Connection, numbers: Collection[int]) -> None:
    """Delete the nominations of these locked tickets.

    Call this last in the transaction. It locks the changelog, which must be the last lock taken, to avoid deadlocks.
    """
    if existing := read(connection, numbers):
        locked = node_locks.lock(connection, (capacity.node_id for capacity in existing))
        changed = release_locked(connection, existing, locked)
        withdraw_victims(connection, existing)
        records.log_changes(connection, locked, changed)


def withdraw_victims(connection: sa.Connection, ended: Sequence[NominatedCapacity]) -> None:
    """Tell the victims of withdrawn nominations that they may stay.

    If one victim in a gang has already left, the other victims in that gang must still leave.
    """
    if not (numbers := list({capacity.ticket for capacity in ended if capacity.preempts})):
        return
    query = sa.select(evictions.c.ticket, evictions.c.instance, evictions.c.gang_key, disruptions.IS_STILL_PLACED)
    rows = rows_among(connection, query.where(evictions.c.expires_at > Now()), evictions.c.ticket, numbers)
    partial_gangs = {gang for _, _, gang, is_placed in rows if gang and not is_placed}
    staying = {(number, name) for number, name, gang, is_placed in rows if is_placed and gang not in partial_gangs}
    if not staying:
        return
    preemptors = tickets.to_tickets(connection, tickets.by_numbers(connection, {number for number, _ in staying}))
    is_victim_row = (evictions.c.ticket == sa.bindparam("of_ticket")) & (
        evictions.c.instance == sa.bindparam("of_instance")
    )
    keys = [{"of_ticket": number, "of_instance": instance} for number, instance in sorted(staying)]
    connection.execute(evictions.delete().where(is_victim_row), keys)
    # Do not report a victim as spared if another preemptor is still waiting for it to leave.
    spared = {instance for _, instance in staying} - disruptions.notified_victims(connection).leaving
    preemptors = [tickets.with_victims(ticket, spared) for ticket in preemptors]
    notifications.post(connection, [ticket for ticket in preemptors if ticket.victims], "preemption.withdrawn")


def nominate(connection: sa.Connection, nomination: Nomination, limits: Quotas) -> None:
    """Replace the tickets' earlier nominations with `nomination`, and announce its victims. Raises StaleNomination."""
    plans, victims = nomination.plans, nomination.victims
    if not tickets.lock_waiting(connection, {*plans, *nomination.usable_nominations}).issuperset(plans):
        raise StaleNomination
    budgets = {key for victim in victims if (key := victim.request.budget_key)}  # The victims' disruption budgets.
    groups.lock(connection, budgets)
    requests = [plan.request for plan in plans.values()]
    if quotas.find_excess(connection, limits, requests, [victim.request for victim in victims]):
        raise StaleNomination
    node_ids = {selection.node.id for plan in plans.values() for selection in plan.selections}
    existing = read(connection, {*plans, *nomination.usable_nominations})
    displaced = displaced_by(existing, plans, node_ids)
    victim_node_ids = {victim.node_id for victim in victims}
    locked = node_locks.lock(connection, node_ids | {old.node_id for old in displaced} | victim_node_ids)
    changed = release_locked(connection, displaced, locked)
    amounts_by_ticket = {number: _amounts_by_node(plan, locked) for number, plan in plans.items()}
    # A nomination without victims waits for instances to end on their own, so all of its nodes count as draining.
    _require_capacity(amounts_by_ticket, locked, victims, set(nomination.draining_nodes) if victims else node_ids)
    if victims:
        _require_numa_fit(nomination, locked)
    # Replacing a nomination does not extend its expiry time, unless the old or the new nomination preempts.
    earlier_expiries = [old.expires_at for old in existing if old.ticket in plans and not (victims or old.preempts)]
    expires_at = min(earlier_expiries, default=read_clock(connection) + nomination.ttl_seconds)
    for node_id in nomination.whole_nodes:
        first_ticket_amounts = next(by_node[node_id] for by_node in amounts_by_ticket.values() if node_id in by_node)
        first_ticket_amounts |= {name: resource.capacity for name, resource in locked[node_id].resources.items()}
    rows = []
    for number, by_node in amounts_by_ticket.items():
        for node_id, amounts in by_node.items():
            locked[node_id].usage.nominate(amounts)
            rows.append({"ticket": number, "node_id": node_id, "amounts": encode(dict(amounts))})
    node_locks.write_usage(connection, {node_id: locked[node_id].usage for node_id in node_ids})
    common_columns = {"preempts": bool(victims), "expires_at": expires_at}
    connection.execute(reservations.insert(), [row | common_columns for row in rows])
    if victims:
        _announce_victims(connection, nomination, budgets, expires_at)
    records.log_changes(connection, locked, changed | node_ids)


def _amounts_by_node(plan: Plan, locked: LockedNodes) -> dict[int, Counter[str]]:
    by_node: dict[int, Counter[str]] = {}
    for selection in plan.selections:
        if (node := locked.get(selection.node.id)) is None or node.version != selection.node.version:
            raise StaleNomination
        by_node.setdefault(selection.node.id, Counter()).update(plan.request.resources)
    return by_node


def _require_capacity(
    amounts_by_ticket: Mapping[int, Mapping[int, Counter[str]]],
    locked: LockedNodes,
    victims: Sequence[PlacedInstance],
    draining: Collection[int],
) -> None:
    needed: dict[int, Counter[str]] = {}
    for by_node in amounts_by_ticket.values():
        for node_id, amounts in by_node.items():
            needed.setdefault(node_id, Counter()).update(amounts)
    for victim in victims:
        needed.get(victim.node_id, Counter()).subtract(victim.request.resources)
    for node_id, amounts in needed.items():
        usage, inventory = locked[node_id].usage, locked[node_id].resources
        for name, amount in amounts.items():
            taken = usage.nominated.get(name, 0) if node_id in draining else usage.used_or_nominated(name)
            is_class_requested = any(
                by_node[node_id][name] for by_node in amounts_by_ticket.values() if node_id in by_node
            )
            if is_class_requested and taken + amount > inventory[name].capacity:
                raise StaleNomination


def _require_numa_fit(nomination: Nomination, locked: LockedNodes) -> None:
    """Check NUMA fit again, because a CPU or device may have been claimed since the victims were chosen."""
    plans, victims, draining = nomination.plans.values(), nomination.victims, nomination.draining_nodes
    selections = [(plan.request, it) for plan in plans for it in plan.selections if it.node.topology]
    after = {selection.node.id: copy.deepcopy(locked[selection.node.id].usage) for _, selection in selections}
    for victim in victims:
        if usage := after.get(victim.node_id):
            usage.add(victim.request.resources, -1)
            usage.assign(victim.assignment, -1)
    for request, selection in selections:
        usage = after[selection.node.id]
        must_fit = selection.node.id not in draining
        if must_fit and (usage.nominated or not selection_fits(selection, usage, request.resources)):
            raise StaleNomination
        usage.add(request.resources)
        usage.assign(selection.assignment)


def _announce_victims(connection: sa.Connection, nomination: Nomination, budgets: set[str], expires_at: float) -> None:
    number, victims = min(nomination.plans), nomination.victims
    names = [victim.instance for victim in victims]
    current_victims = preemptible.add_gang_members(connection, preemptible.find_by_name(connection, names))
    notified, statuses = disruptions.notified_victims(connection, names), disruptions.read_statuses(connection, budgets)
    disrupted = [victim.request for victim in victims if victim.instance not in notified.leaving]
    if set(map(_identity, current_victims)) != set(map(_identity, victims)):
        raise StaleNomination
    if not notified.overdue.isdisjoint(names) or DisruptionsAllowed(statuses).broken_by(disrupted):
        raise StaleNomination
    for chunk in chunks(names):
        connection.execute(evictions.delete().where(evictions.c.ticket == number, evictions.c.instance.in_(chunk)))
    rows = [
        {
            "ticket": number,
            "instance": victim.instance,
            "request_id": victim.request_id,
            "victim": encode(Victim(victim.instance, victim.host, victim.request.project, victim.request.priority)),
            "gang_key": victim.request.gang_key,
            "budget_key": (key := victim.request.budget_key),
            "members": statuses[key].members if key in statuses else 0,
            "expires_at": expires_at,
        }
        for victim in victims
    ]
    connection.execute(evictions.insert(), rows)
    [ticket] = tickets.to_tickets(connection, tickets.by_numbers(connection, [number]))
    notifications.post(connection, [tickets.with_victims(ticket, names)], "preemption.announced")


def _identity(placed: PlacedInstance) -> tuple[str, str, int, bytes]:
    # A shape is a request without its id and instance names.
    return placed.instance, placed.request_id, placed.node_id, placed.request.shape
