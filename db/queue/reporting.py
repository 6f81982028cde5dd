"""The queue as operators see it: its size, and whether it keeps its promises."""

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
# Workers end a hold within 20 s of its time, if no router does.
_OVERDUE_SECONDS = 60


class QueueSummary(NamedTuple):
    """`holding` counts tickets with held room, and `leaving` the victims that have not gone yet.

    `first` are the oldest open tickets, those with held room before the others. `typical_wait` is the median time
    from submit to placement, among the latest outcomes.
    """

    waiting: int
    gathering: int
    holding: int
    leaving: int
    unsent: int
    oldest_seconds: float
    typical_wait: float | None
    first: list[Ticket]


def summary(connection: sa.Connection) -> QueueSummary:
    counting = sa.select(table.c.status, sa.func.count()).where(IS_OPEN).group_by(table.c.status)
    counts = dict(connection.execute(counting).all())
    holding = sorted(set(connection.scalars(sa.select(reservations.c.ticket))))
    oldest = tickets.read(connection, IS_OPEN, limit=_TICKETS_SHOWN)
    shown = {stub.number: stub for stub in (*tickets.numbered(connection, holding[:_TICKETS_SHOWN]), *oldest)}
    ended = sa.select(table.c.status, table.c.finished_at - table.c.submitted_at).where(
        table.c.finished_at.is_not(None)
    )
    latest = connection.execute(ended.order_by(table.c.finished_at.desc()).limit(_OUTCOMES_SAMPLED))
    waits = [seconds for status, seconds in latest if status == TicketStatus.PLACED]
    return QueueSummary(
        counts.get(TicketStatus.WAITING, 0),
        counts.get(TicketStatus.GATHERING, 0),
        len(holding),
        len(disruptions.notified(connection).leaving),
        connection.execute(sa.select(sa.func.count()).select_from(notices)).scalar_one(),
        read_clock(connection) - oldest[0].submitted_at if oldest else 0.0,
        statistics.median(waits) if waits else None,
        tickets.described(connection, list(shown.values())[:_TICKETS_SHOWN]),
    )


def findings(connection: sa.Connection) -> list[Finding]:
    return [*_of_holds(connection), *_of_gangs(connection), *_of_victims(connection)]


def _of_holds(connection: sa.Connection) -> Iterator[Finding]:
    holds, now = nominations.read(connection), read_clock(connection)
    recounted: dict[int, Counter[str]] = {}
    for hold in holds:
        recounted.setdefault(hold.node_id, Counter()).update(hold.amounts)
    stated = nodes.c.usage.contains('"held"') | nodes.c.id.in_(sa.select(reservations.c.node_id))
    for node_id, host, usage in connection.execute(sa.select(nodes.c.id, nodes.c.host, nodes.c.usage).where(stated)):
        if (stored := decode_usage(usage).held) != (actual := dict(+recounted.get(node_id, Counter()))):
            message = f"the host {host} is recorded as keeping {stored} for queued requests, but they hold {actual}"
            yield Finding("fault", "held", host, message)
    stubs = {stub.number: stub for stub in tickets.numbered(connection, {hold.ticket for hold in holds})}
    for number, expires_at in {hold.ticket: hold.expires_at for hold in holds}.items():
        name = stubs[number].request.id if number in stubs else f"ticket {number}"
        if number not in stubs or stubs[number].status is not TicketStatus.WAITING:
            yield Finding("fault", "held", name, f"room is held for {name}, which is not waiting for any")
        elif expires_at < now - _OVERDUE_SECONDS:
            yield Finding("notice", "held", name, f"the hold of {name} has expired, and ends when the queue next runs")


def _of_gangs(connection: sa.Connection) -> Iterator[Finding]:
    """The members of a gang change their status in one transaction, and so at one moment."""
    lasting = table.c.status.in_([*tickets.OPEN, TicketStatus.PLACED.value])
    moments: dict[tuple[object, ...], list[tickets.TicketRow]] = {}
    for stub in tickets.read(connection, table.c.gang_key.is_not(None), lasting):
        moments.setdefault((stub.request.gang_key, stub.status, stub.finished_at), []).append(stub)
    for members in moments.values():
        gang, status = members[0].request.gang, members[0].status
        if gang and (len(members) == gang.size) == (status is TicketStatus.GATHERING):
            message = f"the gang {gang.name} has {len(members)} of its {gang.size} members {status.value}"
            yield Finding("fault", "gang", gang.name, message)
    is_claimed = sa.exists().where(
        claims.c.gang_key == table.c.gang_key,
        claims.c.request_id == table.c.request_id,
        ~IS_PROVISIONAL,
        ~claims.c.excused,
    )
    for stub in tickets.read(connection, IS_OPEN, table.c.gang_key.is_not(None), is_claimed):
        message = f"{stub.request.id} has a claim, though its gang is still {stub.status.value}"
        yield Finding("fault", "gang", stub.request.id, message)


def _of_victims(connection: sa.Connection) -> Iterator[Finding]:
    for instance in sorted(disruptions.notified(connection).spared):
        yield Finding("notice", "victim", instance, f"{instance} was preempted, and was not released in time")
