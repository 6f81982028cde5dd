"""Audits Placement's allocations. It compares them with Nova twice, because the cloud changes while it is read."""

import time
from contextlib import closing
from typing import Final

import msgspec

from shardsched.adapters.nova.audit.comparison import AllocationComparison
from shardsched.adapters.nova.audit.nova_records import read_nova_records
from shardsched.adapters.nova.audit.placement_records import read_placement_records
from shardsched.adapters.nova.databases.connections import SourceDatabase, open_placement
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.conf.settings import NovaSettings
from shardsched.db.reporting.audit import Finding

# Nova writes its own record and the allocation one after the other, so they briefly disagree when an operation ends.
_RECHECK_SECONDS: Final = 2.0


class AllocationAudit(msgspec.Struct, frozen=True):
    servers: int  # The number of servers that were compared with Placement.
    in_flight: int  # The number of servers that were skipped, because an operation on them is in progress.
    findings: frozenset[Finding]


def audit_allocations(settings: NovaSettings) -> AllocationAudit:
    """Compare Nova with Placement twice, and report only the differences that are found both times.

    Raises Unreachable if Nova's API database or Placement's database cannot be read. An unreadable cell is reported as
    a finding with the level "notice".
    """
    with closing(NovaDatabases(settings)) as databases, closing(open_placement(settings)) as placement:
        first, cell_errors = _compare(databases, placement)
        latest = first
        if first.findings:
            time.sleep(_RECHECK_SECONDS)
            latest, later_errors = _compare(databases, placement)
            cell_errors |= later_errors
    unread_cells = (
        Finding("notice", "cell", name, f"the servers of a cell were not compared with Placement: {error}")
        for name, error in cell_errors.items()
    )
    return AllocationAudit(latest.servers, latest.in_flight, (first.findings & latest.findings).union(unread_cells))


def _compare(databases: NovaDatabases, source: SourceDatabase) -> tuple[AllocationAudit, dict[str, str]]:
    """Return the result of one comparison, and the error of each unreadable cell."""
    # Nova records a server or a migration before creating its allocation, so Placement is read first. In the other
    # order, an allocation created between the two reads would seem to have no owner in Nova.
    placement = source.snapshot(read_placement_records)
    nova = read_nova_records(databases, placement.allocations.keys())
    comparison = AllocationComparison(nova, placement)
    servers = [server for server in nova.servers.values() if not server.is_deleted]
    in_flight = sum(map(comparison.is_in_flight, servers))
    return AllocationAudit(len(servers) - in_flight, in_flight, frozenset(comparison.findings())), nova.cell_errors
