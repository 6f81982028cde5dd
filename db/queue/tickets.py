"""Reads, locks and updates tickets. A ticket is the record of one request that was submitted to the queue."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.documents import encode
from shardsched.db.queue.disruptions import IS_STILL_PLACED
from shardsched.db.schema import evictions, nodes, queue_head, reservations, ticket_instances, tickets
from shardsched.db.sql.database import chunks, rows_among
from shardsched.db.sql.dialects import Now, plus_one, read_clock
from shardsched.model.decision import Decision, Failed, Placed, Refused
from shardsched.model.queue.tickets import Ticket, TicketStatus, Victim, Waiter
from shardsched.model.requests.request import Request

# A ticket is GATHERING until all the requests of its gang have been submitted.
OPEN: Final = (TicketStatus.GATHERING.value, TicketStatus.WAITING.value)
IS_OPEN: Final = tickets.c.status.in_(OPEN)

TicketAndRequest = tuple[Ticket, Request]

_ROWS_PER_UPDATE = 250
_decode_request = msgspec.json.Decoder(Request).decode
_decode_decision = msgspec.json.Decoder(Decision).decode
_decode_victim = msgspec.json.Decoder(Victim).decode
_NOMINATED_HOSTS = sa.select(reservations.c.ticket, nodes.c.host, reservations.c.expires_at).join_from(
    reservations, nodes, reservations.c.node_id == nodes.c.id
)
_VICTIMS = sa.select(evictions.c.ticket, evictions.c.victim, IS_STILL_PLACED).order_by(evictions.c.instance)


class QueueCounters(NamedTuple):
    """The queue's counters, from the single row of the table `queue_head`. `now` is when that row was locked."""

    version: int  # The queue's version, which this transaction gives to the tickets that it changes.
    last_number: int  # The number of the last ticket.
    now: float


class TicketRow(NamedTuple):
    number: int
    status: TicketStatus
    request: Request
    submitted_at: float
    due_at: float | None = None
    finished_at: float | None = None
    attempts: int = 0
    decision: Decision | None = None

    def to_ticket(self, now: float, **details: Any) -> Ticket:
        request, decision = self.request, self.decision
        fields: dict[str, Any] = {}
        if isinstance(decision, Placed):
            fields = {"shard": decision.shard, "placements": decision.placements}
        elif decision:
            funnel = decision.funnel if isinstance(decision, Refused) else ()  # The host count after each filter.
            fields = {"shard": decision.shard, "error": decision.error, "message": decision.message, "funnel": funnel}
        return Ticket(
            status=self.status,
            id=request.id,
            instances=request.instances,
            resources=request.resources,
            project=request.project,
            priority=request.priority,
            gang=request.gang,
            submitted_at=self.submitted_at,
            wait_seconds=max(0.0, (self.finished_at or now) - self.submitted_at),
            attempts=self.attempts,
            **fields | details,
        )


_ROWS = sa.select(*(tickets.c[name] for name in TicketRow._fields))


def mutable_columns(row: TicketRow) -> dict[str, Any]:
    """Return the ticket's number, and the columns that can change after its submission."""
    times = {"due_at": row.due_at, "finished_at": row.finished_at}
    decision = row.decision and encode(row.decision)
    return {"number": row.number, "status": row.status.value, **times, "attempts": row.attempts, "decision": decision}


def lock_counters(connection: sa.Connection) -> QueueCounters:
    """Increment the queue's version, which locks `queue_head` against other submissions and cancellations."""
    connection.execute(queue_head.update().values(version=plus_one(queue_head.c.version)))
    return QueueCounters(*connection.execute(sa.select(queue_head.c.version, queue_head.c.issued, Now())).one())


def lock(connection: sa.Connection, numbers: Collection[int]) -> list[TicketRow]:
    """Lock tickets by updating their rows, because Galera detects only conflicting writes."""
    for chunk in chunks(sorted(numbers)):
        connection.execute(tickets.update().where(tickets.c.number.in_(chunk)).values(turns=plus_one(tickets.c.turns)))
    return by_numbers(connection, numbers)


def lock_waiting(connection: sa.Connection, numbers: Collection[int]) -> set[int]:
    return {row.number for row in lock(connection, numbers) if row.status is TicketStatus.WAITING}


def save(connection: sa.Connection, rows: Sequence[TicketRow], version: int | None = None) -> None:
    """Update locked tickets.

    The router that runs the queue polls for tickets with a newer version. To make it see this change at once, pass the
    `version` from `lock_counters`.
    """
    stamp = {} if version is None else {"version": version}
    for chunk in chunks([mutable_columns(row) | stamp for row in rows], _ROWS_PER_UPDATE):
        _update(connection, chunk)


def record_refusals(connection: sa.Connection, refusals: Mapping[int, Refused | Failed]) -> set[int]:
    """Store each waiting ticket's latest refusal. Return the numbers of the tickets that are no longer waiting."""
    waiting = [row for row in lock(connection, refusals) if row.status is TicketStatus.WAITING]
    save(connection, [row._replace(attempts=row.attempts + 1, decision=refusals[row.number]) for row in waiting])
    return refusals.keys() - {row.number for row in waiting}


def read(connection: sa.Connection, *conditions: Any, limit: int | None = None) -> list[TicketRow]:
    """Read tickets in one statement, oldest first."""
    query = _ROWS.where(*conditions).order_by(tickets.c.number).limit(limit)
    return [_decode_row(row) for row in connection.execute(query)]


def read_where_in(
    connection: sa.Connection, column: sa.Column[Any], values: Iterable[Any], *conditions: Any
) -> list[TicketRow]:
    rows = rows_among(connection, _ROWS.where(*conditions), column, values)
    return [_decode_row(row) for row in sorted(rows, key=itemgetter(0))]


def by_numbers(connection: sa.Connection, numbers: Collection[int]) -> list[TicketRow]:
    return read_where_in(connection, tickets.c.number, numbers)


def of_instances(connection: sa.Connection, instances: Sequence[str]) -> dict[str, TicketRow]:
    """Return the latest ticket of each instance that has one."""
    numbers = dict(rows_among(connection, sa.select(ticket_instances), ticket_instances.c.instance, instances))
    rows = {row.number: row for row in by_numbers(connection, set(numbers.values()))}
    return {instance: rows[number] for instance, number in numbers.items() if number in rows}


def by_id_or_instance(connection: sa.Connection, names: Sequence[str]) -> dict[str, TicketRow]:
    """Return, for each name, the latest ticket of the request with that id, or else of the instance with that name."""
    by_id = {row.request.id: row for row in read_where_in(connection, tickets.c.request_id, names)}
    return of_instances(connection, [name for name in names if name not in by_id]) | by_id


def outcomes(connection: sa.Connection, names: Sequence[str]) -> list[Ticket]:
    rows = by_id_or_instance(connection, names)
    by_name = dict(zip(rows, to_tickets(connection, list(rows.values())), strict=True))
    return [by_name.get(name) or Ticket(status=TicketStatus.UNKNOWN, id=name) for name in names]


def tickets_for(connection: sa.Connection, name: str) -> list[TicketAndRequest]:
    """Return the ticket of a request or instance, and the tickets that preempted the instance, oldest first."""
    preemptors = connection.scalars(sa.select(evictions.c.ticket).where(evictions.c.instance == name)).all()
    numbers = [row.number for row in by_id_or_instance(connection, [name]).values()]
    return _with_requests(connection, by_numbers(connection, {*numbers, *preemptors}))


def failed(connection: sa.Connection) -> list[TicketAndRequest]:
    """Return the tickets that timed out or ended in an error, oldest first."""
    has_failed = tickets.c.status.in_((TicketStatus.TIMED_OUT.value, TicketStatus.ERROR.value))
    return _with_requests(connection, read(connection, has_failed))


def _with_requests(connection: sa.Connection, rows: Sequence[TicketRow]) -> list[TicketAndRequest]:
    return list(zip(to_tickets(connection, rows), (row.request for row in rows), strict=True))


def with_victims(ticket: Ticket, names: Collection[str]) -> Ticket:
    """Return a copy of the ticket that lists only these instances among its victims."""
    name_set = set(names)
    victims = tuple(victim for victim in ticket.victims if victim.instance in name_set)
    return msgspec.structs.replace(ticket, victims=victims)


def waiters(connection: sa.Connection) -> list[Waiter]:
    """Return each open request or gang, in the form that queue-order plugins take."""
    return [waiter_of(members) for members in by_gang(read(connection, IS_OPEN))]


def by_gang(rows: Iterable[TicketRow]) -> list[list[TicketRow]]:
    """Group the tickets by gang. A ticket without a gang forms a group of its own."""
    groups: dict[object, list[TicketRow]] = {}
    for row in rows:
        groups.setdefault(row.request.gang_key or row.number, []).append(row)
    return list(groups.values())


def waiter_of(members: Sequence[TicketRow]) -> Waiter:
    requests = tuple(row.request for row in members)
    return Waiter(members[0].number, max(request.priority for request in requests), requests[0].project, requests)


def to_tickets(connection: sa.Connection, rows: Sequence[TicketRow]) -> list[Ticket]:
    """Convert rows to tickets, with their nominated hosts, their victims and the progress of their gangs."""
    if not rows:
        return []
    now = read_clock(connection)
    numbers = [row.number for row in rows]
    details: dict[int, dict[str, Any]] = {number: {} for number in numbers}
    for number, host, until in sorted(rows_among(connection, _NOMINATED_HOSTS, reservations.c.ticket, numbers)):
        details[number] |= {"held": (*details[number].get("held", ()), host), "held_until": until}
    victims: dict[int, list[Victim]] = {}
    for number, text, is_placed in rows_among(connection, _VICTIMS, evictions.c.ticket, numbers):
        victims.setdefault(number, []).append(msgspec.structs.replace(_decode_victim(text), released=not is_placed))
    gathering = [row for row in rows if row.status is TicketStatus.GATHERING]
    counts = sa.select(tickets.c.gang_key, sa.func.count()).where(IS_OPEN).group_by(tickets.c.gang_key)
    arrived = dict(rows_among(connection, counts, tickets.c.gang_key, {row.request.gang_key for row in gathering}))
    for row in gathering:
        progress = f"{arrived.get(row.request.gang_key)} of {row.request.gang and row.request.gang.size}"
        seconds_left = max(0.0, (row.due_at or now) - now)
        details[row.number]["message"] = f"its gang has {progress} members, and times out in {seconds_left:.0f} s"
    return [row.to_ticket(now, victims=tuple(victims.get(row.number, ())), **details[row.number]) for row in rows]


def _update(connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    """Update rows in one statement, because MySQL's driver would send one for each row."""
    marker = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    assignments, values = [], []
    for name in rows[0].keys() - {"number"}:
        new_values = [row[name] for row in rows]
        if new_values.count(new_values[0]) == len(rows):
            assignments.append(f"{name} = {marker}")
            values.append(new_values[0])
        else:
            branches = " ".join(f"WHEN {row['number']:d} THEN {marker}" for row in rows)
            assignments.append(f"{name} = CASE number {branches} ELSE {name} END")
            values += new_values
    listed = ", ".join(f"{row['number']:d}" for row in rows)
    connection.exec_driver_sql(f"UPDATE tickets SET {', '.join(assignments)} WHERE number IN ({listed})", tuple(values))


def _decode_row(row: Any) -> TicketRow:
    number, status, request, submitted_at, due_at, finished_at, attempts, decision = row
    times, last_decision = (submitted_at, due_at, finished_at), decision and _decode_decision(decision)
    return TicketRow(number, TicketStatus(status), _decode_request(request), *times, attempts, last_decision)
