"""Recomputing use and group rules from the claims alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.api.fleet import Node, Usage
from shardsched.api.inventory import Aggregate
from shardsched.api.request import Request
from shardsched.db import aggregates
from shardsched.db.claim_edits import charged
from shardsched.db.documents import decode_shape
from shardsched.db.schema import claims, nodes
from shardsched.db.view import read_shard


class Finding(msgspec.Struct, frozen=True):
    """A fault is a broken promise. A notice is a broken rule that the scheduler did not cause."""

    level: Literal["fault", "notice"]
    check: str
    subject: str
    message: str


class Holding(NamedTuple):
    """The instances of one shape on one node. `example` is the first of their names.

    `resources` is what each takes, or None if something else counts for it. `group_key` is None for a second claim
    of one instance on the node.
    """

    node_id: int
    request: Request
    instances: int
    excused: bool
    example: str
    resources: Mapping[str, int] | None
    group_key: str | None


class ShardState(NamedTuple):
    nodes: tuple[Node, ...]
    usage: dict[int, Usage]
    aggregates: tuple[Aggregate, ...]


class Books(NamedTuple):
    """The whole ledger at one moment."""

    shards: dict[str, ShardState]
    holdings: list[Holding]
    membership: list[Finding]


def read(connection: sa.Connection) -> Books:
    shards = {
        shard: ShardState(*read_shard(connection, shard), aggregates.defining(connection, shard))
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
    return Books(shards, _holdings(connection), membership)


def check(books: Books) -> Iterator[Finding]:
    yield from books.membership
    node_of = {node.id: node for state in books.shards.values() for node in state.nodes}
    recounted = {node_id: Usage() for node_id in node_of}
    groups: dict[str, list[Holding]] = {}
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


def _holdings(connection: sa.Connection) -> list[Holding]:
    claim = claims.c
    columns = sa.select(claim.node_id, claim.request, claim.excused, claim.instance, claim.charge, claim.group_key)
    query = columns.order_by(claim.instance)
    shapes: dict[str, Request] = {}
    found: dict[tuple[object, ...], Holding] = {}
    members: set[tuple[str, int]] = set()
    with connection.execute(query.execution_options(yield_per=10_000)) as rows:
        for node_id, text, excused, instance, charge, group_key in rows:
            request = shapes.get(text) or shapes.setdefault(text, decode_shape(text))
            group = None if (instance, node_id) in members else group_key
            if group:
                members.add((instance, node_id))
            key = (node_id, id(request), excused, charge, group)
            if like := found.get(key):
                found[key] = like._replace(instances=like.instances + 1)
            else:
                resources = request.resources if charge is None else charged(text, charge)
                found[key] = Holding(node_id, request, 1, excused, instance, resources, group)
    return list(found.values())


def _check_node(node: Node, stored: Usage, actual: Usage) -> Iterator[Finding]:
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


def _in_words(usage: Usage) -> str:
    return ", ".join(
        f"{amount} {name}" for name, amount in [("instances", usage.instances), *sorted(usage.used.items())]
    )


def _check_group(members: list[Holding], node_of: Mapping[int, Node]) -> Iterator[Finding]:
    request = members[0].request
    name = "/".join(filter(None, (request.project, request.group.name if request.group else None)))
    if faults := _group_breaches([member for member in members if not member.excused], node_of):
        yield from (Finding("fault", "group", name, f"the group {name} {breach}") for breach in faults)
    else:
        for breach in _group_breaches(members, node_of):
            yield Finding("notice", "group", name, f"the group {name} {breach}, through adoption")


def _group_breaches(members: list[Holding], node_of: Mapping[int, Node]) -> list[str]:
    by_host: Counter[str] = Counter()
    for member in members:
        by_host[node_of[member.node_id].host] += member.instances
    stated = {group.rule: group for member in members if (group := member.request.group)}
    breaches = [f"has members under {' and under '.join(sorted(stated))}"] if len(stated) > 1 else []
    for group in stated.values():
        if group.binds_host and len(by_host) > 1:
            breaches.append(f"has affinity, but is on {len(by_host)} hosts")
        breaches += [
            f"allows {group.host_limit} on a host, but has {count} on {host}"
            for host, count in sorted(by_host.items())
            if group.host_limit and count > group.host_limit
        ]
    return breaches
