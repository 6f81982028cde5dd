"""Lists hosts, allocations and shards, for operators and for orchestrators that reconcile their state."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import msgspec
import sqlalchemy as sa

from shardsched.db import documents, schema
from shardsched.db.claim_states import TARGET_SLOT, ClaimState
from shardsched.db.claims.records import NO_CHARGE, charged_resources
from shardsched.db.documents import NodeAttributes, decode_attributes, decode_resources, decode_usage
from shardsched.db.inventory import aggregates, daemon_sets
from shardsched.db.nodes import images
from shardsched.db.reporting.placed_instances import IS_PROVISIONAL
from shardsched.db.schema import claims, node_images, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model.hosts.host_states import states_of
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, Host, Inventory
from shardsched.model.numa.assignment import public_fields
from shardsched.model.providers import decode_child_providers, total_capacity, totals_by_class
from shardsched.model.reports.call_results import Allocation, HostRow, Page
from shardsched.model.resources import Resource


class NodeTotals(Protocol):
    """The fields of a shard's or a zone's summary that `add_nodes` adds to."""

    instances: int
    capacity: dict[str, int]
    used: dict[str, int]


class ShardSummary(msgspec.Struct):
    shard: str
    hosts: int = 0
    # The number of hosts that are out of service for any reason. The JSON output of `status` uses this field's name.
    disabled: int = 0
    workers: int = 0
    instances: int = 0
    capacity: dict[str, int] = {}  # Includes disabled hosts.
    used: dict[str, int] = {}


def hosts(connection: sa.Connection, marker: str | None, limit: int) -> Page[HostRow]:
    """Return a page of hosts. If a host has several nodes, their resources are summed and their traits are merged."""
    after_marker = sa.select(nodes.c.host).distinct().where(nodes.c.host > (marker or ""))
    names = connection.scalars(after_marker.order_by(nodes.c.host).limit(limit + 1)).all()
    shown = names[:limit]
    aggregates_by_host = aggregates.of_hosts(connection, shown)
    nodes_by_host = _by_host(rows_among(connection, sa.select(nodes).order_by(nodes.c.name), nodes.c.host, shown))

    def row(name: str) -> HostRow:
        host_nodes = nodes_by_host[name]
        capacity: Counter[str] = Counter()
        used: Counter[str] = Counter()
        instances = 0
        for node in host_nodes:
            capacity.update({key: resource.capacity for key, resource in decode_resources(node.resources).items()})
            capacity.update(total_capacity(decode_child_providers(node.children)))
            usage = decode_usage(node.usage)
            used.update(usage.used)
            used.update(totals_by_class(usage.on_children))
            instances += usage.instances
        attributes = _merge_attributes(host_nodes)
        return HostRow(
            name=name,
            shard=host_nodes[0].shard,
            enabled=any(node.enabled for node in host_nodes),
            instances=instances,
            capacity=dict(capacity),
            used=dict.fromkeys(capacity, 0) | dict(used),
            traits=tuple(sorted(attributes.traits)),
            labels=attributes.labels,
            aggregates=aggregates_by_host.get(name, ()),
            taints=attributes.taints,
            conditions=attributes.conditions,
            states=states_of(attributes.attributes, is_enabled=any(node.enabled for node in host_nodes)),
        )

    return Page(tuple(map(row, shown)), shown[-1] if len(names) > limit else None)


def allocations(connection: sa.Connection, marker: str | None, limit: int) -> Page[Allocation]:
    """Return a page of allocations. A moving instance's two rows are on the same page.

    A claim is left out if it is provisional (it still waits for plugins). It is also left out if it has no charge (it
    takes no capacity), unless it is the destination of a move.
    """
    is_listed = claims.c.instance > (marker or "")
    is_listed &= claims.c.charge.is_distinct_from(NO_CHARGE) | (claims.c.slot == TARGET_SLOT)
    is_listed &= ~IS_PROVISIONAL
    names = "instance", "slot", "node_id", "request_id", "request", "charge", "assignment", "state", "expires_at"
    columns = [claims.c[name] for name in names]

    def read(query: sa.Select[Any]) -> list[Any]:
        page = query.subquery()
        with_hosts = sa.select(page, nodes.c.host, nodes.c.shard).join_from(page, nodes, page.c.node_id == nodes.c.id)
        return list(connection.execute(with_hosts.order_by(page.c.instance, page.c.slot)).all())

    rows = read(sa.select(*columns).where(is_listed).order_by(claims.c.instance, claims.c.slot).limit(limit + 1))
    has_next_page = len(rows) > limit
    if has_next_page and (last_instance := rows[limit - 1].instance) == rows[limit].instance:
        # The limit falls between two rows of one instance, so the page grows to include all of that instance's rows.
        last_instance_rows = read(sa.select(*columns).where(is_listed, claims.c.instance == last_instance))
        rows = [row for row in rows if row.instance != last_instance] + last_instance_rows
    else:
        rows = rows[:limit]
    items = []
    for row in rows:
        request = documents.decode_claim_request(row.request)
        resources = dict(charged_resources(row.request, row.charge) or {})
        group = request.group.name if request.group else None
        claim_fields = row.request_id, request.project, group, row.state, row.expires_at
        assignment = documents.decode_assignment(row.assignment)
        if assignment and (assignment.on_root or assignment.on_children):
            other_amounts = Counter(dict(assignment.on_root)) + Counter(totals_by_class(assignment.on_children))
            resources = dict(Counter(resources) + other_amounts)
        numa_fields = public_fields(assignment)
        items.append(Allocation(row.instance, row.host, row.shard, resources, *claim_fields, **numa_fields))
    return Page(tuple(items), items[-1].instance if has_next_page and items else None)


def dump(connection: sa.Connection) -> Inventory:
    """Return the whole inventory.

    If a host has several nodes, their resources are summed. The sum gets the loosest min_unit, max_unit and step_size.
    """
    all_hosts = []
    images_by_node = images.of_nodes(connection, connection.scalars(sa.select(node_images.c.node_id)).all())
    rows = connection.execute(sa.select(nodes).order_by(nodes.c.host, nodes.c.name)).all()
    for name, host_nodes in _by_host(rows).items():
        by_class: dict[str, list[Resource]] = {}
        for node in host_nodes:
            for resource_class, resource in decode_resources(node.resources).items():
                by_class.setdefault(resource_class, []).append(resource)
        attributes, topology = _merge_attributes(host_nodes), documents.decode_topology(host_nodes[0].topology)
        host = Host(
            name=name,
            resources={resource_class: _sum(resources) for resource_class, resources in by_class.items()},
            traits=tuple(sorted(attributes.traits)),
            labels=attributes.labels,
            attributes=attributes.attributes,
            enabled=any(node.enabled for node in host_nodes),
            taints=attributes.taints,
            conditions=attributes.conditions,
            architecture=attributes.architecture or None,
            bandwidth_mbps=attributes.bandwidth_mbps or None,
            images=tuple(sorted(images_by_node.get(host_nodes[0].id, ()))) or None,
            **(msgspec.structs.asdict(topology) if topology else {}),
        )
        all_hosts.append(host)
    # Nova allows an aggregate to list a host that has no node, but an inventory does not.
    host_names = {host.name for host in all_hosts}
    all_aggregates = tuple(
        Aggregate(aggregate.name, tuple(host for host in aggregate.hosts if host in host_names), aggregate.metadata)
        for aggregate in aggregates.read(connection).values()
    )
    _, known_images = images.known_since(connection)
    sized_images = tuple(image for image in known_images if image.layers_by_architecture)
    return Inventory(tuple(all_hosts), all_aggregates, sized_images, daemon_sets.read(connection))


def _by_host(rows: Iterable[Any]) -> dict[str, list[Any]]:
    grouped: dict[str, list[Any]] = {}
    for node in rows:
        grouped.setdefault(node.host, []).append(node)
    return grouped


def _merge_attributes(host_nodes: Sequence[Any]) -> NodeAttributes:
    """Merge the `NodeAttributes` of a host's nodes into one.

    Every trait is kept. A label or an attribute is kept only if all the nodes agree on it. The other fields describe
    the whole host, so they are taken from the first node.
    """
    first, *others = (decode_attributes(node.facts) for node in host_nodes)
    if not others:
        return first
    traits = first.traits.union(*(other.traits for other in others))
    labels = {key: value for key, value in first.labels.items() if all(it.labels.get(key) == value for it in others)}
    agreed = {k: value for k, value in first.attributes.items() if all(it.attributes.get(k) == value for it in others)}
    return msgspec.structs.replace(first, traits=traits, labels=labels, attributes=agreed)


def _sum(parts: Sequence[Resource]) -> Resource:
    if len(parts) == 1:
        return parts[0]
    total, reserved = sum(part.total for part in parts), sum(part.reserved for part in parts)
    capacity = sum(part.capacity for part in parts)
    ratio = capacity / (total - reserved) if capacity else 1.0
    min_unit, max_unit = min(part.min_unit for part in parts), max(part.max_amount for part in parts)
    return Resource(total, reserved, ratio, min_unit, max_unit, math.gcd(*(part.step_size for part in parts)))


def shard_names(connection: sa.Connection) -> set[str]:
    return {DEFAULT_SHARD} | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates.of_shard(connection)}


def shards_with_hosts(connection: sa.Connection) -> set[str]:
    # Routers ask this every second, and SELECT DISTINCT would read an index entry for every node.
    has_nodes = sa.exists().where(nodes.c.shard == schema.shards.c.name)
    return set(connection.scalars(sa.select(schema.shards.c.name).where(has_nodes)))


def shard_summaries(
    connection: sa.Connection, workers: Counter[str], extra_shards: Sequence[str]
) -> list[ShardSummary]:
    """Return each shard's totals. `workers` has each shard's worker count. `extra_shards` are listed even if empty."""
    names = {*shard_names(connection), *workers, *extra_shards}
    by_shard = {shard: ShardSummary(shard, workers=workers[shard]) for shard in names}
    group_by = (nodes.c.shard, nodes.c.resources, nodes.c.children, nodes.c.usage)
    equal_nodes = sa.select(*group_by, sa.func.count()).group_by(*group_by)
    for shard, resources, children, usage, count in connection.execute(equal_nodes):
        add_nodes(by_shard.setdefault(shard, ShardSummary(shard)), resources, children, usage, count)
    count_hosts = sa.func.count(nodes.c.host.distinct())
    count_disabled_hosts = sa.func.count(sa.case((~nodes.c.enabled, nodes.c.host)).distinct())
    host_counts = sa.select(nodes.c.shard, count_hosts, count_disabled_hosts).group_by(nodes.c.shard)
    for shard, total, disabled_count in connection.execute(host_counts):
        by_shard[shard].hosts, by_shard[shard].disabled = total, disabled_count
    return [by_shard[shard] for shard in sorted(by_shard)]


def add_nodes(totals: NodeTotals, resources: str, children: str | None, usage_text: str, count: int) -> None:
    """Add `count` identical nodes to the totals, given the JSON of their resources, nested providers and usage."""
    usage = decode_usage(usage_text)
    totals.instances += usage.instances * count
    root_capacity = ((name, resource.capacity) for name, resource in decode_resources(resources).items())
    for name, capacity in (*root_capacity, *total_capacity(decode_child_providers(children)).items()):
        totals.capacity[name] = totals.capacity.get(name, 0) + capacity * count
        totals.used.setdefault(name, 0)
    for name, used in (*usage.used.items(), *totals_by_class(usage.on_children).items()):
        totals.used[name] = totals.used.get(name, 0) + used * count


def shards_of_hosts(connection: sa.Connection, names: Sequence[str]) -> dict[str, str]:
    return dict(rows_among(connection, sa.select(nodes.c.host, nodes.c.shard), nodes.c.host, names))


def hosts_of(connection: sa.Connection, instances: Sequence[str]) -> dict[str, str]:
    """Return the host of each instance's PLACED claim. If there is none, use a confirmed HELD claim (no expiry)."""
    states = [ClaimState.PLACED.value, ClaimState.HELD.value]
    query = sa.select(claims.c.instance, nodes.c.host, claims.c.state)
    query = query.join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    query = query.where(claims.c.state.in_(states), claims.c.expires_at.is_(None))
    rows = rows_among(connection, query, claims.c.instance, instances)
    return {row.instance: row.host for row in sorted(rows, key=lambda row: row.state == ClaimState.PLACED)}


def instances_of(connection: sa.Connection, ids: Sequence[str]) -> dict[str, list[str]]:
    """Map each id to its placed instances. An id is tried as an instance name first, and then as a request id."""
    rows = rows_among(connection, sa.select(claims.c.instance), claims.c.instance, ids)
    instances_by_id = {instance: [instance] for (instance,) in rows}
    # request_id has no index, because an index would slow every claim for the sake of a rare command.
    by_request = sa.select(claims.c.request_id, claims.c.instance).distinct().order_by(claims.c.instance)
    request_ids = [name for name in ids if name not in instances_by_id]
    for request_id, instance in rows_among(connection, by_request, claims.c.request_id, request_ids):
        instances_by_id.setdefault(request_id, []).append(instance)
    return instances_by_id
