"""Decides which planned migration may start next within the concurrency limits. Nothing here does I/O."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsched.adapters.nova.migration.migrations import Migration
from shardsched.model.reports.moves import MoveRecord


class PlannedMigration(NamedTuple):
    """A migration that a plan proposes. `reason` and `detail` say why the plan moves the server."""

    instance: str
    source: str
    destination: str
    reason: str = ""
    detail: str = ""
    is_live: bool = True
    cell: str = ""
    project: str | None = None
    flavor: str | None = None
    # The servers whose moves must end before this one starts. Each of these servers comes earlier in the plan, and a
    # rule such as anti-affinity may relate it to this server.
    waits_for: frozenset[str] = frozenset()


class ConcurrencyLimits(NamedTuple):
    total: int
    per_host: int  # A migration counts on its source and on its destination.


def hosts_by_moving_server(migrations: Iterable[Migration], open_moves: Iterable[MoveRecord]) -> dict[str, set[str]]:
    """Return the source and destination hosts of each server that is being moved.

    Nova lists a migration only some time after it was requested, so `open_moves` count too. They are shardsched's own
    records of unfinished migrations, whichever shardsched command requested them.
    """
    hosts: dict[str, set[str]] = {}
    moves: list[Migration | MoveRecord] = [*migrations, *open_moves]
    for move in moves:
        hosts.setdefault(move.instance, set()).update(filter(None, (move.source, move.destination)))
    return hosts


def choose_next(
    pending: Sequence[PlannedMigration], moving: dict[str, set[str]], limits: ConcurrencyLimits
) -> PlannedMigration | None:
    """Return the first pending migration that may start now. `moving` is the result of `hosts_by_moving_server`.

    Migrations may start out of order, because no planned move needs the capacity freed by another move.
    """
    if len(moving) >= limits.total:
        return None
    migrations_per_host = Counter(host for hosts in moving.values() for host in hosts)
    unfinished = moving.keys() | {planned.instance for planned in pending}
    for planned in pending:
        has_room = max(migrations_per_host[planned.source], migrations_per_host[planned.destination]) < limits.per_host
        if has_room and planned.instance not in moving and planned.waits_for.isdisjoint(unfinished):
            return planned
    return None
