"""Transactions that change hosts and aggregates. They run serially, and change no claims except daemon sets'."""

import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.documents import NodeAttributes, decode_resources, encode, encode_optional
from shardsched.db.inventory import aggregates, daemon_sets, host_reports, lint
from shardsched.db.inventory.memberships import apply_memberships
from shardsched.db.nodes import changelog, images, node_locks, numa
from shardsched.db.schema import aggregate_hosts, fleet, nodes
from shardsched.db.sql.database import chunks, delete_among, rows_among
from shardsched.model import limits
from shardsched.model.errors import Conflict, InvalidInput, Path, quoted, unknown_host_error
from shardsched.model.hosts import isolation
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, Host, Inventory, Membership
from shardsched.model.reports.listings import Removed, Reported
from shardsched.model.text.names import check_count

Columns = Mapping[str, Any]

_MAX_WARNINGS = 100
# Every shard that has ever had a host.
_EVERY_SHARD = sa.select(schema.shards.c.name)


def report(connection: sa.Connection, inventory: Inventory, memberships: Mapping[str, Membership]) -> Reported:
    version = lock_inventory(connection)
    new_aggregates = [Aggregate(it.name, tuple(sorted(set(it.hosts))), it.metadata) for it in inventory.aggregates]
    warnings = list(lint.check_aggregates(new_aggregates))
    if memberships:
        updated_aggregates, membership_warnings = apply_memberships(aggregates.read(connection), inventory, memberships)
        new_aggregates += updated_aggregates
        warnings += membership_warnings
    new_hosts, edits = _host_changes(connection, inventory.hosts)
    # Unchanged hosts get no warnings, because agents report them again and again.
    warnings += lint.check_hosts([*new_hosts, *(host for host in inventory.hosts if host.name in edits)])
    _insert(connection, new_hosts)
    _require_members(connection, inventory)
    host_reports.record(connection, [host.name for host in inventory.hosts])
    affected_hosts, shards, changed_aggregates = put_aggregates(connection, new_aggregates)
    affected_hosts |= {host.name for host in new_hosts} | set(edits)
    new_images, image_shards = images.put_known(connection, inventory.images, version)
    image_changes = images.put_reported(connection, inventory.hosts, affected_hosts)
    if changed_daemon_sets := daemon_sets.put(connection, inventory.daemon_sets):
        shards |= set(connection.scalars(_EVERY_SHARD))
    node_edits = _edits_by_node(connection, affected_hosts, edits)
    publish_edits(connection, version, node_edits, shards | image_shards, image_changes=image_changes)
    warnings += aggregates.multi_shard_warnings(connection, sorted(affected_hosts)).values()
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"and {len(warnings) - _MAX_WARNINGS:,} more warnings"]
    changed_hosts = {*(host.name for host in new_hosts), *edits, *image_changes.values()}
    changed = len(changed_hosts) + changed_aggregates + new_images + changed_daemon_sets
    other_counts = len(inventory.images), len(inventory.daemon_sets)
    return Reported(len(inventory.hosts), len(new_aggregates), changed, tuple(warnings), *other_counts)


def put_aggregates(connection: sa.Connection, updates: Sequence[Aggregate]) -> tuple[set[str], set[str], int]:
    """Add or replace aggregates. Return the hosts and shards for `publish_edits`, and how many aggregates changed."""
    stored_by_name = aggregates.read(connection, [aggregate.name for aggregate in updates])
    changed_aggregates = [aggregate for aggregate in updates if aggregate != stored_by_name.get(aggregate.name)]
    aggregates.write(connection, changed_aggregates, stored_by_name)
    hosts: set[str] = set()
    shards: set[str] = set()
    for after in changed_aggregates:
        before = stored_by_name.get(after.name, Aggregate(after.name))
        same_metadata = before.metadata == after.metadata
        hosts |= set(before.hosts) ^ set(after.hosts) if same_metadata else {*before.hosts, *after.hosts}
        shards |= _shards_named([before, after])
        # Isolation covers the hosts of the shard's other aggregates too. A new version voids the plans made for them.
        changed_isolation = isolation.isolated_shards([before]) ^ isolation.isolated_shards([after])
        hosts |= aggregates.hosts_in_shards(connection, changed_isolation)
    return hosts, shards, len(changed_aggregates)


def set_enabled(connection: sa.Connection, hosts: Sequence[str], enabled: bool) -> None:
    version = lock_inventory(connection)
    rows = rows_among(connection, sa.select(nodes.c.host, nodes.c.enabled), nodes.c.host, hosts)
    known_hosts = {row.host for row in rows}
    for host in hosts:
        if host not in known_hosts:
            raise _unknown_host(connection, host, ())
    edits = {row.host: {"enabled": enabled} for row in rows if row.enabled != enabled}
    publish_edits(connection, version, _edits_by_node(connection, edits, edits), ())


def remove(
    connection: sa.Connection, hosts: Sequence[str], aggregate_names: Sequence[str], daemon_set_names: Sequence[str]
) -> Removed:
    version = lock_inventory(connection)
    removed_aggregates = aggregates.read(connection, aggregate_names)
    host_of = _nodes_of(connection, hosts)
    members = {host for aggregate in removed_aggregates.values() for host in aggregate.hosts}
    members |= aggregates.hosts_in_shards(connection, isolation.isolated_shards(removed_aggregates.values()))
    locked = node_locks.lock(connection, [*host_of, *_nodes_of(connection, list(members))])
    daemon_sets.release_on_nodes(connection, locked, host_of.keys())
    for node_id, host in host_of.items():
        if count := locked[node_id].usage.instances:
            description = "1 instance; release it" if count == 1 else f"{count} instances; release them"
            raise Conflict(f"the host {quoted(host)} holds {description} first, or disable the host")
    aggregates.delete(connection, list(removed_aggregates))
    delete_among(connection, schema.host_reports.c.host, hosts)
    delete_among(connection, schema.node_images.c.node_id, host_of)
    delete_among(connection, aggregate_hosts.c.host, hosts)
    delete_among(connection, nodes.c.id, host_of)
    deleted_nodes = [(node_id, locked[node_id].shard) for node_id in host_of]
    removed_sets = daemon_sets.delete(connection, daemon_set_names)
    shards = _shards_named(removed_aggregates.values())
    if removed_sets:
        shards |= set(connection.scalars(_EVERY_SHARD))
    publish_edits(connection, version, _edits_by_node(connection, members, {}), shards, deleted_nodes)
    known_hosts = set(host_of.values())
    unknown = [name for name in hosts if name not in known_hosts]
    unknown += [name for name in aggregate_names if name not in removed_aggregates]
    unknown += [name for name in daemon_set_names if name not in removed_sets]
    removed_hosts = tuple(name for name in hosts if name in known_hosts)
    return Removed(removed_hosts, tuple(removed_aggregates), tuple(unknown), tuple(removed_sets))


def lock_inventory(connection: sa.Connection) -> int:
    connection.execute(fleet.update().values(version=fleet.c.version + 1))
    version: int = connection.execute(sa.select(fleet.c.version)).scalar_one()
    return version


def _columns(host: Host) -> dict[str, Any]:
    taint_fields = tuple(sorted(set(host.taints))), tuple(sorted(set(host.conditions)))
    image_fields = host.architecture or "", host.bandwidth_mbps or 0.0
    attributes = NodeAttributes(frozenset(host.traits), host.labels, host.attributes, *taint_fields, *image_fields)
    documents = {"resources": encode(host.resources), "facts": encode(attributes)}
    return documents | {"topology": encode_optional(host.topology), "enabled": host.enabled is not False}


def _host_changes(connection: sa.Connection, hosts: Sequence[Host]) -> tuple[list[Host], dict[str, dict[str, Any]]]:
    """Return the new hosts, and the columns of each host that has changed."""
    query = sa.select(nodes.c.host, nodes.c.resources, nodes.c.facts, nodes.c.topology, nodes.c.enabled)
    stored_rows = {row.host: row for row in rows_among(connection, query, nodes.c.host, [host.name for host in hosts])}
    edits = {}
    for host in hosts:
        if row := stored_rows.get(host.name):
            columns = _columns(host) | ({"enabled": row.enabled} if host.enabled is None else {})
            if any(getattr(row, name) != value for name, value in columns.items()):
                edits[host.name] = columns
    return [host for host in hosts if host.name not in stored_rows], edits


def _insert(connection: sa.Connection, hosts: Sequence[Host]) -> None:
    if not hosts:
        return
    total = connection.execute(sa.select(sa.func.count()).select_from(nodes)).scalar_one() + len(hosts)
    check_count(total, limits.HOSTS, "hosts in the fleet", ("hosts",))
    blank = {"cell": "", "shard": DEFAULT_SHARD, "version": 0, "usage": encode(NodeUsage())}
    for chunk in chunks(hosts):
        rows = [{"uuid": str(uuid.uuid4()), "host": it.name, "name": it.name, **blank, **_columns(it)} for it in chunk]
        connection.execute(nodes.insert(), rows)


def _require_members(connection: sa.Connection, inventory: Inventory) -> None:
    reported_hosts = {host.name for host in inventory.hosts}
    other_members = {host for aggregate in inventory.aggregates for host in aggregate.hosts} - reported_hosts
    if unknown := other_members.difference(_nodes_of(connection, other_members).values()):
        for index, aggregate in enumerate(inventory.aggregates):
            for position, host in enumerate(aggregate.hosts):
                if host in unknown:
                    raise _unknown_host(connection, host, ("aggregates", index, "hosts", position))


def _unknown_host(connection: sa.Connection, host: str, path: Path) -> InvalidInput:
    known_hosts = connection.scalars(sa.select(nodes.c.host).limit(limits.NAMES_SUGGESTED_FROM))
    return unknown_host_error(host, known_hosts, path)


def _nodes_of(connection: sa.Connection, hosts: Iterable[str]) -> dict[int, str]:
    return dict(rows_among(connection, sa.select(nodes.c.id, nodes.c.host), nodes.c.host, hosts))


def _shards_named(shard_aggregates: Iterable[Aggregate]) -> set[str]:
    return {aggregate.metadata[SHARD_KEY] for aggregate in shard_aggregates if SHARD_KEY in aggregate.metadata}


def _edits_by_node(connection: sa.Connection, hosts: Iterable[str], edits: Mapping[str, Columns]) -> dict[int, Columns]:
    return {node_id: edits.get(host, {}) for node_id, host in _nodes_of(connection, hosts).items()}


def publish_edits(
    connection: sa.Connection,
    version: int,
    edits: Mapping[int, Columns],
    shards: Iterable[str],
    deleted_nodes: Sequence[tuple[int, str]] = (),
    image_changes: Collection[int] = (),
) -> None:
    """Apply edits to nodes, and update their shard and version.

    The change is logged for the nodes' old and new shards and for `shards`. `deleted_nodes` has the id and shard of
    each deleted node. `image_changes` has the ids of the nodes whose images changed.
    """
    locked = node_locks.lock(connection, edits)
    edited = {node_id: columns for node_id, columns in edits.items() if columns and node_id in locked}
    if edited:
        update = nodes.update().where(nodes.c.id == sa.bindparam("node_id"))
        connection.execute(update, [{"node_id": node_id, **columns} for node_id, columns in edited.items()])
    # An edit can leave a node over capacity. Record that excess as accepted, so that the audit reports no fault.
    new_usage = {}
    for node_id, columns in edited.items():
        usage, accepted = locked[node_id].usage, locked[node_id].usage.accepted_excess
        if "resources" in columns and (excess := usage.excess(decode_resources(columns["resources"]))) != accepted:
            new_usage[node_id] = msgspec.structs.replace(usage, accepted_excess=excess)
    in_use = [node_id for node_id in edited if "topology" in edited[node_id] and locked[node_id].usage.instances]
    for node_id, topology in numa.read_topologies(connection, in_use).items():
        usage = new_usage.get(node_id, locked[node_id].usage)
        if numa.accept_numa_excess(topology, usage):
            new_usage[node_id] = usage
    node_locks.save_usage(connection, new_usage)
    for ids in chunks(sorted(locked)):
        update_version = nodes.update().values(version=version, shard=aggregates.shard_of(nodes.c.host))
        connection.execute(update_version.where(nodes.c.id.in_(ids)))
    # A node with version 0 is being added, so it was in no shard.
    before = [(node_id, node.shard) for node_id, node in locked.items() if node.version]
    after = rows_among(connection, sa.select(nodes.c.id, nodes.c.shard), nodes.c.id, locked)
    affected = {shard: set[int]() for shard in shards} | changelog.by_shard([*before, *after, *deleted_nodes])
    image_nodes = rows_among(connection, sa.select(nodes.c.id, nodes.c.shard), nodes.c.id, image_changes)
    with_images = changelog.by_shard(image_nodes)
    # Logging locks a shard's changelog, and shards must be locked in sorted order, so log both kinds shard by shard.
    for shard in sorted({*affected, *with_images}):
        for kind, by_shard in ((changelog.EntryKind.ATTRIBUTES, affected), (changelog.EntryKind.IMAGES, with_images)):
            changelog.log_changes(connection, kind, {shard: by_shard[shard]} if shard in by_shard else {})
