"""What translating a request needs to know of the cloud, answered from the ledger."""

from collections.abc import Collection, Mapping, Sequence
from typing import Final

from shardsched.adapters.nova.request_spec.cloud import CloudAggregate, NamedNode, Overview
from shardsched.db.ledger import Ledger

_KEPT_SECONDS: Final = 0.2


class LedgerCloud:
    """A `spec_cloud.Cloud`, for a mirror or a ledger of our own. After `await_pass` it shows what that pass saw."""

    def __init__(self, ledger: Ledger, kept_seconds: float = _KEPT_SECONDS) -> None:
        self._ledger, self._kept_seconds = ledger, kept_seconds
        self._aggregates: tuple[int, tuple[CloudAggregate, ...]] = (-1, ())

    def overview(self) -> Overview:
        status = self._ledger.mirror.recent(self._kept_seconds)
        version, aggregates = self._aggregates
        if version != status.fleet_version:
            aggregates = tuple(map(CloudAggregate._make, self._ledger.aggregate_metadata().items()))
            self._aggregates = status.fleet_version, aggregates
        found = status.findings
        off_root = frozenset(found.off_root_classes)
        return Overview(aggregates, off_root, found.oldest_compute_version, tuple(found.dead_cells), found.pins_on_vcpu)

    def nodes_named(self, host: str | None, node: str | None) -> Sequence[NamedNode]:
        return [NamedNode(each.host, each.name, each.uuid) for each in self._ledger.holds.nodes_named(host, node)]

    def hosts_of(self, instances: Collection[str]) -> Mapping[str, str]:
        return self._ledger.hosts_of(list(instances))
