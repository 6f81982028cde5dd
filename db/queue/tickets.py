"""Reading, locking and rewriting tickets."""

from collections.abc import Collection, Iterable, Mapping, Sequence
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
from shardsched.model.request import Request

OPEN: Final = (TicketStatus.GATHERING.value, TicketStatus.WAITING.value)
IS_OPEN: Final = tickets.c.status.in_(OPEN)

_ROWS_PER_UPDATE = 250
_decode_request = msgspec.json.Decoder(Request).decode
_decode_decision = msgspec.json.Decoder(Decision).decode
_decode_victim = msgspec.json.Decoder(Victim).decode
_HELD = sa.select(reservations.c.ticket, nodes.c.host, reservations.c.expires_at).join_from(
    reservations, nodes, reservations.c.node_id == nodes.c.id
)
_VICTIMS = sa.select(evictions.c.ticket, evictions.c.victim, IS_STILL_PLACED).order_by(evictions.c.instance)


class QueueHead(NamedTuple):
    version: int
    issued: int
    now: float


class TicketRow(NamedTuple):
    """A row of `tickets`, decoded."""

    number: int
    status: TicketStatus
    request: Request
    submitted_at: float
    due_at: float | None = None
    finished_at: float | None = None
    attempts: int = 0
    decision: Decision | None = None

    def ticket(self, now: float, **details: Any) -> Ticket:
        request, decision = self.request, self.decision
        told: dict[str, Any] = {}
        if isinstance(decision, Placed):
            told = {"shard": decision.shard, "placements": decision.placements}
        elif decision:
            funnel = decision.funnel if isinstance(decision, Refused) else ()
            told = {"shard": decision.shard, "error": decision.error, "message": decision.message, "funnel": funnel}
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
            **told | details,
        )


def encode_request(request: Request) -> str:
    """With its resources in the order that they were given, which the funnel follows."""
    return msgspec.json.encode(request).decode()


def take_head(connection: sa.Connection) -> QueueHead:
    """Keep others from adding or withdrawing tickets, and get the version to stamp this transaction's with."""
    connection.execute(queue_head.update().values(version=plus_one(queue_head.c.version)))
    return QueueHead(*connection.execute(sa.select(queue_head.c.version, queue_head.c.issued, Now())).one())


def lock(connection: sa.Connection, numbers: Collection[int]) -> list[TicketRow]:
    """The rows are changed, not just locked, for Galera's sake."""
    for some in chunks(sorted(numbers)):
        connection.execute(tickets.update().where(tickets.c.number.in_(some)).values(turns=plus_one(tickets.c.turns)))
    return numbered(connection, numbers)


def lock_waiting(connection: sa.Connection, numbers: Collection[int]) -> set[int]:
    return {stub.number for stub in lock(connection, numbers) if stub.status is TicketStatus.WAITING}


def save(connection: sa.Connection, stubs: Sequence[TicketRow], version: int | None = None) -> None:
    """Rewrite locked tickets. A runner other than this one learns of it at once only if they get a `version`."""
    stamp = {} if version is None else {"version": version}
    rows = [
        {
            "number": stub.number,
            "status": stub.status.value,
            "due_at": stub.due_at,
            "finished_at": stub.finished_at,
            "attempts": stub.attempts,
            "decision": stub.decision and encode(stub.decision),
            **stamp,
        }
        for stub in stubs
    ]
    for some in chunks(rows, _ROWS_PER_UPDATE):
        _update(connection, some)


def record_refusals(connection: sa.Connection, refusals: Mapping[int, Refused | Failed]) -> set[int]:
    """Count an attempt of each, and say which are no longer waiting."""
    waiting = [stub for stub in lock(connection, refusals) if stub.status is TicketStatus.WAITING]
    save(connection, [stub._replace(attempts=stub.attempts + 1, decision=refusals[stub.number]) for stub in waiting])
    return refusals.keys() - {stub.number for stub in waiting}


def read(connection: sa.Connection, *conditions: Any, limit: int | None = None) -> list[TicketRow]:
    """In one statement, and oldest first."""
    return _stubs(connection.execute(sa.select(tickets).where(*conditions).order_by(tickets.c.number).limit(limit)))


def among(
    connection: sa.Connection, column: sa.Column[Any], values: Iterable[Any], *conditions: Any
) -> list[TicketRow]:
    rows = rows_among(connection, sa.select(tickets).where(*conditions), column, list(values))
    return _stubs(sorted(rows, key=lambda row: row.number))


def numbered(connection: sa.Connection, numbers: Collection[int]) -> list[TicketRow]:
    return among(connection, tickets.c.number, numbers)


def of_instances(connection: sa.Connection, instances: Sequence[str]) -> dict[str, TicketRow]:
    """The latest ticket of each instance that has one."""
    numbers = dict(rows_among(connection, sa.select(ticket_instances), ticket_instances.c.instance, instances))
    found = {stub.number: stub for stub in numbered(connection, set(numbers.values()))}
    return {instance: found[number] for instance, number in numbers.items() if number in found}


def named(connection: sa.Connection, names: Sequence[str]) -> dict[str, TicketRow]:
    """For each name, the latest ticket of the request with that id, or else of that instance."""
    by_id = {stub.request.id: stub for stub in among(connection, tickets.c.request_id, names)}
    return of_instances(connection, [name for name in names if name not in by_id]) | by_id


def outcomes(connection: sa.Connection, names: Sequence[str]) -> list[Ticket]:
    found = named(connection, names)
    told = dict(zip(found, described(connection, list(found.values())), strict=True))
    return [told.get(name) or Ticket(status=TicketStatus.UNKNOWN, id=name) for name in names]


def concerning(connection: sa.Connection, name: str) -> list[Ticket]:
    """The ticket of the request or instance, and those that took the instance as a victim, oldest first."""
    preemptors = connection.scalars(sa.select(evictions.c.ticket).where(evictions.c.instance == name)).all()
    own = [stub.number for stub in named(connection, [name]).values()]
    return described(connection, numbered(connection, {*own, *preemptors}))


def with_victims(ticket: Ticket, names: Collection[str]) -> Ticket:
    """The ticket with only those of its victims."""
    wanted = set(names)
    return msgspec.structs.replace(ticket, victims=tuple(each for each in ticket.victims if each.instance in wanted))


def waiters(connection: sa.Connection) -> list[Waiter]:
    return [waiter_of(members) for members in by_gang(read(connection, IS_OPEN))]


def by_gang(stubs: Iterable[TicketRow]) -> list[list[TicketRow]]:
    """Open tickets as they wait: the members of a gang together, and each other one alone."""
    together: dict[object, list[TicketRow]] = {}
    for stub in stubs:
        together.setdefault(stub.request.gang_key or stub.number, []).append(stub)
    return list(together.values())


def waiter_of(members: Sequence[TicketRow]) -> Waiter:
    requests = tuple(stub.request for stub in members)
    return Waiter(members[0].number, max(request.priority for request in requests), requests[0].project, requests)


def described(connection: sa.Connection, stubs: Sequence[TicketRow]) -> list[Ticket]:
    """With their held room, their victims, and how far their gangs have come."""
    if not stubs:
        return []
    now, numbers = read_clock(connection), [stub.number for stub in stubs]
    details: dict[int, dict[str, Any]] = {number: {} for number in numbers}
    for number, host, until in sorted(rows_among(connection, _HELD, reservations.c.ticket, numbers)):
        details[number] |= {"held": (*details[number].get("held", ()), host), "held_until": until}
    victims: dict[int, list[Victim]] = {}
    for number, text, is_placed in rows_among(connection, _VICTIMS, evictions.c.ticket, numbers):
        victims.setdefault(number, []).append(msgspec.structs.replace(_decode_victim(text), released=not is_placed))
    gathering = [stub for stub in stubs if stub.status is TicketStatus.GATHERING]
    counts = sa.select(tickets.c.gang_key, sa.func.count()).where(IS_OPEN).group_by(tickets.c.gang_key)
    arrived = dict(rows_among(connection, counts, tickets.c.gang_key, list({s.request.gang_key for s in gathering})))
    for stub in gathering:
        size, left = stub.request.gang and stub.request.gang.size, max(0.0, (stub.due_at or now) - now)
        message = f"its gang has {arrived.get(stub.request.gang_key)} of {size} members, and times out in {left:.0f} s"
        details[stub.number]["message"] = message
    return [stub.ticket(now, victims=tuple(victims.get(stub.number, ())), **details[stub.number]) for stub in stubs]


def _update(connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    """One statement, where MySQL's driver would send one a row. Built by hand, as `node_locks.save_usage` is."""
    marker = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    settings, values = [], []
    for name in rows[0].keys() - {"number"}:
        column = [row[name] for row in rows]
        if column.count(column[0]) == len(rows):
            settings.append(f"{name} = {marker}")
            values.append(column[0])
        else:
            branches = " ".join(f"WHEN {row['number']:d} THEN {marker}" for row in rows)
            settings.append(f"{name} = CASE number {branches} ELSE {name} END")
            values += column
    listed = ", ".join(f"{row['number']:d}" for row in rows)
    connection.exec_driver_sql(f"UPDATE tickets SET {', '.join(settings)} WHERE number IN ({listed})", tuple(values))


def _stubs(rows: Iterable[Any]) -> list[TicketRow]:
    return [
        TicketRow(
            row.number,
            TicketStatus(row.status),
            _decode_request(row.request),
            row.submitted_at,
            row.due_at,
            row.finished_at,
            row.attempts,
            row.decision and _decode_decision(row.decision),
        )
        for row in rows
    ]
