"""Changing claims that exist, so that their nodes' use follows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.claims import node_locks
from shardsched.db.claims.node_locks import LockedNode
from shardsched.db.documents import decode_amounts, decode_assignment, decode_shape, encode
from shardsched.db.feed import changelog
from shardsched.db.schema import claims
from shardsched.db.sql.database import chunks

# The slot of the claim that a plain request makes, of which an instance can therefore have only one.
MAIN_SLOT: Final = ""
# The slot of the destination that `move` holds.
TARGET_SLOT: Final = "target"
NO_CHARGE: Final = "{}"


class ClaimState(StrEnum):
    HELD = "held"  # Room that is kept while something else has its say.
    PLACED = "placed"
    LEASED = "leased"  # Placed, but only until `expires_at` unless it is confirmed.
    TARGET = "target"  # Where the instance is going.
    LEFT = "left"  # Room that is still taken where the instance no longer is.


class Claim(NamedTuple):
    """A row of `claims`."""

    instance: str
    slot: str
    node_id: int
    state: str
    request: str
    request_id: str = ""
    fingerprint: str = ""
    group_key: str | None = None
    group_rule: str | None = None
    alternates: str = "[]"
    alternate_ids: str | None = None
    excused: bool = False
    charge: str | None = None
    expires_at: float | None = None
    after_pass: int | None = None
    start: str | None = None
    tally: str | None = None
    note: str | None = None
    holder: str | None = None
    priority: int = 0
    gang_key: str | None = None
    budget_key: str | None = None
    kind: str | None = None
    node_version: int | None = None
    assignment: str | None = None

    @property
    def resources(self) -> Mapping[str, int] | None:
        return charged(self.request, self.charge)


def charged(request: str, charge: str | None) -> Mapping[str, int] | None:
    """What a claim takes of its node. None if it takes nothing, not even a place in the count of instances."""
    return decode_shape(request).resources if charge is None else decode_amounts(charge) or None


_NAMED = claims.c.instance.in_(sa.bindparam("instances", expanding=True))
_NODES = sa.select(claims.c.node_id).where(_NAMED)
_CLAIMS = sa.select(*(claims.c[name] for name in Claim._fields)).where(_NAMED)
_CLAIMS_LOCKED = _CLAIMS.with_for_update().with_hint(claims, "FORCE INDEX (PRIMARY)", "mysql")
_DELETE = claims.delete().where(_NAMED, claims.c.slot == sa.bindparam("in_slot"))
_INSERT = claims.insert()


def read(connection: sa.Connection, instances: Sequence[str]) -> list[Claim]:
    """In one statement, so that a commit in between cannot show half of a change."""
    return list(map(Claim._make, connection.execute(_CLAIMS, {"instances": instances}).all()))


def read_for_update(connection: sa.Connection, instances: Sequence[str]) -> list[Claim]:
    """For after their nodes are locked. On Galera that is not enough: a move does not write the node that it leaves."""
    query = _CLAIMS_LOCKED if connection.dialect.name == "mysql" else _CLAIMS
    return list(map(Claim._make, connection.execute(query, {"instances": instances}).all()))


def lock_whole(connection: sa.Connection, instances: Sequence[str]) -> tuple[dict[int, LockedNode], list[Claim]]:
    """As `lock`, but it follows an instance that was moved while this call waited, so that no claim is left behind."""
    nodes: dict[int, LockedNode] = {}
    tried: set[int] = set()
    found: list[Claim] = []
    wanted = set(connection.scalars(_NODES, {"instances": instances}))
    while wanted:
        nodes |= node_locks.lock(connection, wanted)
        tried |= wanted
        found = read_for_update(connection, instances)
        wanted = {claim.node_id for claim in found} - tried
    return nodes, [claim for claim in found if claim.node_id in nodes]


def lock(
    connection: sa.Connection, instances: Sequence[str], also: Iterable[int] = ()
) -> tuple[dict[int, LockedNode], list[Claim]]:
    """The instances' claims, with their nodes and the nodes in `also` locked."""
    nodes = node_locks.lock(connection, [*connection.scalars(_NODES, {"instances": instances}), *also])
    # Read now that the locks keep these claims still. One on another node was made after this call began.
    return nodes, [claim for claim in read(connection, instances) if claim.node_id in nodes] if nodes else []


def replace(
    connection: sa.Connection,
    nodes: Mapping[int, LockedNode],
    before: Iterable[Claim],
    after: Iterable[Claim],
    *,
    excusing: bool = False,
) -> set[int]:
    """Turn some locked claims into others, and say which nodes' use or members changed, for `announce`.

    With `excusing`, whatever then exceeds a node's capacity is not the scheduler's doing.
    """
    old, new = set(before), set(after)
    going, coming = old - new, new - old
    was = {claim.node_id: encode(nodes[claim.node_id].usage) for claim in going | coming}
    count(nodes, going, -1)
    count(nodes, coming, 1)
    for node_id in was:
        usage = nodes[node_id].usage
        excess = usage.excess(nodes[node_id].resources) if excusing or usage.excused else {}
        still = {name: min(most, excess[name]) for name, most in usage.excused.items() if name in excess}
        usage.excused = excess if excusing else still
    changed = {node_id for node_id, text in was.items() if encode(nodes[node_id].usage) != text}
    node_locks.save_usage(connection, {node_id: nodes[node_id].usage for node_id in changed})
    _delete(connection, going)
    if coming:
        connection.execute(_INSERT, [claim._asdict() for claim in sorted(coming, key=lambda claim: claim[:2])])
    # A claim that is charged nothing still counts in a census, which is kept until a stream advances.
    left, joined = _members(going), _members(coming)
    return changed | {node_id for node_id, _, _ in (left - joined) + (joined - left)}


def _members(some: Iterable[Claim]) -> Counter[tuple[int, str | None, str | None]]:
    return Counter((claim.node_id, claim.kind, claim.group_key) for claim in some if claim.kind or claim.group_key)


def count(nodes: Mapping[int, LockedNode], some: Iterable[Claim], times: int) -> None:
    """Add claims to their nodes' use, or take them off it. Nothing is written."""
    for claim in some:
        if (resources := claim.resources) is not None:
            nodes[claim.node_id].usage.add(resources, times)
        nodes[claim.node_id].usage.assign(decode_assignment(claim.assignment), times)


def announce(connection: sa.Connection, nodes: Mapping[int, LockedNode], changed: Iterable[int]) -> None:
    shards = changelog.by_shard((node_id, nodes[node_id].shard) for node_id in changed)
    changelog.announce(connection, changelog.EntryKind.USAGE, shards)


def _delete(connection: sa.Connection, going: Iterable[Claim]) -> None:
    by_slot: dict[str, list[str]] = {}
    for claim in going:
        by_slot.setdefault(claim.slot, []).append(claim.instance)
    if main := by_slot.pop(MAIN_SLOT, None):
        connection.execute(_DELETE, {"instances": main, "in_slot": MAIN_SLOT})
    keys = sorted((instance, slot) for slot, instances in by_slot.items() for instance in instances)
    for some in chunks(keys, 200):
        # The first condition is for the index, which not every database uses for a list of pairs.
        pairs = sa.tuple_(claims.c.instance, claims.c.slot).in_(some)
        connection.execute(claims.delete().where(claims.c.instance.in_({key[0] for key in some}), pairs))
