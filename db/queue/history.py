"""Adds tickets (queued requests) to the decision history that the `why` and `history` commands show."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shardsched.db.history import HistoryEntry, StoredVisit
from shardsched.db.queue.place import ProposedPlacement
from shardsched.db.queue.tickets import TicketAndRequest
from shardsched.model.decision import Decision, Failed, Placed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.queue.tickets import Ticket, TicketStatus
from shardsched.model.reports.history import HistoryRecord, cause_of, encode_details
from shardsched.model.requests.request import Request

_ChosenRoute = tuple[str | None, str, tuple[str, ...]]  # The route's name, why it was chosen, and its shards.


def entries_of(
    placement: ProposedPlacement,
    tickets: Sequence[Ticket],
    routes: Mapping[str, _ChosenRoute],
    workers: Mapping[str, str],
) -> list[HistoryEntry]:
    """Return a history entry for each ticket that was just placed.

    `routes` is keyed by ticket id, and `workers` is keyed by shard.
    """
    entries = []
    for (shard, plan), ticket in zip(placement.plans.values(), tickets, strict=True):
        request_fields = ticket.id, ticket.instances, ticket.resources, plan.request.flavor.name, ticket.project
        times = (ticket.submitted_at or 0) + ticket.wait_seconds, ticket.wait_seconds
        visit = StoredVisit(shard, workers.get(shard), 0, encode_details(ticket.attempts, plan.scores), None)
        route, decision = routes[ticket.id], Placed(shard, ticket.placements)
        entries.append(HistoryEntry(*request_fields, *times, route, [visit], decision, "submit", plan.request.zone))
    return entries


def with_tickets(records: Sequence[HistoryRecord], tickets: Sequence[TicketAndRequest]) -> list[HistoryRecord]:
    """Attach each ticket to the history record of its placement, or else build a new record for it."""
    merged = list(records)
    for ticket, request in tickets:
        finished_at = (ticket.submitted_at or 0) + ticket.wait_seconds
        for index, record in enumerate(merged):
            if record.request_id == ticket.id and abs(record.answered_at - finished_at) < 1e-3:
                merged[index] = replace(record, ticket=ticket)
                break
        else:
            merged.append(history_record_of(ticket, request))
    return sorted(merged, key=lambda record: record.answered_at) if tickets else merged


def history_record_of(ticket: Ticket, request: Request) -> HistoryRecord:
    """Return the record of a ticket that has no entry in the history."""
    decision = _decision(ticket)
    return HistoryRecord(
        request_id=ticket.id,
        instances=ticket.instances,
        resources=ticket.resources,
        flavor=request.flavor.name,
        project=ticket.project,
        answered_at=(ticket.submitted_at or 0) + ticket.wait_seconds,
        seconds=ticket.wait_seconds,
        route=None,
        route_reason="it was queued",
        shards=(),
        visits=(),
        decision=decision,
        choices=(),
        operation="submit",
        ticket=ticket,
        zone=request.zone,
        cause=cause_of(decision),
    )


def _decision(ticket: Ticket) -> Decision | None:
    if ticket.status is TicketStatus.PLACED:
        return Placed(ticket.shard or "", ticket.placements)
    if ticket.error in (ErrorCode.NO_VALID_HOST, ErrorCode.OVER_QUOTA):
        return Refused(shard=ticket.shard or "", error=ticket.error, message=ticket.message, funnel=ticket.funnel)
    return Failed(ticket.error, ticket.message, ticket.shard) if ticket.error else None
