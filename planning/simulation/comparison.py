"""Formats the simulation results of several configurations as table rows, for the terminal and the HTML report."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from shardsched.planning.simulation.results import DurationSummary, ShardResults, SimulationFigures, SimulationResult

_CAUSES_SHOWN: Final = 5
_NO_VALUE: Final = "-"


class ReportSection(NamedTuple):
    shard: str | None  # None means the whole fleet.
    results: Sequence[ShardResults]  # The shard's results under each configuration.


def sections_of(outcomes: Sequence[SimulationResult]) -> list[ReportSection]:
    """Return a section for the whole fleet, followed by one for each shard if there are several."""
    shards = sorted({shard for outcome in outcomes for shard in outcome.shards})
    by_shard = [
        ReportSection(shard, [outcome.shards.get(shard, ShardResults()) for outcome in outcomes]) for shard in shards
    ]
    return [ReportSection(None, [outcome.all_shards for outcome in outcomes]), *(by_shard if len(shards) > 1 else ())]


def rows_of(section: ReportSection) -> list[list[str]]:
    """Return the section's table rows. Each row has a label, then one cell per configuration.

    The rows about waiting and start-up are left out if no configuration has such results.
    """
    return [[label, *cells] for label, cells in _rows([results.figures() for results in section.results])]


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage, and never round up to 100%."""
    return _NO_VALUE if fraction is None else f"{min(fraction, 0.9999) if fraction < 1 else fraction:.2%}"


def format_bytes(amount: float) -> str:
    for unit, suffix in ((1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if amount >= unit:
            return f"{amount / unit:.4g} {suffix}"
    return f"{amount:g} B"


def _rows(runs: Sequence[SimulationFigures]) -> Iterator[tuple[str, list[str]]]:
    yield "Hosts", [f"{run.hosts:,}" for run in runs]
    yield "Requests", [f"{run.requests:,}" for run in runs]
    yield "Accepted", [format_percent(run.acceptance) for run in runs]
    for cause in dict.fromkeys(cause for run in runs for cause in list(run.refused_by)[:_CAUSES_SHOWN]):
        yield f"Refused by {cause}", [f"{run.refused_by.get(cause, 0):,}" for run in runs]
    yield "Hosts in use, mean", [f"{run.hosts_in_use:,.1f}" for run in runs]
    for name in dict.fromkeys(name for run in runs for name in run.use):
        yield f"{name} used, mean", [format_percent(run.use.get(name)) for run in runs]
        yield f"{name} stranded, mean", [format_percent(run.stranded.get(name)) for run in runs]
    if any(run.waited for run in runs):
        yield "Had to wait", [f"{run.waited:,}" for run in runs]
        yield from _duration_rows("Wait", [run.wait_seconds for run in runs])
    if any(run.startup_seconds for run in runs):
        yield from _duration_rows("Start-up", [run.startup_seconds for run in runs])
        yield "Starts with an image pull", [f"{run.cold_starts:,}" for run in runs]
        yield "Image data pulled", [format_bytes(run.bytes_pulled) for run in runs]


def _duration_rows(label: str, summaries: Sequence[DurationSummary | None]) -> Iterator[tuple[str, list[str]]]:
    yield f"{label}, mean", [f"{summary.mean:,.1f} s" if summary else _NO_VALUE for summary in summaries]
    yield f"{label}, 95th percentile", [f"{summary.p95:,.1f} s" if summary else _NO_VALUE for summary in summaries]
