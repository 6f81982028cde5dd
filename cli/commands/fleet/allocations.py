"""The `allocations` command, which lists the placed instances."""

from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.host_selection import select_hosts
from shardsched.cli.server_names import read_server_names, resolve_instance
from shardsched.cli.views import messages
from shardsched.cli.views.fleet import draw_allocations
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.model.reports.call_results import all_rows


def allocations(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with Progress("Reading allocations"), open_ledger(settings) as ledger:
        hosts = select_hosts(args, ledger, settings)
        instances = {resolve_instance(settings, text) for text in args.instances}
        rows = [row for row in all_rows(ledger.allocations) if hosts is None or row.host in hosts]
        rows = [row for row in rows if not instances or row.instance in instances]
        names = read_server_names(settings, (row.instance for row in rows))
    if args.format == "json":
        print_json(names.add_to_json(row, row.instance) for row in rows)
    elif rows:
        draw_allocations(Screen(), rows, names)
    else:
        messages.note("No instances are placed." if hosts is None and not instances else "No placed instance matches.")
    return Exit.DONE
