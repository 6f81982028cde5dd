"""What the queue's runner reads to keep up: new and withdrawn tickets, and changes that may help those that wait."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.documents import decode_ids, decode_resources, decode_usage
from shardsched.db.feed.changelog import SHARD_STREAM, EntryKind
from shardsched.db.queue import nominations, tickets
from shardsched.db.queue.tickets import TicketRow
from shardsched.db.schema import changes as log
from shardsched.db.schema import nodes, queue_head, reservations, shards, workers
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import Database, rows_among
from shardsched.db.sql.dialects import Now
from shardsched.model.queue.proposals import Reservation
from shardsched.model.queue.tickets import TicketStatus

_PULSE = sa.select(
    queue_head.c.version,
    Now(),
    sa.select(sa.func.sum(shards.c.seq)).scalar_subquery(),
    sa.select(sa.func.sum(workers.c.seq)).scalar_subquery(),
    sa.select(reservations.c.ticket).exists(),
)
_ENTRIES = sa.select(log.c.seq, log.c.kind, log.c.node_ids).where(
    log.c.shard == sa.bindparam("shard"),
    log.c.stream == SHARD_STREAM,
    log.c.seq.between(sa.bindparam("first"), sa.bindparam("last")),
)
_STOCK = sa.select(nodes.c.resources, nodes.c.usage).where(nodes.c.enabled)


class ClusterEvents(NamedTuple):
    """What happened between two looks.

    `openings` has, for each shard in which something was freed, what each node involved has free, held room included.
    """

    renewed: frozenset[str]
    openings: Mapping[str, list[dict[str, int]]]
    any_change: bool


class QueueUpdate(NamedTuple):
    """With `is_whole`, `stubs` are all that wait. Otherwise they are those that were stamped since the last look."""

    now: float
    stubs: list[TicketRow]
    is_whole: bool
    holds: list[Reservation]
    stirring: ClusterEvents


class QueueWatcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._version: int | None = None
        self._totals: tuple[object, object] = (None, None)
        self._heads: dict[str, int] = {}
        self._own: set[tuple[str, int]] = set()

    def pass_over(self, logged: Mapping[str, int]) -> None:
        """These entries of the log are known to have freed nothing."""
        self._own.update(each for each in logged.items() if each[1] > self._heads.get(each[0], 0))

    def look(self, short_of_room: Callable[[], Collection[str]]) -> QueueUpdate:
        """Openings are read only in the shards that are `short_of_room`."""

        def read(connection: sa.Connection) -> tuple[int, tuple[object, object], dict[str, int], QueueUpdate]:
            version, now, by_shards, by_workers, any_holds = connection.execute(_PULSE).one()
            # A version that has gone back is that of a database restored from a backup.
            is_whole = self._version is None or version < self._version
            stubs: list[TicketRow] = []
            if version != self._version:
                since = table.c.status == TicketStatus.WAITING.value if is_whole else table.c.version > self._version
                stubs = tickets.read(connection, since, table.c.version <= version)
            heads = self._heads if by_shards == self._totals[0] else dict(connection.execute(sa.select(shards)).all())
            renewed, openings = (frozenset(), {}) if is_whole else self._changes(connection, heads, short_of_room)
            stirring = ClusterEvents(renewed, openings, (by_shards, by_workers) != self._totals)
            holds = nominations.read(connection) if any_holds else []
            return version, (by_shards, by_workers), heads, QueueUpdate(now, stubs, is_whole, holds, stirring)

        self._version, self._totals, self._heads, news = self._database.read(read)
        self._own = {(shard, seq) for shard, seq in self._own if seq > self._heads.get(shard, 0)}
        return news

    def _changes(
        self, connection: sa.Connection, heads: Mapping[str, int], short_of_room: Callable[[], Collection[str]]
    ) -> tuple[frozenset[str], dict[str, list[dict[str, int]]]]:
        renewed, openings = set(), {}
        for shard, head in heads.items():
            seen = self._heads.get(shard, 0)
            if seen <= head and all((shard, seq) in self._own for seq in range(seen + 1, head + 1)):
                continue
            entries = connection.execute(_ENTRIES, {"shard": shard, "first": seen + 1, "last": head}).all()
            if len(entries) != head - seen or any(entry.kind != EntryKind.USAGE for entry in entries):
                renewed.add(shard)
            others = (entry for entry in entries if (shard, entry.seq) not in self._own)
            ids = {each for entry in others for each in decode_ids(entry.node_ids)} if shard in short_of_room() else ()
            openings[shard] = _openings(connection, ids)
        return frozenset(renewed), openings


def _openings(connection: sa.Connection, node_ids: Collection[int]) -> list[dict[str, int]]:
    found = []
    for stock, usage in {tuple(row) for row in rows_among(connection, _STOCK, nodes.c.id, list(node_ids))}:
        used = decode_usage(usage).used
        found.append({name: each.capacity - used.get(name, 0) for name, each in decode_resources(stock).items()})
    return found
