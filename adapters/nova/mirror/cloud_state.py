"""The whole cloud as its databases last showed it, and what has changed since that was written down."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from shardsched.adapters.nova.mirror import node_attributes
from shardsched.adapters.nova.mirror.host_labels import Marks
from shardsched.adapters.nova.mirror.node_numa import report_of
from shardsched.adapters.nova.mirror.readers import cell_database
from shardsched.adapters.nova.mirror.readers.api_database import ApiCopy
from shardsched.adapters.nova.mirror.readers.cell_database import CellCopy
from shardsched.adapters.nova.mirror.readers.cell_monitor import CellWatch
from shardsched.adapters.nova.mirror.readers.connections import PLACEMENT, Source, cell_mappings, open_api
from shardsched.adapters.nova.mirror.readers.placement_database import PlacementCopy
from shardsched.conf.settings import NovaSettings
from shardsched.db.documents import NodeFacts, encode
from shardsched.db.mirror.claims import ObservedInstance
from shardsched.db.mirror.nodes import NodeRecord, StoredNode
from shardsched.engine.table.images import IN_USE
from shardsched.model.numa.guest import HostNumaReport

_SHARES_VIA_AGGREGATE: Final = "MISC_SHARES_VIA_AGGREGATE"


@dataclass
class Backlog:
    """What may differ from the ledger, by uuid. It outlives a pass that fails."""

    nodes: set[str] = field(default_factory=set)
    recounted: set[str] = field(default_factory=set)
    instances: set[str] = field(default_factory=set)
    aggregates: bool = False
    everything: bool = True


class CloudCopy:
    def __init__(self, settings: NovaSettings) -> None:
        self._settings = settings
        self._api_source = open_api(settings)
        self._placement_source = Source("[placement_database] connection", settings.placement_database.url, PLACEMENT)
        self.api, self.placement = ApiCopy(self._api_source), PlacementCopy(self._placement_source)
        self.backlog = Backlog()
        self.off_root_classes: tuple[str, ...] = ()
        self._marks: Mapping[str, Marks] = {}
        self._cells: dict[str, CellWatch] = {}
        self._living: list[tuple[CellWatch, CellCopy]] = []

    def refresh(self, *, with_images: bool) -> None:
        """Raises Unreachable without the API's or Placement's database, and UnknownSchema."""
        backlog = self.backlog
        touched = cell_database.Touched(backlog.nodes, backlog.recounted, backlog.instances)
        self._follow_mappings()
        for watch in self._cells.values():
            watch.begin(touched, with_images=with_images)
        roots, consumers, recounted = self.placement.refresh()
        backlog.nodes |= roots
        backlog.instances |= consumers
        backlog.recounted |= recounted
        if roots:
            self.off_root_classes = tuple(sorted(self.placement.classes_off_root(_SHARES_VIA_AGGREGATE)))
        for watch in self._cells.values():
            watch.finish(touched)
        living = [(watch, watch.copy) for watch in self._cells.values() if watch.copy and not watch.trouble]
        # While a cell was dead, the changes to its nodes were passed over.
        backlog.everything |= any(each not in self._living for each in living)
        self._living = living
        # Last, because an instance joins its group before it is anywhere else.
        aggregates_changed, regrouped = self.api.refresh()
        backlog.aggregates |= aggregates_changed
        backlog.instances |= regrouped

    @property
    def dead_cells(self) -> dict[str, str]:
        return {uuid: watch.trouble for uuid, watch in self._cells.items() if watch.trouble}

    @property
    def oldest_compute_version(self) -> int:
        copies = [watch.copy for watch in self._cells.values() if watch.copy]
        return min((copy.oldest_version for copy in copies if copy.oldest_version is not None), default=0)

    def mark(self, marks: Mapping[str, Marks]) -> None:
        """Give the hosts their labels and taints."""
        hosts = {host for host in {*marks, *self._marks} if marks.get(host) != self._marks.get(host)}
        self.backlog.nodes |= {it for _, cell in self._living for host in hosts for it in cell.nodes_of.get(host, ())}
        self._marks = marks

    def all_nodes(self) -> set[str]:
        return {uuid for _, cell in self._living for uuid in cell.nodes}

    def all_instances(self) -> set[str]:
        return {*self.placement.consumers(), *(uuid for _, cell in self._living for uuid in cell.instances)}

    def instances_on(self, nodes: Mapping[str, str]) -> set[str]:
        """Those that run on the hosts of these nodes or have allocations on them. `nodes` has hosts by uuid."""
        hosts = set(nodes.values())
        running = {uuid for _, cell in self._living for host in hosts for uuid in cell.instances_on.get(host, ())}
        return running | self.placement.consumers_on(set(nodes))

    def record(self, uuid: str) -> NodeRecord | None:
        """None if no living cell has the node, with a service for it."""
        for watch, cell, row in self._nodes(uuid):
            service, mapping, root = cell.services[row.host], watch.mapping, self.placement.root(uuid)
            attributes = node_attributes.attributes(
                row._asdict(),
                member_of=self.placement.aggregates(uuid),
                cell_uuid=mapping.uuid,
                cell_disabled=mapping.disabled,
                service=service._asdict(),
            )
            enabled = bool(service.up and not service.disabled and not service.forced_down)
            resources = encode(root.resources if root else {})
            labels, taints = self._marks.get(row.host, Marks({}, ()))
            facts = encode(NodeFacts(root.traits if root else frozenset(), labels, attributes, taints))
            return NodeRecord(uuid, row.host, row.hypervisor_hostname or "", mapping.uuid, enabled, resources, facts)
        return None

    def gauges(self, uuid: str) -> dict[str, float] | None:
        for _, cell, row in self._nodes(uuid):
            allocated, consumers = self.placement.use_of(uuid)
            gauges = node_attributes.gauges(row._asdict(), allocated=allocated, consumers=consumers)
            if cell.images:
                gauges |= node_attributes.image_gauges(
                    cell.images.get(it, {}) for it in cell.instances_on.get(row.host, ())
                )
            if cell.image_ids:
                in_use = filter(None, map(cell.image_ids.get, cell.instances_on.get(row.host, ())))
                gauges |= {IN_USE + image_id: 1.0 for image_id in in_use}
            return gauges
        return None

    def report(self, uuid: str) -> HostNumaReport | None:
        return next((report_of(row._asdict()) for _, _, row in self._nodes(uuid)), None)

    def has_pcpu(self, uuid: str) -> bool:
        return (root := self.placement.root(uuid)) is not None and "PCPU" in root.resources

    def sighting(self, instance: str, stored: Mapping[str, StoredNode]) -> ObservedInstance:
        allocations: dict[int, Counter[str]] = {}
        for root, on_root, resource_class, used in self.placement.allocations(instance):
            if node := stored.get(root):
                # The node's inventory is its root's. A share of a nested provider still ties the instance to it.
                allocations.setdefault(node.id, Counter()).update({resource_class: used} if on_root else {})
        membership = self.api.membership(instance)
        for _, cell in self._living:
            if row := cell.instances.get(instance):
                home = _home(cell, row, stored)
                return ObservedInstance(allocations, home and home.id, bool(row.resizing), row.project_id, membership)
        return ObservedInstance(allocations, membership=membership)

    def close(self) -> None:
        self._api_source.close()
        self._placement_source.close()
        for cell in self._cells.values():
            cell.close()

    def _nodes(self, uuid: str) -> Iterator[tuple[CellWatch, CellCopy, Any]]:
        for watch, cell in self._living:
            if (row := cell.nodes.get(uuid)) and row.host in cell.services:
                yield watch, cell, row

    def _follow_mappings(self) -> None:
        mappings = {mapping.uuid: mapping for mapping in self._api_source.snapshot(cell_mappings)}
        for uuid, watch in list(self._cells.items()):
            self.backlog.everything |= mappings.get(uuid) != watch.mapping
            if uuid in mappings and mappings[uuid].url == watch.mapping.url:
                watch.mapping = mappings[uuid]
            else:
                self._cells.pop(uuid).close()
        for uuid, mapping in mappings.items():
            if uuid not in self._cells:
                self._cells[uuid] = CellWatch(mapping, self._settings)


def _home(cell: CellCopy, instance: Any, stored: Mapping[str, StoredNode]) -> StoredNode | None:
    """Groups go by host, so any node of its host will do for an instance whose own is not there."""
    uuid = cell.node_named.get((instance.host, instance.node)) or min(cell.nodes_of.get(instance.host) or [""])
    return stored.get(uuid)
