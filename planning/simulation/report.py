"""A simulation's report: one HTML file, which has no script and fetches nothing."""

from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Final

import numpy as np

from shardsched.planning.simulation import charts
from shardsched.planning.simulation.charts import Axis, Chart, Points, chart
from shardsched.planning.simulation.comparison import Part, parts_of, rows_of, size
from shardsched.planning.simulation.results import Outcome, Sample
from shardsched.planning.simulation.trace import Trace
from shardsched.router.status.page import ENVIRONMENT

_UNITS: Final = (("days", 86_400), ("hours", 3600), ("minutes", 60))
_SHARE: Final = Axis(lambda value: f"{value * 100:.4g}%")
_COUNT: Final = Axis(lambda value: f"{value:,.0f}", whole=True)
_BYTES: Final = Axis(size, whole=True)
_QUANTILES: Final = np.linspace(0, 1, 201)


def render(trace: Trace, outcomes: Sequence[Outcome], setting: str) -> str:
    """`setting` says in a sentence what was simulated."""
    template = ENVIRONMENT.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    sections = [(part.shard, rows_of(part), list(_charts(part, outcomes[0].times))) for part in parts_of(outcomes)]
    names = [outcome.configuration for outcome in outcomes]
    return template.render(trace=trace, setting=setting, names=names, sections=sections, frame=charts)


def _charts(part: Part, times: Sequence[float]) -> Iterator[Chart]:
    unit, seconds = next((each for each in _UNITS if times[-1] >= 3 * each[1]), ("seconds", 1))
    # A trace that is all of one moment is drawn as level lines.
    moments = [at / seconds for at in times] if times[-1] else np.linspace(0, 1, len(times)).tolist()

    def over_time(title: str, read: Callable[[Sample], float | None], axis: Axis) -> Chart:
        series = [
            [(at, value) for at, value in zip(moments, map(read, record.samples), strict=False) if value is not None]
            for record in part.records
        ]
        return chart(title, series, _plain(unit), axis)

    def of_class(name: str) -> Iterator[Chart]:
        yield over_time(f"{name} used", lambda it: it.share(it.used, name), _SHARE)
        yield over_time(f"{name} stranded", lambda it: it.share(it.stranded, name), _SHARE)

    yield over_time("Accepted so far", lambda it: it.placed / n if (n := it.placed + it.refused) else None, _SHARE)
    yield over_time("Hosts in use", lambda it: it.hosts_in_use, _COUNT)
    for name in dict.fromkeys(name for record in part.records for name in record.classes):
        yield from of_class(name)
    if any(any(record.waits) or any(it.waiting for it in record.samples) for record in part.records):
        yield over_time("Requests waiting", lambda it: it.waiting, _COUNT)
        yield chart("Placed within", [_spread(record.waits) for record in part.records], _plain("seconds"), _SHARE)
    if any(record.startups for record in part.records):
        yield chart("Started within", [_spread(record.startups) for record in part.records], _plain("seconds"), _SHARE)
        yield over_time("Pulled so far", lambda it: it.bytes_pulled, _BYTES)


def _plain(title: str) -> Axis:
    return Axis(lambda value: f"{value:,.10g}", title)


def _spread(seconds: Sequence[float]) -> Points:
    return list(zip(np.quantile(seconds, _QUANTILES).tolist(), _QUANTILES.tolist(), strict=True)) if seconds else []
