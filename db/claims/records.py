"""Reads, locks, replaces and releases existing claims, and updates their nodes' usage to match."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT
from shardsched.db.documents import decode_amounts, decode_assignment, decode_claim_request, encode
from shardsched.db.nodes import changelog, node_locks
from shardsched.db.nodes.changelog import EntryKind
from shardsched.db.nodes.node_locks import LockedNode, LockedNodes
from shardsched.db.schema import claims, releases
from shardsched.db.sql.database import chunks
from shardsched.db.sql.dialects import Now, read_clock, upsert
from shardsched.db.sql.pipeline import fetch, pipelined
from shardsched.db.sql.prepared import PreparedStatement

# A claim's `charge` is the amounts that it takes from its node. This value means that it takes nothing.
NO_CHARGE: Final = "{}"


class Claim(NamedTuple):
    """A row of the table `claims`. The fields have the names of the columns, which `db.schema` describes."""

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
    excused: bool = False  # True if the placement rules were skipped, as for an adopted instance.
    charge: str | None = None  # The amounts that the claim takes from its node, if they differ from its request.
    expires_at: float | None = None
    # For a confirmed hold (temporary claim): the number of the last sync pass that had begun when it was confirmed.
    # Only a later pass may change the hold.
    after_pass: int | None = None
    start: str | None = None  # The start-up estimate.
    tally: str | None = None  # The key under which the claim counts against its project's quota.
    note: str | None = None  # The record of resizes and moves.
    holder: str | None = None  # The token of a claim that is or was provisional (waiting for plugins).
    priority: int = 0
    gang_key: str | None = None
    budget_key: str | None = None
    kind: str | None = None  # The key of the instance's set of labels.
    node_version: int | None = None
    assignment: str | None = None  # The exact CPUs, pages and devices.

    @property
    def resources(self) -> Mapping[str, int] | None:
        return charged_resources(self.request, self.charge)

    def is_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at < now


def charged_resources(request: str, charge: str | None) -> Mapping[str, int] | None:
    """Return the amounts that a claim takes from its node.

    None means that the claim takes nothing, and is also left out of the node's instance count.
    """
    return decode_claim_request(request).resources if charge is None else decode_amounts(charge) or None


_OF_INSTANCES = claims.c.instance.in_(sa.bindparam("instances", expanding=True))
_NODE_IDS = sa.select(claims.c.node_id).where(_OF_INSTANCES)
_CLAIMS = (
    sa.select(*(claims.c[name] for name in Claim._fields))
    .where(_OF_INSTANCES)
    # Without the hint, MySQL scans the whole table while its statistics say that the table is small.
    .with_hint(claims, "FORCE INDEX (PRIMARY)", "mysql")
)
_READ = PreparedStatement(_CLAIMS)
_READ_AND_LOCK = PreparedStatement(_CLAIMS.with_for_update())
_EXCUSED = Claim._fields.index("excused")
_DELETE = claims.delete().where(_OF_INSTANCES, claims.c.slot == sa.bindparam("in_slot"))


def read(connection: sa.Connection, instances: Sequence[str]) -> list[Claim]:
    """Read the instances' claims in one statement, so that a concurrent commit cannot show half of a change."""
    return _fetch_claims(connection, _READ, instances)


def read_for_update(connection: sa.Connection, instances: Sequence[str]) -> list[Claim]:
    """Read claims on locked nodes, and on MySQL lock the claims too."""
    # Node locks are not enough on Galera, which detects a conflict only if two transactions write the same row. A move
    # does not write the row of its source node, so Galera would miss a conflict on that node.
    return _fetch_claims(connection, _READ_AND_LOCK if connection.dialect.name == "mysql" else _READ, instances)


def _fetch_claims(connection: sa.Connection, query: PreparedStatement, instances: Sequence[str]) -> list[Claim]:
    rows = fetch(connection, query.bind(connection.dialect, instances=list(instances))) if instances else ()
    # MySQL and SQLite return a boolean as a number.
    return [Claim._make((*row[:_EXCUSED], bool(row[_EXCUSED]), *row[_EXCUSED + 1 :])) for row in rows]


def lock_following_moves(connection: sa.Connection, instances: Sequence[str]) -> tuple[LockedNodes, list[Claim]]:
    """Like `lock`, but also lock the new node of any instance that moved while this call waited."""
    nodes: dict[int, LockedNode] = {}
    tried_ids: set[int] = set()
    stored_claims: list[Claim] = []
    ids_to_lock = set(connection.scalars(_NODE_IDS, {"instances": instances}))
    while ids_to_lock:
        nodes |= node_locks.lock(connection, ids_to_lock)
        tried_ids |= ids_to_lock
        stored_claims = read_for_update(connection, instances)
        ids_to_lock = {claim.node_id for claim in stored_claims} - tried_ids
    return nodes, [claim for claim in stored_claims if claim.node_id in nodes]


def lock(connection: sa.Connection, instances: Sequence[str]) -> tuple[LockedNodes, list[Claim]]:
    """Lock the instances' nodes. Return the locked nodes and the instances' claims."""
    nodes = node_locks.lock(connection, connection.scalars(_NODE_IDS, {"instances": instances}).all())
    if not nodes:
        return nodes, []
    # Return only the claims on locked nodes, because those claims cannot change. A claim on any other node was made
    # after this call began.
    return nodes, [claim for claim in read(connection, instances) if claim.node_id in nodes]


def replace(
    connection: sa.Connection,
    nodes: LockedNodes,
    before: Iterable[Claim],
    after: Iterable[Claim],
    *,
    accept_excess: bool = False,
) -> set[int]:
    """Replace the locked claims `before` with `after`, and return the nodes whose usage or instances changed.

    With `accept_excess`, any resulting usage above capacity is recorded as not caused by the scheduler.
    """
    old, new = set(before), set(after)
    removed, added = old - new, new - old
    old_usage = {claim.node_id: encode(nodes[claim.node_id].usage) for claim in removed | added}
    add_to_usage(nodes, removed, -1)
    add_to_usage(nodes, added, 1)
    for node_id in old_usage:
        usage, inventory = nodes[node_id].usage, nodes[node_id].resources
        excess = usage.used_in_overfull_classes(inventory) if accept_excess or usage.accepted_excess else {}
        # Without `accept_excess`, the excess that was accepted earlier can shrink with the usage, but never grows.
        reduced = {name: min(limit, excess[name]) for name, limit in usage.accepted_excess.items() if name in excess}
        usage.accepted_excess = excess if accept_excess else reduced
    changed = {node_id for node_id, text in old_usage.items() if encode(nodes[node_id].usage) != text}
    node_locks.write_usage(connection, {node_id: nodes[node_id].usage for node_id in changed})
    _delete(connection, removed)
    if added:
        with pipelined(connection) as pipeline:
            in_key_order = sorted(added, key=attrgetter("instance", "slot"))
            pipeline.insert(claims, [claim._asdict() for claim in in_key_order])
    # A node's affinity counts and preemptible instances can change while its usage stays the same. Return such nodes
    # too, because workers cache that data until the changelog names the node.
    return changed | {fields[0] for fields in _cached_fields(removed) ^ _cached_fields(added)}


def release(connection: sa.Connection, instances: Sequence[str]) -> set[str]:
    """Delete every claim of the instances, and return the instances that had any."""
    nodes, freed = lock_following_moves(connection, instances)
    if not freed:
        return set()
    changed = replace(connection, nodes, freed, ())
    now = read_clock(connection)
    keys = sorted({(claim.request_id, claim.instance) for claim in freed})
    rows = [{"request_id": request_id, "instance": instance, "released_at": now} for request_id, instance in keys]
    upsert(connection, releases, rows, {"released_at": Now()})
    log_changes(connection, nodes, changed)
    return {claim.instance for claim in freed}


def _cached_fields(claim_rows: Iterable[Claim]) -> set[tuple[int, *tuple[str | None, ...]]]:
    """Return the fields of each claim that a worker's caches depend on. The node's id comes first."""
    names = ("node_id", "instance", "slot", "request_id", "request", "assignment", "kind", "group_key", "group_rule")
    return set(map(attrgetter(*names), claim_rows))


def add_to_usage(nodes: LockedNodes, claim_rows: Iterable[Claim], sign: int) -> None:
    """Add claims to their nodes' usage in memory if `sign` is 1, or subtract them if it is -1."""
    for claim in claim_rows:
        if (resources := claim.resources) is not None:
            nodes[claim.node_id].usage.add(resources, sign)
        nodes[claim.node_id].usage.assign(decode_assignment(claim.assignment), sign)


def log_changes(
    connection: sa.Connection, nodes: LockedNodes, changed: Iterable[int], kind: EntryKind = EntryKind.USAGE
) -> None:
    """Write the ids of the `changed` nodes to their shards' changelogs, so that workers read those nodes again."""
    shards = changelog.by_shard((node_id, nodes[node_id].shard) for node_id in changed)
    changelog.log_changes(connection, kind, shards)


def _delete(connection: sa.Connection, removed: Iterable[Claim]) -> None:
    by_slot: dict[str, list[str]] = {}
    for claim in removed:
        by_slot.setdefault(claim.slot, []).append(claim.instance)
    if in_main_slot := by_slot.pop(MAIN_SLOT, None):
        connection.execute(_DELETE, {"instances": in_main_slot, "in_slot": MAIN_SLOT})
    keys = sorted((instance, slot) for slot, instances in by_slot.items() for instance in instances)
    for chunk in chunks(keys, 200):
        # Also filter by instance alone, because not every database uses the index for a list of pairs.
        pairs = sa.tuple_(claims.c.instance, claims.c.slot).in_(chunk)
        connection.execute(claims.delete().where(claims.c.instance.in_({key[0] for key in chunk}), pairs))
