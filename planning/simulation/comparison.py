"""Formats the results of several configurations as table rows, for both the terminal and the HTML report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from shardsched.planning.simulation.results import DurationSummary, Figures, ShardResults, SimulationResult

_CAUSES_SHOWN: Final = 5
_NONE: Final = "-"


class ReportSection(NamedTuple):
    """The results of one shard under each configuration. If `shard` is None, they cover the whole fleet."""

    shard: str | None
    records: Sequence[ShardResults]


def sections_of(outcomes: Sequence[SimulationResult]) -> list[ReportSection]:
    """Return a section for the whole fleet, followed by one for each shard if there are several."""
    shards = sorted({shard for outcome in outcomes for shard in outcome.shards})
    by_shard = [
        ReportSection(shard, [outcome.shards.get(shard, ShardResults()) for outcome in outcomes]) for shard in shards
    ]
    return [ReportSection(None, [outcome.whole for outcome in outcomes]), *(by_shard if len(shards) > 1 else ())]


def rows_of(section: ReportSection) -> list[list[str]]:
    """Return the table rows that apply to the trace. Each row has a label, then one cell per configuration."""
    columns = [record.figures() for record in section.records]
    return [[label, *map(cell, columns)] for label, cell in _row_formats(columns)]


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage, and never round up to 100%."""
    return _NONE if fraction is None else f"{min(fraction, 0.9999) if fraction < 1 else fraction:.2%}"


def format_bytes(amount: float) -> str:
    for unit, suffix in ((1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if amount >= unit:
            return f"{amount / unit:.4g} {suffix}"
    return f"{amount:g} B"


_Cell = Callable[[Figures], str]


def _row_formats(columns: Sequence[Figures]) -> Iterator[tuple[str, _Cell]]:
    yield "Hosts", lambda it: f"{it.hosts:,}"
    yield "Requests", lambda it: f"{it.requests:,}"
    yield "Accepted", lambda it: format_percent(it.acceptance)
    for cause in dict.fromkeys(cause for it in columns for cause in list(it.refused_by)[:_CAUSES_SHOWN]):
        yield f"Refused by {cause}", _refusal_cell(cause)
    yield "Hosts in use, mean", lambda it: f"{it.hosts_in_use:,.1f}"
    for name in dict.fromkeys(name for it in columns for name in it.use):
        yield from _usage_rows(name)
    if any(it.waited for it in columns):
        yield "Had to wait", lambda it: f"{it.waited:,}"
        yield from _duration_rows("Wait", lambda it: it.wait_seconds)
    if any(it.startup_seconds for it in columns):
        yield from _duration_rows("Start-up", lambda it: it.startup_seconds)
        yield "Starts that pulled", lambda it: f"{it.cold_starts:,}"
        yield "Pulled", lambda it: format_bytes(it.bytes_pulled)


def _refusal_cell(cause: str) -> _Cell:
    return lambda it: f"{it.refused_by.get(cause, 0):,}"


def _usage_rows(name: str) -> Iterator[tuple[str, _Cell]]:
    yield f"{name} used, mean", lambda it: format_percent(it.use.get(name))
    yield f"{name} stranded, mean", lambda it: format_percent(it.stranded.get(name))


def _duration_rows(label: str, read: Callable[[Figures], DurationSummary | None]) -> Iterator[tuple[str, _Cell]]:
    yield f"{label}, mean", lambda it: f"{times.mean:,.1f} s" if (times := read(it)) else _NONE
    yield f"{label}, 95th percentile", lambda it: f"{times.p95:,.1f} s" if (times := read(it)) else _NONE
