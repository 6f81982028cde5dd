"""Summarizes the queue for operators, and audits its nominations (reserved capacity), gangs and victims."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.documents import decode_usage
from shardsched.db.queue import disruptions, nominations, tickets
from shardsched.db.queue.tickets import IS_OPEN
from shardsched.db.reporting.audit import Finding
from shardsched.db.reporting.placed_instances import IS_PROVISIONAL
from shardsched.db.schema import claims, nodes, notices, reservations
from shardsched.db.schema import tickets as table
from shardsched.db.sql.dialects import read_clock
from shardsched.model.queue.tickets import Ticket, TicketStatus

_TICKETS_SHOWN = 12
_OUTCOMES_SAMPLED = 1000
# The audit reports a nomination that still exists this long after it expired. Workers normally end it within seconds.
_OVERDUE_SECONDS = 60


class QueueSummary(NamedTuple):
    waiting: int  # Tickets (queued requests) that wait for capacity.
    gathering: int  # Tickets whose gang is incomplete.
    nominated: int  # Tickets that have capacity reserved.
    leaving_victims: int  # Preemption victims that are still placed, and still have time to stop.
    unsent_notifications: int  # The number of rows in the table of unsent notifications.
    oldest_seconds: float  # The age of the oldest open ticket.
    typical_wait: float | None  # The median time from submission to placement, among the latest outcomes.
    first_tickets: list[Ticket]  # The tickets with nominations, followed by the oldest open tickets.


def summary(connection: sa.Connection) -> QueueSummary:
    counting = sa.select(table.c.status, sa.func.count()).where(IS_OPEN).group_by(table.c.status)
    counts = dict(connection.execute(counting).all())
    nominated = sorted(set(connection.scalars(sa.select(reservations.c.ticket))))
    oldest = tickets.read(connection, IS_OPEN, limit=_TICKETS_SHOWN)
    shown = {row.number: row for row in (*tickets.by_numbers(connection, nominated[:_TICKETS_SHOWN]), *oldest)}
    finished_at = table.c.finished_at
    ended = sa.select(table.c.status, finished_at - table.c.submitted_at).where(finished_at.is_not(None))
    latest = connection.execute(ended.order_by(finished_at.desc()).limit(_OUTCOMES_SAMPLED))
    waits = [seconds for status, seconds in latest if status == TicketStatus.PLACED]
    return QueueSummary(
        counts.get(TicketStatus.WAITING, 0),
        counts.get(TicketStatus.GATHERING, 0),
        len(nominated),
        len(disruptions.notified_victims(connection).leaving),
        connection.execute(sa.select(sa.func.count()).select_from(notices)).scalar_one(),
        read_clock(connection) - oldest[0].submitted_at if oldest else 0.0,
        statistics.median(waits) if waits else None,
        tickets.to_tickets(connection, list(shown.values())[:_TICKETS_SHOWN]),
    )


def findings(connection: sa.Connection) -> list[Finding]:
    return [*_check_nominations(connection), *_check_gangs(connection), *_check_victims(connection)]


def _check_nominations(connection: sa.Connection) -> Iterator[Finding]:
    nominated, now = nominations.read(connection), read_clock(connection)
    recounted: dict[int, Counter[str]] = {}
    for capacity in nominated:
        recounted.setdefault(capacity.node_id, Counter()).update(capacity.amounts)
    # In a node's stored usage, the nominated amounts are under the JSON key "held".
    has_nomination = nodes.c.usage.contains('"held"') | nodes.c.id.in_(sa.select(reservations.c.node_id))
    query = sa.select(nodes.c.id, nodes.c.host, nodes.c.usage).where(has_nomination)
    for node_id, host, usage in connection.execute(query):
        stored = decode_usage(usage).nominated
        actual = {name: amount for name, amount in recounted.get(node_id, Counter()).items() if amount > 0}
        if stored != actual:
            message = f"the host {host} records {stored} as reserved, but queued requests have reserved {actual} on it"
            yield Finding("fault", "held", host, message)
    rows = {row.number: row for row in tickets.by_numbers(connection, {capacity.ticket for capacity in nominated})}
    for number, expires_at in {capacity.ticket: capacity.expires_at for capacity in nominated}.items():
        name = rows[number].request.id if number in rows else f"ticket {number}"
        if number not in rows or rows[number].status is not TicketStatus.WAITING:
            yield Finding("fault", "held", name, f"capacity is reserved for {name}, which is no longer waiting")
        elif expires_at < now - _OVERDUE_SECONDS:
            message = f"the reservation of {name} has expired, and ends when the queue next runs"
            yield Finding("notice", "held", name, message)


def _check_gangs(connection: sa.Connection) -> Iterator[Finding]:
    """Report the gangs whose members did not all change status together.

    Members that changed status in one transaction have the same `finished_at`.
    """
    is_open_or_placed = table.c.status.in_([*tickets.OPEN, TicketStatus.PLACED.value])
    by_transition: dict[tuple[object, ...], list[tickets.TicketRow]] = {}
    for row in tickets.read(connection, table.c.gang_key.is_not(None), is_open_or_placed):
        by_transition.setdefault((row.request.gang_key, row.status, row.finished_at), []).append(row)
    for members in by_transition.values():
        gang, status = members[0].request.gang, members[0].status
        # It is a fault if a complete gang is still gathering, or if an incomplete gang has stopped gathering.
        if gang and (len(members) == gang.size) == (status is TicketStatus.GATHERING):
            message = f"the gang {gang.name} has {len(members)} of its {gang.size} members {status.value}"
            yield Finding("fault", "gang", gang.name, message)
    is_claim_of_ticket = (claims.c.gang_key == table.c.gang_key) & (claims.c.request_id == table.c.request_id)
    # A claim is `excused` if it was made without the placement rules, as for an adopted instance. It is
    # provisional while it waits for the permit and bind plugins.
    is_claimed = sa.exists().where(is_claim_of_ticket, ~IS_PROVISIONAL, ~claims.c.excused)
    for row in tickets.read(connection, IS_OPEN, table.c.gang_key.is_not(None), is_claimed):
        message = f"{row.request.id} has a claim, though its gang is still {row.status.value}"
        yield Finding("fault", "gang", row.request.id, message)


def _check_victims(connection: sa.Connection) -> Iterator[Finding]:
    for instance in sorted(disruptions.notified_victims(connection).overdue):
        yield Finding("notice", "victim", instance, f"{instance} was preempted, and was not released in time")
