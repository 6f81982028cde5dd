"""Defines the arguments and help of `history` and `why`, which read the history of decisions."""

from shardsched.cli.parser.base import CommandGroup
from shardsched.cli.parser.values import parse_positive_int, parse_time

_HISTORY_EPILOG = """\
a TIME is an age, such as 90s, 30m, 12h or 2d, or a date such as 2026-12-25 or '2026-12-25 22:00',
which is in UTC unless it has an offset:
  shardsched history --refused --since 12h"""


def add_history_commands(commands: CommandGroup) -> None:
    text = "list past requests, with a summary of the failures by cause"
    history = commands.add("history", "history:history", text, _HISTORY_EPILOG)
    history.add_argument("--refused", action="store_true", help="list only the requests that were refused or failed")
    history.add_argument("--since", metavar="TIME", type=parse_time, help="leave out earlier requests")
    history.add_argument("--until", metavar="TIME", type=parse_time, help="leave out later requests")
    for flag, metavar, subject in (("--project", "ID", "project"), ("--flavor", "NAME", "flavor")):
        text = f"list only the requests of this {subject}; repeatable"
        history.add_argument(flag, metavar=metavar, action="append", default=[], help=text)
    text = "list only the latest N requests (default: 50 in a table, and all in JSON); the summary still counts all"
    history.add_argument("--limit", metavar="N", type=parse_positive_int, help=text)

    why = commands.add("why", "history:why", "show how a past request was routed, and why it was placed or refused")
    why.add_argument("id", metavar="ID", help="an instance name, a Nova server's name or UUID, or a request id")
