"""Prints the result of `history`: a row for each past request (an `Account`), and the failures grouped by cause."""

from collections import Counter
from collections.abc import Sequence

from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, abbreviate, format_time, plural
from shardsched.cli.views.scheduling.history import describe_result
from shardsched.cli.views.server_names import ServerNames
from shardsched.model.decision import Placed
from shardsched.model.reports.history import Account

_VALUES_PER_CAUSE = 2  # The number of flavors, and of projects, that are named for each cause.


def draw_requests(screen: Screen, accounts: Sequence[Account], names: ServerNames) -> None:
    def build_row(account: Account) -> list[TableCell]:
        request = [account.request_id, abbreviate([*map(names.label, account.instances)], 1), account.operation]
        details = [account.flavor or "-", account.project or "-", account.zone or "-"]
        result: list[TableCell] = [describe_result(account), _hosts_or_cause(account)]
        return [format_time(account.answered_at), *request, *details, *result]

    headings = ["TIME", "REQUEST", "INSTANCE", "OPERATION", "FLAVOR", "PROJECT", "ZONE", "RESULT", "HOST OR CAUSE"]
    screen.table(headings, map(build_row, accounts))


def draw_causes(screen: Screen, accounts: Sequence[Account], listed_count: int) -> None:
    """Summarize all of the `accounts`, which are oldest first. `draw_requests` has listed the last `listed_count`."""
    failures: dict[tuple[str, str], list[Account]] = {}  # The key is a cause and a shard.
    for account in accounts:
        if account.cause and account.decision:
            failures.setdefault((account.cause, account.decision.shard or "-"), []).append(account)
    if failures:
        largest_first = sorted(failures.items(), key=lambda item: -len(item[1]))
        headings = [RightAligned("REQUESTS"), "CAUSE", "SHARD", "FLAVORS", "PROJECTS", "LATEST MESSAGE"]
        screen.table(headings, ([len(failed), *key, *_describe_failures(failed)] for key, failed in largest_first))
        screen.line()
    period = f"from {format_time(accounts[0].answered_at)} to {format_time(accounts[-1].answered_at)}"
    failed_count = sum(map(len, failures.values()))
    screen.line(f"{plural(len(accounts), 'request')} {period}: {failed_count:,} refused or failed.")
    if listed_count < len(accounts):
        screen.line(Styled(f"Only the latest {listed_count:,} are listed; for more, use --limit.", "dim"))
    if failures:
        screen.line(Styled("For the details of a request, run `shardsched why REQUEST`.", "dim"))


def _hosts_or_cause(account: Account) -> str:
    outcome = account.cause or "-"
    if isinstance(account.decision, Placed):
        outcome = abbreviate(list(dict.fromkeys(placement.host for placement in account.decision.placements)), 2)
    source = f", from {account.source_host}" if account.source_host not in (None, outcome) else ""
    return outcome + source + (f" ({account.reason})" if account.reason else "")


def _describe_failures(failures: Sequence[Account]) -> list[str]:
    def most_common(values: Counter[str | None]) -> str:
        return abbreviate([value for value, _ in values.most_common() if value], _VALUES_PER_CAUSE) or "-"

    flavors, projects = Counter(each.flavor for each in failures), Counter(each.project for each in failures)
    return [most_common(flavors), most_common(projects), getattr(failures[-1].decision, "message", "")]
