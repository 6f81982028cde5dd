"""`db sync`."""

from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.db import migrate


def sync(args: Namespace) -> int:
    url = load_configuration(args).settings.database.url
    with Progress("Syncing the schema"):
        synced = migrate.sync(url)
    if args.format == "json":
        print_json([synced._asdict()])
    elif synced.before is None:
        Screen().line(f"Created schema {synced.after} in {synced.database}.")
    elif synced.before == synced.after:
        Screen().line(f"Schema {synced.after} in {synced.database} is up to date.")
    else:
        Screen().line(f"Upgraded {synced.database} from schema {synced.before} to {synced.after}.")
    return Exit.DONE
