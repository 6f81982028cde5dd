"""What translating a RequestSpec needs to know of the cloud, and the two ways in which it can refuse."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Refusal(Exception):
    """No host can take the request. The message is fit for NoValidHost: it names no other host or tenant."""


class Unsupported(Refusal):
    """The request needs something that is not implemented, and that the message names."""


class CloudAggregate(NamedTuple):
    """Outside Nova mode an aggregate has no uuid, and its name stands in."""

    uuid: str
    metadata: Mapping[str, str]


class NamedNode(NamedTuple):
    host: str
    name: str
    uuid: str


@dataclass(frozen=True)
class Overview:
    """The few facts about the whole cloud that every request reads.

    `off_root_classes` are the resource classes of which some nested or sharing provider has an inventory.
    `oldest_compute_version` is the lowest `services.version` of a nova-compute, in any cell.
    `pins_on_vcpu` says that some compute can pin CPUs although it has no PCPU inventory.
    """

    aggregates: tuple[CloudAggregate, ...] = ()
    off_root_classes: frozenset[str] = frozenset()
    oldest_compute_version: int = 0
    dead_cells: tuple[str, ...] = ()
    pins_on_vcpu: bool = False


class Cloud(Protocol):
    def overview(self) -> Overview:
        """Asked for every request, so it should come from memory."""

    def nodes_named(self, host: str | None, node: str | None) -> Sequence[NamedNode]:
        """The nodes with this host name (in any case), this node name, or both."""

    def hosts_of(self, instances: Collection[str]) -> Mapping[str, str]:
        """The host of each of these instances that is on one. Asked only for groups and hints."""


Get = Callable[[str], Mapping[str, Any] | None]
"""GETs a path of a service and gives the JSON body, or None for a 404."""


@dataclass(frozen=True)
class Networks:
    """For routed networks. `neutron` takes paths such as /v2.0/ports/ID, with the `[neutron]` credentials."""

    neutron: Get
    placement: Get
