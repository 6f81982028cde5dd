"""Renders a simulation's report as one HTML file, which has no scripts and loads no other resources."""

from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Final

import numpy as np

from shardsched.planning.simulation import charts
from shardsched.planning.simulation.charts import Axis, Chart, Points, chart
from shardsched.planning.simulation.comparison import ReportSection, format_bytes, rows_of, sections_of
from shardsched.planning.simulation.results import Sample, SimulationResult
from shardsched.planning.simulation.trace import Trace
from shardsched.router.status.page import ENVIRONMENT

_TIME_UNITS: Final = (("days", 86_400), ("hours", 3600), ("minutes", 60))
_PERCENT_AXIS: Final = Axis(lambda value: f"{value * 100:.4g}%")
_COUNT_AXIS: Final = Axis(lambda value: f"{value:,.0f}", integer_ticks=True)
_BYTES_AXIS: Final = Axis(format_bytes, integer_ticks=True)
_QUANTILES: Final = np.linspace(0, 1, 201)


def render(trace: Trace, outcomes: Sequence[SimulationResult], description: str) -> str:
    """Return the report. `description` is a sentence that says what was simulated."""
    template = ENVIRONMENT.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    times = outcomes[0].times
    sections = [(section.shard, rows_of(section), list(_charts(section, times))) for section in sections_of(outcomes)]
    names = [outcome.configuration for outcome in outcomes]
    return template.render(trace=trace, description=description, names=names, sections=sections, layout=charts)


def _charts(section: ReportSection, times: Sequence[float]) -> Iterator[Chart]:
    # Use the longest unit that fits into the trace at least three times.
    unit, unit_seconds = next(
        ((name, length) for name, length in _TIME_UNITS if times[-1] >= 3 * length), ("seconds", 1)
    )
    # A trace whose events all have the same time is drawn as horizontal lines.
    moments = [at / unit_seconds for at in times] if times[-1] else np.linspace(0, 1, len(times)).tolist()

    def over_time(title: str, read: Callable[[Sample], float | None], axis: Axis) -> Chart:
        series = [
            [(at, value) for at, value in zip(moments, map(read, results.samples), strict=False) if value is not None]
            for results in section.results
        ]
        return chart(title, series, _number_axis(unit), axis)

    def charts_of_resource_class(name: str) -> Iterator[Chart]:
        yield over_time(f"{name} used", lambda sample: sample.fraction_of_capacity(sample.used, name), _PERCENT_AXIS)
        # Stranded capacity is free but unusable.
        yield over_time(
            f"{name} stranded", lambda sample: sample.fraction_of_capacity(sample.stranded, name), _PERCENT_AXIS
        )

    yield over_time("Accepted so far", _acceptance, _PERCENT_AXIS)
    yield over_time("Hosts in use", lambda sample: sample.hosts_in_use, _COUNT_AXIS)
    for name in dict.fromkeys(name for results in section.results for name in results.resource_classes):
        yield from charts_of_resource_class(name)
    if any(any(results.waits) or any(sample.waiting for sample in results.samples) for results in section.results):
        yield over_time("Requests waiting", lambda sample: sample.waiting, _COUNT_AXIS)
        waits = [_distribution(results.waits) for results in section.results]
        yield chart("Placed within", waits, _number_axis("seconds"), _PERCENT_AXIS)
    if any(results.startups for results in section.results):
        startups = [_distribution(results.startups) for results in section.results]
        yield chart("Started within", startups, _number_axis("seconds"), _PERCENT_AXIS)
        yield over_time("Pulled so far", lambda sample: sample.bytes_pulled, _BYTES_AXIS)


def _acceptance(sample: Sample) -> float | None:
    requests = sample.placed + sample.refused
    return sample.placed / requests if requests else None


def _number_axis(title: str) -> Axis:
    return Axis(lambda value: f"{value:,.10g}", title)


def _distribution(seconds: Sequence[float]) -> Points:
    """Return the cumulative distribution: each point is a duration and the fraction of durations up to it."""
    return list(zip(np.quantile(seconds, _QUANTILES).tolist(), _QUANTILES.tolist(), strict=True)) if seconds else []
