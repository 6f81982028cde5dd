"""The changelog, which records the nodes that each transaction changed so that workers can refresh incrementally.

One counter would serialize every commit, and auto-increment ids become visible out of order. The log therefore has many
streams: one for each worker, and one more for each shard. A stream's head is its last sequence number. A writer locks
the head's row until it commits, so entries appear in order without gaps, and a reader needs one cursor per stream.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Final

import sqlalchemy as sa

from shardsched.db.documents import encode
from shardsched.db.schema import changes, shards, workers
from shardsched.db.sql import prepared
from shardsched.db.sql.dialects import plus_one, upsert
from shardsched.db.sql.pipeline import Pipeline, fetch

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


class EntryKind(StrEnum):
    USAGE = "usage"
    ATTRIBUTES = "facts"  # The stored value is the name of the nodes' column.
    IMAGES = "images"
    EVERYTHING = "everything"


def heads(connection: sa.Connection, shard: str) -> dict[str, int]:
    return dict(fetch(connection, HEADS.bind(connection.dialect, shard=shard)))


def all_heads(connection: sa.Connection) -> set[tuple[str, str, int]]:
    return set(fetch(connection, _ALL_HEADS.bind(connection.dialect)))


def append(pipeline: Pipeline, shard: str, stream: str, seq: int, kind: EntryKind, node_ids: Iterable[int]) -> None:
    """Add the entry for a head that this transaction has just advanced to `seq`."""
    row = {"shard": shard, "stream": stream, "seq": seq, "kind": kind.value, "node_ids": encode(list(node_ids))}
    pipeline.insert(changes, [row])


def log_changes(connection: sa.Connection, kind: EntryKind, by_shard: Mapping[str, Iterable[int]]) -> dict[str, int]:
    """Log a change on the shards' own streams, and return their new heads. This locks the streams, so call it last."""
    new_heads = {}
    for shard in sorted(by_shard):
        upsert(connection, shards, [{"name": shard, "seq": 1}], {"seq": plus_one(shards.c.seq)})
        seq = connection.execute(sa.select(shards.c.seq).where(shards.c.name == shard)).scalar_one()
        append(Pipeline(connection), shard, SHARD_STREAM, seq, kind, by_shard[shard])
        new_heads[shard] = seq
    return new_heads


def by_shard(shard_of: Iterable[tuple[int, str]]) -> dict[str, set[int]]:
    grouped: dict[str, set[int]] = {}
    for node_id, shard in shard_of:
        grouped.setdefault(shard, set()).add(node_id)
    return grouped
