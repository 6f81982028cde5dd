"""What the queue's RPC methods check, and how they answer."""

from collections.abc import Callable, Sequence

from shardsched.api.validation.coerce import coerce
from shardsched.api.validation.requests import parse_names
from shardsched.model import limits
from shardsched.model.decision import Failed
from shardsched.model.errors import InvalidInput, SchedulerError, quoted
from shardsched.model.names import check_count
from shardsched.model.queue.tickets import Ticket
from shardsched.model.request import Request
from shardsched.router.call import Call


def a_ticket_each(
    call: Call, raw: object, parse: Callable[[object], Request], submit: Callable[[Sequence[Request]], list[Ticket]]
) -> list[Ticket]:
    """A bad request fails alone."""
    if not isinstance(raw, list | tuple):
        raise InvalidInput("expected a list of requests", ("requests",))
    check_count(len(raw), limits.REQUESTS_PER_CALL, "requests a call", ("requests",))

    def attempt(item: object) -> Request | Ticket:
        try:
            return parse(item)
        except SchedulerError as error:
            given = item.get("id") if isinstance(item, dict) else None
            return Ticket.turned_away(Failed.of(error), given if isinstance(given, str) and given.isprintable() else "")

    parsed = [attempt(item) for item in raw]
    tickets = iter(call.retry(lambda: submit([item for item in parsed if isinstance(item, Request)])))
    return [item if isinstance(item, Ticket) else next(tickets) for item in parsed]


def parse_ids(raw: object) -> tuple[str, ...]:
    """Repeats are kept, so that each answer is in its place."""
    parse_names(raw, "ids", limits.PAGE_ROWS)
    return coerce(raw, tuple[str, ...])


def parse_marker(marker: str | None) -> int:
    if marker and not (marker.isascii() and marker.isdigit() and len(marker) < 19):
        raise InvalidInput(f"{quoted(marker)} is no marker that `pending` gave", ("marker",))
    return int(marker or 0)
