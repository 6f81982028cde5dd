"""Polls the ledger for new and cancelled tickets (queued requests), and for changes that may let a ticket fit."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.documents import decode_ids, decode_resources, decode_usage
from shardsched.db.nodes.changelog import SHARD_STREAM, EntryKind
from shardsched.db.queue import nominations, tickets
from shardsched.db.queue.disruptions import LeavingVictims, leaving_victims
from shardsched.db.queue.tickets import TicketRow
from shardsched.db.schema import changes as changelog
from shardsched.db.schema import nodes, queue_head, reservations, shards, workers
from shardsched.db.schema import tickets as ticket_table
from shardsched.db.sql.database import Database, rows_among
from shardsched.db.sql.dialects import Now
from shardsched.model.queue.proposals import NominatedCapacity
from shardsched.model.queue.tickets import TicketStatus

_SUMMARY = sa.select(
    queue_head.c.version,
    Now(),
    sa.select(sa.func.sum(shards.c.seq)).scalar_subquery(),
    sa.select(sa.func.sum(workers.c.seq)).scalar_subquery(),
    sa.select(reservations.c.ticket).exists(),
)
_ENTRIES = sa.select(changelog.c.seq, changelog.c.kind, changelog.c.node_ids).where(
    changelog.c.shard == sa.bindparam("shard"),
    changelog.c.stream == SHARD_STREAM,  # The changes that no worker made, such as releases.
    changelog.c.seq.between(sa.bindparam("first"), sa.bindparam("last")),
)
_NODE_RESOURCES = sa.select(nodes.c.resources, nodes.c.usage).where(nodes.c.enabled)


class ClusterEvents(NamedTuple):
    """The cluster's changes between two polls."""

    # The shards whose hosts or rules changed.
    changed_shards: frozenset[str]
    # By shard, the free amounts of each node on which something was released. Capacity that is set aside for tickets
    # counts as free.
    freed: Mapping[str, list[dict[str, int]]]
    has_any_change: bool


class QueueUpdate(NamedTuple):
    """The result of one poll.

    If `has_all_rows`, `rows` has every waiting ticket. Otherwise it has the changed tickets.
    """

    now: float
    rows: list[TicketRow]
    has_all_rows: bool
    nominations: list[NominatedCapacity]  # The capacity that is set aside for tickets.
    leaving_victims: LeavingVictims
    events: ClusterEvents


class QueueWatcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        # The queue's version at the last poll. Adding or cancelling tickets increments it and stores it in their rows.
        self._version: int | None = None
        # The sums of the shards' and of the workers' changelog sequence numbers. Any new entry changes one of them.
        self._seq_sums: tuple[object, object] = (None, None)
        self._heads: dict[str, int] = {}  # Each shard's head (its last changelog sequence number) at the last poll.
        self._skipped: set[tuple[str, int]] = set()  # The shard and sequence number of each entry to ignore.

    def skip_log_entries(self, seq_by_shard: Mapping[str, int]) -> None:
        """Ignore these changelog entries, which are known to have freed nothing."""
        self._skipped.update((shard, seq) for shard, seq in seq_by_shard.items() if seq > self._heads.get(shard, 0))

    def poll(self, get_shards_short_of_capacity: Callable[[], Collection[str]]) -> QueueUpdate:
        """Read what has changed since the last poll.

        `get_shards_short_of_capacity` returns the shards in which a ticket waits for capacity. The poll reads free
        amounts for those shards only.
        """

        def read(connection: sa.Connection) -> tuple[int, tuple[object, object], dict[str, int], QueueUpdate]:
            version, now, shard_sum, worker_sum, any_nominations = connection.execute(_SUMMARY).one()
            # The version goes back if the database is restored from a backup. All waiting tickets are then reread.
            reads_all_tickets = self._version is None or version < self._version
            rows: list[TicketRow] = []
            if version != self._version:
                ticket = ticket_table.c
                wanted = (
                    ticket.status == TicketStatus.WAITING.value if reads_all_tickets else ticket.version > self._version
                )
                rows = tickets.read(connection, wanted, ticket.version <= version)
            heads = self._heads if shard_sum == self._seq_sums[0] else dict(connection.execute(sa.select(shards)).all())
            changes = (
                (frozenset(), {})
                if reads_all_tickets
                else self._changes(connection, heads, get_shards_short_of_capacity)
            )
            events = ClusterEvents(*changes, (shard_sum, worker_sum) != self._seq_sums)
            nominated = nominations.read(connection) if any_nominations else []
            # Read the victims after the nominations. Otherwise a new nomination could be seen without its victims, and
            # the queue would conclude that they had already left.
            leaving = leaving_victims(connection, now) if any(it.preempts for it in nominated) else LeavingVictims()
            update = QueueUpdate(now, rows, reads_all_tickets, nominated, leaving, events)
            return version, (shard_sum, worker_sum), heads, update

        self._version, self._seq_sums, self._heads, update = self._database.read(read)
        self._skipped = {(shard, seq) for shard, seq in self._skipped if seq > self._heads.get(shard, 0)}
        return update

    def _changes(
        self,
        connection: sa.Connection,
        heads: Mapping[str, int],
        get_shards_short_of_capacity: Callable[[], Collection[str]],
    ) -> tuple[frozenset[str], dict[str, list[dict[str, int]]]]:
        changed_shards, freed = set(), {}
        for shard, head in heads.items():
            seen = self._heads.get(shard, 0)
            if seen <= head and all((shard, seq) in self._skipped for seq in range(seen + 1, head + 1)):
                continue
            entries = connection.execute(_ENTRIES, {"shard": shard, "first": seen + 1, "last": head}).all()
            # If some entries are missing, any of them may have changed the shard's hosts or rules.
            if len(entries) != head - seen or any(entry.kind != EntryKind.USAGE for entry in entries):
                changed_shards.add(shard)
            node_ids: set[int] = set()
            if shard in get_shards_short_of_capacity():
                releases = (entry for entry in entries if (shard, entry.seq) not in self._skipped)
                node_ids = {node_id for entry in releases for node_id in decode_ids(entry.node_ids)}
            freed[shard] = _free_amounts(connection, node_ids)
        return frozenset(changed_shards), freed


def _free_amounts(connection: sa.Connection, node_ids: Collection[int]) -> list[dict[str, int]]:
    amounts = []
    rows = Counter(map(tuple, rows_among(connection, _NODE_RESOURCES, nodes.c.id, node_ids)))
    for (resources, usage), count in rows.items():
        used, inventory = decode_usage(usage).used, decode_resources(resources)
        amounts += [{name: resource.capacity - used.get(name, 0) for name, resource in inventory.items()}] * count
    return amounts
