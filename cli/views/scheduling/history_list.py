"""Prints the result of `history`: a row for each past request, and the failures grouped by cause."""

from collections import Counter
from collections.abc import Sequence

from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, abbreviate, format_time, plural
from shardsched.cli.views.scheduling.history import describe_result
from shardsched.cli.views.server_names import ServerNames
from shardsched.model.decision import Placed
from shardsched.model.reports.history import HistoryRecord

_VALUES_PER_CAUSE = 2  # The number of flavors, and of projects, that are named for each cause.


def draw_requests(screen: Screen, records: Sequence[HistoryRecord], names: ServerNames) -> None:
    def build_row(record: HistoryRecord) -> list[TableCell]:
        request = [record.request_id, abbreviate([*map(names.label, record.instances)], 1), record.operation]
        details = [record.flavor or "-", record.project or "-", record.zone or "-"]
        result: list[TableCell] = [describe_result(record), _hosts_or_cause(record)]
        return [format_time(record.answered_at), *request, *details, *result]

    headings = ["TIME", "REQUEST", "INSTANCE", "OPERATION", "FLAVOR", "PROJECT", "ZONE", "RESULT", "HOST OR CAUSE"]
    screen.table(headings, map(build_row, records))


def draw_causes(screen: Screen, records: Sequence[HistoryRecord], listed_count: int) -> None:
    """Summarize all of the `records`, which are oldest first. `draw_requests` has listed the last `listed_count`."""
    failures: dict[tuple[str, str], list[HistoryRecord]] = {}  # The key is a cause and a shard.
    for record in records:
        if record.cause and record.decision:
            failures.setdefault((record.cause, record.decision.shard or "-"), []).append(record)
    if failures:
        largest_first = sorted(failures.items(), key=lambda item: -len(item[1]))
        headings = [RightAligned("REQUESTS"), "CAUSE", "SHARD", "FLAVORS", "PROJECTS", "LATEST MESSAGE"]
        screen.table(headings, ([len(failed), *key, *_describe_failures(failed)] for key, failed in largest_first))
        screen.line()
    period = f"from {format_time(records[0].answered_at)} to {format_time(records[-1].answered_at)}"
    failed_count = sum(map(len, failures.values()))
    screen.line(f"{plural(len(records), 'request')} {period}: {failed_count:,} refused or failed.")
    if listed_count < len(records):
        screen.line(Styled(f"Only the latest {listed_count:,} are listed; for more, use --limit.", "dim"))
    if failures:
        screen.line(Styled("For the details of a request, run `shardsched why REQUEST`.", "dim"))


def _hosts_or_cause(record: HistoryRecord) -> str:
    outcome = record.cause or "-"
    if isinstance(record.decision, Placed):
        outcome = abbreviate(list(dict.fromkeys(placement.host for placement in record.decision.placements)), 2)
    source = f", from {record.source_host}" if record.source_host not in (None, outcome) else ""
    return outcome + source + (f" ({record.reason})" if record.reason else "")


def _describe_failures(failures: Sequence[HistoryRecord]) -> list[str]:
    def most_common(values: Counter[str | None]) -> str:
        return abbreviate([value for value, _ in values.most_common() if value], _VALUES_PER_CAUSE) or "-"

    flavors, projects = Counter(each.flavor for each in failures), Counter(each.project for each in failures)
    return [most_common(flavors), most_common(projects), getattr(failures[-1].decision, "message", "")]
