"""The inventory that operators and agents report: hosts, aggregates, images, daemon sets and load samples."""

from typing import Any, Final

from shardsched.model.hosts.images import KnownImage
from shardsched.model.hosts.load import HostSample
from shardsched.model.input_struct import InputStruct
from shardsched.model.numa.topology import NumaNode, PoolSizes, Topology
from shardsched.model.requests.request import Traits
from shardsched.model.resources import Resource
from shardsched.model.selectors import RawSelector

DEFAULT_SHARD: Final = "default"
# Keys of aggregate metadata. A key with OVERRIDE_PREFIX sets an option for the aggregate's shard.
SHARD_KEY: Final = "shard"
ZONE_KEY: Final = "availability_zone"
OVERRIDE_PREFIX: Final = "conf:"


class Host(InputStruct, frozen=True):
    """A host as an agent reports it.

    `attributes` is free-form JSON that filters can read. `bandwidth_mbps` is the bandwidth to the image registry.

    `enabled=None` and `images=None` keep the stored values. A new host is enabled by default.
    """

    name: str
    resources: dict[str, Resource]
    traits: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    attributes: dict[str, Any] = {}
    enabled: bool | None = None
    taints: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    architecture: str | None = None
    bandwidth_mbps: float | None = None
    images: tuple[str, ...] | None = None
    numa: tuple[NumaNode, ...] = ()
    reserved_cpus: tuple[int, ...] = ()
    pool_sizes: PoolSizes | None = None

    @property
    def topology(self) -> Topology | None:
        return Topology(self.numa, self.reserved_cpus, self.pool_sizes) if self.numa else None


class Aggregate(InputStruct, frozen=True):
    name: str
    hosts: tuple[str, ...] = ()
    metadata: dict[str, str] = {}


class DaemonSet(InputStruct, frozen=True):
    """Runs one instance on every matching host. The fields after `name` mean the same as in a request."""

    name: str
    resources: dict[str, int]
    host_selector: RawSelector | tuple[RawSelector, ...] | None = None
    traits: Traits = Traits()
    zone: str | None = None
    tolerations: tuple[str, ...] = ()
    project: str | None = None
    labels: dict[str, str] = {}
    runtime_class: str | None = None
    priority: int = 0


class Inventory(InputStruct, frozen=True):
    hosts: tuple[Host, ...] = ()
    aggregates: tuple[Aggregate, ...] = ()
    images: tuple[KnownImage, ...] = ()
    daemon_sets: tuple[DaemonSet, ...] = ()
    load: tuple[HostSample, ...] = ()

    @property
    def has_only_load(self) -> bool:
        return bool(self.load) and self == Inventory(load=self.load)


class HostMembership(InputStruct, frozen=True):
    """The shard and aggregates that one host should be in. None keeps the current value."""

    shard: str | None = None
    aggregates: tuple[str, ...] | None = None
