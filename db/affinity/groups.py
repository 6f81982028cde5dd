"""Reads and locks server groups. A group can span shards, and its members are the claims with its `group_key`."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from shardsched.db.claim_states import TARGET_SLOT
from shardsched.db.schema import claims, nodes, scopes
from shardsched.db.sql.dialects import plus_one, upsert
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.requests.request import Request

_GROUP_BY = (claims.c.group_key, nodes.c.host, nodes.c.shard)
# An `excused` claim is allowed to break the group's policy, for example because its instance was found already running
# or was forced onto the host.
_UNEXCUSED_POLICY = sa.func.min(sa.case((~claims.c.excused, claims.c.group_rule)))
_ANY_POLICY = sa.func.min(claims.c.group_rule)
# A claim in TARGET_SLOT is the destination of a move that is in progress.
_MOVE_COUNT = sa.func.count(sa.case((claims.c.slot == TARGET_SLOT, claims.c.slot)))
# Count distinct instances, because under Nova one instance can have two claims on a host: the scheduler's temporary
# claim, and the claim that the sync service copied from Nova.
_MEMBERS = (
    sa.select(*_GROUP_BY, sa.func.count(claims.c.instance.distinct()), _UNEXCUSED_POLICY, _ANY_POLICY, _MOVE_COUNT)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    .where(claims.c.group_key.in_(sa.bindparam("keys", expanding=True)))
    .group_by(*_GROUP_BY)
)
_OTHER_MEMBERS = _MEMBERS.where(claims.c.instance != sa.bindparam("without"))


def keys_of(requests: Iterable[Request]) -> set[str]:
    return {key for request in requests if (key := request.group_key)}


def members(connection: sa.Connection, keys: Collection[str], excluding: str | None = None) -> dict[str, GroupMembers]:
    """Return each group's members and policy. An excused claim's policy is used only if no other claim has one."""
    groups = {key: GroupMembers() for key in keys}
    if keys:
        query = _OTHER_MEMBERS if excluding else _MEMBERS
        rows = connection.execute(query, {"keys": list(keys), "without": excluding}).all()
        # row[4] is `unexcused_policy`, and row[5] is `any_policy`.
        unexcused_first = sorted(rows, key=lambda row: (not row[4], row[5] or ""))
        for key, host, shard, count, unexcused_policy, any_policy, move_count in unexcused_first:
            group = groups[key]
            group.by_host[host] = group.by_host.get(host, 0) + count
            group.shard_of[host] = shard
            group.rule = group.rule or unexcused_policy or any_policy
            group.is_moving = group.is_moving or bool(move_count)
    return groups


def lock(connection: sa.Connection, keys: Collection[str]) -> None:
    """Lock groups, labels or quotas by key. Each key has a row in `scopes`, a table that exists only for locking."""
    if keys:
        # Galera replicates writes but not row locks, so the lock is taken by incrementing the counter `turns`.
        rows = [{"key": key, "turns": 0} for key in sorted(keys)]
        upsert(connection, scopes, rows, {"turns": plus_one(scopes.c.turns)})
