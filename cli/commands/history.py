"""The commands that read the history of decisions: `history` and `why`."""

import math
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from shardsched.cli.configuration import load_configuration
from shardsched.cli.server_names import read_server_names, resolve_instance
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, format_time, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.scheduling.history import draw_past_decision
from shardsched.cli.views.scheduling.history_list import draw_causes, draw_requests
from shardsched.cli.views.server_names import ServerNames
from shardsched.cli.wiring import open_ledger
from shardsched.conf.settings import Settings
from shardsched.db.history import SearchResult
from shardsched.db.queue.history import history_record_of
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.reports.history import HistoryFilter, HistoryRecord
from shardsched.model.text.names import check_name

_DEFAULT_TABLE_ROWS = 50


def history(args: Namespace) -> int:
    history_filter, is_json = _build_filter(args), args.format == "json"
    settings = load_configuration(args).settings
    with Progress("Reading the history"), open_ledger(settings) as ledger:
        search_result = ledger.history.search(history_filter, in_detail=is_json)
        # A queued request enters the history only when it is placed, so failed ones are read from the queue.
        # The migrations that `drain` and `rebalance` make are not in the history either.
        other_records = [history_record_of(ticket, request) for ticket, request in ledger.queue.failed_tickets()]
        other_records += ledger.moves.history_records()
    records = search_result.records + [
        record
        for record in other_records
        if history_filter.matches(record.answered_at, record.project, record.flavor, record.decision)
    ]
    records.sort(key=lambda record: record.answered_at)
    limit = args.limit or (len(records) if is_json else _DEFAULT_TABLE_ROWS)
    listed_records = records[-limit:]
    names = _read_names(settings, listed_records)
    if is_json:
        print_json(_as_json(record, names) for record in listed_records)
    elif records:
        screen = Screen()
        draw_requests(screen, listed_records, names)
        screen.line()
        draw_causes(screen, records, len(listed_records))
    elif search_result.begins_at is not None:
        messages.note(f"No request matches. The history begins at {format_time(search_result.begins_at)}.")
    else:
        messages.note("The history is empty.")
    _warn_if_incomplete(search_result, history_filter, settings.router.history_size)
    return Exit.DONE


def why(args: Namespace) -> int:
    check_name(args.id, ("ID",))
    settings = load_configuration(args).settings
    with Progress("Reading the history"), open_ledger(settings) as ledger:
        queried_id = resolve_instance(settings, args.id)
        records = ledger.why(queried_id)
        is_placed = not records and bool(ledger.instances_of([queried_id]) or ledger.hosts_of([queried_id]))
    if not records:
        size = settings.router.history_size
        retention = f"keeps the decisions for the last {size:,} instances" if size else "is disabled"
        if is_placed:
            origin = "scheduled by nova-scheduler" if settings.nova else "adopted"
            problem = f"is placed, but has no record: either it was {origin}, or its record was not kept"
        else:
            problem = "matches no instance or request in the history"
        messages.error(f"{quoted(args.id)} {problem}; the history {retention} ([router] history_size)")
        return Exit.REFUSED
    names = _read_names(settings, records)
    if args.format == "json":
        print_json(_as_json(record, names) for record in records)
        return Exit.DONE
    screen = Screen()
    for index, record in enumerate(records):
        if index:
            screen.line()
        draw_past_decision(screen, record, queried_id, names)
    return Exit.DONE


def _read_names(settings: Settings, records: Sequence[HistoryRecord]) -> ServerNames:
    return read_server_names(settings, (instance for record in records for instance in record.instances))


def _as_json(record: HistoryRecord, names: ServerNames) -> dict[str, Any]:
    """Return the record's JSON object. In Nova mode, add `name` for the first server and `names` for all servers."""
    fields = names.add_to_json(record, next(iter(record.instances), ""))
    return fields | {"names": [*map(names.get, record.instances)]} if "name" in fields else fields


def _build_filter(args: Namespace) -> HistoryFilter:
    since = -math.inf if args.since is None else args.since
    until = math.inf if args.until is None else args.until
    if since > until:
        raise InvalidInput(f"--since ({format_time(since)}) is later than --until ({format_time(until)})")
    return HistoryFilter(args.refused, since, until, frozenset(args.project), frozenset(args.flavor))


def _warn_if_incomplete(result: SearchResult, history_filter: HistoryFilter, history_size: int) -> None:
    if not history_size:
        messages.warn("requests are not recorded, because [router] history_size is 0")
    elif result.instances >= history_size and result.begins_at is not None and history_filter.since < result.begins_at:
        messages.warn(
            f"requests before {format_time(result.begins_at)} may have been deleted, because the history is full; "
            f"to keep more than {history_size:,} instances, raise [router] history_size"
        )
