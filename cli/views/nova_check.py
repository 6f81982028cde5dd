"""Prints the servers for which `nova check` found a problem, grouped by the problem's cause."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from shardsched.adapters.nova.check.replay import ReplayFinding
from shardsched.cli.views.output import Screen, Styled, plural

_PROBLEM_LABELS = {
    "unsupported": "unsupported",
    "cannot_evacuate": "cannot be evacuated",
    "routes_away": "routed to another shard",
}
_SERVERS_PER_CAUSE = 5


def draw_findings(screen: Screen, findings: Sequence[ReplayFinding], server_count: int) -> None:
    groups: dict[tuple[str, str, str], list[ReplayFinding]] = defaultdict(list)
    for finding in findings:
        # Where possible, findings are grouped by `step`, the filter that removed the last hosts. Grouping by message
        # would make many small groups, because the messages contain counts and values.
        groups[finding.problem, finding.shard or "", finding.step or _reason_of(finding)].append(finding)
    for group in sorted(groups.values(), key=len, reverse=True):
        screen.line()
        _draw_group(screen, group)
    if groups:
        screen.line()
    totals = Counter[str](finding.problem for finding in findings)
    summary = ", ".join(f"{totals[problem]:,} {label}" for problem, label in _PROBLEM_LABELS.items())
    screen.line(f"Replayed {plural(server_count, 'server')}: {summary}.")


def _reason_of(finding: ReplayFinding) -> str:
    """Return the finding's text without the server's UUID at its start, so that equal reasons can be grouped."""
    return finding.detail.rpartition(f"{finding.instance}: ")[2]


def _draw_group(screen: Screen, group: Sequence[ReplayFinding]) -> None:
    first, reason_counts = group[0], Counter(map(_reason_of, group))
    servers = plural(len(group), "server") + (f" in the shard {first.shard}" if first.shard else "")
    cause = _reason_of(first) if len(reason_counts) == 1 else f"{first.step} removed the last hosts"
    screen.line(Styled(_PROBLEM_LABELS[first.problem].capitalize(), "yellow"), f", {servers}: {cause}")
    first_by_reason = {_reason_of(finding): finding for finding in reversed(group)}

    def sort_key(finding: ReplayFinding) -> tuple[bool, int]:
        """Put the first server of each reason ahead of all other servers. Then put the most common reasons first."""
        reason = _reason_of(finding)
        return finding is not first_by_reason[reason], -reason_counts[reason]

    examples = sorted(group, key=sort_key)[:_SERVERS_PER_CAUSE]
    headings = ["INSTANCE", "NAME", "HOST", *(["REASON"] if len(reason_counts) > 1 else [])]
    rows = ([finding.instance, finding.name, finding.host or "-", _reason_of(finding)] for finding in examples)
    screen.table(headings, (row[: len(headings)] for row in rows), indent=2)
    if hidden_count := len(group) - len(examples):
        screen.line(f"  and {hidden_count:,} more, which --format json lists")
