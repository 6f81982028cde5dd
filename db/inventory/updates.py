"""Transactions that change the inventory: hosts, aggregates, images and daemon sets.

They run one at a time, under `lock_inventory`. The only claims that they change are those of daemon sets' instances.
"""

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
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, Host, HostMembership, Inventory
from shardsched.model.reports.call_results import Removed, Reported
from shardsched.model.text.names import check_count

Columns = Mapping[str, Any]

_MAX_WARNINGS = 100
# Every shard that has ever had a host.
_EVERY_SHARD = sa.select(schema.shards.c.name)


def report(connection: sa.Connection, inventory: Inventory, memberships: Mapping[str, HostMembership]) -> Reported:
    """Add or replace the inventory's items. `Ledger.apply_inventory_report` describes `memberships`."""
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
    _insert_hosts(connection, new_hosts)
    _require_known_members(connection, inventory)
    host_reports.record(connection, [host.name for host in inventory.hosts])
    affected_hosts, shards, changed_aggregate_count = put_aggregates(connection, new_aggregates)
    affected_hosts |= {host.name for host in new_hosts} | set(edits)
    changed_image_count, image_shards = images.put_known(connection, inventory.images, version)
    image_changes = images.put_reported(connection, inventory.hosts, affected_hosts)
    if changed_daemon_set_count := daemon_sets.put(connection, inventory.daemon_sets):
        shards |= set(connection.scalars(_EVERY_SHARD))
    node_edits = _edits_by_node(connection, affected_hosts, edits)
    publish_edits(connection, version, node_edits, shards | image_shards, image_changes=image_changes)
    warnings += aggregates.multi_shard_warnings(connection, sorted(affected_hosts)).values()
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"and {len(warnings) - _MAX_WARNINGS:,} more warnings"]
    changed_hosts = {*(host.name for host in new_hosts), *edits, *image_changes.values()}
    return Reported(
        hosts=len(inventory.hosts),
        aggregates=len(new_aggregates),
        changed=len(changed_hosts) + changed_aggregate_count + changed_image_count + changed_daemon_set_count,
        warnings=tuple(warnings),
        images=len(inventory.images),
        daemon_sets=len(inventory.daemon_sets),
    )


def put_aggregates(connection: sa.Connection, updates: Sequence[Aggregate]) -> tuple[set[str], set[str], int]:
    """Add or replace aggregates. Return the affected hosts, the affected shards, and how many aggregates changed."""
    stored_by_name = aggregates.read(connection, [aggregate.name for aggregate in updates])
    changed_aggregates = [aggregate for aggregate in updates if aggregate != stored_by_name.get(aggregate.name)]
    aggregates.write(connection, changed_aggregates, stored_by_name)
    hosts: set[str] = set()
    shards: set[str] = set()
    for after in changed_aggregates:
        before = stored_by_name.get(after.name, Aggregate(after.name))
        if before.metadata == after.metadata:
            hosts |= set(before.hosts) ^ set(after.hosts)  # Only the hosts that joined or left are affected.
        else:
            hosts |= {*before.hosts, *after.hosts}
        shards |= _shards_named([before, after])
        # An isolated shard accepts only the requests that a route sends to it. One aggregate isolates its whole shard,
        # so a change of isolation affects every host of the shard. Those hosts get a new version, so that a claim which
        # was planned before the change cannot commit.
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
    removed_nodes = _host_by_node_id(connection, hosts)
    affected_hosts = {host for aggregate in removed_aggregates.values() for host in aggregate.hosts}
    affected_hosts |= aggregates.hosts_in_shards(connection, isolation.isolated_shards(removed_aggregates.values()))
    locked = node_locks.lock(connection, [*removed_nodes, *_host_by_node_id(connection, list(affected_hosts))])
    daemon_sets.release_on_nodes(connection, locked, removed_nodes.keys())
    for node_id, host in removed_nodes.items():
        if count := locked[node_id].usage.instances:
            description = "1 instance; release it" if count == 1 else f"{count} instances; release them"
            raise Conflict(f"the host {quoted(host)} holds {description} first, or disable the host")
    aggregates.delete(connection, list(removed_aggregates))
    delete_among(connection, schema.host_reports.c.host, hosts)
    delete_among(connection, schema.node_images.c.node_id, removed_nodes)
    delete_among(connection, aggregate_hosts.c.host, hosts)
    delete_among(connection, nodes.c.id, removed_nodes)
    deleted_nodes = [(node_id, locked[node_id].shard) for node_id in removed_nodes]
    removed_sets = daemon_sets.delete(connection, daemon_set_names)
    shards = _shards_named(removed_aggregates.values())
    if removed_sets:
        shards |= set(connection.scalars(_EVERY_SHARD))
    publish_edits(connection, version, _edits_by_node(connection, affected_hosts, {}), shards, deleted_nodes)
    known_hosts = set(removed_nodes.values())
    unknown = [name for name in hosts if name not in known_hosts]
    unknown += [name for name in aggregate_names if name not in removed_aggregates]
    unknown += [name for name in daemon_set_names if name not in removed_sets]
    removed_hosts = tuple(name for name in hosts if name in known_hosts)
    return Removed(removed_hosts, tuple(removed_aggregates), tuple(unknown), tuple(removed_sets))


def lock_inventory(connection: sa.Connection) -> int:
    """Increment the inventory's version, and return the new version. This locks the inventory until the commit."""
    connection.execute(fleet.update().values(version=fleet.c.version + 1))
    version: int = connection.execute(sa.select(fleet.c.version)).scalar_one()
    return version


def _columns(host: Host) -> dict[str, Any]:
    """Convert a reported host to column values for the table `nodes`."""
    attributes = NodeAttributes(
        traits=frozenset(host.traits),
        labels=host.labels,
        attributes=host.attributes,
        taints=tuple(sorted(set(host.taints))),
        conditions=tuple(sorted(set(host.conditions))),
        architecture=host.architecture or "",
        bandwidth_mbps=host.bandwidth_mbps or 0.0,
    )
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


def _insert_hosts(connection: sa.Connection, hosts: Sequence[Host]) -> None:
    if not hosts:
        return
    total = connection.execute(sa.select(sa.func.count()).select_from(nodes)).scalar_one() + len(hosts)
    check_count(total, limits.HOSTS, "hosts in the fleet", ("hosts",))
    # `publish_edits` sets the real shard and version later.
    defaults = {"cell": "", "shard": DEFAULT_SHARD, "version": 0, "usage": encode(NodeUsage())}
    for chunk in chunks(hosts):
        rows = [
            {"uuid": str(uuid.uuid4()), "host": host.name, "name": host.name, **defaults, **_columns(host)}
            for host in chunk
        ]
        connection.execute(nodes.insert(), rows)


def _require_known_members(connection: sa.Connection, inventory: Inventory) -> None:
    """Raise InvalidInput if an aggregate lists a host that is neither in this inventory nor stored."""
    reported_hosts = {host.name for host in inventory.hosts}
    other_members = {host for aggregate in inventory.aggregates for host in aggregate.hosts} - reported_hosts
    if unknown := other_members.difference(_host_by_node_id(connection, other_members).values()):
        for index, aggregate in enumerate(inventory.aggregates):
            for position, host in enumerate(aggregate.hosts):
                if host in unknown:
                    raise _unknown_host(connection, host, ("aggregates", index, "hosts", position))


def _unknown_host(connection: sa.Connection, host: str, path: Path) -> InvalidInput:
    known_hosts = connection.scalars(sa.select(nodes.c.host).limit(limits.NAMES_SUGGESTED_FROM))
    return unknown_host_error(host, known_hosts, path)


def _host_by_node_id(connection: sa.Connection, hosts: Iterable[str]) -> dict[int, str]:
    return dict(rows_among(connection, sa.select(nodes.c.id, nodes.c.host), nodes.c.host, hosts))


def _shards_named(shard_aggregates: Iterable[Aggregate]) -> set[str]:
    return {aggregate.metadata[SHARD_KEY] for aggregate in shard_aggregates if SHARD_KEY in aggregate.metadata}


def _edits_by_node(connection: sa.Connection, hosts: Iterable[str], edits: Mapping[str, Columns]) -> dict[int, Columns]:
    """Map each node of the hosts to its host's edited columns, which are empty if the host has no edit."""
    return {node_id: edits.get(host, {}) for node_id, host in _host_by_node_id(connection, hosts).items()}


def publish_edits(
    connection: sa.Connection,
    version: int,
    edits: Mapping[int, Columns],
    shards: Iterable[str],
    deleted_nodes: Sequence[tuple[int, str]] = (),
    image_changes: Collection[int] = (),
) -> None:
    """Write new column values to nodes, update the nodes' shard and version, and tell workers through the changelog.

    `edits` maps a node's id to its new values, which are empty if only the node's aggregates changed. The change is
    logged for the nodes' old and new shards and for `shards`. `deleted_nodes` has the id and shard of each deleted
    node. `image_changes` has the ids of the nodes whose images changed.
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
        if (
            "resources" in columns
            and (excess := usage.used_in_overfull_classes(decode_resources(columns["resources"]))) != accepted
        ):
            new_usage[node_id] = msgspec.structs.replace(usage, accepted_excess=excess)
    in_use = [node_id for node_id in edited if "topology" in edited[node_id] and locked[node_id].usage.instances]
    for node_id, topology in numa.read_topologies(connection, in_use).items():
        usage = new_usage.get(node_id, locked[node_id].usage)
        if numa.accept_numa_excess(topology, usage):
            new_usage[node_id] = usage
    node_locks.write_usage(connection, new_usage)
    for ids in chunks(sorted(locked)):
        update_version = nodes.update().values(version=version, shard=aggregates.shard_of(nodes.c.host))
        connection.execute(update_version.where(nodes.c.id.in_(ids)))
    # A node with version 0 is being added, so it was in no shard.
    old_shards = [(node_id, node.shard) for node_id, node in locked.items() if node.version]
    ids_and_shards = sa.select(nodes.c.id, nodes.c.shard)
    new_shards = rows_among(connection, ids_and_shards, nodes.c.id, locked)
    attribute_entries = {shard: set[int]() for shard in shards}
    attribute_entries |= changelog.by_shard([*old_shards, *new_shards, *deleted_nodes])
    image_entries = changelog.by_shard(rows_among(connection, ids_and_shards, nodes.c.id, image_changes))
    entries_by_kind = {changelog.EntryKind.ATTRIBUTES: attribute_entries, changelog.EntryKind.IMAGES: image_entries}
    # `log_changes` locks a shard's changelog, and shards must be locked in sorted order. So log both kinds of entry for
    # one shard before going on to the next shard.
    for shard in sorted({*attribute_entries, *image_entries}):
        for kind, by_shard in entries_by_kind.items():
            changelog.log_changes(connection, kind, {shard: by_shard[shard]} if shard in by_shard else {})
