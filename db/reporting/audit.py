"""Recomputing use and group rules from the claims alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.claims.records import MAIN_SLOT, TARGET_SLOT, charged
from shardsched.db.documents import decode_note, decode_shape
from shardsched.db.feed.shard_view import read_shard
from shardsched.db.inventory import aggregates, numa
from shardsched.db.reporting import constrained_instances
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.dialects import read_clock
from shardsched.model.fleet import Node, NodeUsage, PlacedInstance
from shardsched.model.inventory import Aggregate
from shardsched.model.numa.assignment import NO_NUMA_USAGE, NumaUsage
from shardsched.model.numa.host_state import breaches, in_words
from shardsched.model.request import Request

_LONG_MOVE_SECONDS: Final = 3600


class Finding(msgspec.Struct, frozen=True):
    """A fault is a broken promise. A notice is a broken rule that the scheduler did not cause."""

    level: Literal["fault", "notice"]
    check: str
    subject: str
    message: str


class ClaimGroup(NamedTuple):
    """The instances of one shape on one node. `example` is the first of their names.

    `resources` is what each takes, or None if something else counts for it. `group_key` is None for a second claim
    of one instance on the node. `growth` is set for the target of a move: it is what that adds to the instance's size.
    """

    node_id: int
    request: Request
    instances: int
    excused: bool
    example: str
    resources: Mapping[str, int] | None
    group_key: str | None
    growth: Mapping[str, int] | None = None


class ShardSnapshot(NamedTuple):
    nodes: tuple[Node, ...]
    usage: dict[int, NodeUsage]
    aggregates: tuple[Aggregate, ...]


class AuditSnapshot(NamedTuple):
    """The whole ledger at one moment."""

    shards: dict[str, ShardSnapshot]
    holdings: list[ClaimGroup]
    membership: list[Finding]
    residents: list[PlacedInstance]
    taken: dict[int, NumaUsage]


def read(connection: sa.Connection) -> AuditSnapshot:
    shards = {
        shard: ShardSnapshot(*read_shard(connection, shard), aggregates.defining(connection, shard))
        for shard in connection.scalars(sa.select(nodes.c.shard).distinct().order_by(nodes.c.shard)).all()
    }
    membership = [
        Finding("notice", "shard", host, warning) for host, warning in aggregates.in_several_shards(connection).items()
    ]
    named = aggregates.shard_of(nodes.c.host)
    misfiled = sa.select(nodes.c.host, nodes.c.shard, named).where(nodes.c.shard != named)
    for host, stored, actual in connection.execute(misfiled).all():
        message = f"the host {host} is served by the shard {stored}, but its aggregates put it in {actual}"
        membership.append(Finding("fault", "shard", host, message))
    constrained = constrained_instances.read(connection, {shard: state.nodes for shard, state in shards.items()})
    findings = membership + list(_check_moves(connection))
    return AuditSnapshot(shards, _holdings(connection), findings, constrained, numa.recounted(connection))


def check(books: AuditSnapshot) -> Iterator[Finding]:
    yield from books.membership
    node_of = {node.id: node for state in books.shards.values() for node in state.nodes}
    recounted = {node_id: NodeUsage(taken=books.taken.get(node_id, NO_NUMA_USAGE)) for node_id in node_of}
    groups: dict[str, list[ClaimGroup]] = {}
    for holding in books.holdings:
        if holding.node_id not in node_of:
            yield Finding("fault", "orphan", holding.example, f"{holding.example} is on a host that no longer exists")
            continue
        if holding.resources is not None:
            recounted[holding.node_id].add(holding.resources, holding.instances)
        if key := holding.group_key:
            groups.setdefault(key, []).append(holding)
    for state in books.shards.values():
        for node in state.nodes:
            yield from _check_node(node, state.usage[node.id], recounted[node.id])
    for members in groups.values():
        yield from _check_group(members, node_of)


def _check_moves(connection: sa.Connection) -> Iterator[Finding]:
    main, now = claims.alias(), read_clock(connection)
    has_source = sa.exists().where(main.c.instance == claims.c.instance, main.c.slot == MAIN_SLOT)
    targets = sa.select(claims.c.instance, claims.c.note, has_source).where(claims.c.slot == TARGET_SLOT)
    for instance, note, is_placed in connection.execute(targets).all():
        if not is_placed:
            yield Finding("fault", "move", instance, f"{instance} holds a destination, but is placed nowhere")
        elif (seconds := now - decode_note(note).began_at) > _LONG_MOVE_SECONDS:
            message = f"{instance} has been moving for {seconds / 60:,.0f} minutes; confirm or revert it"
            yield Finding("notice", "move", instance, message)


def _holdings(connection: sa.Connection) -> list[ClaimGroup]:
    claim = claims.c
    columns = sa.select(claim.node_id, claim.request, claim.excused, claim.instance, claim.charge, claim.group_key)
    query = columns.add_columns(sa.case((claim.slot == TARGET_SLOT, claim.note))).order_by(claim.instance, claim.slot)
    shapes: dict[str, Request] = {}
    found: dict[tuple[object, ...], ClaimGroup] = {}
    members: set[tuple[str, int]] = set()
    with connection.execute(query.execution_options(yield_per=10_000)) as rows:
        for node_id, text, excused, instance, charge, group_key, move in rows:
            request = shapes.get(text) or shapes.setdefault(text, decode_shape(text))
            group = None if (instance, node_id) in members else group_key
            if group:
                members.add((instance, node_id))
            key = (node_id, id(request), excused, charge, group, move)
            if like := found.get(key):
                found[key] = like._replace(instances=like.instances + 1)
            else:
                resources = request.resources if charge is None else charged(text, charge)
                growth = decode_note(move).growth if move else None
                found[key] = ClaimGroup(node_id, request, 1, excused, instance, resources, group, growth)
    return list(found.values())


def _check_node(node: Node, stored: NodeUsage, actual: NodeUsage) -> Iterator[Finding]:
    if (stored.used, stored.instances) != (actual.used, actual.instances):
        message = f"the host {node.host} is recorded as holding {_in_words(stored)}, but holds {_in_words(actual)}"
        yield Finding("fault", "usage", node.host, message)
    for name, used in actual.excess(node.resources).items():
        capacity = node.resources[name].capacity if name in node.resources else 0
        message = f"the host {node.host} holds {used} {name}, and its capacity is {capacity}"
        if used <= stored.excused.get(name, 0):
            yield Finding("notice", "capacity", node.host, f"{message}; it shrank or had instances adopted")
        else:
            yield Finding("fault", "capacity", node.host, message)
    if stored.taken != actual.taken:
        message = (
            f"is recorded as having given out {in_words(stored.taken)}, but its claims have {in_words(actual.taken)}"
        )
        yield Finding("fault", "usage", node.host, f"the host {node.host} {message}")
    for breach in breaches(node, actual):
        if stored.outgrown:
            yield Finding(
                "notice", "topology", node.host, f"the host {node.host} {breach}; it changed or had instances adopted"
            )
        else:
            yield Finding("fault", "topology", node.host, f"the host {node.host} {breach}")
    if node.topology is None and actual.taken != NO_NUMA_USAGE:
        message = f"the host {node.host} no longer reports a topology, but has given out {in_words(actual.taken)}"
        yield Finding("notice", "topology", node.host, message)


def _in_words(usage: NodeUsage) -> str:
    return ", ".join(
        f"{amount} {name}" for name, amount in [("instances", usage.instances), *sorted(usage.used.items())]
    )


def _check_group(members: list[ClaimGroup], node_of: Mapping[int, Node]) -> Iterator[Finding]:
    request = members[0].request
    name = "/".join(filter(None, (request.project, request.group.name if request.group else None)))
    if faults := _group_breaches([member for member in members if not member.excused], node_of):
        yield from (Finding("fault", "group", name, f"the group {name} {breach}") for breach in faults)
    else:
        for breach in _group_breaches(members, node_of):
            yield Finding("notice", "group", name, f"the group {name} {breach}, through adoption")


def _group_breaches(members: list[ClaimGroup], node_of: Mapping[int, Node]) -> list[str]:
    by_host: Counter[str] = Counter()
    for member in members:
        by_host[node_of[member.node_id].host] += member.instances
    stated = {group.rule: group for member in members if (group := member.request.group)}
    # Under Nova each member's flavor says what the group is over, so only the others must agree.
    agreed = {group.rule for member in members if (group := member.request.group) and not member.request.terms}
    breaches = [f"has members under {' and under '.join(sorted(agreed))}"] if len(agreed) > 1 else []
    # A group's only member takes the group with it when it moves.
    is_alone = len({member.example for member in members}) == 1 and all(member.instances == 1 for member in members)
    for group in stated.values():
        if group.binds_host and len(by_host) > 1 and not is_alone:
            breaches.append(f"has affinity, but is on {len(by_host)} hosts")
        breaches += [
            f"allows {group.host_limit} on a host, but has {count} on {host}"
            for host, count in sorted(by_host.items())
            if group.host_limit and count > group.host_limit
        ]
    return breaches
