"""Prints scheduling decisions as a table."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shardsched.cli.views.output import Screen, Styled, TableCell, abbreviate, plural
from shardsched.model.decision import Decision, Placed, Placement, Refused
from shardsched.model.numa.topology import WHOLE_DEVICE
from shardsched.model.requests.request import Request

_HEADINGS = ("INSTANCE", "STATUS", "SHARD", "HOST", "DETAIL")


class DecisionTable:
    """A table that grows as decisions arrive. A successful request shows `success_label` as its status."""

    def __init__(self, screen: Screen, success_label: str = "placed") -> None:
        self._screen, self._success_label = screen, success_label
        self._outcome_counts: Counter[str] = Counter()

    def add(self, requests: Sequence[Request], decisions: Sequence[Decision]) -> None:
        is_first = not self._outcome_counts
        rows = [row for pair in zip(requests, decisions, strict=True) for row in self._build_rows(*pair)]
        if is_first:
            self._screen.table(_HEADINGS, rows)
        else:
            self._screen.append_rows(rows)

    def summarize(self) -> str:
        outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in self._outcome_counts.items())
        return f"{plural(self._outcome_counts.total(), 'request')}: {outcomes or 'nothing to do'}."

    def _build_rows(self, request: Request, decision: Decision) -> Iterator[Sequence[TableCell]]:
        if isinstance(decision, Placed):
            self._outcome_counts[self._success_label] += 1
            for placement in decision.placements:
                detail = Styled("; ".join(_describe(placement)), "dim")
                yield placement.instance, Styled(self._success_label, "green"), decision.shard, placement.host, detail
        elif isinstance(decision, Refused):
            self._outcome_counts["refused"] += 1
            yield abbreviate(request.instances, 1), Styled("refused", "yellow"), decision.shard, "-", decision.message
        else:
            self._outcome_counts["failed"] += 1
            status = Styled(decision.error.value, "red")
            yield abbreviate(request.instances, 1), status, decision.shard or "-", "-", decision.message


def _describe(placement: Placement) -> Iterator[str]:
    yield from (f"{pool} on CPUs {cpus}" for pool, cpus in placement.cpusets.items())
    if placement.memory_nodes:
        yield f"memory on nodes {placement.memory_nodes}"
    for device in placement.devices:
        # `milli` is the instance's part of the device, in thousandths.
        yield device.id if device.milli == WHOLE_DEVICE else f"{device.milli}/{WHOLE_DEVICE} of {device.id}"
    if placement.startup_seconds is not None:
        pulls = f", pulls {', '.join(placement.needed_images)}" if placement.needed_images else ""
        yield f"starts in {placement.startup_seconds:,.1f} s{pulls}"
    if placement.alternates:
        yield f"alternates: {', '.join(placement.alternates)}"
