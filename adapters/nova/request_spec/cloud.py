"""Interfaces through which RequestSpec translation looks up aggregates, hosts and networks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from shardsched.adapters.nova.releases import CloudRelease
from shardsched.model.providers import SharingProvider


class NamedNode(NamedTuple):
    host: str
    name: str
    uuid: str


@dataclass(frozen=True)
class CloudOverview:
    """Facts about the whole cloud. They are needed to translate every RequestSpec."""

    # The uuid and metadata of each aggregate. Without a Nova cloud, an aggregate's name is used as its uuid.
    aggregates: tuple[tuple[str, Mapping[str, str]], ...] = ()
    # The resource classes that some nested or sharing provider has in its inventory.
    non_root_classes: frozenset[str] = frozenset()
    # The lowest `services.version` of any nova-compute.
    oldest_compute_version: int = 0
    # The uuids of the cells whose database does not answer.
    dead_cells: tuple[str, ...] = ()
    # Whether some compute can pin CPUs although it has no PCPU inventory.
    has_legacy_pinning: bool = False
    release: CloudRelease = field(default_factory=CloudRelease)
    sharing_providers: tuple[SharingProvider, ...] = ()


class Cloud(Protocol):
    def overview(self) -> CloudOverview:
        """Return the overview. Every request calls this, so the result should be cached."""

    def nodes_named(self, host: str | None, node: str | None) -> Sequence[NamedNode]:
        """Return the nodes that match both names. If a name is None, it is not compared. `host` may differ in case."""

    def hosts_of(self, instances: Collection[str]) -> Mapping[str, str]:
        """Return the host of each instance that is on a host. Only server groups and hints need this lookup."""


@dataclass(frozen=True)
class NetworkServices:
    """REST lookups for routed networks. Each function GETs a path and returns JSON, or None for a 404."""

    neutron: Callable[[str], Mapping[str, Any] | None]
    placement: Callable[[str], Mapping[str, Any] | None]
