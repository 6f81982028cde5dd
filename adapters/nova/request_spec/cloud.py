"""The lookups that translating a RequestSpec needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class CloudAggregate(NamedTuple):
    """An aggregate's uuid and metadata. Outside Nova mode, its name is used as the uuid."""

    uuid: str
    metadata: Mapping[str, str]


class NamedNode(NamedTuple):
    host: str
    name: str
    uuid: str


@dataclass(frozen=True)
class CloudOverview:
    """The facts about the whole cloud that every request reads.

    `off_root_classes` are the resource classes that some nested or sharing provider has in its inventory.
    `oldest_compute_version` is the lowest `services.version` of any nova-compute. `pins_on_vcpu` is true if some
    compute can pin CPUs although it has no PCPU inventory.
    """

    aggregates: tuple[CloudAggregate, ...] = ()
    off_root_classes: frozenset[str] = frozenset()
    oldest_compute_version: int = 0
    dead_cells: tuple[str, ...] = ()
    pins_on_vcpu: bool = False


class Cloud(Protocol):
    def overview(self) -> CloudOverview:
        """Return the overview. Every request calls this, so the result should be cached."""

    def nodes_named(self, host: str | None, node: str | None) -> Sequence[NamedNode]:
        """Return the nodes with this host name (ignoring case), this node name, or both."""

    def hosts_of(self, instances: Collection[str]) -> Mapping[str, str]:
        """Return the host of each of these instances that has one. Only groups and hints need this."""


GetJson = Callable[[str], Mapping[str, Any] | None]
"""A function that GETs a path from a service and returns the JSON body, or None for a 404."""


@dataclass(frozen=True)
class NetworkServices:
    """The services that routed networks need. `neutron` takes paths such as /v2.0/ports/ID."""

    neutron: GetJson
    placement: GetJson
