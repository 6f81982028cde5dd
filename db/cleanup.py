"""Deletes all rows that are no longer needed, in short transactions. Any worker may do this at any moment."""

from typing import Final

import sqlalchemy as sa

from shardsched.db.affinity import label_index
from shardsched.db.claims.insert import LATE_COPY_SECONDS
from shardsched.db.claims.status import OPERATION_RETENTION_SECONDS
from shardsched.db.inventory import loads
from shardsched.db.nodes import changelog
from shardsched.db.schema import changes as log
from shardsched.db.schema import claims, kind_tags, operations, releases, scopes, workers
from shardsched.db.services import cancellation, message_parts
from shardsched.db.sql.database import Database, chunks
from shardsched.db.sql.dialects import read_clock

# The entries kept in each stream of the changelog. A worker that falls further behind reloads its shard.
ENTRIES_KEPT: Final = 2000
DEAD_WORKER_SECONDS: Final = 86_400
_MAX_DELETED: Final = 20_000


def delete_old_rows(database: Database, shard: str) -> None:
    now = database.read(read_clock)
    for stream, head in database.read(lambda connection: changelog.heads(connection, shard)).items():
        if head > ENTRIES_KEPT:
            in_stream = log.delete().where(log.c.shard == shard, log.c.stream == stream)
            database.execute(in_stream.where(log.c.seq <= head - ENTRIES_KEPT))
    expired = releases.c.released_at < now - LATE_COPY_SECONDS
    cut_at = sa.select(releases.c.released_at).where(expired).order_by(releases.c.released_at).offset(_MAX_DELETED)
    while (cut := database.read(lambda connection: connection.scalar(cut_at.limit(1)))) is not None:
        database.execute(releases.delete().where(releases.c.released_at <= cut))
    database.execute(releases.delete().where(expired))
    database.execute(operations.delete().where(operations.c.done_at < now - OPERATION_RETENTION_SECONDS))
    label_index.delete_unused(database)
    no_member = ~sa.exists().where(claims.c.group_key == scopes.c.key)
    no_label = ~sa.exists().where(kind_tags.c.tag == sa.func.coalesce(scopes.c.parent, scopes.c.key))
    unused_lock_rows = sa.select(scopes.c.key).where(no_member, no_label)
    for keys in chunks(database.read(lambda connection: connection.scalars(unused_lock_rows).all())):
        database.execute(scopes.delete().where(scopes.c.key.in_(keys)))
    cancellation.delete_old(database, now)
    message_parts.delete_old(database, now)
    loads.delete_old(database, now)
    database.write(lambda connection: _delete_dead_workers(connection, shard, now))


def _delete_dead_workers(connection: sa.Connection, shard: str, now: float) -> None:
    long_dead = (workers.c.shard == shard) & (workers.c.expires_at < now - DEAD_WORKER_SECONDS)
    any_deleted = False
    for name in connection.scalars(sa.select(workers.c.name).where(long_dead)).all():
        if connection.execute(workers.delete().where(long_dead, workers.c.name == name)).rowcount:
            connection.execute(log.delete().where(log.c.shard == shard, log.c.stream == name))
            any_deleted = True
    if any_deleted:
        # Make every worker reload the shard, because a worker may not have read the deleted changelog entries yet.
        changelog.log_changes(connection, changelog.EntryKind.EVERYTHING, {shard: ()})
