"""The changelog, which records the nodes that each transaction changed so that workers can refresh incrementally.

Numbering all entries from one counter would serialize every commit, and auto-increment ids become visible out of order.
The log therefore has many separately numbered streams: one for each worker's claims, and one for all other changes to
each shard. A stream's head is its last sequence number. A writer keeps the head's row locked until the commit, so
entries appear in order without gaps. For each stream, a reader keeps a cursor: the last number that it has read.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Final

import sqlalchemy as sa

from shardsched.db.documents import decode_ids, encode
from shardsched.db.schema import changes, shards, workers
from shardsched.db.sql import prepared
from shardsched.db.sql.dialects import plus_one, upsert
from shardsched.db.sql.pipeline import Pipeline, fetch

# The name of a shard's own stream. A worker's stream has the worker's name.
SHARD_STREAM: Final = ""

HEADS = prepared.PreparedStatement(
    sa.union_all(
        sa.select(workers.c.name, workers.c.seq).where(workers.c.shard == sa.bindparam("shard")),
        sa.select(sa.literal_column("''"), shards.c.seq).where(shards.c.name == sa.bindparam("shard")),
    )
)
_ALL_HEADS = prepared.PreparedStatement(
    sa.union_all(
        sa.select(workers.c.shard, workers.c.name, workers.c.seq),
        sa.select(shards.c.name, sa.literal_column("''"), shards.c.seq),
    )
)

_ENTRIES = sa.select(changes.c.kind, changes.c.node_ids).where(
    changes.c.shard == sa.bindparam("shard"),
    changes.c.stream == sa.bindparam("stream"),
    changes.c.seq.between(sa.bindparam("first"), sa.bindparam("last")),
)


class EntryKind(StrEnum):
    """What changed on the nodes that an entry lists."""

    USAGE = "usage"
    ATTRIBUTES = "facts"  # The attributes are stored in the column `nodes.facts`.
    IMAGES = "images"
    EVERYTHING = "everything"  # The reader must reload its whole shard.


def heads(connection: sa.Connection, shard: str) -> dict[str, int]:
    """Return the head of each of the shard's streams, by the stream's name."""
    return dict(fetch(connection, HEADS.bind(connection.dialect, shard=shard)))


def all_heads(connection: sa.Connection) -> set[tuple[str, str, int]]:
    """Return the shard, the name and the head of every stream."""
    return set(fetch(connection, _ALL_HEADS.bind(connection.dialect)))


def changed_nodes(
    connection: sa.Connection, shard: str, cursors: Mapping[str, int] | None, new_heads: Mapping[str, int]
) -> dict[EntryKind, set[int]]:
    """Return the ids of the nodes that changed after a reader's cursors, by the kind of change."""
    # If a stream has vanished, the database was restored from a backup, so everything is read again.
    if cursors is None or cursors.keys() - new_heads.keys():
        return {EntryKind.EVERYTHING: set()}
    changed: dict[EntryKind, set[int]] = {}
    for stream, head in new_heads.items():
        if unread_count := head - cursors.get(stream, 0):
            unread_range = {"shard": shard, "stream": stream, "first": head - unread_count + 1, "last": head}
            entries = connection.execute(_ENTRIES, unread_range).all()
            if len(entries) != unread_count:
                # The log was pruned past the cursor, or the database was restored from a backup.
                return {EntryKind.EVERYTHING: set()}
            for kind, node_ids in entries:
                changed.setdefault(EntryKind(kind), set()).update(decode_ids(node_ids))
    return changed


def append(pipeline: Pipeline, shard: str, stream: str, seq: int, kind: EntryKind, node_ids: Iterable[int]) -> None:
    """Add the entry for a head that this transaction has just advanced to `seq`."""
    row = {"shard": shard, "stream": stream, "seq": seq, "kind": kind.value, "node_ids": encode(list(node_ids))}
    pipeline.insert(changes, [row])


def log_changes(connection: sa.Connection, kind: EntryKind, by_shard: Mapping[str, Iterable[int]]) -> dict[str, int]:
    """Log a change on the shards' own streams, and return their new heads.

    This locks the streams. To avoid deadlocks, call it after the transaction has taken all its other locks.
    """
    new_heads = {}
    for shard in sorted(by_shard):
        upsert(connection, shards, [{"name": shard, "seq": 1}], {"seq": plus_one(shards.c.seq)})
        seq = connection.execute(sa.select(shards.c.seq).where(shards.c.name == shard)).scalar_one()
        append(Pipeline(connection), shard, SHARD_STREAM, seq, kind, by_shard[shard])
        new_heads[shard] = seq
    return new_heads


def by_shard(ids_and_shards: Iterable[tuple[int, str]]) -> dict[str, set[int]]:
    """Group node ids by their shard."""
    grouped: dict[str, set[int]] = {}
    for node_id, shard in ids_and_shards:
        grouped.setdefault(shard, set()).add(node_id)
    return grouped
