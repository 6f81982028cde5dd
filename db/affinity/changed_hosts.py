"""Reads the labelled instances and server group members on the hosts that have changed, in any shard."""

from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT, ClaimState
from shardsched.db.documents import decode_ids
from shardsched.db.nodes import changelog
from shardsched.db.nodes.changelog import EntryKind
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.database import rows_among

# The changelog consists of separately numbered streams. This has a (shard, stream name, sequence number) for each one.
Heads = set[tuple[str, str, int]]

_changed = nodes.alias("changed")
_NODES_OF_SAME_HOST = (
    sa.select(nodes.c.id, nodes.c.host).join_from(_changed, nodes, _changed.c.host == nodes.c.host).distinct()
)
# Joins the claims' node ids with commas, because the database driver reads one string much faster than many rows.
NODE_IDS = sa.func.aggregate_strings(sa.cast(claims.c.node_id, sa.String(20)), ",")
_GROUP_BY = (claims.c.kind, claims.c.group_key, claims.c.group_rule)
_MEMBERS = (
    sa.select(*_GROUP_BY, sa.func.max(claims.c.slot), NODE_IDS)
    .group_by(*_GROUP_BY)
    # Listing every state lets the query use the index whose first column is `state`.
    .where(claims.c.state.in_([state.value for state in ClaimState]))
    # COALESCE is used because, with two IS NOT NULL tests, the database might switch to the indexes on these columns.
    .where(sa.func.coalesce(claims.c.kind, claims.c.group_key).is_not(None))
)


class SimilarClaims(NamedTuple):
    """Claims that have the same labels, server group and group policy."""

    label_set_key: str | None
    group_key: str | None
    policy: str | None
    has_extra_claim: bool  # True if any of them is not its instance's main claim. The target of a move is an example.
    node_ids: list[int]  # The node of each claim.


class ChangedHosts(NamedTuple):
    names: set[str]
    members: list[SimilarClaims]  # The claims on these hosts that have labels or a server group.


def read(connection: sa.Connection, cursors: Heads, heads: Heads, max_nodes: int) -> ChangedHosts | None:
    """Read the hosts that changed between the changelog positions `cursors` (last read) and `heads` (current).

    Return None if the caller must read everything instead. That is so if more than `max_nodes` nodes changed, or if
    something other than claims changed, such as a node's attributes.
    """
    node_ids = _changed_node_ids(connection, cursors, heads, max_nodes)
    if node_ids is None or len(node_ids) > max_nodes:
        return None
    host_of = dict(rows_among(connection, _NODES_OF_SAME_HOST, _changed.c.id, node_ids))
    if len(host_of) > max_nodes or not node_ids <= host_of.keys():
        return None
    # MAIN_SLOT sorts first, so `last_slot` equals MAIN_SLOT only if all of the claims are main claims.
    members = [
        SimilarClaims(label_set_key, group_key, policy, last_slot != MAIN_SLOT, parse_node_ids(text))
        for label_set_key, group_key, policy, last_slot, text in rows_among(
            connection, _MEMBERS, claims.c.node_id, host_of
        )
    ]
    return ChangedHosts(set(host_of.values()), members)


def parse_node_ids(text: str) -> list[int]:
    """Parse a value of NODE_IDS."""
    return decode_ids(f"[{text}]")


def _changed_node_ids(connection: sa.Connection, cursors: Heads, heads: Heads, max_entries: int) -> set[int] | None:
    if sum(head for _, _, head in heads) - sum(head for _, _, head in cursors) > max_entries:
        return None
    node_ids: set[int] = set()
    for shard in {shard for shard, _, _ in cursors ^ heads}:
        changed = changelog.changed_nodes(connection, shard, _of_shard(cursors, shard), _of_shard(heads, shard))
        if EntryKind.ATTRIBUTES in changed or EntryKind.EVERYTHING in changed:
            return None
        node_ids.update(changed.get(EntryKind.USAGE, ()))
    return node_ids


def _of_shard(heads: Heads, shard: str) -> dict[str, int]:
    return {stream: head for its_shard, stream, head in heads if its_shard == shard}
