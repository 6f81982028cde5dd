"""A pass: read what changed in the cloud, and write it to the ledger."""

import functools
from collections.abc import Callable
from typing import Final, TypeVar

import sqlalchemy as sa

from shardsched.adapters.nova.mirror import host_labels
from shardsched.adapters.nova.mirror.cloud_state import Backlog, CloudCopy
from shardsched.adapters.nova.mirror.node_numa import NO_REPORT
from shardsched.conf.settings import Settings
from shardsched.db.inventory import aggregates
from shardsched.db.ledger import Ledger
from shardsched.db.mirror import claims, nodes
from shardsched.db.mirror.nodes import NodeRecord, StoredFleet
from shardsched.db.mirror.state import LeadershipLost, SyncFindings, SyncPass
from shardsched.db.sql.database import chunks
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.inventory import OVERRIDE_PREFIX
from shardsched.model.numa.guest import as_text

T = TypeVar("T")

# Each transaction keeps claims from its nodes, so none may be long.
_NODES_AT_ONCE: Final = 500
_INSTANCES_AT_ONCE: Final = 1000
_WARNINGS_KEPT: Final = 100
_IMAGE_WEIGHT: Final = "image_props_weight_multiplier"
_WEIGHERS: Final = "weight_classes"
_IMAGE_WEIGHERS: Final = frozenset(("StartupTimeWeigher", "ImageLocalityWeigher"))


class Sync:
    """One sync's memory of the cloud and of the ledger. One thread at a time may run its passes."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        if settings.nova is None:
            raise InvalidInput("`nova sync` needs Nova mode: set [api_database] connection, or give it nova.conf")
        self._state = ledger.mirror
        self._cloud = CloudCopy(settings.nova)
        self._weighs_images = False
        self.reconfigure(settings)
        self.owner: str | None = None
        self._stored: StoredFleet | None = None
        self._aggregate_warnings: list[str] = []
        self._clashes: dict[str, str] = {}
        self._pin_on_vcpu: set[str] = set()

    def reconfigure(self, settings: Settings) -> None:
        """Instances' images are mirrored only once some weigher reads them."""
        layers = (settings.rules.base, *settings.rules.shards.values(), *settings.rules.profiles.values())
        self._weighs_images |= any(layer[_IMAGE_WEIGHT].value for layer in layers if _IMAGE_WEIGHT in layer) or any(
            _IMAGE_WEIGHERS.intersection(layer[_WEIGHERS].value) for layer in layers if _WEIGHERS in layer
        )

    def take_over(self) -> bool:
        """Become the active sync if there is none, and say whether this one is."""
        if self.owner is None:
            self.owner, self._stored = self._state.acquire(), None
        return self.owner is not None

    def run_pass(self) -> SyncFindings:
        """Raises Deposed if another sync is the active one, Unreachable, and InvalidInput if it must not go on."""
        if not self.take_over():
            raise LeadershipLost
        try:
            during = self._state.begin(self.owner or "")
            self._cloud.refresh(with_images=self._weighs_images)
            findings = self._write(during)
            self._state.finish(during, findings)
        except LeadershipLost:
            self.owner = None
            raise
        return findings

    def step_down(self) -> None:
        owner, self.owner = self.owner, None
        if owner:
            self._state.surrender(owner)

    def close(self) -> None:
        self._cloud.close()

    def _write(self, during: SyncPass) -> SyncFindings:
        cloud, backlog = self._cloud, self._cloud.backlog
        # Forgotten until the end, because after a failure it is not known which writes were committed.
        stored, self._stored = self._stored, None
        if stored is None:
            stored, backlog.everything = self._load(), True
        if backlog.everything:
            backlog.nodes |= cloud.all_nodes() | stored.nodes.keys()
            backlog.instances |= cloud.all_instances() | self._state.read(claims.everyone)
        # Aggregates first, so that a new node is never in the wrong shard.
        if backlog.aggregates or backlog.everything:
            self._write_aggregates(during, stored)
        self._write_nodes(during, stored, backlog)
        # Before the claims, so that a guest is in its node's report by the time that its hold goes.
        self._write_reports(during, stored, backlog)
        holders = self._write_claims(during, stored, backlog)
        self._write_gauges(during, stored, backlog)
        # An allocation that a hold stood for is counted once that hold has gone, even if nothing else changes.
        self._stored, cloud.backlog = stored, Backlog(instances=holders, everything=False)
        warnings = (*self._aggregate_warnings, *sorted(self._clashes.values()))[:_WARNINGS_KEPT]
        version, pins_on_vcpu = cloud.oldest_compute_version, bool(self._pin_on_vcpu)
        return SyncFindings(cloud.dead_cells, warnings, cloud.off_root_classes, version, pins_on_vcpu)

    def _load(self) -> StoredFleet:
        stored = self._state.read(nodes.read)
        if own := next((node.host for node in stored.nodes.values() if not node.cell), None):
            raise InvalidInput(
                f"[shardsched_database] connection has hosts that are not Nova's, such as {quoted(own)}, "
                "and a mirror would delete them; give Nova mode a database of its own"
            )
        return stored

    def _commit(self, during: SyncPass, work: Callable[..., T], *arguments: object) -> T:
        def bound(connection: sa.Connection) -> T:
            return work(connection, *arguments)

        return self._state.write(during, bound)

    def _write_aggregates(self, during: SyncPass, stored: StoredFleet) -> None:
        last_good = {stored.aggregate_uuids[name] or "": each.metadata for name, each in stored.aggregates.items()}
        wanted, uuids, warnings = self._cloud.api.aggregates(last_good)
        self._cloud.mark(host_labels.by_host(wanted.values(), warnings))
        differing = [
            aggregate
            for name, aggregate in wanted.items()
            if (aggregate, uuids[name]) != (stored.aggregates.get(name), stored.aggregate_uuids.get(name))
        ]
        going = [name for name in stored.aggregates if name not in wanted]
        if differing or going:
            self._commit(during, nodes.put_aggregates, differing, uuids, going)
        for name in going:
            del stored.aggregates[name], stored.aggregate_uuids[name]
        stored.aggregates.update(wanted)
        stored.aggregate_uuids.update(uuids)
        self._aggregate_warnings = [*warnings, *self._state.read(aggregates.in_several_shards).values()]
        self._weighs_images |= any(OVERRIDE_PREFIX + _IMAGE_WEIGHT in each.metadata for each in wanted.values())
        listed = " ".join(each.metadata.get(OVERRIDE_PREFIX + _WEIGHERS, "") for each in wanted.values())
        self._weighs_images |= any(name in listed for name in _IMAGE_WEIGHERS)

    def _write_nodes(self, during: SyncPass, stored: StoredFleet, backlog: Backlog) -> None:
        dead = self._cloud.dead_cells
        going: dict[str, str] = {}
        records: list[NodeRecord] = []
        for uuid in sorted(backlog.nodes | self._clashes.keys()):
            record, known = self._cloud.record(uuid), stored.nodes.get(uuid)
            if known and (known.cell in dead or known.digest == hash(record)):
                continue
            # A node's id stands for one host, so one that moves to another, as Ironic's do, is made anew.
            if known and (record is None or (record.host, record.name) != (known.host, known.name)):
                going[uuid] = known.host
            records += [record] if record else []
        for uuids in chunks(list(going), _NODES_AT_ONCE):
            node_ids = [stored.nodes.pop(uuid).id for uuid in uuids]
            self._commit(during, nodes.remove_nodes, node_ids)
            for node_id in node_ids:
                del stored.gauges[node_id]
                stored.reports.pop(node_id, None)
        records = self._without_clashes(records, stored)
        new = {record.uuid: record.host for record in records if record.uuid not in stored.nodes}
        for some in chunks(records, _NODES_AT_ONCE):
            gauges = {record.uuid: self._cloud.gauges(record.uuid) or {} for record in some if record.uuid in new}
            stored.nodes.update(self._commit(during, nodes.put_nodes, some, gauges))
            stored.gauges.update((stored.nodes[uuid].id, figures) for uuid, figures in gauges.items())
        backlog.recounted |= backlog.nodes - new.keys()
        if (going or new) and not backlog.everything:
            backlog.instances |= self._cloud.instances_on(going | new)

    def _without_clashes(self, records: list[NodeRecord], stored: StoredFleet) -> list[NodeRecord]:
        """Nothing stops two cells from having a node of one name. The one that was seen first is used."""
        self._clashes = {}
        if all(record.uuid in stored.nodes for record in records):
            return records
        taken = {(node.host, node.name): uuid for uuid, node in stored.nodes.items()}
        for record in records:
            if taken.setdefault((record.host, record.name), record.uuid) != record.uuid:
                what = f"the node {quoted(record.name)} of the host {quoted(record.host)}"
                self._clashes[record.uuid] = (
                    f"{what} is there twice, so the one with the uuid {record.uuid} is left out"
                )
        return [record for record in records if record.uuid not in self._clashes]

    def _write_reports(self, during: SyncPass, stored: StoredFleet, backlog: Backlog) -> None:
        differing: dict[int, str] = {}
        self._pin_on_vcpu -= backlog.nodes
        for uuid in backlog.nodes:
            if (node := stored.nodes.get(uuid)) and (report := self._cloud.report(uuid)) is not None:
                if (text := "" if report is NO_REPORT else as_text(report)) != stored.reports.get(node.id, ""):
                    differing[node.id] = text
                if any(cell.dedicated for cell in report.cells) and not self._cloud.has_pcpu(uuid):
                    self._pin_on_vcpu.add(uuid)
        for node_ids in chunks(sorted(differing), _NODES_AT_ONCE):
            self._commit(during, nodes.put_reports, {node_id: differing[node_id] for node_id in node_ids})
        stored.reports.update(differing)

    def _write_claims(self, during: SyncPass, stored: StoredFleet, backlog: Backlog) -> set[str]:
        dead = self._cloud.dead_cells
        unseen = {node.id for node in stored.nodes.values() if node.cell in dead} if dead else set()
        holders: set[str] = set()
        for some in chunks(sorted(backlog.instances | self._state.read(claims.holders)), _INSTANCES_AT_ONCE):
            seen = {instance: self._cloud.sighting(instance, stored.nodes) for instance in some}
            stale, held = self._state.read(functools.partial(claims.differing, seen=seen, during=during, unseen=unseen))
            holders |= held
            if stale:
                holders |= self._commit(during, claims.write, {it: seen[it] for it in stale}, during, unseen)
        return holders

    def _write_gauges(self, during: SyncPass, stored: StoredFleet, backlog: Backlog) -> None:
        differing = {
            node.id: gauges
            for uuid in backlog.recounted
            if (node := stored.nodes.get(uuid))
            and (gauges := self._cloud.gauges(uuid)) is not None
            and gauges != stored.gauges[node.id]
        }
        for node_ids in chunks(sorted(differing), _NODES_AT_ONCE):
            self._commit(during, nodes.put_gauges, {node_id: differing[node_id] for node_id in node_ids})
        stored.gauges.update(differing)
