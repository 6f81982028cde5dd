"""Serializes the claim of a labelled instance with any claim whose required term could match it.

If there were one lock row per label, a label that all instances have would serialise every shard. Each shard therefore
has its own child row for the label, and an instance locks only that. A term that spans shards locks the label's parent
row and then every child. A child is created only under the parent's lock, so none is missed.
"""

import functools
import hashlib
from collections.abc import Collection, Set

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.schema import scopes
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import plus_one, upsert

_CHILDREN = sa.select(scopes.c.key, scopes.c.parent)
_LOCK_COUNTS = sa.select(scopes.c.key, scopes.c.turns)


def lock(connection: sa.Connection, shard: str, own_tags: Set[str], cross_shard_tags: Set[str]) -> None:
    """Lock `own_tags` in this shard only, and `cross_shard_tags` in every shard."""
    own = {_child_key(tag, shard): tag for tag in own_tags - cross_shard_tags}
    existing = _lock_counts(connection, own).keys()
    groups.lock(connection, cross_shard_tags | {tag for child, tag in own.items() if child not in existing})
    children = own | dict(rows_among(connection, _CHILDREN, scopes.c.parent, list(cross_shard_tags)))
    if children:
        rows = [{"key": child, "parent": tag, "turns": 0} for child, tag in sorted(children.items())]
        upsert(connection, scopes, rows, {"turns": plus_one(scopes.c.turns)})
    # A child row with a count of 0 was just deleted by the clean-up and created again, so its parent must be locked.
    # That is late in the lock order and may deadlock, in which case the transaction is retried.
    groups.lock(connection, {own[child] for child, count in _lock_counts(connection, existing).items() if not count})


def _lock_counts(connection: sa.Connection, keys: Collection[str]) -> dict[str, int]:
    return dict(rows_among(connection, _LOCK_COUNTS, scopes.c.key, list(keys)))


@functools.lru_cache(maxsize=16384)
def _child_key(tag: str, shard: str) -> str:
    return hashlib.blake2b(f"{tag} {shard}".encode(), digest_size=16).hexdigest()
