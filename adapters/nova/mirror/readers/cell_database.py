"""Cache of one Nova cell's services, compute nodes and instances."""

import datetime
import threading
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import SourceDatabase
from shardsched.adapters.nova.databases.schemas import CELL
from shardsched.adapters.nova.mirror.compute_nodes import ComputeNode, parse_compute_node
from shardsched.adapters.nova.mirror.readers.change_tracker import (
    ChangeTracker,
    DirtySet,
    ReadScope,
    RowChanges,
    TableCache,
)
from shardsched.adapters.nova.mirror.readers.write_times import read_write_times

# An instance has one of these task states from before its resize is scheduled until the resize ends.
_RESIZE_TASK_STATES: Final = ("resize_prep", "resize_migrating", "resize_migrated", "resize_finish")

NODE_COLUMNS: Final = (
    *("uuid", "host", "hypervisor_hostname", "hypervisor_type", "hypervisor_version", "host_ip", "vcpus", "vcpus_used"),
    *("memory_mb", "free_ram_mb", "local_gb", "local_gb_used", "free_disk_gb", "disk_available_least"),
    *("cpu_allocation_ratio", "ram_allocation_ratio", "disk_allocation_ratio"),
    *("cpu_info", "supported_instances", "numa_topology", "pci_stats", "metrics", "stats"),
)

services = CELL.table("services")
IS_COMPUTE: Final = (services.c.binary == "nova-compute") & (services.c.deleted == 0)
_nodes = CELL.table("compute_nodes")
_instances = CELL.table("instances")
_metadata = CELL.table("instance_system_metadata")


class InstanceRow(NamedTuple):
    id: int
    hash: int
    uuid: str
    host: str | None
    node: str | None
    project_id: str | None
    resizing: bool | int | None


class CellChanges(NamedTuple):
    services: RowChanges
    node_hosts: RowChanges
    nodes: RowChanges = RowChanges()
    instances: RowChanges = RowChanges()
    image_properties: RowChanges = RowChanges()
    image_ids: RowChanges = RowChanges()


class CellCache:
    """A cell's cached rows and indexes. Call `read` on any thread, but `apply_changes` only on the sync thread."""

    def __init__(self, source: SourceDatabase, service_down_time: int) -> None:
        self.source = source
        self._down_time = datetime.timedelta(seconds=service_down_time)
        service, instance = services.c, _instances.c
        last_seen = sa.func.coalesce(service.last_seen_up, service.created_at)
        # Only the up or down state is tracked, not the timestamp, so a routine heartbeat is not a change.
        up = last_seen.between(sa.bindparam("earliest"), sa.bindparam("latest")).label("up")
        columns = [service.host, service.disabled, service.forced_down, service.version, up]
        self._services = TableCache(service.id, columns, IS_COMPUTE)
        node = _nodes.c
        # `uuid` and `host` are nullable, and Nova cannot schedule to a node that lacks either.
        is_named = node.uuid.is_not(None) & node.host.is_not(None)
        self._nodes = TableCache(node.id, [node[name] for name in NODE_COLUMNS], node.deleted == 0, is_named)
        names = [node.uuid, node.host, node.hypervisor_hostname]
        # This tracks only each node's uuid and names, to detect cheaply that a node was added, removed or renamed.
        self._node_hosts = ChangeTracker(node.id, names, node.deleted == 0, is_named)
        resizing = instance.task_state.in_(_RESIZE_TASK_STATES).label("resizing")
        # During a cross-cell resize the instance exists in both cells. It is `hidden` in the cell that does not run it.
        visible = instance.hidden.is_(None) | (instance.hidden == sa.false())
        columns = [instance.uuid, instance.host, instance.node, instance.project_id, resizing]
        hash_columns = [instance.host, instance.node, resizing]
        self._instances = TableCache(
            instance.id, columns, instance.deleted == 0, visible, hash_columns=hash_columns, row_type=InstanceRow
        )
        entry = _metadata.c
        is_image_property = entry["key"].startswith("image_", autoescape=True)
        columns = [entry.instance_uuid, entry["key"], entry.value]
        self._image_properties = TableCache(entry.id, columns, entry.deleted == 0, is_image_property)
        self._image_ids = TableCache(instance.id, [instance.uuid, instance.image_ref], instance.deleted == 0, visible)
        self.image_ids: dict[str, str] = {}
        self.services: dict[str, Any] = {}
        self.nodes: dict[str, ComputeNode] = {}
        self.malformed_nodes: dict[str, str] = {}  # A warning for each node whose row cannot be parsed, by uuid.
        self.instances: dict[str, Any] = {}
        self.nodes_by_host: dict[str, set[str]] = {}
        self.node_by_name: dict[tuple[str, str | None], str] = {}
        self.oldest_version: int | None = None  # The lowest version of a compute service that is not forced down.
        self.instances_by_host: dict[str, set[str]] = {}
        self.image_properties: dict[str, dict[str, str]] = {}

    def read(self, connected: threading.Event, scope: ReadScope) -> CellChanges:
        """Return the rows that have changed. Set `connected` as soon as there is a database connection."""
        write_times = read_write_times(self.source) if scope.skips_idle_tables else {}

        def read(connection: sa.Connection) -> CellChanges:
            connected.set()
            now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
            window = {"earliest": now - self._down_time, "latest": now + self._down_time}
            # `write_times` lets a read skip a table that has no new writes. The services table is always read, because
            # a service goes down without a write.
            services = self._services.read_changes(connection, {}, window)
            node_hosts = self._node_hosts.read_changes(connection, write_times)
            # A quick sync pass skips the reads below, unless a node was added, removed or renamed, or is malformed. A
            # malformed node stays disabled until a read of its whole row shows that it has been repaired.
            if scope.is_quick_pass and not (node_hosts.rows or node_hosts.deleted_ids or self.malformed_nodes):
                return CellChanges(services, node_hosts)
            images = (self._image_properties, self._image_ids) if scope.with_images else ()
            caches = (self._nodes, self._instances, *images)
            other_changes = (cache.read_changes(connection, write_times) for cache in caches)
            return CellChanges(services, node_hosts, *other_changes)

        return self.source.snapshot(read)

    def apply_changes(self, changes: CellChanges, dirty: DirtySet) -> None:
        self._node_hosts.mark_seen(changes.node_hosts)
        before, after = self._nodes.update(changes.nodes)
        nodes = [parse_compute_node(dict(zip(NODE_COLUMNS, row[2:], strict=True))) for row in after]
        _reindex(self.nodes, self.nodes_by_host, before, nodes)
        for row in before:
            self.node_by_name.pop((row.host, row.hypervisor_hostname), None)
            self.malformed_nodes.pop(row.uuid, None)
        self.malformed_nodes.update((node.uuid, node.warning) for node in nodes if node.warning)
        self.node_by_name.update(((node.host, node.hypervisor_hostname), node.uuid) for node in nodes)
        dirty.nodes.update(node.uuid for node in (*before, *nodes))
        before, after = self._services.update(changes.services)
        if before or after:
            self.services = {row.host: row for row in self._services.rows.values()}
            versions = [row.version or 0 for row in self.services.values() if not row.forced_down]
            self.oldest_version = min(versions, default=None)
        dirty.nodes.update(uuid for row in (*before, *after) for uuid in self.nodes_by_host.get(row.host, ()))
        before, after = self._instances.update(changes.instances)
        _reindex(self.instances, self.instances_by_host, before, after)
        dirty.instances.update(row.uuid for row in (*before, *after))
        # A node's gauges also describe its instances' images, so collect the hosts where those images may have changed.
        hosts = {row.host for row in (*before, *after)} if self.image_properties or self.image_ids else set()
        before, after = self._image_properties.update(changes.image_properties)
        for row in before:
            # The property may already be gone, because the schema allows two rows with the same instance and key.
            properties = self.image_properties.get(row.instance_uuid, {})
            properties.pop(row.key, None)
            if not properties:
                self.image_properties.pop(row.instance_uuid, None)
        for row in after:
            self.image_properties.setdefault(row.instance_uuid, {})[row.key] = row.value
        instance_uuids = {row.instance_uuid for row in (*before, *after)}
        before, after = self._image_ids.update(changes.image_ids)
        for row in before:
            self.image_ids.pop(row.uuid, None)
        self.image_ids.update((row.uuid, row.image_ref) for row in after if row.image_ref)
        instance_uuids.update(row.uuid for row in (*before, *after))
        hosts.update(self.instances[uuid].host for uuid in instance_uuids if uuid in self.instances)
        dirty.gauges.update(uuid for host in hosts for uuid in self.nodes_by_host.get(host, ()))


def _reindex(
    by_uuid: dict[str, Any], by_host: dict[str, set[str]], before: Iterable[Any], after: Iterable[Any]
) -> None:
    for row in before:
        by_uuid.pop(row.uuid, None)
        by_host[row.host].discard(row.uuid)
    for row in after:
        by_uuid[row.uuid] = row
        by_host.setdefault(row.host, set()).add(row.uuid)
