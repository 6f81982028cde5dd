"""Groups, which span shards. Their members are simply the claims that carry their key."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from shardsched.db.claims.records import TARGET_SLOT
from shardsched.db.schema import claims, nodes, scopes
from shardsched.db.sql.dialects import plus_one, upsert
from shardsched.model.fleet import GroupMembers
from shardsched.model.request import Request

_PARTS = (claims.c.group_key, nodes.c.host, nodes.c.shard)
_RULES = (sa.func.min(sa.case((~claims.c.excused, claims.c.group_rule))), sa.func.min(claims.c.group_rule))
_MOVES = sa.func.count(sa.case((claims.c.slot == TARGET_SLOT, claims.c.slot)))
# An instance can have a hold and a mirrored claim on one host.
_MEMBERS = (
    sa.select(*_PARTS, sa.func.count(claims.c.instance.distinct()), *_RULES, _MOVES)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    .where(claims.c.group_key.in_(sa.bindparam("keys", expanding=True)))
    .group_by(*_PARTS)
)
_OTHER_MEMBERS = _MEMBERS.where(claims.c.instance != sa.bindparam("without"))


def keys_of(requests: Iterable[Request]) -> set[str]:
    return {key for request in requests if (key := request.group_key)}


def changing(requests: Iterable[Request]) -> str | None:
    """The instance that a batch resizes or moves, which must not count against itself."""
    first = next(iter(requests), None)
    return first.instances[0] if first and first.change else None


def members(connection: sa.Connection, keys: Collection[str], without: str | None = None) -> dict[str, GroupMembers]:
    """Where each group is. If adopted members state another rule than scheduled ones, the latter's holds."""
    groups = {key: GroupMembers() for key in keys}
    if keys:
        rows = connection.execute(
            _OTHER_MEMBERS if without else _MEMBERS, {"keys": list(keys), "without": without}
        ).all()
        for key, host, shard, count, scheduled, stated, moves in sorted(
            rows, key=lambda row: (not row[4], row[5] or "")
        ):
            group = groups[key]
            group.by_host[host] = group.by_host.get(host, 0) + count
            group.shard_of[host] = shard
            group.rule = group.rule or scheduled or stated
            group.is_moving = group.is_moving or bool(moves)
    return groups


def lock(connection: sa.Connection, keys: Collection[str]) -> None:
    """Keep other transactions from adding to the groups. The rows are changed, not just locked, for Galera's sake."""
    if keys:
        upsert(
            connection, scopes, [{"key": key, "turns": 0} for key in sorted(keys)], {"turns": plus_one(scopes.c.turns)}
        )
