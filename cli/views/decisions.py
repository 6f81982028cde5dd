"""Decisions as a table that grows while they arrive."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shardsched.cli.views.output import Cell, Screen, Styled, abbreviate, plural
from shardsched.model.decision import Decision, Placed, Placement, Refused
from shardsched.model.numa.topology import WHOLE_DEVICE
from shardsched.model.request import Request

_HEADINGS = ("INSTANCE", "STATUS", "SHARD", "HOST", "DETAIL")


class DecisionTable:
    """`done` is the word for a request that succeeded."""

    def __init__(self, screen: Screen, done: str = "placed") -> None:
        self._screen = screen
        self._done = done
        self._tally: Counter[str] = Counter()

    def add(self, requests: Sequence[Request], decisions: Sequence[Decision]) -> None:
        is_first = not self._tally
        rows = [row for pair in zip(requests, decisions, strict=True) for row in self._rows(*pair)]
        if is_first:
            self._screen.table(_HEADINGS, rows)
        else:
            self._screen.append_rows(rows)

    def summary(self) -> str:
        outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in self._tally.items())
        return f"{plural(self._tally.total(), 'request')}: {outcomes or 'nothing to do'}."

    def _rows(self, request: Request, decision: Decision) -> Iterator[Sequence[Cell]]:
        if isinstance(decision, Placed):
            self._tally[self._done] += 1
            for each in decision.placements:
                alternates = f"alternates: {', '.join(each.alternates)}" if each.alternates else ""
                detail = Styled("; ".join(filter(None, (*_parts(each), _start(each), alternates))), "dim")
                yield each.instance, Styled(self._done, "green"), decision.shard, each.host, detail
        elif isinstance(decision, Refused):
            self._tally["refused"] += 1
            yield instances_of(request), Styled("refused", "yellow"), decision.shard, "-", decision.message
        else:
            self._tally["failed"] += 1
            status = Styled(decision.error.value, "red")
            yield instances_of(request), status, decision.shard or "-", "-", decision.message


def _start(placement: Placement) -> str:
    if placement.startup_seconds is None:
        return ""
    pulls = f", pulls {', '.join(placement.needed_images)}" if placement.needed_images else ""
    return f"starts in {placement.startup_seconds:,.1f} s{pulls}"


def _parts(placement: Placement) -> Iterator[str]:
    yield from (f"{pool} on CPUs {cpus}" for pool, cpus in placement.cpusets.items())
    if placement.memory_nodes:
        yield f"memory on nodes {placement.memory_nodes}"
    for device in placement.devices:
        yield device.id if device.milli == WHOLE_DEVICE else f"{device.milli}/{WHOLE_DEVICE} of {device.id}"


def instances_of(request: Request) -> str:
    return abbreviate(request.instances, 1)
