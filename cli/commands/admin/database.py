"""The `db sync` command, which creates or upgrades the database schema."""

from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.db import migrate


def sync(args: Namespace) -> int:
    url = load_configuration(args).settings.database.url
    with Progress("Syncing the schema"):
        result = migrate.sync(url)
    if args.format == "json":
        print_json([result._asdict()])
    elif result.before is None:
        Screen().line(f"Created schema {result.after} in {result.database}.")
    elif result.before == result.after:
        Screen().line(f"Schema {result.after} in {result.database} is up to date.")
    else:
        Screen().line(f"Upgraded {result.database} from schema {result.before} to {result.after}.")
    return Exit.DONE
