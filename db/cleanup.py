"""Deletes all rows that are no longer needed, in short transactions. Any worker may do this at any moment."""

from typing import Final

import sqlalchemy as sa

from shardsched.db.affinity import label_index
from shardsched.db.claims.insert import LATE_COPY_SECONDS
from shardsched.db.claims.status import OPERATION_RETENTION_SECONDS
from shardsched.db.inventory import loads
from shardsched.db.nodes import changelog
from shardsched.db.schema import changes, claims, kind_tags, operations, releases, scopes, workers
from shardsched.db.services import cancellation, message_parts
from shardsched.db.sql.database import Database, chunks
from shardsched.db.sql.dialects import read_clock

# How many entries each stream of `db.nodes.changelog` keeps. A worker that falls further behind reloads its shard.
ENTRIES_KEPT: Final = 2000
# A worker's row is deleted this long after its registration expired.
DEAD_WORKER_SECONDS: Final = 86_400
_RELEASES_PER_TRANSACTION: Final = 20_000


def delete_old_rows(database: Database, shard: str) -> None:
    now = database.read(read_clock)
    _trim_changelog(database, shard)
    _delete_old_releases(database, now)
    database.execute(operations.delete().where(operations.c.done_at < now - OPERATION_RETENTION_SECONDS))
    label_index.delete_unused(database)
    _delete_unused_lock_rows(database)
    cancellation.delete_old(database, now)
    message_parts.delete_old(database, now)
    loads.delete_old(database, now)
    database.write(lambda connection: _delete_dead_workers(connection, shard, now))


def _trim_changelog(database: Database, shard: str) -> None:
    for stream, last_seq in database.read(lambda connection: changelog.heads(connection, shard)).items():
        if last_seq > ENTRIES_KEPT:
            delete_in_stream = changes.delete().where(changes.c.shard == shard, changes.c.stream == stream)
            database.execute(delete_in_stream.where(changes.c.seq <= last_seq - ENTRIES_KEPT))


def _delete_old_releases(database: Database, now: float) -> None:
    """Delete the records of released instances, which are kept only to refuse a delayed duplicate of a request."""
    is_old = releases.c.released_at < now - LATE_COPY_SECONDS
    old_times = sa.select(releases.c.released_at).where(is_old).order_by(releases.c.released_at)
    end_of_batch = old_times.offset(_RELEASES_PER_TRANSACTION).limit(1)
    while (cutoff := database.read(lambda connection: connection.scalar(end_of_batch))) is not None:
        database.execute(releases.delete().where(releases.c.released_at <= cutoff))
    database.execute(releases.delete().where(is_old))


def _delete_unused_lock_rows(database: Database) -> None:
    """Delete each row of `scopes` unless its server group or label is in use. The rows exist only to be locked."""
    no_member = ~sa.exists().where(claims.c.group_key == scopes.c.key)
    no_label = ~sa.exists().where(kind_tags.c.tag == sa.func.coalesce(scopes.c.parent, scopes.c.key))
    unused_lock_rows = sa.select(scopes.c.key).where(no_member, no_label)
    for keys in chunks(database.read(lambda connection: connection.scalars(unused_lock_rows).all())):
        database.execute(scopes.delete().where(scopes.c.key.in_(keys)))


def _delete_dead_workers(connection: sa.Connection, shard: str, now: float) -> None:
    long_dead = (workers.c.shard == shard) & (workers.c.expires_at < now - DEAD_WORKER_SECONDS)
    any_deleted = False
    for name in connection.scalars(sa.select(workers.c.name).where(long_dead)).all():
        if connection.execute(workers.delete().where(long_dead, workers.c.name == name)).rowcount:
            connection.execute(changes.delete().where(changes.c.shard == shard, changes.c.stream == name))
            any_deleted = True
    if any_deleted:
        # Make every worker reload the shard, because a worker may not have read the deleted changelog entries yet.
        changelog.log_changes(connection, changelog.EntryKind.EVERYTHING, {shard: ()})
