"""Keeping a claim of a labelled instance apart from any claim whose hard rule could match it.

One row for each label would be taken by every shard's claims, if all instances had that label. So each shard has a
row of its own for it, a lane. An instance takes its shard's lane. A rule that reaches across shards takes the
label's parent row and then every lane, and since a lane is made only under that parent, it can miss none.
"""

import functools
import hashlib
from collections.abc import Collection, Set

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.schema import scopes
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import plus_one, upsert

_LANES = sa.select(scopes.c.key, scopes.c.parent)
_TURNS = sa.select(scopes.c.key, scopes.c.turns)


def lock(connection: sa.Connection, shard: str, here: Set[str], everywhere: Set[str]) -> None:
    """Take the scopes of the tags: some within the shard, and some in every shard."""
    own = {_lane(tag, shard): tag for tag in here - everywhere}
    existing = _turns(connection, own).keys()
    groups.lock(connection, everywhere | {tag for lane, tag in own.items() if lane not in existing})
    lanes = own | dict(rows_among(connection, _LANES, scopes.c.parent, list(everywhere)))
    if lanes:
        rows = [{"key": lane, "parent": tag, "turns": 0} for lane, tag in sorted(lanes.items())]
        upsert(connection, scopes, rows, {"turns": plus_one(scopes.c.turns)})
    # A lane that was tidied away just now has been made again. Taking its parent this late may deadlock, which the
    # database ends by undoing a transaction that is then run again.
    groups.lock(connection, {own[lane] for lane, turns in _turns(connection, existing).items() if not turns})


def _turns(connection: sa.Connection, keys: Collection[str]) -> dict[str, int]:
    return dict(rows_among(connection, _TURNS, scopes.c.key, list(keys)))


@functools.lru_cache(maxsize=16384)
def _lane(tag: str, shard: str) -> str:
    return hashlib.blake2b(f"{tag} {shard}".encode(), digest_size=16).hexdigest()
