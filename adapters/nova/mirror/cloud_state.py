"""Combines the caches of Nova's and Placement's databases into the nodes and instances that shardsched stores."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardsched.adapters.nova.databases.connections import open_api, open_placement, read_cell_mappings
from shardsched.adapters.nova.mirror import node_attributes
from shardsched.adapters.nova.mirror.aggregate_metadata import LabelsAndTaints
from shardsched.adapters.nova.mirror.compute_nodes import ComputeNode
from shardsched.adapters.nova.mirror.readers.api_database import ApiCache
from shardsched.adapters.nova.mirror.readers.cell_database import CellCache
from shardsched.adapters.nova.mirror.readers.cell_monitor import CellMonitor
from shardsched.adapters.nova.mirror.readers.change_tracker import DirtySet, ReadScope
from shardsched.adapters.nova.mirror.readers.placement_database import PlacementCache
from shardsched.adapters.nova.mirror.release_detector import ReleaseDetector
from shardsched.conf.settings import NovaSettings
from shardsched.db.documents import NodeAttributes, encode
from shardsched.db.mirror.claims import ObservedInstance
from shardsched.db.mirror.nodes import NodeColumns, StoredNode
from shardsched.engine.table.gauges import usage_baseline
from shardsched.engine.table.images import IN_USE
from shardsched.model.hosts import host_states
from shardsched.model.hosts.fleet import CELL_DISABLED, MEMBER_OF
from shardsched.model.numa.assignment import summed
from shardsched.model.numa.guest import HostNumaReport


class NodeName(NamedTuple):
    host: str
    node: str


class CloudState:
    def __init__(self, settings: NovaSettings) -> None:
        self._settings = settings
        self.api, self.placement = ApiCache(open_api(settings)), PlacementCache(open_placement(settings))
        self.release_detector = ReleaseDetector(settings, self.api.source, self.placement.source)
        self.dirty = DirtySet()  # The nodes and instances that may have changed.
        self.non_root_classes: tuple[str, ...] = ()  # The resource classes of nested and sharing providers.
        self._labels_by_host: Mapping[str, LabelsAndTaints] = {}
        self._cells: dict[str, CellMonitor] = {}
        self._live_cells: list[tuple[CellMonitor, CellCache]] = []  # The cells that were read without an error.
        self._is_first_pass = True

    def refresh(self, *, scope: ReadScope) -> None:
        """Read the changes in all databases.

        Raises Unreachable or UnreadableSchema if the API or Placement database fails. If a cell's database fails,
        nothing is raised, and the cell is listed in `dead_cells`.
        """
        self._refresh_cell_mappings()
        for monitor in self._cells.values():
            monitor.start_read(self.dirty, scope)
        if self.placement.refresh(self.dirty, scope):
            self.non_root_classes = tuple(sorted(self.placement.non_root_classes()))
        for monitor in self._cells.values():
            monitor.finish_read(self.dirty, is_first_pass=self._is_first_pass)
        self._is_first_pass = False
        live_cells = [(cell, cell.cache) for cell in self._cells.values() if cell.cache and not cell.error]
        # While a cell is unreachable, changes to its nodes are skipped. So when it recovers, mark everything as dirty.
        self.dirty.all_changed |= any(cell not in self._live_cells for cell in live_cells)
        self._live_cells = live_cells
        # Read the API database last, so that the server group of every instance read above is known. Nova records an
        # instance's server group in the API database before the instance appears in any other database.
        for host in self.api.refresh(self.dirty, scope):
            self.dirty.nodes.update(*(cell.nodes_by_host.get(host, ()) for _, cell in self._live_cells))
        if not scope.is_quick_pass:
            self.release_detector.refresh(self.oldest_compute_version)

    @property
    def cell_names(self) -> dict[str, str]:
        return {uuid: monitor.mapping.name for uuid, monitor in self._cells.items()}

    @property
    def dead_cells(self) -> dict[str, str]:
        return {uuid: monitor.error for uuid, monitor in self._cells.items() if monitor.error}

    @property
    def warnings(self) -> list[str]:
        sources = (self.api.source, self.placement.source)
        revision_warnings = [source.revision_warning for source in sources if source.revision_warning]
        cell_warnings = (warning for monitor in self._cells.values() for warning in monitor.warnings)
        return [*self.release_detector.warnings, *revision_warnings, *cell_warnings]

    @property
    def oldest_compute_version(self) -> int:
        caches = [monitor.cache for monitor in self._cells.values() if monitor.cache]
        return min((cache.oldest_version for cache in caches if cache.oldest_version is not None), default=0)

    def set_host_labels(self, labels_by_host: Mapping[str, LabelsAndTaints]) -> None:
        previous, self._labels_by_host = self._labels_by_host, labels_by_host
        for host in {*previous, *labels_by_host}:
            if previous.get(host) != labels_by_host.get(host):
                self.dirty.nodes.update(*(cell.nodes_by_host.get(host, ()) for _, cell in self._live_cells))

    def all_nodes(self) -> set[str]:
        return {uuid for _, cell in self._live_cells for uuid in cell.nodes}

    def all_instances(self) -> set[str]:
        return {*self.placement.consumers(), *(uuid for _, cell in self._live_cells for uuid in cell.instances)}

    def instances_on(self, hosts_by_node: Mapping[str, str]) -> set[str]:
        """Return the instances that run on these hosts or have allocations on these nodes."""
        hosts = set(hosts_by_node.values())
        running = (cell.instances_by_host.get(host, ()) for _, cell in self._live_cells for host in hosts)
        return self.placement.consumers_on(hosts_by_node).union(*running)

    def node_name(self, uuid: str) -> NodeName | None:
        """Return the node's host and name, or None if no live cell has both the node and its compute service."""
        return next((NodeName(node.host, node.hypervisor_hostname or "") for _, _, node in self._find_node(uuid)), None)

    def node_columns(self, uuid: str) -> NodeColumns:
        """Build a node's row for shardsched's database. Call this only if `node_name` finds the node."""
        monitor, cell, node = next(self._find_node(uuid))
        host, mapping, root = node.host, monitor.mapping, self.placement.root_provider(uuid)
        service = cell.services[host]
        attributes = {
            **node.attributes,
            "cell_uuid": mapping.uuid,
            "service": {"host": host, "disabled": bool(service.disabled), "forced_down": bool(service.forced_down)},
            MEMBER_OF: sorted(self.placement.aggregates(uuid)),
        }
        if mapping.disabled:
            attributes[CELL_DISABLED] = True
        if states := self._states_of(node, service):
            attributes[host_states.STATES_KEY] = states
        enabled = set(states) <= {host_states.UNMAPPED}
        resources = encode(dict(root.resources) if root else {})
        labels, taints = self._labels_by_host.get(host, ({}, ()))
        document = encode(NodeAttributes(root.traits if root else frozenset(), labels, attributes, taints))
        children, child_uuids = self.placement.children(uuid)
        tree = (encode(children), encode(child_uuids)) if children else (None, None)
        name = node.hypervisor_hostname or ""
        return NodeColumns(uuid, host, name, mapping.uuid, enabled, resources, document, *tree)

    def gauges(self, uuid: str) -> dict[str, float] | None:
        """Return the node's reported values that change with its usage, such as `free_ram_mb`."""
        for _, cell, node in self._find_node(uuid):
            # Store Placement's usage as a baseline. If shardsched's claims on the node add up to more, the extra usage
            # is from new claims that nova-compute has not seen yet. The engine adjusts the reported values for it.
            gauges = {**node.gauges, **usage_baseline(*self.placement.usage(uuid))}
            instances = cell.instances_by_host.get(node.host, ())
            if cell.image_properties:
                gauges |= node_attributes.build_image_gauges(cell.image_properties.get(key, {}) for key in instances)
            if cell.image_ids:
                gauges |= {IN_USE + image_id: 1.0 for image_id in filter(None, map(cell.image_ids.get, instances))}
            return gauges
        return None

    def numa_report(self, uuid: str) -> HostNumaReport | None:
        return next((node.numa_report for _, _, node in self._find_node(uuid)), None)

    def has_pcpu(self, uuid: str) -> bool:
        return (root := self.placement.root_provider(uuid)) is not None and "PCPU" in dict(root.resources)

    def observe_instance(self, instance: str, stored: Mapping[str, StoredNode]) -> ObservedInstance:
        """Return the instance's state in Nova and Placement. `stored` has shardsched's nodes, by UUID."""
        allocations: dict[int, dict[str, int]] = {}
        nested: dict[int, list[tuple[tuple[str, str], int]]] = {}
        for root, provider, resource_class, used in self.placement.allocations(instance):
            if node := stored.get(root):
                on_root = allocations.setdefault(node.id, {})
                if provider == root:
                    on_root[resource_class] = on_root.get(resource_class, 0) + used
                else:
                    nested.setdefault(node.id, []).append(((provider, resource_class), used))
        on_children = {node_id: summed((), amounts, 1) for node_id, amounts in nested.items()}
        membership = self.api.membership(instance)
        for _, cell in self._live_cells:
            if row := cell.instances.get(instance):
                node = _find_current_node(cell, row, stored)
                node_id, is_resizing = node.id if node else None, bool(row.resizing)
                return ObservedInstance(allocations, node_id, is_resizing, row.project_id, membership, on_children)
        return ObservedInstance(allocations, membership=membership, on_children=on_children)

    def close(self) -> None:
        self.api.source.close()
        self.placement.source.close()
        self.release_detector.close()
        for cell in self._cells.values():
            cell.close()

    def _states_of(self, node: ComputeNode, service: Any) -> list[str]:
        conditions = {
            host_states.DISABLED: service.disabled,
            host_states.FORCED_DOWN: service.forced_down,
            host_states.DOWN: not service.up and not service.forced_down,
            host_states.MALFORMED: node.warning,
            host_states.UNMAPPED: not self.api.is_mapped(service.host),
        }
        return [state for state, applies in conditions.items() if applies]

    def _find_node(self, uuid: str) -> Iterator[tuple[CellMonitor, CellCache, ComputeNode]]:
        """Yield the node with its cell, or nothing if no live cell has both the node and its compute service."""
        for monitor, cell in self._live_cells:
            if (node := cell.nodes.get(uuid)) and node.host in cell.services:
                yield monitor, cell, node

    def _refresh_cell_mappings(self) -> None:
        mappings = {mapping.uuid: mapping for mapping in self.api.source.snapshot(read_cell_mappings)}
        for uuid, monitor in list(self._cells.items()):
            self.dirty.all_changed |= mappings.get(uuid) != monitor.mapping
            if uuid in mappings and mappings[uuid].url == monitor.mapping.url:
                monitor.mapping = mappings[uuid]
            else:
                self._cells.pop(uuid).close()
        for uuid, mapping in mappings.items():
            if uuid not in self._cells:
                self._cells[uuid] = CellMonitor(mapping, self._settings)


def _find_current_node(cell: CellCache, instance: Any, stored: Mapping[str, StoredNode]) -> StoredNode | None:
    """Return the instance's node, or else any node of its host. Either works, because server groups count by host."""
    uuid = cell.node_by_name.get((instance.host, instance.node)) or min(cell.nodes_by_host.get(instance.host) or [""])
    return stored.get(uuid)
