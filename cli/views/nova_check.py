"""Prints the servers that `nova check` found, grouped by their cause."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from shardsched.adapters.nova.check.replay import ReplayFinding
from shardsched.cli.views.output import Screen, Styled, plural

_PROBLEM_LABELS = {"unsupported": "unsupported", "cannot_evacuate": "cannot be evacuated", "routes_away": "routed away"}
_SERVERS_PER_CAUSE = 5


def draw_findings(screen: Screen, findings: Sequence[ReplayFinding], server_count: int) -> None:
    groups: dict[tuple[str, str, str], list[ReplayFinding]] = defaultdict(list)
    for finding in findings:
        # Findings are grouped by filter step where possible, because one step's messages differ in their counts and
        # values although the cause is the same.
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
    first, reasons = group[0], Counter(map(_reason_of, group))
    servers = plural(len(group), "server") + (f" in the shard {first.shard}" if first.shard else "")
    cause = _reason_of(first) if len(reasons) == 1 else f"{first.step} removed the last hosts"
    screen.line(Styled(_PROBLEM_LABELS[first.problem].capitalize(), "yellow"), f", {servers}: {cause}")
    # The examples begin with one server for each reason, and the most common reasons come first.
    examples = {_reason_of(finding): finding for finding in reversed(group)}
    ordered = sorted(group, key=lambda it: (it is not examples[_reason_of(it)], -reasons[_reason_of(it)]))
    headings = ["INSTANCE", "NAME", "HOST", *(["REASON"] if len(reasons) > 1 else [])]
    rows = ([it.instance, it.name, it.host or "-", _reason_of(it)] for it in ordered[:_SERVERS_PER_CAUSE])
    screen.table(headings, (row[: len(headings)] for row in rows), indent=2)
    if hidden := len(ordered[_SERVERS_PER_CAUSE:]):
        screen.line(f"  and {hidden:,} more, which --format json lists")
