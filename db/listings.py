"""Reading the ledger for operators and for orchestrators that reconcile."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from shardsched.api.inventory import DEFAULT_SHARD, SHARD_KEY, Host, Inventory
from shardsched.api.listings import Allocation, HostRow, Page
from shardsched.db import aggregates
from shardsched.db.connection import rows_among
from shardsched.db.documents import decode_facts, decode_resources, decode_shape, decode_usage
from shardsched.db.schema import claims, nodes


class ShardSummary(msgspec.Struct):
    """`capacity` includes that of disabled hosts."""

    shard: str
    hosts: int = 0
    disabled: int = 0
    workers: int = 0
    instances: int = 0
    capacity: dict[str, int] = {}
    used: dict[str, int] = {}


def hosts(connection: sa.Connection, marker: str | None, limit: int) -> Page[HostRow]:
    names = connection.scalars(
        sa.select(nodes.c.host).distinct().where(nodes.c.host > (marker or "")).order_by(nodes.c.host).limit(limit + 1)
    ).all()
    shown = names[:limit]
    names_of = aggregates.of_hosts(connection, shown)
    rows = {}
    for node in rows_among(connection, sa.select(nodes), nodes.c.host, shown):
        facts, usage = decode_facts(node.facts), decode_usage(node.usage)
        capacity = {name: resource.capacity for name, resource in decode_resources(node.resources).items()}
        rows[node.host] = HostRow(
            name=node.host,
            shard=node.shard,
            enabled=node.enabled,
            instances=usage.instances,
            capacity=capacity,
            used=dict.fromkeys(capacity, 0) | usage.used,
            traits=tuple(sorted(facts.traits)),
            labels=facts.labels,
            aggregates=names_of.get(node.host, ()),
        )
    return Page(tuple(rows[name] for name in shown), shown[-1] if len(names) > limit else None)


def allocations(connection: sa.Connection, marker: str | None, limit: int) -> Page[Allocation]:
    page = (
        sa.select(claims.c.instance, claims.c.node_id, claims.c.request_id, claims.c.request)
        .where(claims.c.instance > (marker or ""))
        .order_by(claims.c.instance)
        .limit(limit + 1)
        .subquery()
    )
    query = sa.select(page, nodes.c.host, nodes.c.shard).join_from(page, nodes, page.c.node_id == nodes.c.id)
    rows = connection.execute(query.order_by(page.c.instance)).all()
    items = []
    for row in rows[:limit]:
        request = decode_shape(row.request)
        group = request.group.name if request.group else None
        items.append(
            Allocation(row.instance, row.host, row.shard, request.resources, row.request_id, request.project, group)
        )
    return Page(tuple(items), items[-1].instance if len(rows) > limit else None)


def dump(connection: sa.Connection) -> Inventory:
    listed = []
    for node in connection.execute(sa.select(nodes).order_by(nodes.c.host)).all():
        facts, resources = decode_facts(node.facts), dict(decode_resources(node.resources))
        listed.append(
            Host(node.host, resources, tuple(sorted(facts.traits)), facts.labels, facts.attributes, node.enabled)
        )
    return Inventory(tuple(listed), tuple(aggregates.read(connection).values()))


def shard_names(connection: sa.Connection) -> set[str]:
    """The shards that aggregates name, and the default."""
    return {DEFAULT_SHARD} | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates.defining(connection)}


def summaries(connection: sa.Connection, workers: Counter[str], also: Sequence[str]) -> list[ShardSummary]:
    found = {
        shard: ShardSummary(shard, workers=workers[shard]) for shard in {*shard_names(connection), *workers, *also}
    }
    alike = (nodes.c.shard, nodes.c.resources, nodes.c.usage)
    for shard, resources, usage_text, count in connection.execute(sa.select(*alike, sa.func.count()).group_by(*alike)):
        summary, usage = found.setdefault(shard, ShardSummary(shard)), decode_usage(usage_text)
        summary.instances += usage.instances * count
        for name, resource in decode_resources(resources).items():
            summary.capacity[name] = summary.capacity.get(name, 0) + resource.capacity * count
            summary.used.setdefault(name, 0)
        for name, used in usage.used.items():
            summary.used[name] = summary.used.get(name, 0) + used * count
    distinct = sa.func.count(nodes.c.host.distinct())
    disabled = sa.func.count(sa.case((~nodes.c.enabled, nodes.c.host)).distinct())
    for shard, total, off in connection.execute(sa.select(nodes.c.shard, distinct, disabled).group_by(nodes.c.shard)):
        found[shard].hosts, found[shard].disabled = total, off
    return [found[shard] for shard in sorted(found)]


def shards_of_hosts(connection: sa.Connection, names: Sequence[str]) -> dict[str, str]:
    return dict(rows_among(connection, sa.select(nodes.c.host, nodes.c.shard), nodes.c.host, names))


def instances_of(connection: sa.Connection, ids: Sequence[str]) -> dict[str, list[str]]:
    named = rows_among(connection, sa.select(claims.c.instance), claims.c.instance, ids)
    found = {instance: [instance] for (instance,) in named}
    # No index serves this: it would slow every claim for the sake of a rare command.
    by_request = sa.select(claims.c.request_id, claims.c.instance).order_by(claims.c.instance)
    others = [name for name in ids if name not in found]
    for request_id, instance in rows_among(connection, by_request, claims.c.request_id, others):
        found.setdefault(request_id, []).append(instance)
    return found
