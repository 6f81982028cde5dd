"""The transaction that accepts requests into the queue."""

from collections.abc import Sequence

import sqlalchemy as sa

from shardsched.db.claims import insert
from shardsched.db.documents import encode
from shardsched.db.queue import tickets
from shardsched.db.queue.tickets import IS_OPEN, TicketRow
from shardsched.db.schema import queue_head, ticket_instances
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import chunks
from shardsched.model import limits
from shardsched.model.decision import Failed, InProgress, Placed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.queue.tickets import Ticket, TicketStatus
from shardsched.model.request import Request


def submit(connection: sa.Connection, requests: Sequence[Request], gang_timeout: float, most_open: int) -> list[Ticket]:
    """The requests must be one batch, as `leading_batch` cuts them."""
    head = tickets.take_head(connection)
    intake = _Intake(connection, requests, head, gang_timeout, most_open)
    # Read after the tickets, so that a request which is placed meanwhile is found in one or the other.
    earlier = insert.find_previous_results(connection, requests)
    answers = [intake.admit(request, answer) for request, answer in zip(requests, earlier, strict=True)]
    stubs = intake.write(connection)
    repeated = [stubs[answer] for answer in answers if isinstance(answer, int) and answer <= head.issued]
    gathering = [stub for stub in stubs.values() if stub.status is TicketStatus.GATHERING]
    detailed = {stub.number: stub for stub in (*repeated, *gathering)}
    described = dict(zip(detailed, tickets.described(connection, list(detailed.values())), strict=True))
    return [
        Ticket.turned_away(answer, request.id)
        if isinstance(answer, Failed)
        else described.get(answer) or stubs[answer].ticket(head.now)
        for request, answer in zip(requests, answers, strict=True)
    ]


class _Intake:
    def __init__(
        self, connection: sa.Connection, requests: Sequence[Request], head: tickets.QueueHead, timeout: float, most: int
    ) -> None:
        self._head, self._gang_timeout, self._most_open = head, timeout, most
        self._by_instance = tickets.of_instances(connection, [name for each in requests for name in each.instances])
        same_id = tickets.among(connection, table.c.request_id, {request.id for request in requests}, IS_OPEN)
        self._by_id = {stub.request.id: stub for stub in same_id}
        self._gangs: dict[str | None, list[TicketRow]] = {}
        for stub in tickets.among(connection, table.c.gang_key, {r.gang_key for r in requests if r.gang}, IS_OPEN):
            self._gangs.setdefault(stub.request.gang_key, []).append(stub)
        self._answered: dict[int, TicketRow] = {}
        self._issued = head.issued
        self._completed: list[int] = []
        self._room = _room(connection, head.issued, len(requests), most)

    def admit(self, request: Request, earlier: Placed | Failed | None) -> int | Failed:
        """The number of the request's ticket."""
        known = [self._by_id.get(request.id), *(self._by_instance.get(name) for name in request.instances)]
        for stub in known:
            if stub and stub.status.is_open:
                return self._repeat(stub) if stub.request.fingerprint == request.fingerprint else _clash(request, stub)
        if isinstance(earlier, Placed):
            last = known[1]
            if last and last.status is TicketStatus.PLACED and last.request.fingerprint == request.fingerprint:
                return self._repeat(last._replace(decision=earlier))
            return self._issue(request, TicketStatus.PLACED, finished_at=self._head.now, decision=earlier).number
        if earlier and not isinstance(earlier, InProgress):
            return earlier
        if self._room <= 0:
            message = f"the queue holds its most, {self._most_open:,} requests ([queue] max_waiting); try again later"
            return Failed(ErrorCode.OVERLOADED, message)
        if objection := self._gang_objection(request):
            return Failed(ErrorCode.CONFLICT, objection)
        self._room -= 1
        return self._join_gang(request) if request.gang else self._issue(request, TicketStatus.WAITING).number

    def write(self, connection: sa.Connection) -> dict[int, TicketRow]:
        """Store the new tickets, and give every one that is an answer."""
        head, completed = self._head, set(self._completed)
        for number in completed & self._answered.keys():
            self._answered[number] = self._answered[number]._replace(status=TicketStatus.WAITING, due_at=None)
        if new := [stub for stub in self._answered.values() if stub.number > head.issued]:
            connection.execute(table.insert(), [_row(stub, head.version) for stub in new])
            rows = [{"instance": name, "ticket": stub.number} for stub in new for name in stub.request.instances]
            if reused := [name for stub in new for name in stub.request.instances if name in self._by_instance]:
                connection.execute(ticket_instances.delete().where(ticket_instances.c.instance.in_(reused)))
            connection.execute(ticket_instances.insert(), rows)
            connection.execute(queue_head.update().values(issued=self._issued))
        for numbers in chunks([number for number in self._completed if number <= head.issued]):
            ready = {"status": TicketStatus.WAITING.value, "due_at": None, "version": head.version}
            connection.execute(table.update().where(table.c.number.in_(numbers)).values(ready))
        return self._answered

    def _repeat(self, stub: TicketRow) -> int:
        self._answered[stub.number] = stub
        return stub.number

    def _issue(self, request: Request, status: TicketStatus, **fields: object) -> TicketRow:
        self._issued += 1
        stub = TicketRow(self._issued, status, request, self._head.now, **fields)  # type: ignore[arg-type]
        self._answered[stub.number] = self._by_id[request.id] = stub
        return stub

    def _gang_objection(self, request: Request) -> str | None:
        if request.gang is None or not (members := self._gangs.get(request.gang_key)):
            return None
        name, first = quoted(request.gang.name), members[0].request
        if first.gang and first.gang.size != request.gang.size:
            return f"the gang {name} has the size {first.gang.size}, by {quoted(first.id)}, and not {request.gang.size}"
        if len(members) == request.gang.size:
            return f"the gang {name} already has all of its {len(members)} members"
        count = len(request.instances) + sum(len(stub.request.instances) for stub in members)
        if count > limits.INSTANCES_PER_REQUEST:
            return f"the gang {name} would have {count:,} instances, over the limit of {limits.INSTANCES_PER_REQUEST:,}"
        return None

    def _join_gang(self, request: Request) -> int:
        members = self._gangs.setdefault(request.gang_key, [])
        due_at = members[0].due_at if members else self._head.now + self._gang_timeout
        members.append(self._issue(request, TicketStatus.GATHERING, due_at=due_at))
        if request.gang and len(members) == request.gang.size:
            self._completed += [stub.number for stub in members]
        return members[-1].number


def _room(connection: sa.Connection, issued: int, wanted: int, most_open: int) -> int:
    """How many more tickets may be open, or at least `wanted`. Counting is spared while the numbers show room."""
    oldest = [
        sa.select(sa.func.min(table.c.number)).where(table.c.status == each).scalar_subquery() for each in tickets.OPEN
    ]
    span = issued + 1 - min(filter(None, connection.execute(sa.select(*oldest)).one()), default=issued + 1)
    if span + wanted <= most_open:
        return wanted
    return most_open - connection.execute(sa.select(sa.func.count()).where(IS_OPEN)).scalar_one()


def _clash(request: Request, stub: TicketRow) -> Failed:
    shared = next((name for name in request.instances if name in stub.request.instances), None)
    what = f"{quoted(shared)} is already queued, by" if shared else "this id is already queued, as"
    return Failed(ErrorCode.CONFLICT, f"{what} the different request {quoted(stub.request.id)}; cancel it first")


def _row(stub: TicketRow, version: int) -> dict[str, object]:
    return {
        "number": stub.number,
        "version": version,
        "status": stub.status.value,
        "request_id": stub.request.id,
        "request": tickets.encode_request(stub.request),
        "gang_key": stub.request.gang_key if stub.status.is_open else None,
        "submitted_at": stub.submitted_at,
        "due_at": stub.due_at,
        "finished_at": stub.finished_at,
        "attempts": 0,
        "turns": 0,
        "decision": stub.decision and encode(stub.decision),
    }
