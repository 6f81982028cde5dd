"""Prints the results of `capacity` and `failover`.

`capacity` counts how many more instances fit. `failover` finds the instances that would be stranded if a failure
domain, such as a host or a rack, went down. An instance is stranded if no other host can take it.
"""

from collections.abc import Sequence
from typing import Final

from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, plural
from shardsched.cli.views.server_names import ServerNames
from shardsched.model.requests.request import HOST
from shardsched.planning.capacity.remaining import RemainingCapacity
from shardsched.planning.failover.check import Failover, StrandedInstance

_MAX_CAUSES: Final = 20


def draw_capacities(
    screen: Screen, capacities: Sequence[RemainingCapacity], *, rows_are_flavors: bool, by_zone: bool
) -> None:
    """Print a row for each flavor or for each request."""

    def row(capacity: RemainingCapacity) -> list[TableCell]:
        count = f"over {capacity.fits:,}" if capacity.at_least else f"{capacity.fits:,}"
        fits = count if capacity.fits else Styled(count, "red")
        shards = ", ".join(f"{shard} {number:,}" for shard, number in capacity.by_shard.items())
        # Three fields keep their public JSON names: `instance` is the name of the flavor or request, `instances` is
        # the number of instances in one request, and `stopped` has the number of hosts that each cause blocks.
        row_name, blocked_hosts_by_cause = capacity.instance, capacity.stopped
        causes = ", ".join(f"{cause} ({plural(hosts, 'host')})" for cause, hosts in blocked_hosts_by_cause.items())
        zone = [capacity.zone or "-"] if by_zone else []
        instances = [] if rows_are_flavors else [capacity.instances]
        return [row_name, *zone, fits, *instances, shards or "-", causes or "-"]

    subject = ["FLAVOR" if rows_are_flavors else "REQUEST", *(["ZONE"] if by_zone else [])]
    counts = [RightAligned("FITS"), *([] if rows_are_flavors else [RightAligned("INSTANCES")])]
    screen.table([*subject, *counts, "BY SHARD", "RUNS OUT"], map(row, capacities))
    for capacity in capacities:
        # The `topology` (NUMA) rule covers several resources, and only the refusal message says which one ran out.
        if not capacity.fits or "topology" in capacity.stopped:
            where = f" in {capacity.zone or 'no zone'}" if by_zone else ""
            screen.line(f"{capacity.instance}{where}: {capacity.message}")


def draw_failovers(screen: Screen, failovers: Sequence[Failover], domain_kind: str) -> None:
    """Print a row for each domain. `domain_kind` is `host`, `zone`, `shard` or a label's key, such as `rack`."""

    def row(failover: Failover) -> list[TableCell]:
        stranded = Styled(f"{failover.stranded:,}", "red") if failover.stranded else 0
        causes = ", ".join(f"{step} ({plural(count, 'instance')})" for step, count in failover.ran_out.items())
        hosts = [] if domain_kind == HOST else [failover.hosts]
        return [failover.domain, *hosts, failover.instances, stranded, causes or "-"]

    counts = [*([] if domain_kind == HOST else ["HOSTS"]), "INSTANCES", "STRANDED"]
    # The domains that strand instances are printed last, so that they are still on the screen after thousands of rows.
    rows = map(row, sorted(failovers, key=lambda failover: failover.stranded))
    screen.table([domain_kind.upper(), *map(RightAligned, counts), "RAN OUT"], rows)
    screen.line()
    unsafe_domains = [failover for failover in failovers if failover.stranded]
    unsafe_domains.sort(key=lambda failover: -failover.stranded)
    if not unsafe_domains:
        screen.line(f"Checked {plural(len(failovers), 'domain')}: none would strand an instance if it were lost.")
        return
    causes = [(failover, step) for failover in unsafe_domains for step in failover.ran_out]
    for failover, step in causes[:_MAX_CAUSES]:
        example = next(instance for instance in failover.stranded_instances if instance.limited_by == step)
        others = f" and {failover.ran_out[step] - 1:,} more" if failover.ran_out[step] > 1 else ""
        screen.line(f"Losing {failover.domain} strands {_label(example)}{others}: {example.reason}")
    summary = f"Checked {plural(len(failovers), 'domain')}: {len(unsafe_domains):,} would strand instances if lost."
    screen.line(Styled(summary, "yellow"), " --format json lists every stranded instance.")


def _label(stranded: StrandedInstance) -> str:
    return ServerNames({stranded.instance: stranded.name or ""}).label(stranded.instance)
