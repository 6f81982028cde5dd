"""`why`."""

from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views import messages
from shardsched.cli.views.history import draw_account
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.model.errors import quoted
from shardsched.model.names import check_name


def why(args: Namespace) -> int:
    check_name(args.id, ("ID",))
    settings = load_configuration(args).settings
    with Progress("Reading the history"), open_ledger(settings) as ledger:
        accounts = ledger.why(args.id)
        is_placed = not accounts and bool(ledger.instances_of([args.id]))
    if not accounts:
        size = settings.router.history_size
        kept = f"it keeps the decisions on the last {size:,} instances" if size else "it is off"
        known = "is placed, but was adopted or is" if is_placed else "names no instance or request that is"
        verdict = "no longer in the history" if is_placed else "in the history"
        messages.error(f"{quoted(args.id)} {known} {verdict}; {kept} ([router] history_size)")
        return Exit.REFUSED
    if args.format == "json":
        print_json(accounts)
        return Exit.DONE
    screen = Screen()
    for index, account in enumerate(accounts):
        if index:
            screen.line()
        draw_account(screen, account, args.id)
    return Exit.DONE
