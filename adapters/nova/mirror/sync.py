"""Runs a sync pass, which reads what changed in the Nova cloud and writes it to the ledger (our database)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Final, TypeVar

from shardsched.adapters.nova.mirror.aggregate_metadata import drop_invalid_metadata, labels_by_host
from shardsched.adapters.nova.mirror.cloud_state import CloudState, NodeName
from shardsched.adapters.nova.mirror.node_numa import NO_REPORT
from shardsched.adapters.nova.mirror.readers.change_tracker import DirtySet, ReadScope
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import Settings
from shardsched.db.claims import records
from shardsched.db.inventory import aggregates
from shardsched.db.ledger import Ledger
from shardsched.db.mirror import claims, nodes
from shardsched.db.mirror.nodes import StoredFleet
from shardsched.db.mirror.state import LeadershipLost, SyncFindings, SyncPass
from shardsched.db.sql.database import chunks
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.inventory import OVERRIDE_PREFIX
from shardsched.model.numa.guest import as_text

T = TypeVar("T")

# A transaction blocks claims on the nodes that it writes, so batches are kept short.
_NODE_BATCH: Final = 500
_INSTANCE_BATCH: Final = 1000
_MAX_WARNINGS: Final = 100
_EVERYTHING: Final = ReadScope()
_IMAGE_MULTIPLIER: Final = "image_props_weight_multiplier"
_WEIGHERS: Final = "weight_classes"
_IMAGE_WEIGHERS: Final = frozenset(("StartupTimeWeigher", "ImageLocalityWeigher"))


class MirrorSync:
    """Caches the state of the cloud and of the ledger, and writes the differences. Passes must not run concurrently."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        if settings.nova is None:
            raise InvalidInput("`nova sync` needs Nova mode: set [api_database] connection, or give it nova.conf")
        self._state = ledger.mirror
        self._cloud = CloudState(settings.nova)
        self._needs_images = False
        self.reconfigure(settings)
        # The out-of-tree settings with which the aggregates were validated. If a reload changes them, a class name in
        # an aggregate's `conf:` metadata may become valid, so the aggregates are validated again.
        self._validated_with = settings.rules.out_of_tree
        self.owner: str | None = None  # The token of the lease while this process is the active sync process.
        self._stored: StoredFleet | None = None
        self._aggregate_warnings: list[str] = []
        self._duplicates: dict[str, str] = {}  # By uuid, a warning for each node that duplicates another node.
        self._nodes_without_pcpu: set[str] = set()  # The nodes that can pin CPUs but have no PCPU inventory.

    def reconfigure(self, settings: Settings) -> None:
        """Start mirroring the instances' image ids and properties if a configured weigher needs them."""
        self._out_of_tree = settings.rules.out_of_tree
        for options in (settings.rules.base, *settings.rules.shards.values(), *settings.rules.profiles.values()):
            self._needs_images |= _IMAGE_MULTIPLIER in options and bool(options[_IMAGE_MULTIPLIER].value)
            self._needs_images |= _WEIGHERS in options and not _IMAGE_WEIGHERS.isdisjoint(options[_WEIGHERS].value)

    def take_over(self) -> bool:
        """Become the active sync process unless another process is active. Return whether this process is active."""
        if self.owner is None:
            self.owner, self._stored = self._state.acquire_lease(), None
        return self.owner is not None

    def run_pass(self, scope: ReadScope = _EVERYTHING) -> SyncFindings:
        """Copy the cloud's changes to the ledger once.

        Raises Unreachable, UnreadableSchema or LeadershipLost. It can also raise a plain InvalidInput, which is fatal.
        """
        if not self.take_over():
            raise LeadershipLost
        try:
            sync_pass = self._state.begin_pass(self.owner or "", is_quick_pass=scope.is_quick_pass)
            self._cloud.refresh(scope=scope._replace(with_images=self._needs_images))
            findings = self._write(sync_pass)
            self._state.finish_pass(sync_pass, findings)
        except LeadershipLost:
            self.owner = None
            raise
        return findings

    def step_down(self) -> None:
        owner, self.owner = self.owner, None
        if owner:
            self._state.release_lease(owner)

    def close(self) -> None:
        self._cloud.close()

    def _write(self, sync_pass: SyncPass) -> SyncFindings:
        cloud, dirty = self._cloud, self._cloud.dirty  # `dirty` has what changed in Nova and is not yet written.
        # Clear the cache until the pass succeeds, because after a failure we cannot tell which writes were committed.
        stored, self._stored = self._stored, None
        if stored is None:
            stored = self._load_stored_fleet()
            dirty.all_changed = True
        if dirty.all_changed:
            dirty.nodes |= cloud.all_nodes() | stored.nodes.keys()
        # Aggregates are written first, so that a new node is never in the wrong shard.
        if dirty.aggregates_changed or dirty.all_changed or self._validated_with != self._out_of_tree:
            self._write_aggregates(sync_pass, stored)
        self._write_nodes(sync_pass, stored, dirty)
        # A hold is a temporary claim that reserves capacity while a router writes the allocation to Placement. Writing
        # the claims can end a server's hold, so first write the NUMA report that counts the server.
        self._write_numa_reports(sync_pass, stored, dirty)
        instances_to_check_again = self._write_claims(sync_pass, stored, dirty)
        self._write_gauges(sync_pass, stored, dirty)
        # This pass may not end a new hold. The instance stays dirty, so that a later pass replaces the hold with the
        # instance's allocation even if nothing more changes in Nova.
        cloud.dirty = DirtySet(instances=instances_to_check_again, all_changed=False)
        self._stored = stored
        warnings = (*cloud.warnings, *self._aggregate_warnings, *sorted(self._duplicates.values()))[:_MAX_WARNINGS]
        held = self._state.read(claims.held_on_sharing_providers) if cloud.placement.has_sharing_providers else {}
        return SyncFindings(
            cells=cloud.cell_names,
            dead_cells=cloud.dead_cells,
            warnings=warnings,
            non_root_classes=cloud.non_root_classes,
            oldest_compute_version=cloud.oldest_compute_version,
            nova_releases=cloud.release_detector.possible,
            sharing_providers=cloud.placement.sharing_providers(held),
            has_legacy_pinning=bool(self._nodes_without_pcpu),
        )

    def _load_stored_fleet(self) -> StoredFleet:
        stored = self._state.read(nodes.read)
        if host := next((node.host for node in stored.nodes.values() if not node.cell), None):
            raise InvalidInput(
                f"[shardsched_database] connection has hosts that are not Nova's, such as {quoted(host)}, "
                "and a mirror would delete them; give Nova mode a database of its own"
            )
        return stored

    def _commit(self, sync_pass: SyncPass, work: Callable[..., T], *arguments: object) -> T:
        return self._state.write(sync_pass, lambda connection: work(connection, *arguments))

    def _write_aggregates(self, sync_pass: SyncPass, stored: StoredFleet) -> None:
        previous = {stored.aggregate_uuids[name]: aggregate.metadata for name, aggregate in stored.aggregates.items()}
        warnings: list[str] = []
        current, uuids = {}, {}
        out_of_tree = self._validated_with = self._out_of_tree
        for uuid, aggregate in self._cloud.api.aggregates().items():
            current[aggregate.name] = drop_invalid_metadata(aggregate, previous.get(uuid, {}), warnings, out_of_tree)
            uuids[aggregate.name] = uuid
        self._cloud.set_host_labels(labels_by_host(current.values(), warnings))
        old = {name: (aggregate, stored.aggregate_uuids[name]) for name, aggregate in stored.aggregates.items()}
        changed = [aggregate for name, aggregate in current.items() if (aggregate, uuids[name]) != old.get(name)]
        removed = [name for name in stored.aggregates if name not in current]
        if changed or removed:
            self._commit(sync_pass, nodes.put_aggregates, changed, uuids, removed)
        for name in removed:
            del stored.aggregates[name], stored.aggregate_uuids[name]
        stored.aggregates.update(current)
        stored.aggregate_uuids.update(uuids)
        self._aggregate_warnings = [*warnings, *self._state.read(aggregates.multi_shard_warnings).values()]
        for aggregate in current.values():
            weighers = aggregate.metadata.get(OVERRIDE_PREFIX + _WEIGHERS, "")
            self._needs_images |= OVERRIDE_PREFIX + _IMAGE_MULTIPLIER in aggregate.metadata
            self._needs_images |= any(name in weighers for name in _IMAGE_WEIGHERS)

    def _write_nodes(self, sync_pass: SyncPass, stored: StoredFleet, dirty: DirtySet) -> None:
        dead_cells = self._cloud.dead_cells
        removed: dict[str, str] = {}
        names: dict[str, NodeName] = {}
        for uuid in sorted(dirty.nodes | self._duplicates.keys()):
            name, node = self._cloud.node_name(uuid), stored.nodes.get(uuid)
            if node and node.cell in dead_cells:
                continue
            # A node id belongs to one host, so a node is recreated if it moves to another host. Ironic nodes can move.
            if node and name != (node.host, node.name):
                removed[uuid] = node.host
            if name:
                names[uuid] = name
        for uuids in chunks(list(removed), _NODE_BATCH):
            node_ids = [stored.nodes.pop(uuid).id for uuid in uuids]
            self._commit(sync_pass, nodes.remove_nodes, node_ids)
            for node_id in node_ids:
                del stored.gauges[node_id]
                stored.numa_reports.pop(node_id, None)
        self._duplicates = _find_duplicates(names, stored)
        current = [uuid for uuid in names if uuid not in self._duplicates]
        added = {uuid: names[uuid].host for uuid in current if uuid not in stored.nodes}
        _write_batches(partial(self._write_node_batch, sync_pass, stored), chunks(current, _NODE_BATCH))
        dirty.gauges = (dirty.gauges | dirty.nodes) - added.keys()
        if (removed or added) and not dirty.all_changed:
            dirty.instances |= self._cloud.instances_on(removed | added)

    def _write_node_batch(self, sync_pass: SyncPass, stored: StoredFleet, uuids: Sequence[str]) -> None:
        rows = map(self._cloud.node_columns, uuids)
        if changed := [
            row for row in rows if row.uuid not in stored.nodes or stored.nodes[row.uuid].digest != hash(row)
        ]:
            gauges = {uuid: self._cloud.gauges(uuid) or {} for uuid in uuids if uuid not in stored.nodes}
            stored.nodes.update(self._commit(sync_pass, nodes.put_nodes, changed, gauges))
            stored.gauges.update({stored.nodes[uuid].id: values for uuid, values in gauges.items()})

    def _write_numa_reports(self, sync_pass: SyncPass, stored: StoredFleet, dirty: DirtySet) -> None:
        changed: dict[int, str] = {}
        self._nodes_without_pcpu -= dirty.nodes
        for uuid in dirty.nodes:
            if (node := stored.nodes.get(uuid)) and (report := self._cloud.numa_report(uuid)) is not None:
                text = "" if report is NO_REPORT else as_text(report)
                if text != stored.numa_reports.get(node.id, ""):
                    changed[node.id] = text
                if any(cell.dedicated_cpus for cell in report.cells) and not self._cloud.has_pcpu(uuid):
                    self._nodes_without_pcpu.add(uuid)
        for node_ids in chunks(sorted(changed), _NODE_BATCH):
            self._commit(sync_pass, nodes.put_numa_reports, {node_id: changed[node_id] for node_id in node_ids})
        stored.numa_reports.update(changed)

    def _write_claims(self, sync_pass: SyncPass, stored: StoredFleet, dirty: DirtySet) -> set[str]:
        """Reconcile the claims of every instance that changed or has a new hold. Return the instances to recheck."""
        dead_cells = self._cloud.dead_cells
        nodes_in_unreadable_cells = (
            {node.id for node in stored.nodes.values() if node.cell in dead_cells} if dead_cells else set()
        )
        instances = dirty.instances | self._state.read(claims.instances_with_new_holds)
        may_have_claims = instances
        if dirty.all_changed:
            may_have_claims = self._state.read(claims.all_instances)
            instances = instances | may_have_claims | self._cloud.all_instances()

        def write_batch(batch: Sequence[str]) -> set[str]:
            observed = {instance: self._cloud.observe_instance(instance, stored.nodes) for instance in batch}
            earlier = self._state.read(partial(records.read, instances=list(may_have_claims.intersection(batch))))
            instances_to_check_again = claims.instances_to_check_again(earlier, sync_pass)
            if outdated := claims.find_outdated(earlier, observed, sync_pass, nodes_in_unreadable_cells):
                instances_to_check_again |= self._commit(
                    sync_pass, claims.write, outdated, earlier, sync_pass, nodes_in_unreadable_cells
                )
            return instances_to_check_again

        # A node's instances go into one batch, so that its row is locked and written only once.
        batches = chunks(sorted(instances, key=self._cloud.placement.root_id_of), _INSTANCE_BATCH)
        return set().union(*_write_batches(write_batch, batches))

    def _write_gauges(self, sync_pass: SyncPass, stored: StoredFleet, dirty: DirtySet) -> None:
        """Write the nodes' gauges. A gauge is a reported value that changes with usage, such as `free_ram_mb`."""
        current = ((node.id, self._cloud.gauges(uuid)) for uuid in dirty.gauges if (node := stored.nodes.get(uuid)))
        changed = {key: gauges for key, gauges in current if gauges is not None and gauges != stored.gauges[key]}
        for node_ids in chunks(sorted(changed), _NODE_BATCH):
            self._commit(sync_pass, nodes.put_gauges, {node_id: changed[node_id] for node_id in node_ids})
        stored.gauges.update(changed)


def _write_batches(write: Callable[[Sequence[str]], T], batches: Iterable[Sequence[str]]) -> list[T]:
    """Write the batches on two threads, so that one prepares its batch while the database writes the other's."""
    listed = list(batches)
    if not (half := len(listed) // 2):
        return list(map(write, listed))
    first_half = run_in_thread(lambda: list(map(write, listed[:half])))
    try:
        second_half = list(map(write, listed[half:]))
    finally:
        # The next pass must not start while this one still writes.
        wait([first_half])
    return first_half.result() + second_half


def _find_duplicates(names: Mapping[str, NodeName], stored: StoredFleet) -> dict[str, str]:
    """Return a warning, by uuid, for each node with the same host and name as an earlier node in any cell."""
    if names.keys() <= stored.nodes.keys():
        return {}
    warnings = {}
    uuid_by_name = {(node.host, node.name): uuid for uuid, node in stored.nodes.items()}
    for uuid, (host, name) in names.items():
        if uuid_by_name.setdefault((host, name), uuid) != uuid:
            node = f"the node {quoted(name)} of the host {quoted(host)}"
            warnings[uuid] = f"{node} exists twice, so the one with uuid {uuid} is ignored"
    return warnings
