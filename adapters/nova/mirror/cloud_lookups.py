"""Looks up aggregates, nodes and instances in the ledger (shardsched's database) for RequestSpec translation."""

from collections.abc import Collection, Mapping, Sequence

from shardsched.adapters.nova.releases import CloudRelease
from shardsched.adapters.nova.request_spec.cloud import CloudOverview, NamedNode
from shardsched.db.ledger import Ledger


class LedgerCloud:
    """Implements the `Cloud` protocol of request_spec/cloud.py. It works whether or not a Nova cloud is connected.

    The overview may be up to `cache_seconds` old. It is also refreshed by `ledger.mirror.wait_for_pass`, which waits
    until Nova's data has been copied into the ledger again.
    """

    def __init__(self, ledger: Ledger, cache_seconds: float = 0.2) -> None:
        self._ledger, self._cache_seconds = ledger, cache_seconds
        self._aggregates: tuple[int, tuple[tuple[str, Mapping[str, str]], ...]] = (-1, ())

    def overview(self) -> CloudOverview:
        status = self._ledger.mirror.cached_status(self._cache_seconds)
        version, aggregates = self._aggregates
        if version != status.fleet_version:
            aggregates = tuple(self._ledger.aggregate_metadata().items())
            self._aggregates = status.fleet_version, aggregates
        findings = status.findings
        return CloudOverview(
            aggregates,
            frozenset(findings.non_root_classes),
            findings.oldest_compute_version,
            tuple(findings.dead_cells),
            findings.has_legacy_pinning,
            CloudRelease.among(findings.nova_releases),
            findings.sharing_providers,
        )

    def nodes_named(self, host: str | None, node: str | None) -> Sequence[NamedNode]:
        return [NamedNode(ref.host, ref.name, ref.uuid) for ref in self._ledger.holds.nodes_named(host, node)]

    def hosts_of(self, instances: Collection[str]) -> Mapping[str, str]:
        return self._ledger.hosts_of(list(instances))


class CachedHostsCloud(LedgerCloud):
    """Reads the overview and each instance's host only once. It serves one command or plan, and is then discarded."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._hosts: dict[str, str | None] = {}
        self._overview = super().overview()

    def overview(self) -> CloudOverview:
        return self._overview

    def hosts_of(self, instances: Collection[str]) -> Mapping[str, str]:
        if unread := [name for name in instances if name not in self._hosts]:
            self._hosts.update(dict.fromkeys(unread))
            self._hosts.update(super().hosts_of(unread))
        return {name: host for name in instances if (host := self._hosts[name])}
