"""The `db sync` command, which creates or upgrades the database schema."""

from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import print_result
from shardsched.cli.views.progress import Progress
from shardsched.db.migrations import migrate


def sync(args: Namespace) -> int:
    url = load_configuration(args, print_warnings=True).settings.database.url
    with Progress("Syncing the schema"):
        result = migrate.sync(url)
    if result.before is None:
        summary = f"Created schema {result.after} in {result.database}."
    elif result.before == result.after:
        summary = f"Schema {result.after} in {result.database} is up to date."
    else:
        summary = f"Upgraded {result.database} from schema {result.before} to {result.after}."
    print_result(args.format, result._asdict(), summary)
    return Exit.DONE
