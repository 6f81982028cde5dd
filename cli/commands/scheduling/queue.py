"""The commands for queued requests: `submit`, `pending`, `outcome` and `cancel`. A ticket is one request's status."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from shardsched.api.validation.requests import parse_names
from shardsched.cli.commands.scheduling.schedule import load_standalone_configuration, split_into_batches
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.requests import read_requests
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.scheduling.tickets import draw_tickets
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.model.errors import ErrorCode, SchedulerError
from shardsched.model.queue.tickets import Ticket, TicketStatus
from shardsched.model.reports.call_results import all_rows

_FAILED_STATUSES = (TicketStatus.ERROR, TicketStatus.TIMED_OUT, TicketStatus.UNKNOWN)


def submit(args: Namespace) -> int:
    loaded = load_standalone_configuration(args, "submit")
    with Progress.for_file(args.file):
        requests = read_requests(args.file)
    tickets: list[Ticket] = []
    with Progress("Submitting", len(requests)) as progress, open_scheduler(loaded) as client:
        try:
            for batch in split_into_batches(requests):
                tickets += client.submit(batch)
                progress.advance(len(batch))
        except (SchedulerError, KeyboardInterrupt) as error:
            if tickets:
                progress_note = f"{len(tickets):,} of {plural(len(requests), 'request')} had been answered"
                error.add_note(f"{progress_note}. It is safe to run the file again.")
            raise
        if loaded.settings.transport_url is None:
            # Without a broker, no service processes the queue. Instead, `client.outcome` itself tries to place the
            # queued requests, so call it for the tickets that are still open (waiting).
            updated_tickets = iter(client.outcome([ticket.id for ticket in tickets if ticket.status.is_open]))
            tickets = [next(updated_tickets) if ticket.status.is_open else ticket for ticket in tickets]
    _print_tickets(args, tickets)
    exit_statuses = {
        exit_status_for(ticket.error or ErrorCode.INTERNAL_ERROR) if ticket.status in _FAILED_STATUSES else Exit.DONE
        for ticket in tickets
    }
    return messages.combine_exit_statuses(exit_statuses)


def pending(args: Namespace) -> int:
    with Progress("Reading the queue"), open_ledger(load_configuration(args).settings) as ledger:
        ledger.require_not_nova_mode("pending")
        tickets = list(all_rows(lambda marker: ledger.queue.pending(int(marker or 0))))
    if tickets or args.format == "json":
        _print_tickets(args, sorted(tickets, key=lambda ticket: -ticket.priority))
    else:
        messages.note("Nothing is waiting.")
    return Exit.DONE


def outcome(args: Namespace) -> int:
    ids = parse_names(args.ids, "ID", len(args.ids))
    with Progress("Reading the queue"), open_ledger(load_configuration(args).settings) as ledger:
        ledger.require_not_nova_mode("outcome")
        tickets = ledger.queue.outcomes(ids)
    _print_tickets(args, tickets)
    return Exit.REFUSED if any(ticket.status in _FAILED_STATUSES for ticket in tickets) else Exit.DONE


def cancel(args: Namespace) -> int:
    loaded = load_standalone_configuration(args, "cancel")
    ids = parse_names(args.ids, "ID", len(args.ids))
    with Progress("Cancelling"), open_scheduler(loaded) as client:
        tickets = client.cancel(ids)
    _print_tickets(args, tickets)
    if placed_count := sum(ticket.status is TicketStatus.PLACED for ticket in tickets):
        advice = "release them with `shardsched release ID`"
        messages.warn(f"{plural(placed_count, 'request')} had already been placed; {advice}")
    return Exit.REFUSED if placed_count else Exit.DONE


def _print_tickets(args: Namespace, tickets: Sequence[Ticket]) -> None:
    if args.format == "json":
        print_json(tickets)
        return
    screen = Screen()
    if tickets:
        draw_tickets(screen, tickets)
    status_counts = Counter(ticket.status.value.replace("_", " ") for ticket in tickets)
    summary = ", ".join(f"{number:,} {status}" for status, number in status_counts.items())
    screen.line(f"{plural(len(tickets), 'request')}: {summary or 'nothing to do'}.")
