"""Hosts and aggregates, as operators and agents report them."""

from typing import Any, Final

from shardsched.model.images import KnownImage
from shardsched.model.numa.topology import NumaNode, PoolSizes, Topology
from shardsched.model.request import InputStruct, Traits
from shardsched.model.selectors import RawSelector

DEFAULT_SHARD: Final = "default"
SHARD_KEY: Final = "shard"
ZONE_KEY: Final = "availability_zone"
OVERRIDE_PREFIX: Final = "conf:"


class Resource(InputStruct, frozen=True):
    """A host's inventory of one resource class. The fields are those of Placement."""

    total: int
    reserved: int = 0
    allocation_ratio: float = 1.0
    min_unit: int = 1
    max_unit: int | None = None
    step_size: int = 1

    @property
    def capacity(self) -> int:
        exact = (self.total - self.reserved) * self.allocation_ratio
        # 100 x 1.15 is 114.99999999999999 in binary floating point. Rounding is slow, so it is skipped when not needed.
        return whole if (whole := int(exact)) == exact else int(round(exact, 6))

    @property
    def max_amount(self) -> int:
        """The largest amount that one instance may take."""
        return self.total if self.max_unit is None else self.max_unit

    def allows(self, amount: int) -> bool:
        """Return whether the unit limits allow one instance to take this amount, ignoring current usage."""
        return self.min_unit <= amount <= self.max_amount and amount % self.step_size == 0


class Host(InputStruct, frozen=True):
    """A host as an agent reports it.

    `attributes` is any JSON for filters, and `bandwidth_mbps` is the host's bandwidth to the image registry.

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


class Membership(InputStruct, frozen=True):
    """The shard and aggregates that one host should be in. None keeps the current value."""

    shard: str | None = None
    aggregates: tuple[str, ...] | None = None
