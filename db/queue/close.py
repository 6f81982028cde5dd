"""The ways in which a ticket ends without being placed, and the end of a hold's time."""

from collections.abc import Mapping, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.queue import disruptions, nominations, notifications, tickets
from shardsched.db.queue.tickets import IS_OPEN, TicketRow
from shardsched.db.schema import evictions, reservations, ticket_instances
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import Database, chunks, rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.decision import Failed, Placed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.queue.tickets import Ticket, TicketStatus

_ROWS_AT_ONCE: Final = 5000
_IS_OVERDUE = (table.c.due_at <= Now()) & (table.c.status == TicketStatus.GATHERING.value)
_LAPSED = sa.select(reservations.c.ticket).where(reservations.c.expires_at <= Now())
_ANYTHING_DUE = sa.select(sa.exists().where(_IS_OVERDUE), _LAPSED.exists())


def cancel(connection: sa.Connection, names: Sequence[str], gang_timeout: float) -> list[Ticket]:
    """Withdraw those that are open, and say how each then stands."""
    head = tickets.take_head(connection)
    numbers = [stub.number for stub in tickets.named(connection, names).values() if stub.status.is_open]
    _close(connection, head, dict.fromkeys(numbers), gang_timeout)
    return tickets.outcomes(connection, names)


def settle(connection: sa.Connection, answers: Mapping[int, Placed | Failed], gang_timeout: float) -> None:
    """End tickets whose instances were placed some other way, or never can be."""
    _close(connection, tickets.take_head(connection), answers, gang_timeout)


def expire(database: Database) -> None:
    """Time out incomplete gangs, and end the holds whose time is up."""
    any_overdue, any_lapsed = database.read(lambda connection: connection.execute(_ANYTHING_DUE).one())
    if any_overdue:
        database.write(_time_out)
    if any_lapsed:
        database.write(_lapse)


def forget(database: Database, kept_seconds: float) -> None:
    """Delete the oldest outcomes. A gang's members end at one moment, and so go together."""
    now = database.read(read_clock)
    is_old = table.c.finished_at < now - kept_seconds
    cut_at = sa.select(table.c.finished_at).where(is_old).order_by(table.c.finished_at).offset(_ROWS_AT_ONCE).limit(1)

    def delete(connection: sa.Connection) -> None:
        tickets.take_head(connection)
        cut = connection.scalar(cut_at)
        going = sa.select(table.c.number).where(is_old if cut is None else table.c.finished_at <= cut)
        for numbers in chunks(connection.scalars(going).all()):
            connection.execute(ticket_instances.delete().where(ticket_instances.c.ticket.in_(numbers)))
            connection.execute(table.delete().where(table.c.number.in_(numbers)))

    is_forgotten = evictions.c.expires_at < now - max(kept_seconds, disruptions.REMEMBERED_SECONDS)
    any_old = sa.select(sa.exists().where(is_old), sa.exists().where(is_forgotten))
    any_tickets, any_victims = database.read(lambda connection: connection.execute(any_old).one())
    if any_tickets:
        database.write(delete)
    if any_victims:
        database.write(lambda connection: connection.execute(evictions.delete().where(is_forgotten)))


def _close(
    connection: sa.Connection,
    head: tickets.QueueHead,
    endings: Mapping[int, Placed | Failed | None],
    gang_timeout: float,
) -> None:
    """None cancels. What is left of a gang gathers again."""
    keys = {key for (key,) in rows_among(connection, sa.select(table.c.gang_key), table.c.number, list(endings)) if key}
    mates = rows_among(connection, sa.select(table.c.number).where(IS_OPEN), table.c.gang_key, list(keys))
    still_open = [stub for stub in tickets.lock(connection, {*endings, *(n for (n,) in mates)}) if stub.status.is_open]
    ended = [_ended(stub, endings[stub.number], head.now) for stub in still_open if stub.number in endings]
    broken = {stub.request.gang_key for stub in ended if stub.request.gang}
    bereft = [
        stub._replace(status=TicketStatus.GATHERING, due_at=head.now + gang_timeout, decision=None)
        for stub in still_open
        if stub.number not in endings and stub.status is TicketStatus.WAITING and stub.request.gang_key in broken
    ]
    tickets.save(connection, ended + bereft, head.version)
    notifications.post(connection, (stub.ticket(head.now) for stub in ended))
    nominations.release(connection, [stub.number for stub in ended + bereft])


def _ended(stub: TicketRow, ending: Placed | Failed | None, now: float) -> TicketRow:
    status = {Placed: TicketStatus.PLACED, type(None): TicketStatus.CANCELLED}.get(type(ending), TicketStatus.ERROR)
    return stub._replace(status=status, due_at=None, finished_at=now, decision=ending)


def _time_out(connection: sa.Connection) -> None:
    head, ended = tickets.take_head(connection), []
    for members in tickets.by_gang(tickets.read(connection, _IS_OVERDUE)):
        name, size = (gang.name, gang.size) if (gang := members[0].request.gang) else ("", 0)
        message = (
            f"only {len(members)} of the {size} members of the gang {quoted(name)} came in time ([queue] gang_timeout)"
        )
        failure = Failed(ErrorCode.DEADLINE_EXCEEDED, message)
        ended += [_ended(stub, failure, head.now)._replace(status=TicketStatus.TIMED_OUT) for stub in members]
    tickets.save(connection, ended, head.version)
    notifications.post(connection, (stub.ticket(head.now) for stub in ended))


def _lapse(connection: sa.Connection) -> None:
    stubs = tickets.lock(connection, set(connection.scalars(_LAPSED)))
    now = read_clock(connection)
    holds = [hold for hold in nominations.read(connection, [stub.number for stub in stubs]) if hold.expires_at <= now]
    drained = {hold.ticket for hold in holds if not hold.preempts}
    tickets.save(connection, [stub._replace(due_at=now) for stub in stubs if stub.number in drained])
    preempting = {hold.ticket for hold in holds if hold.preempts}
    told = tickets.described(connection, [stub for stub in stubs if stub.number in preempting])
    notifications.post(connection, (ticket for ticket in told if ticket.victims), "preemption.expired")
    nominations.release(connection, drained | preempting)
