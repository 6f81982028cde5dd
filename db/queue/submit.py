"""The transaction that adds requests to the queue, and gives each request a numbered ticket."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from shardsched.db.claims import insert
from shardsched.db.queue import tickets
from shardsched.db.queue.tickets import IS_OPEN, QueueCounters, TicketRow
from shardsched.db.schema import queue_head, ticket_instances
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import chunks
from shardsched.db.sql.pipeline import pipelined
from shardsched.model import limits
from shardsched.model.decision import Failed, InProgress, Placed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.queue.tickets import Ticket, TicketStatus
from shardsched.model.requests.request import Request


def submit(connection: sa.Connection, requests: Sequence[Request], gang_timeout: float, max_open: int) -> list[Ticket]:
    """Submit one batch of requests, which must be within the size limits and name no instance twice."""
    counters = tickets.lock_counters(connection)
    submission = _Submission(connection, requests, counters, gang_timeout, max_open)
    # Read the claims after the tickets, so that a request placed meanwhile is found as an open ticket or as a claim.
    previous_results = insert.find_previous_results(connection, requests)
    # Each answer is a ticket's number or a failure.
    answers = [submission.admit(request, result) for request, result in zip(requests, previous_results, strict=True)]
    rows = submission.write(connection)
    repeated = [rows[answer] for answer in answers if isinstance(answer, int) and answer <= counters.last_number]
    gathering = [row for row in rows.values() if row.status is TicketStatus.GATHERING]
    # Only these tickets can have details that need more queries: reserved hosts, victims, or their gang's progress.
    detailed_rows = {row.number: row for row in (*repeated, *gathering)}
    detailed_tickets = dict(
        zip(detailed_rows, tickets.to_tickets(connection, list(detailed_rows.values())), strict=True)
    )
    return [
        Ticket.from_failure(answer, request.id)
        if isinstance(answer, Failed)
        else detailed_tickets.get(answer) or rows[answer].to_ticket(counters.now)
        for request, answer in zip(requests, answers, strict=True)
    ]


class _Submission:
    """Decides which requests of one batch get a new ticket, repeat an earlier ticket or are rejected."""

    def __init__(
        self,
        connection: sa.Connection,
        requests: Sequence[Request],
        counters: QueueCounters,
        timeout: float,
        max_open: int,
    ) -> None:
        self._counters, self._gang_timeout, self._max_open = counters, timeout, max_open
        instances = [name for request in requests for name in request.instances]
        self._by_instance = tickets.of_instances(connection, instances)
        same_id = tickets.read_where_in(connection, table.c.request_id, {request.id for request in requests}, IS_OPEN)
        self._by_id = {row.request.id: row for row in same_id}
        self._gangs: dict[str | None, list[TicketRow]] = {}
        gang_keys = {request.gang_key for request in requests if request.gang}
        for row in tickets.read_where_in(connection, table.c.gang_key, gang_keys, IS_OPEN):
            self._gangs.setdefault(row.request.gang_key, []).append(row)
        self._answered: dict[int, TicketRow] = {}  # The tickets that `admit` has returned, by number.
        self._last_number = counters.last_number
        self._in_full_gangs: list[int] = []  # The tickets of the gangs that got their last member in this batch.
        self._free_slots = _count_free_slots(connection, counters.last_number, len(requests), max_open)

    def admit(self, request: Request, previous: Placed | Failed | None) -> int | Failed:
        """Return the number of the request's ticket, or the reason why it is rejected."""
        instance_tickets = [self._by_instance.get(name) for name in request.instances]
        for row in (self._by_id.get(request.id), *instance_tickets):
            if row and row.status.is_open:
                is_repeat = row.request.fingerprint == request.fingerprint
                return self._reuse_ticket(row) if is_repeat else _duplicate_conflict(request, row)
        if isinstance(previous, Placed):
            ticket = instance_tickets[0]
            if ticket and ticket.status is TicketStatus.PLACED and ticket.request.fingerprint == request.fingerprint:
                return self._reuse_ticket(ticket._replace(decision=previous))
            return self._issue_ticket(
                request, TicketStatus.PLACED, finished_at=self._counters.now, decision=previous
            ).number
        if previous and not isinstance(previous, InProgress):
            return previous
        if self._free_slots <= 0:
            message = f"the queue is full with {self._max_open:,} requests ([queue] max_waiting); try again later"
            return Failed(ErrorCode.OVERLOADED, message)
        if conflict := self._gang_conflict(request):
            return Failed(ErrorCode.CONFLICT, conflict)
        self._free_slots -= 1
        return self._join_gang(request) if request.gang else self._issue_ticket(request, TicketStatus.WAITING).number

    def write(self, connection: sa.Connection) -> dict[int, TicketRow]:
        """Store the new tickets, and return every ticket that `admit` returned."""
        counters = self._counters
        for number in set(self._in_full_gangs) & self._answered.keys():
            self._answered[number] = self._answered[number]._replace(status=TicketStatus.WAITING, due_at=None)
        if new := [row for row in self._answered.values() if row.number > counters.last_number]:
            instance_rows = [{"instance": name, "ticket": row.number} for row in new for name in row.request.instances]
            if reused := [name for row in new for name in row.request.instances if name in self._by_instance]:
                connection.execute(ticket_instances.delete().where(ticket_instances.c.instance.in_(reused)))
            with pipelined(connection) as pipeline:
                pipeline.insert(table, [_to_columns(row, counters.version) for row in new])
                pipeline.insert(ticket_instances, instance_rows)
            connection.execute(queue_head.update().values(issued=self._last_number))
        for numbers in chunks([number for number in self._in_full_gangs if number <= counters.last_number]):
            ready = {"status": TicketStatus.WAITING.value, "due_at": None, "version": counters.version}
            connection.execute(table.update().where(table.c.number.in_(numbers)).values(ready))
        return self._answered

    def _reuse_ticket(self, row: TicketRow) -> int:
        self._answered[row.number] = row
        return row.number

    def _issue_ticket(self, request: Request, status: TicketStatus, **fields: object) -> TicketRow:
        self._last_number += 1
        row = TicketRow(self._last_number, status, request, self._counters.now, **fields)  # type: ignore[arg-type]
        self._answered[row.number] = self._by_id[request.id] = row
        return row

    def _gang_conflict(self, request: Request) -> str | None:
        if request.gang is None or not (members := self._gangs.get(request.gang_key)):
            return None
        name, first = quoted(request.gang.name), members[0].request
        if first.gang and first.gang.size != request.gang.size:
            return f"the gang {name} has size {first.gang.size} (set by {quoted(first.id)}), not {request.gang.size}"
        if len(members) == request.gang.size:
            return f"the gang {name} already has all of its {len(members)} members"
        count = len(request.instances) + sum(len(row.request.instances) for row in members)
        if count > limits.INSTANCES_PER_REQUEST:
            return f"the gang {name} would have {count:,} instances, over the limit of {limits.INSTANCES_PER_REQUEST:,}"
        return None

    def _join_gang(self, request: Request) -> int:
        members = self._gangs.setdefault(request.gang_key, [])
        due_at = members[0].due_at if members else self._counters.now + self._gang_timeout
        members.append(self._issue_ticket(request, TicketStatus.GATHERING, due_at=due_at))
        if request.gang and len(members) == request.gang.size:
            self._in_full_gangs += [row.number for row in members]
        return members[-1].number


def _count_free_slots(connection: sa.Connection, last_number: int, batch_size: int, max_open: int) -> int:
    """Return how many more tickets fit in the queue, or just `batch_size` if the whole batch is sure to fit."""
    lowest = sa.select(sa.func.min(table.c.number))
    oldest = [lowest.where(table.c.status == status).scalar_subquery() for status in tickets.OPEN]
    # Every open ticket is in the span from the oldest open ticket to the last ticket issued. The length of that span is
    # therefore an upper bound on the count of open tickets, and it is cheaper to read than the count.
    span = last_number + 1 - min(filter(None, connection.execute(sa.select(*oldest)).one()), default=last_number + 1)
    if span + batch_size <= max_open:
        return batch_size
    return max_open - connection.execute(sa.select(sa.func.count()).where(IS_OPEN)).scalar_one()


def _duplicate_conflict(request: Request, row: TicketRow) -> Failed:
    shared = next((name for name in request.instances if name in row.request.instances), None)
    what = f"{quoted(shared)} is already queued" if shared else "this id is already queued"
    return Failed(ErrorCode.CONFLICT, f"{what} in a different request, {quoted(row.request.id)}; cancel it first")


def _to_columns(row: TicketRow, version: int) -> dict[str, object]:
    return tickets.mutable_columns(row) | {
        "version": version,
        "request_id": row.request.id,
        # This encoder keeps the resources in their original order, which is the order in which a refusal lists them.
        "request": msgspec.json.encode(row.request).decode(),
        "gang_key": row.request.gang_key if row.status.is_open else None,
        "submitted_at": row.submitted_at,
        "turns": 0,
    }
