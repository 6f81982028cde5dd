"""Prints tickets (queued requests), as a table or in detail."""

from collections.abc import Sequence

from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, abbreviate, format_time, plural
from shardsched.cli.views.scheduling.explanation import draw_funnel
from shardsched.model.queue.tickets import Ticket, TicketStatus

_COLOURS = {
    TicketStatus.PLACED: "green",
    TicketStatus.WAITING: "yellow",
    TicketStatus.GATHERING: "yellow",
    TicketStatus.ERROR: "red",
    TicketStatus.TIMED_OUT: "red",
}
_NUMBER_HEADINGS = [RightAligned(title) for title in ("PRIORITY", "WAITED", "ATTEMPTS")]


def draw_tickets(screen: Screen, tickets: Sequence[Ticket]) -> None:
    def build_row(ticket: Ticket) -> list[TableCell]:
        numbers: list[TableCell] = [ticket.priority, _format_duration(ticket.wait_seconds), ticket.attempts]
        number_cells = numbers if ticket.submitted_at else ["-"] * len(numbers)
        instances = abbreviate(ticket.instances, 1) or "-"
        return [ticket.id, instances, _format_status(ticket), *number_cells, _format_detail(ticket)]

    screen.table(["REQUEST", "INSTANCES", "STATUS", *_NUMBER_HEADINGS, "DETAIL"], map(build_row, tickets))


def draw_ticket(screen: Screen, ticket: Ticket, queried_name: str) -> None:
    """Print the state of a ticket for which the history has no scheduling attempt."""
    screen.field("Result", _format_status(ticket))
    draw_queue_wait(screen, ticket, queried_name)
    if detail := _format_detail(ticket):
        screen.line()
        screen.line(f"  {detail}")
    # The funnel is the number of hosts left after each filter. Skip it if there were no hosts to start with.
    if ticket.funnel and ticket.funnel[0].left:
        draw_funnel(screen, ticket.funnel)


def draw_queue_wait(screen: Screen, ticket: Ticket, queried_name: str) -> None:
    gang = f", in the gang {ticket.gang.name} of {plural(ticket.gang.size, 'member')}" if ticket.gang else ""
    wait = f"{'has waited' if ticket.status.is_open else 'waited'} {_format_duration(ticket.wait_seconds)}"
    submission = f"{format_time(ticket.submitted_at or 0)} with priority {ticket.priority}{gang}"
    screen.field("Queued", f"at {submission}; {wait}, over {plural(ticket.attempts, 'attempt')}")
    # The victims are the instances that this request preempts. If the user asked about one, show only that victim.
    queried_victims = [victim for victim in ticket.victims if victim.instance == queried_name]
    for victim in queried_victims or ticket.victims:
        state = "released" if victim.released else "not released yet"
        screen.field("Victim", f"{victim.instance} on {victim.host}, of priority {victim.priority}: {state}")


def _format_status(ticket: Ticket) -> Styled:
    return Styled(ticket.status.value, _COLOURS.get(ticket.status, "dim"))


def _format_detail(ticket: Ticket) -> str:
    if ticket.status is TicketStatus.PLACED:
        hosts = list(dict.fromkeys(placement.host for placement in ticket.placements))
        return f"on {abbreviate(hosts)}, in shard {ticket.shard}"
    if ticket.status is TicketStatus.UNKNOWN:
        return "no request or instance of that name was submitted, or its outcome has expired"
    if not ticket.held:  # `held` lists the hosts on which capacity is reserved for the request.
        return ticket.message
    reservation = f"capacity is reserved on {abbreviate(ticket.held)} until {format_time(ticket.held_until or 0)}"
    if victims := [victim.instance for victim in ticket.victims if not victim.released]:
        return f"{reservation}, for use when {abbreviate(victims)} {'are' if len(victims) > 1 else 'is'} released"
    return f"{reservation}; {ticket.message}"


def _format_duration(seconds: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"
