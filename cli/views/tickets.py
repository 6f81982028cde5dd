"""Queued requests, as a table or in full."""

import datetime
from collections.abc import Sequence

from shardsched.cli.views.explanation import draw_funnel
from shardsched.cli.views.output import Cell, Heading, Screen, Styled, abbreviate, plural
from shardsched.cli.views.resources import format_resources
from shardsched.model.queue.tickets import Ticket, TicketStatus

_COLOURS = {
    TicketStatus.PLACED: "green",
    TicketStatus.WAITING: "yellow",
    TicketStatus.GATHERING: "yellow",
    TicketStatus.ERROR: "red",
    TicketStatus.TIMED_OUT: "red",
}
_NUMBERS = [Heading(title, "right") for title in ("PRIORITY", "WAITED", "ATTEMPTS")]


def draw_tickets(screen: Screen, tickets: Sequence[Ticket]) -> None:
    def row(ticket: Ticket) -> list[Cell]:
        figures: list[Cell] = [ticket.priority, _duration(ticket.wait_seconds), ticket.attempts]
        shown = figures if ticket.submitted_at else ["-"] * len(figures)
        return [ticket.id, abbreviate(ticket.instances, 1) or "-", _status(ticket), *shown, _detail(ticket)]

    screen.table(["REQUEST", "INSTANCES", "STATUS", *_NUMBERS, "DETAIL"], map(row, tickets))


def draw_ticket(screen: Screen, ticket: Ticket, asked: str) -> None:
    """One that the history has no account of."""
    screen.line(
        Styled("Request  ", "bold"),
        f"{ticket.id}, for {abbreviate(ticket.instances, 1)}: {format_resources(ticket.resources)}",
    )
    screen.line(Styled("Result   ", "bold"), _status(ticket))
    draw_queue_wait(screen, ticket, asked)
    if detail := _detail(ticket):
        screen.line()
        screen.line(f"  {detail}")
    if ticket.funnel and ticket.funnel[0].left:
        screen.line()
        draw_funnel(screen, ticket.funnel)


def draw_queue_wait(screen: Screen, ticket: Ticket, asked: str) -> None:
    gang = f", in the gang {ticket.gang.name} of {ticket.gang.size}" if ticket.gang else ""
    wait = f"{'has waited' if ticket.status.is_open else 'waited'} {_duration(ticket.wait_seconds)}"
    since = f"{_moment(ticket.submitted_at or 0)} with priority {ticket.priority}{gang}"
    screen.line(Styled("Queued   ", "bold"), f"at {since}; {wait}, over {plural(ticket.attempts, 'attempt')}")
    for victim in [each for each in ticket.victims if each.instance == asked] or ticket.victims:
        fate = "released" if victim.released else "not released yet"
        screen.line(
            Styled("Victim   ", "bold"), f"{victim.instance} on {victim.host}, of priority {victim.priority}: {fate}"
        )


def _status(ticket: Ticket) -> Styled:
    return Styled(ticket.status.value, _COLOURS.get(ticket.status, "dim"))


def _detail(ticket: Ticket) -> str:
    if ticket.status is TicketStatus.PLACED:
        return f"on {abbreviate(list(dict.fromkeys(each.host for each in ticket.placements)))}, in shard {ticket.shard}"
    if ticket.status is TicketStatus.UNKNOWN:
        return "no request or instance of that name was submitted, or its outcome is no longer kept"
    if not ticket.held:
        return ticket.message
    held = f"room is held on {abbreviate(ticket.held)} until {_moment(ticket.held_until or 0)}"
    staying = [victim.instance for victim in ticket.victims if not victim.released]
    return (
        f"{held}, for when {abbreviate(staying)} {'are' if staying[1:] else 'is'} released"
        if staying
        else f"{held}; {ticket.message}"
    )


def _moment(moment: float) -> str:
    return f"{datetime.datetime.fromtimestamp(moment, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"


def _duration(seconds: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"
