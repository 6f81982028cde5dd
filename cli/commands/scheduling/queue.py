"""`submit`, `pending`, `outcome` and `cancel`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from shardsched.api.validation.requests import parse_names
from shardsched.cli.commands.scheduling.schedule import in_calls, outside_nova_mode
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.requests import read_requests
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.tickets import draw_tickets
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.model.errors import ErrorCode, SchedulerError
from shardsched.model.queue.tickets import Ticket, TicketStatus

_FAILED = (TicketStatus.ERROR, TicketStatus.TIMED_OUT, TicketStatus.UNKNOWN)


def submit(args: Namespace) -> int:
    loaded = outside_nova_mode(args, "submit")
    with Progress.reading(args.file):
        requests = read_requests(args.file, None)
    tickets: list[Ticket] = []
    with Progress("Submitting", len(requests)) as progress, open_scheduler(loaded) as client:
        try:
            for call in in_calls(requests):
                tickets += client.submit(call)
                progress.advance(len(call))
        except (SchedulerError, KeyboardInterrupt) as stop:
            if tickets:
                answered = f"{len(tickets):,} of {plural(len(requests), 'request')} had been answered"
                stop.add_note(f"{answered}. It is safe to run the file again.")
            raise
        if loaded.settings.transport_url is None:
            # The queue runs before this answers.
            latest = iter(client.outcome([each.id for each in tickets if each.status.is_open]))
            tickets = [next(latest) if each.status.is_open else each for each in tickets]
    _show(args, tickets)
    statuses = {
        exit_status_for(each.error or ErrorCode.INTERNAL_ERROR) if each.status in _FAILED else Exit.DONE
        for each in tickets
    }
    return messages.combine_exit_statuses(statuses)


def pending(args: Namespace) -> int:
    tickets: list[Ticket] = []
    with Progress("Reading the queue"), open_ledger(load_configuration(args).settings) as ledger:
        ledger.require_own("pending")
        marker: str | None = "0"
        while marker:
            page = ledger.queue.pending(int(marker))
            tickets, marker = [*tickets, *page.items], page.marker
    if tickets or args.format == "json":
        _show(args, sorted(tickets, key=lambda ticket: -ticket.priority))
    else:
        messages.note("Nothing is waiting.")
    return Exit.DONE


def outcome(args: Namespace) -> int:
    ids = parse_names(args.ids, "ID", len(args.ids))
    with Progress("Reading the queue"), open_ledger(load_configuration(args).settings) as ledger:
        ledger.require_own("outcome")
        tickets = ledger.queue.outcomes(ids)
    _show(args, tickets)
    return Exit.REFUSED if any(ticket.status in _FAILED for ticket in tickets) else Exit.DONE


def cancel(args: Namespace) -> int:
    loaded = outside_nova_mode(args, "cancel")
    ids = parse_names(args.ids, "ID", len(args.ids))
    with Progress("Cancelling"), open_scheduler(loaded) as client:
        tickets = client.cancel(ids)
    _show(args, tickets)
    if placed := [ticket for ticket in tickets if ticket.status is TicketStatus.PLACED]:
        messages.warn(f"{plural(len(placed), 'request')} had been placed already; `shardsched release ID` frees one")
    return Exit.REFUSED if placed else Exit.DONE


def _show(args: Namespace, tickets: Sequence[Ticket]) -> None:
    if args.format == "json":
        print_json(tickets)
        return
    screen = Screen()
    if tickets:
        draw_tickets(screen, tickets)
    tally = Counter(ticket.status.value.replace("_", " ") for ticket in tickets)
    summary = ", ".join(f"{number:,} {status}" for status, number in tally.items())
    screen.line(f"{plural(len(tickets), 'request')}: {summary or 'nothing to do'}.")
