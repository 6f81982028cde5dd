"""The commands that read the history of decisions: `history` and `why`. An `Account` is one record of the history."""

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
from shardsched.db.queue.history import account_of
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.reports.history import Account, HistoryFilter
from shardsched.model.text.names import check_name

_DEFAULT_TABLE_ROWS = 50


def history(args: Namespace) -> int:
    history_filter, is_json = _build_filter(args), args.format == "json"
    settings = load_configuration(args).settings
    with Progress("Reading the history"), open_ledger(settings) as ledger:
        search_result = ledger.history.search(history_filter, in_detail=is_json)
        # A queued request enters the history only when it is placed, so the queue's failures are read from the queue.
        # The migrations of `drain` and `rebalance` are also stored apart from the history.
        other_accounts = [account_of(ticket, request) for ticket, request in ledger.queue.failed_tickets()]
        other_accounts += ledger.moves.accounts()
    accounts = search_result.accounts + [
        account
        for account in other_accounts
        if history_filter.matches(account.answered_at, account.project, account.flavor, account.decision)
    ]
    accounts.sort(key=lambda account: account.answered_at)
    limit = args.limit or (len(accounts) if is_json else _DEFAULT_TABLE_ROWS)
    listed_accounts = accounts[-limit:]
    names = _read_names(settings, listed_accounts)
    if is_json:
        print_json(_as_json(account, names) for account in listed_accounts)
    elif accounts:
        screen = Screen()
        draw_requests(screen, listed_accounts, names)
        screen.line()
        draw_causes(screen, accounts, len(listed_accounts))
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
        accounts = ledger.why(queried_id)
        is_placed = not accounts and bool(ledger.instances_of([queried_id]) or ledger.hosts_of([queried_id]))
    if not accounts:
        size = settings.router.history_size
        retention = f"keeps the decisions for the last {size:,} instances" if size else "is disabled"
        if is_placed:
            origin = "scheduled by nova-scheduler" if settings.nova else "adopted"
            problem = f"is placed, but has no record: either it was {origin}, or its record was not kept"
        else:
            problem = "matches no instance or request in the history"
        messages.error(f"{quoted(args.id)} {problem}; the history {retention} ([router] history_size)")
        return Exit.REFUSED
    names = _read_names(settings, accounts)
    if args.format == "json":
        print_json(_as_json(account, names) for account in accounts)
        return Exit.DONE
    screen = Screen()
    for index, account in enumerate(accounts):
        if index:
            screen.line()
        draw_past_decision(screen, account, queried_id, names)
    return Exit.DONE


def _read_names(settings: Settings, accounts: Sequence[Account]) -> ServerNames:
    return read_server_names(settings, (instance for account in accounts for instance in account.instances))


def _as_json(account: Account, names: ServerNames) -> dict[str, Any]:
    """Return the record's JSON object. In Nova mode, add `name` for the first server and `names` for all servers."""
    fields = names.add_to_json(account, next(iter(account.instances), ""))
    return fields | {"names": [*map(names.get, account.instances)]} if "name" in fields else fields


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
