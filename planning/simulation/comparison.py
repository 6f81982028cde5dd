"""The figures of several configurations as rows of text, for the terminal and the report alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from shardsched.planning.simulation.results import Figures, Outcome, Record, Times

_CAUSES_SHOWN: Final = 5
_NONE: Final = "-"


class Part(NamedTuple):
    """A shard, or with no `shard` the whole fleet, under each configuration."""

    shard: str | None
    records: Sequence[Record]


def parts_of(outcomes: Sequence[Outcome]) -> list[Part]:
    """The whole fleet, and then each shard unless there is only one."""
    shards = sorted({shard for outcome in outcomes for shard in outcome.shards})
    each = [Part(shard, [outcome.shards.get(shard, Record()) for outcome in outcomes]) for shard in shards]
    return [Part(None, [outcome.whole for outcome in outcomes]), *(each if shards[1:] else ())]


def rows_of(part: Part) -> list[list[str]]:
    """A label and then a cell for each configuration. What the trace never gave rise to is left out."""
    columns = [record.figures() for record in part.records]
    return [[label, *map(cell, columns)] for label, cell in _measures(columns)]


def share(fraction: float | None) -> str:
    """Only everything is 100%."""
    return _NONE if fraction is None else f"{min(fraction, 0.9999) if fraction < 1 else fraction:.2%}"


def size(amount: float) -> str:
    for unit, suffix in ((1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if amount >= unit:
            return f"{amount / unit:.4g} {suffix}"
    return f"{amount:g} B"


_Cell = Callable[[Figures], str]


def _measures(columns: Sequence[Figures]) -> Iterator[tuple[str, _Cell]]:
    yield "Hosts", lambda it: f"{it.hosts:,}"
    yield "Requests", lambda it: f"{it.requests:,}"
    yield "Accepted", lambda it: share(it.acceptance)
    for cause in dict.fromkeys(cause for it in columns for cause in list(it.refused_by)[:_CAUSES_SHOWN]):
        yield f"Refused by {cause}", _refusals(cause)
    yield "Hosts in use, mean", lambda it: f"{it.hosts_in_use:,.1f}"
    for name in dict.fromkeys(name for it in columns for name in it.use):
        yield from _shares(name)
    if any(it.waited for it in columns):
        yield "Had to wait", lambda it: f"{it.waited:,}"
        yield from _seconds("Wait", lambda it: it.wait_seconds)
    if any(it.startup_seconds for it in columns):
        yield from _seconds("Start-up", lambda it: it.startup_seconds)
        yield "Starts that pulled", lambda it: f"{it.cold_starts:,}"
        yield "Pulled", lambda it: size(it.bytes_pulled)


def _refusals(cause: str) -> _Cell:
    return lambda it: f"{it.refused_by.get(cause, 0):,}"


def _shares(name: str) -> Iterator[tuple[str, _Cell]]:
    yield f"{name} used, mean", lambda it: share(it.use.get(name))
    yield f"{name} stranded, mean", lambda it: share(it.stranded.get(name))


def _seconds(label: str, read: Callable[[Figures], Times | None]) -> Iterator[tuple[str, _Cell]]:
    yield f"{label}, mean", lambda it: f"{times.mean:,.1f} s" if (times := read(it)) else _NONE
    yield f"{label}, 95th percentile", lambda it: f"{times.p95:,.1f} s" if (times := read(it)) else _NONE
