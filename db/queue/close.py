"""Closes tickets (queued requests) that the queue does not place, and ends their nominations.

A nomination is capacity that is set aside for a ticket. Nominations are stored in the table `reservations`.
"""

from collections.abc import Mapping, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.queue import disruptions, nominations, notifications, tickets
from shardsched.db.queue.tickets import IS_OPEN, QueueCounters, TicketRow
from shardsched.db.schema import evictions, reservations, ticket_instances
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import Database, delete_among, rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.decision import Failed, Placed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.queue.tickets import Ticket, TicketStatus

_Outcome = Placed | Failed | None

_MAX_DELETED: Final = 5000
# True for the ticket of a gang whose members did not all arrive in time.
_IS_OVERDUE = (table.c.due_at <= Now()) & (table.c.status == TicketStatus.GATHERING.value)
_EXPIRED_NOMINATIONS = sa.select(reservations.c.ticket).where(reservations.c.expires_at <= Now())
_ANYTHING_DUE = sa.select(sa.exists().where(_IS_OVERDUE), _EXPIRED_NOMINATIONS.exists())


def cancel(connection: sa.Connection, names: Sequence[str], gang_timeout: float) -> list[Ticket]:
    """Cancel the named tickets that are open, and return the resulting state of every named ticket."""
    counters = tickets.lock_counters(connection)
    numbers = [row.number for row in tickets.by_id_or_instance(connection, names).values() if row.status.is_open]
    _close(connection, counters, dict.fromkeys(numbers), gang_timeout)
    return tickets.outcomes(connection, names)


def finish(connection: sa.Connection, results: Mapping[int, Placed | Failed], gang_timeout: float) -> None:
    """End tickets whose instances were placed in some other way, or can never be placed."""
    _close(connection, tickets.lock_counters(connection), results, gang_timeout)


def expire(database: Database) -> None:
    """Time out incomplete gangs, and end expired nominations."""
    any_overdue, any_expired = database.read(lambda connection: connection.execute(_ANYTHING_DUE).one())
    if any_overdue:
        database.write(_time_out)
    if any_expired:
        database.write(_expire_nominations)


def delete_old(database: Database, kept_seconds: float) -> None:
    """Delete the tickets that finished more than `kept_seconds` ago, and old records of preemption victims.

    One call deletes at most about _MAX_DELETED tickets.
    """
    now = database.read(read_clock)
    is_old = table.c.finished_at < now - kept_seconds
    # A gang's members that ended together have the same `finished_at`. The deletion stops at a `finished_at` value, not
    # at an exact count, so that it deletes those members together.
    old_times = sa.select(table.c.finished_at).where(is_old).order_by(table.c.finished_at)

    def delete(connection: sa.Connection) -> None:
        tickets.lock_counters(connection)
        cutoff = connection.scalar(old_times.offset(_MAX_DELETED).limit(1))
        old_tickets = sa.select(table.c.number).where(is_old if cutoff is None else table.c.finished_at <= cutoff)
        numbers = connection.scalars(old_tickets).all()
        delete_among(connection, ticket_instances.c.ticket, numbers)
        delete_among(connection, table.c.number, numbers)

    is_old_victim = evictions.c.expires_at < now - max(kept_seconds, disruptions.MISSING_SECONDS)
    any_old = sa.select(sa.exists().where(is_old), sa.exists().where(is_old_victim))
    any_tickets, any_victims = database.read(lambda connection: connection.execute(any_old).one())
    if any_tickets:
        database.write(delete)
    if any_victims:
        database.execute(evictions.delete().where(is_old_victim))


def _close(
    connection: sa.Connection, counters: QueueCounters, outcomes: Mapping[int, _Outcome], gang_timeout: float
) -> None:
    """End the tickets. An outcome of None means cancelled. If a gang loses a member, it waits for a replacement."""
    keys = {key for (key,) in rows_among(connection, sa.select(table.c.gang_key), table.c.number, outcomes) if key}
    gang_members = rows_among(connection, sa.select(table.c.number).where(IS_OPEN), table.c.gang_key, keys)
    locked = tickets.lock(connection, {*outcomes, *(number for (number,) in gang_members)})
    still_open = [row for row in locked if row.status.is_open]
    ended = [_ended(row, outcomes[row.number], counters.now) for row in still_open if row.number in outcomes]
    broken_gangs = {row.request.gang_key for row in ended if row.request.gang}
    regathering = [
        row._replace(status=TicketStatus.GATHERING, due_at=counters.now + gang_timeout, decision=None)
        for row in still_open
        if row.number not in outcomes and row.status is TicketStatus.WAITING and row.request.gang_key in broken_gangs
    ]
    tickets.save(connection, ended + regathering, counters.version)
    notifications.post(connection, (row.to_ticket(counters.now) for row in ended))
    nominations.release(connection, [row.number for row in ended + regathering])


def _ended(row: TicketRow, outcome: _Outcome, now: float) -> TicketRow:
    status = {Placed: TicketStatus.PLACED, type(None): TicketStatus.CANCELLED}.get(type(outcome), TicketStatus.ERROR)
    return row._replace(status=status, due_at=None, finished_at=now, decision=outcome)


def _time_out(connection: sa.Connection) -> None:
    counters = tickets.lock_counters(connection)
    ended = []
    for members in tickets.by_gang(tickets.read(connection, _IS_OVERDUE)):
        name, size = (gang.name, gang.size) if (gang := members[0].request.gang) else ("", 0)
        message = f"only {len(members)} of {size} members of the gang {quoted(name)} came within [queue] gang_timeout"
        failure = Failed(ErrorCode.DEADLINE_EXCEEDED, message)
        ended += [_ended(row, failure, counters.now)._replace(status=TicketStatus.TIMED_OUT) for row in members]
    tickets.save(connection, ended, counters.version)
    notifications.post(connection, (row.to_ticket(counters.now) for row in ended))


def _expire_nominations(connection: sa.Connection) -> None:
    rows = tickets.lock(connection, set(connection.scalars(_EXPIRED_NOMINATIONS)))
    now = read_clock(connection)
    all_nominations = nominations.read(connection, [row.number for row in rows])
    expired = [nomination for nomination in all_nominations if nomination.expires_at <= now]
    non_preemptors = {nomination.ticket for nomination in expired if not nomination.preempts}
    # A ticket that does not preempt gets a nomination only after a long wait. Restart that wait. For a WAITING ticket,
    # `due_at` is not a deadline but the time from which the wait is measured.
    tickets.save(connection, [row._replace(due_at=now) for row in rows if row.number in non_preemptors])
    preemptors = {nomination.ticket for nomination in expired if nomination.preempts}
    preemptor_tickets = tickets.to_tickets(connection, [row for row in rows if row.number in preemptors])
    notifications.post(connection, (ticket for ticket in preemptor_tickets if ticket.victims), "preemption.expired")
    nominations.release(connection, non_preemptors | preemptors)
