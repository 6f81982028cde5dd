"""The commands that read the history of decisions: `history` and `why`."""

import math
from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views import messages
from shardsched.cli.views.history_list import draw_causes, draw_requests
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, format_time, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.db.history import SearchResult
from shardsched.db.queue.history import account_of
from shardsched.model.errors import InvalidInput
from shardsched.model.history import HistoryFilter

_DEFAULT_TABLE_ROWS = 50


def history(args: Namespace) -> int:
    wanted, is_json = _build_filter(args), args.format == "json"
    settings = load_configuration(args).settings
    with Progress("Reading the history"), open_ledger(settings) as ledger:
        found = ledger.history.search(wanted, in_detail=is_json)
        # A queued request enters the history only when it is placed.
        queued = [account_of(*ticket) for ticket in ledger.queue.failed_tickets()]
        others = [*queued, *ledger.moves.accounts()]
    others = [each for each in others if wanted.matches(each.answered_at, each.project, each.flavor, each.decision)]
    accounts = sorted([*found.accounts, *others], key=lambda account: account.answered_at)
    limit = args.limit or (len(accounts) if is_json else _DEFAULT_TABLE_ROWS)
    listed = accounts[-limit:]
    if is_json:
        print_json(listed)
    elif accounts:
        screen = Screen()
        draw_requests(screen, listed)
        screen.line()
        draw_causes(screen, accounts, len(listed))
    elif found.begins_at is not None:
        messages.note(f"No request matches. The history begins at {format_time(found.begins_at)}.")
    else:
        messages.note("The history is empty.")
    _warn_if_incomplete(found, wanted, settings.router.history_size)
    return Exit.DONE


def _build_filter(args: Namespace) -> HistoryFilter:
    since = -math.inf if args.since is None else args.since
    until = math.inf if args.until is None else args.until
    if since > until:
        raise InvalidInput(f"--since ({format_time(since)}) is later than --until ({format_time(until)})")
    return HistoryFilter(args.refused, since, until, frozenset(args.project), frozenset(args.flavor))


def _warn_if_incomplete(found: SearchResult, wanted: HistoryFilter, size: int) -> None:
    if not size:
        messages.warn("requests are not recorded, because [router] history_size is 0")
    elif found.instances >= size and found.begins_at is not None and wanted.since < found.begins_at:
        messages.warn(
            f"requests before {format_time(found.begins_at)} may have been deleted, because the history is full; "
            f"to keep more than {size:,} instances, raise [router] history_size"
        )
