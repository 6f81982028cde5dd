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

_UNITS: Final = (("days", 86_400), ("hours", 3600), ("minutes", 60))
_SHARE: Final = Axis(lambda value: f"{value * 100:.4g}%")
_COUNT: Final = Axis(lambda value: f"{value:,.0f}", integer_ticks=True)
_BYTES: Final = Axis(format_bytes, integer_ticks=True)
_QUANTILES: Final = np.linspace(0, 1, 201)


def render(trace: Trace, outcomes: Sequence[SimulationResult], description: str) -> str:
    """Return the report. `description` is a sentence that says what was simulated."""
    template = ENVIRONMENT.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    times = outcomes[0].times
    sections = [(section.shard, rows_of(section), list(_charts(section, times))) for section in sections_of(outcomes)]
    names = [outcome.configuration for outcome in outcomes]
    return template.render(trace=trace, description=description, names=names, sections=sections, frame=charts)


def _charts(section: ReportSection, times: Sequence[float]) -> Iterator[Chart]:
    unit, seconds = next(((name, length) for name, length in _UNITS if times[-1] >= 3 * length), ("seconds", 1))
    # A trace whose events all have the same time is drawn as horizontal lines.
    moments = [at / seconds for at in times] if times[-1] else np.linspace(0, 1, len(times)).tolist()

    def over_time(title: str, read: Callable[[Sample], float | None], axis: Axis) -> Chart:
        series = [
            [(at, value) for at, value in zip(moments, map(read, record.samples), strict=False) if value is not None]
            for record in section.results
        ]
        return chart(title, series, _number_axis(unit), axis)

    def of_class(name: str) -> Iterator[Chart]:
        yield over_time(f"{name} used", lambda sample: sample.share(sample.used, name), _SHARE)
        yield over_time(f"{name} stranded", lambda sample: sample.share(sample.stranded, name), _SHARE)

    yield over_time("Accepted so far", _acceptance, _SHARE)
    yield over_time("Hosts in use", lambda sample: sample.hosts_in_use, _COUNT)
    for name in dict.fromkeys(name for record in section.results for name in record.classes):
        yield from of_class(name)
    if any(any(record.waits) or any(sample.waiting for sample in record.samples) for record in section.results):
        yield over_time("Requests waiting", lambda sample: sample.waiting, _COUNT)
        waits = [_distribution(record.waits) for record in section.results]
        yield chart("Placed within", waits, _number_axis("seconds"), _SHARE)
    if any(record.startups for record in section.results):
        startups = [_distribution(record.startups) for record in section.results]
        yield chart("Started within", startups, _number_axis("seconds"), _SHARE)
        yield over_time("Pulled so far", lambda sample: sample.bytes_pulled, _BYTES)


def _acceptance(sample: Sample) -> float | None:
    requests = sample.placed + sample.refused
    return sample.placed / requests if requests else None


def _number_axis(title: str) -> Axis:
    return Axis(lambda value: f"{value:,.10g}", title)


def _distribution(seconds: Sequence[float]) -> Points:
    return list(zip(np.quantile(seconds, _QUANTILES).tolist(), _QUANTILES.tolist(), strict=True)) if seconds else []
