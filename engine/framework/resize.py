"""What is different when the instance to be placed has a claim already."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import msgspec

from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.numa.assignment import Assignment
from shardsched.model.request import Request
from shardsched.model.resize import Change


def assignment_of(change: Change) -> Assignment | None:
    return msgspec.json.decode(change.assignment, type=Assignment) if change.assignment else None


@contextmanager
def set_aside(hosts: HostTable, change: Change) -> Iterator[None]:
    """The instance does not stand in its own way. Its group is read without it in the first place."""
    assignment = assignment_of(change)
    hosts.shift(change.node, change.charge, assignment, -1)
    try:
        yield
    finally:
        hosts.shift(change.node, change.charge, assignment, 1)


def alternates_first(hosts: HostTable, change: Change, fits: Mask, order: Iterator[int]) -> Iterator[int]:
    rows = [row for host in change.alternates for row in (hosts.named([host]) & fits).nonzero()[0].tolist()]
    return chain(rows, (row for row in order if row not in rows))


def purpose(request: Request, change: Change, shard: str) -> str:
    """How a refusal begins."""
    instance = request.instances[0]
    if change.kind != "reschedule" and request.host == change.host:
        return f"cannot resize {instance} on {change.host}, even with what it holds there"
    return f"no host in shard {shard} to {change.kind} {instance} to, from {change.host}"
