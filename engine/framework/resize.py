"""Adjusts the host search for an instance that already uses a host, as in a resize, move or reschedule."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import msgspec

from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.numa.assignment import Assignment
from shardsched.model.requests.resize import InstanceChange


def assignment_of(change: InstanceChange) -> Assignment | None:
    """Return the exact CPUs, memory and devices that the instance has now, if it has any."""
    return msgspec.json.decode(change.assignment, type=Assignment) if change.assignment else None


@contextmanager
def without_current_claim(hosts: HostTable, change: InstanceChange) -> Iterator[None]:
    """Remove the instance's current usage from the table during a search.

    The member counts of its server group need no change, because they already omit the instance.
    """
    assignment = assignment_of(change)
    hosts.adjust_usage(change.node_id, change.current_resources, assignment, -1)
    try:
        yield
    finally:
        hosts.adjust_usage(change.node_id, change.current_resources, assignment, 1)


def alternates_first(hosts: HostTable, change: InstanceChange, fits: Mask, ranking: Iterator[int]) -> Iterator[int]:
    """Return the ranked rows, but put the instance's alternate hosts first if they pass the filters (`fits`)."""
    rows = [row for host in change.alternates for row in (hosts.named([host]) & fits).nonzero()[0].tolist()]
    return chain(rows, (row for row in ranking if row not in rows))
